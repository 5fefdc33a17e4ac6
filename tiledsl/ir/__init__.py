"""Tile IR: structured SSA over tiles, with a verifier, a text form and an interpreter."""

from __future__ import annotations

# Importing these declares their ops.
from . import control_ops, elementwise, indexed_ops, memory_ops, scheduled_ops, tile_ops  # noqa: F401
from .core import Kernel

__all__ = ["Kernel", "parse"]


def parse(text: str, file: str = "<ir>") -> Kernel:
    """Read and verify tile IR or scheduled IR. `str()` of the result is the same text.

    Damaged text raises a `CompileError` that points into `file`.
    """
    from .parser import parse_kernel  # lark is slow to import

    return parse_kernel(text, file)
