"""NumPy's functions, written over the frontend's primitives. They add no ops to the IR."""
