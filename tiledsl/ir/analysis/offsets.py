"""Takes an index apart into the terms that it adds up."""

from __future__ import annotations

from typing import NamedTuple

from ..core import Constant, Value
from ..dtypes import i32, i64
from ..types import unit_reshape_axes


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


class Run(NamedTuple):
    """A sum of scalars, plus the position along an axis of the tile, if any."""

    terms: tuple[Value, ...]
    axis: int | None = None


def run_of(index: Value) -> Run | None:
    if index.is_scalar:
        return Run((index,))
    if index.made_by("iota"):
        return Run((), 0 if index.shape[0] > 1 else None)
    op = index.made_by("add", "cast", "broadcast", "reshape", "relayout")
    runs = [run for operand in (op.operands if op else ()) if (run := run_of(operand))]
    if not op or len(runs) < len(op.operands) or {op.operands[0].dtype, index.dtype} - {i32, i64}:
        return None
    axes = [run.axis for run in runs if run.axis is not None]
    if op.kind == "reshape":
        if (moved := unit_reshape_axes(op.operands[0].shape, index.shape)) is None:
            return None
        axes = [moved[axis] for axis in axes]
    terms = tuple(term for run in runs for term in run.terms)
    return Run(terms, *axes) if len(axes) < 2 else None
