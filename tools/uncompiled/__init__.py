"""The sweep over the architectures that vLLM does not compile."""
