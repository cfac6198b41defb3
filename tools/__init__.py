"""Benchmarks and tuning. Run a module from the repository's root with `python -m`."""
