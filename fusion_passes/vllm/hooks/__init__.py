"""Every patch of vLLM's core."""
