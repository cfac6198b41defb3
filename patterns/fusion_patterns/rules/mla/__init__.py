"""The rules of the `mla` pass."""
