"""A decode loop for transformers' `generate()`. `docs/generate.md` describes it."""
