"""The rules and ops for what only vLLM's graphs hold."""
