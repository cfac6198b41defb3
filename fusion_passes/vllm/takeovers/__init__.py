"""Our kernels inside the layers that are opaque in vLLM's graphs."""
