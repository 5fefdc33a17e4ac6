"""Derives the gradient of a kernel, from tile IR to tile IR. It knows no target."""
