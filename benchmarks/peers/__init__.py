"""The Triton kernels that ours are timed against."""
