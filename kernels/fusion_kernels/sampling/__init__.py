"""What is done to logits before a token is drawn."""
