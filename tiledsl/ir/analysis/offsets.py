"""Tells the constant part of an index from the rest."""

from __future__ import annotations

from ..core import Constant, Value


def split_constant(index: Value, depth: int = 8) -> tuple[list[Value], int]:
    """Terms, and a number, that add up to `index`."""
    if isinstance(index, Constant):
        return [], index.number
    if depth and (op := index.made_by("add", "sub")):
        (left, a), (right, b) = (split_constant(operand, depth - 1) for operand in op.operands)
        if op.kind == "add" and (a or b):
            return left + right, a + b
        if op.kind == "sub" and not right:
            return left, a - b
    return [index], 0
