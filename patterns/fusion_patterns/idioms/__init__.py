"""Parsers: they read each spelling of an idiom, and raise the small ones to the IR."""
