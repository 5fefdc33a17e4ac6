"""NumPy's functions, written over the frontend's primitives. They add no ops to the IR."""

from . import bits, numpy_forms, updates  # noqa: F401 - a tile's members and NumPy's calls need them
