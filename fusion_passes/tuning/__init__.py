"""The search behind `fusion-passes tune`."""
