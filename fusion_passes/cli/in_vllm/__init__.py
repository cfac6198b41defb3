"""`explain --host vllm`: vLLM builds and traces the model on the CPU, as if it had the card."""
