"""Our kernels in place of vLLM's: inside the layers that its graphs hide, and for eager ops."""
