"""The passes on a model that vLLM does not compile, one decoder layer at a time."""
