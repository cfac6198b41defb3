"""The rules of the `moe` pass."""
