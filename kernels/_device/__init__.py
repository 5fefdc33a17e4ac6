"""Device functions: those that several kernels inline."""
