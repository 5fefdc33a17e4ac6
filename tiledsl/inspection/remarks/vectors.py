"""Remarks on accesses to global memory that move less than 16 bytes a thread at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator

from ...codegen.access_facts import VECTOR_BYTES
from ...codegen.advice import Cause, Miss, Remark, Remedy
from ...codegen.targets import WARP
from ...ir.analysis.contiguity import Contiguity
from ...ir.analysis.offsets import split_constant
from ...ir.analysis.ranges import IntegerRanges, Range, Sizes, is_integral, tracked_ops
from ...ir.core import Kernel, Op, Value, slice_of
from ...ir.ops.arrays import array_name
from ...ir.ops.indexed import Indexing
from ...ir.ops.memory import READS, Access
from ..code import COPIES, Code, moved_tile, shape_moved
from ..estimates import ACCESS, Estimates, is_strided
from ..resources import counted

LEAST_VECTORS = 2 * WARP
"""A tile that would not fill this many is too small to matter."""


def narrow_accesses(code: Code, estimates: Estimates) -> Iterator[Remark]:
    bounds = _Bounds(code.kernel)
    for op in code.kernel.find("load", "store", "gather", "scatter", *COPIES):
        nbytes, widths = math.prod(shape_moved(op)) * op.operands[0].dtype.itemsize, code.widths(op)
        if nbytes < LEAST_VECTORS * VECTOR_BYTES or not widths or "warp_buffers" in op.attributes:
            continue
        if (width := max(widths)) < VECTOR_BYTES and (cause := _why_narrow(op, width, bounds)):
            extra = code.warps * widths.count(width) * (1 - width / VECTOR_BYTES)
            # An instruction comes with its address and its mask.
            share = estimates.share(
                op, 2 * ACCESS * extra, is_strided(op) * estimates.traffic(op) / 2
            )
            reason = f"a thread moves {counted(width, 'byte')} at a time, since {cause[0]}"
            yield Remark(op.location, Miss.VECTORS, reason, cause[1], share)


class _Bounds:
    """Of a kernel's integers: if every size and argument were aligned, and if none were."""

    def __init__(self, kernel: Kernel) -> None:
        ops, aligned = tracked_ops(kernel), Range(0, 1 << 20, VECTOR_BYTES)
        arrays = (op.operands[0] for op in kernel.find("dim", "stride"))
        sizes = {each: Sizes([aligned] * each.rank, [aligned] * each.rank) for each in arrays}
        numbers = (v for v in kernel.body.arguments if is_integral(v) and v.dtype.is_integer)
        self.at_best = IntegerRanges(ops, dict.fromkeys(numbers, 4 * VECTOR_BYTES), sizes)
        self.at_worst = IntegerRanges(ops, {}, {})


def _why_narrow(op: Op, width: int, bounds: _Bounds) -> Cause | None:
    """None if the data scatters it."""
    tile, array, itemsize = (
        moved_tile(op),
        array_name(op.operands[0]),
        op.operands[0].dtype.itemsize,
    )
    if op["vector"] * itemsize > width or "shift" in op.attributes or "dense" in op.attributes:
        return "the tile's other ops need a layout with no longer runs", ()
    axis = 1 if op.kind in COPIES else op["contiguous"]
    is_indexed = op.kind in ("gather", "scatter", "copy_gathered", "produce_gathered")
    if axis is None or (is_indexed and "unit_axis" not in op.attributes):
        return f"no axis of the tile has a stride of 1 in {array}", (Remedy.CONTIGUOUS,)
    if is_indexed:
        _, mask, indices, _ = Indexing.of(op)
        axis = op["axes"][-1] if op.kind in COPIES else axis
        masks, terms = [mask], _terms(index := indices[op["unit_axis"]])
        starts = [term for term in terms if not term.made_by("iota")]
        if len(starts) == len(terms):
            reason = f"its indices do not count up by 1 along the contiguous axis of {array}"
            is_loaded = any(
                v.is_tile and (v.made_by(*READS) or not v.op) for v in slice_of([index])
            )
            return None if is_loaded else (reason, (Remedy.COUNTING_INDICES,))
        length = index.shape[axis]
    else:
        access, length = Access.of(op), tile.shape[axis]
        masks = [] if op.kind in COPIES else list(access.rest[1:])
        starts = [access.origins[access.axes[-1 if op.kind in COPIES else axis]]]
    if math.gcd(length * itemsize, VECTOR_BYTES) == width:
        return f"the tile is {length} long on the contiguous axis of {array}", (Remedy.WIDEN_TILE,)

    most, offset = VECTOR_BYTES // itemsize, 0
    if op.kind == "load":  # From a known offset into whole vectors, it would be shifted.
        starts, offset = split_constant(starts[0])

    def unaligned(ranges: IntegerRanges) -> list[str]:
        faults = {
            "the tile's start": [ranges[start].multiple for start in starts],
            "the mask's edge": [Contiguity(ranges).constant(mask, axis) for mask in masks],
        }
        return [name for name, runs in faults.items() if math.gcd(most, *runs) < most]

    if own := unaligned(bounds.at_best):
        return f"{' and '.join(own)} may fall inside a vector", (Remedy.ALIGN_PLACE,)
    # An argument is to blame, and the facts do not say which.
    others = ["the tile's start"] if offset % most else unaligned(bounds.at_worst)
    reason = f"the address or the rows of {array}"
    if not others:
        return f"{reason} allow no more", (Remedy.ALIGN_ROWS,)
    reason += f", or {' or '.join(others)}, allow no more"
    return reason, (Remedy.ALIGN_ROWS, Remedy.ALIGN_PLACE)


def _terms(index: Value) -> list[Value]:
    if op := index.made_by("add", "sub", "cast", "broadcast", "reshape", "relayout"):
        return [term for operand in op.operands for term in _terms(operand)]
    return [index]
