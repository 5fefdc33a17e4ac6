"""From a Python function to tile IR: the names a kernel may use, and the walk over its AST."""

# `tiles` and the modules of its operations import each other; this order lets them.
from . import tiles  # noqa: F401
