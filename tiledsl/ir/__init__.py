"""Tile IR: structured SSA over tiles, with a verifier, a text form and an interpreter."""

from __future__ import annotations

from . import ops  # noqa: F401
from .core import Kernel
from .text.printer import print_kernel

__all__ = ["Kernel", "parse"]

Kernel.printer = print_kernel


def parse(text: str, file: str = "<ir>") -> Kernel:
    """Read and verify tile IR or scheduled IR. `str()` of the result is the same text.

    Damaged text raises a `CompileError` that points into `file`.
    """
    from .text.parser import parse_kernel

    return parse_kernel(text, file)
