"""Takes an index apart into the terms that it adds up."""

from __future__ import annotations

from collections import Counter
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


Terms = dict[Value | None, int]
"""A sum of integers as the weight of each run-time term in it, and under None the rest."""


def terms_of(value: Value, through_casts: bool = False) -> Terms:
    """The sum wraps as `value` does, unless it is taken `through_casts`."""
    terms: Counter[Value | None] = Counter()

    def add(value: Value, weight: int, depth: int) -> None:
        op = value.made_by("add", "sub", "neg", "mul", "shl", "cast") if depth else None
        if isinstance(value, Constant):
            terms[None] += weight * value.number
        elif op is None:
            terms[value] += weight
        elif op.kind in ("add", "sub"):
            add(op.operands[0], weight, depth - 1)
            add(op.operands[1], weight if op.kind == "add" else -weight, depth - 1)
        else:
            first, last = op.operands[0], op.operands[-1]
            if op.kind == "mul" and isinstance(first, Constant):
                first, last = last, first
            keeps_value = through_casts and first.dtype.is_integer and value.dtype.bits >= 32
            if op.kind == "neg":
                add(first, -weight, depth - 1)
            elif op.kind == "cast" and keeps_value:
                add(first, weight, depth - 1)
            elif op.kind == "mul" and isinstance(last, Constant):
                add(first, weight * last.number, depth - 1)
            elif op.kind == "shl" and isinstance(last, Constant) and 0 <= last.number < 32:
                add(first, weight << last.number, depth - 1)
            else:
                terms[value] += weight

    add(value, 1, depth=16)
    return {term: weight for term, weight in terms.items() if weight}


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
