"""What a card can do, and what pays on it."""
