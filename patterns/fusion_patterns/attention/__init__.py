"""The `attention` pass: reading each spelling, and what replaces it."""
