"""Parsers of attention and its masks."""
