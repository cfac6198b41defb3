"""The rules of the `linear_attention` pass."""
