"""The fusing rules, by pass."""
