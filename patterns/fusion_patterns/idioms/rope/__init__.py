"""Parsers of rotations, their angles and their heads."""
