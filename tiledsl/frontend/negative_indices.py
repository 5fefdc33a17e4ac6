"""Warns of a view's indices and bounds that turn negative at run time.

It judges the first block and the first trip, and takes sizes and `int` parameters to be positive.
Under a run-time `if` it is silent, since the condition may rule that case out.
"""

from __future__ import annotations

import functools

from ..ir.analysis.ranges import RULES, Range
from ..ir.core import Constant, Value, number_of
from ..ir.dtypes import i64
from .context import builder, trace

_ZERO, _POSITIVE = Range.exactly(0), Range(1, i64.limits[1], 1)
_DEPTH = 12
_FROM_THE_END = (
    "this index is negative wherever the numbers in it are positive, and a view's indices do not"
    " count from the end; write `v.shape[axis] - n` in place of `-n`"
)
SHIFTS = (
    "this slice starts below 0 in the first block or trip. A negative bound means 0, so the data"
    " shifts there. For a halo, load a window, as in `v[start : start + 64].load(pad=0)`; if the"
    " slice is to be cut short, write `max(start, 0)`"
)


def check(index: Value) -> None:
    anywhere, _ = _ranges(index)
    if anywhere and anywhere.high < 0:
        trace().warn(_FROM_THE_END)


def starts_below_zero(start: Value) -> bool:
    if isinstance(start, Constant):
        return bool(start.number < 0)
    anywhere, at_first = _ranges(start)
    if at_first is None or at_first == anywhere or (anywhere and anywhere.high < 0):
        return False
    return at_first.low < 0 and at_first.high <= 0


def _ranges(index: Value) -> tuple[Range | None, Range | None]:
    """What is known of an index anywhere, and in the first block and trip if they get here."""
    build = builder()
    if isinstance(index, Constant) or not all(scope.bounds for scope in build.scopes[1:]):
        return None, None
    parameters = build.scopes[0].region.arguments
    loops = {scope.region.arguments[0]: scope.bounds for scope in build.scopes[1:]}

    @functools.cache
    def span(value: Value, is_first: bool, depth: int = _DEPTH) -> Range | None:
        if not value.dtype.is_integer or not depth:
            return None
        if isinstance(value, Constant):
            return Range.exactly(value.number)
        if value in parameters or value.made_by("dim"):
            return _POSITIVE
        if value.made_by("blocks"):
            return _ZERO if is_first else _POSITIVE._replace(low=0)
        if value in loops and is_first:
            return span(loops[value][0], is_first, depth - 1)
        if value.op is None or value.op.kind not in RULES:
            return None
        inputs = [span(operand, is_first, depth - 1) for operand in value.op.operands]
        if None in inputs:
            return None
        is_zero = value.op.kind == "mod" and inputs[0] == _ZERO
        return _ZERO if is_zero else RULES[value.op.kind](*inputs)

    def is_skipped(start: Value, stop: Value, step: Value) -> bool:
        low, high = span(start, True), span(stop, True)
        return bool((number_of(step) or 0) > 0 and low and high and high.high <= low.low)

    gets_here = not any(is_skipped(*bounds) for bounds in loops.values())
    return span(index, False), span(index, True) if gets_here else None
