"""Linear layers for a few tokens, with their neighbours folded in."""
