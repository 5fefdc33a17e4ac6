"""NumPy's functions, written over the frontend's primitives. They add no ops to the IR."""

# A tile's members and NumPy's calls need these.
from . import (  # noqa: F401
    bits,
    numpy_forms,
    numpy_math,
    numpy_shapes,
    numpy_signals,
    numpy_statistics,
    ufuncs,
    updates,
)
