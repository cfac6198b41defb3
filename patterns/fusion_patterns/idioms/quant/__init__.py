"""Parsers of quantisers and of products with 8-bit weights."""
