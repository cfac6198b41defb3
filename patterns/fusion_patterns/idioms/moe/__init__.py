"""Parsers of routing and of experts."""
