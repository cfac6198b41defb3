"""Our kernels as whole attention backends."""
