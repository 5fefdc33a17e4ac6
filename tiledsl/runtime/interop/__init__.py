"""The streams, autograd and tracers of PyTorch and CuPy. Only the user imports those."""
