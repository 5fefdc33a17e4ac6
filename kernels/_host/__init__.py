"""Host functions, in a module for each module of kernels; and what they share."""
