"""Remarks on elements that move between threads: relayouts, stored factors and reductions."""

from __future__ import annotations

import math
from collections.abc import Iterator

from ...codegen.advice import Cause, Miss, Remark, Remedy
from ...codegen.buffers import alloc_behind
from ...codegen.engines import engine_of
from ...codegen.exchange import EXCHANGES
from ...ir.core import Op, Value, number_of
from ...ir.ops.arrays import array_name
from ...ir.ops.memory import ACCESSES, READS
from ...ir.types import SharedType
from ..code import COPIES, IN_PLACE, MOVES, Code, buffer_of, typed
from ..estimates import BARRIER, SHUFFLE, Estimates

_ROWS_OF_A_WARP = 16
_FOR_ONE_WARP = 1024
"""Elements of a tile."""
_LOADS = *READS, "shared_load"
_FILLS = "fill_edge", "select"


def _with_barrier(op: Op, code: Code, estimates: Estimates) -> float:
    return estimates.share(op, estimates.issue(op) + BARRIER * code.warps)


def relayouts(code: Code, estimates: Estimates) -> Iterator[Remark]:
    """The last strategy cuts and joins tiles itself, and has a remark of its own."""
    if code.kernel.attributes.get("piecewise"):
        return
    for op in code.kernel.find(*EXCHANGES):
        if code.count(op, ".shared") and (found := _why_moved(op, code)):
            culprit, (reason, remedies) = found
            when = " in every trip" * bool(code.loop_of(op))
            reason = f"{typed(op.result)} goes through shared memory{when}, since {reason}"
            share = _with_barrier(op, code, estimates)
            yield Remark(culprit.location, Miss.NO_RELAYOUT, reason, remedies, share)


def _why_moved(op: Op, code: Code) -> tuple[Op, Cause] | None:
    """With the op that asks for it. A tile that turns on its way to or from memory has to."""
    takers = code.reached(op.result, lambda each: each.kind in (*IN_PLACE, "reshape"))
    makers = code.behind(op.operands[0], *IN_PLACE, "reshape")
    if op.kind in ("slice", "cat"):
        reason = f"this {op.kind} pairs elements that different threads hold"
        ends = takers if op.kind == "cat" else makers[-1:]
        is_at_memory = ends and all(each.kind in ("load", "store") for each in ends)
        return op, (reason, (Remedy.LOAD_PARTS,) if is_at_memory else ())
    if not code.loop_of(op) or all(each.kind in ACCESSES for each in takers):
        return None
    product = next((each for each in takers if each.kind == "mma"), None)
    rows = product.result.shape[0] if product else math.inf
    if product and rows < _ROWS_OF_A_WARP * code.warps and 1 not in op.result.shape:
        reason = f"{code.warps} warps share the product's {rows} rows"
        return product, (reason, (Remedy.ROWS_FOR_EACH_WARP,))
    turns = [each for each in (*takers, *makers[-1:]) if each.kind == "permute"]
    if turns or (op.kind == "reshape" and 1 not in op.result.shape):
        reason = f"it is {'transposed' if turns else 'reshaped'}"
        return next(iter(turns), op), (reason, (Remedy.MOVE_OUTSIDE,))
    if spread := next((each for each in takers if each.kind == "broadcast"), None):
        reason = "other threads work it out than those that it is broadcast to"
        return spread, (reason, (Remedy.LOAD_IN_SHAPE,))
    taker = next((each for each in takers if each.kind != "yield"), None)
    needs = f"this {taker.kind}" if taker else "the next trip"
    return taker or op, (f"{needs} needs it in other threads than those that make it", ())


def stored_factors(code: Code, estimates: Estimates) -> Iterator[Remark]:
    """Outside a loop that is done once, and the last strategy has a remark of its own."""
    if code.kernel.attributes.get("piecewise"):
        return
    for op in filter(code.loop_of, code.kernel.find("shared_store")):
        buffer, tile = op.operands
        product = next((each for each in code.users[buffer] if each.kind == "mma"), None)
        if product and (found := _why_stored(tile, product, product.operands.index(buffer), code)):
            culprit, (reason, remedies) = found
            reason = f"{typed(tile)} passes through registers in every trip, since {reason}"
            # The store needs a barrier on each side, and the product cannot run under it.
            share = 2 * _with_barrier(op, code, estimates)
            yield Remark(culprit.location, Miss.STRAIGHT_COPY, reason, remedies, share)


def _why_stored(tile: Value, product: Op, side: int, code: Code) -> tuple[Op, Cause] | None:
    *way, source = code.behind(tile, *MOVES, "cast", *_FILLS) or [product]
    engine, other = engine_of(product), product.operands[1 - side]
    is_copied = isinstance(other.type, SharedType) and _filler(other, code).kind != "shared_store"
    can_swap = side == 1 and is_copied and engine.takes_left_in_registers(tile.dtype, False)
    swap = (Remedy.COMPUTED_ON_LEFT,) if can_swap else ()
    if source.kind not in _LOADS:
        if not any(op.kind in _LOADS for op in code.behind(tile, *MOVES, *IN_PLACE)):
            return None  # It comes of an earlier product, so it can be nowhere but in registers.
        reason = f"the {('left', 'right')[side]} factor is computed"
        return product, (reason, (*swap, Remedy.FACTOR_AS_LOADED))

    load = _filler(source.operands[0], code) if source.kind == "shared_load" else source
    array, itemsize = array_name(load.operands[0]), source.result.dtype.itemsize
    axis = source["axes"][-1] if source.kind == "shared_load" else source["contiguous"]
    if not load.attributes.get("read_only", True):
        return load, (f"the kernel may also write {array}", (Remedy.OTHER_ARRAY,))
    if axis is None or (load.kind in READS and load["vector"] * itemsize < 4):
        reason = f"a copy needs aligned runs of 4 bytes, and {array} is not known to have them"
        return load, (reason, (Remedy.CONTIGUOUS if axis is None else Remedy.ALIGN_ROWS,))
    # Peeling may have left the fill in another loop.
    fills = [op for op in code.kernel.find(*_FILLS) if op.result.shape == source.result.shape]
    if any(op.location == load.location and number_of(op.operands[-1]) != 0 for op in fills):
        return load, ("a copy fills gaps only with zeros", (Remedy.PAD_WITH_ZERO,))
    if any(op.location == product.location for op in fills):
        reason = "it is masked where the other factor may have gaps"
        return load, (reason, (Remedy.PAD_WITH_ZERO,))
    if fill := next((op for op in way if op.kind in _FILLS and op.location != load.location), None):
        return fill, ("it is masked on the way", (Remedy.FACTOR_AS_LOADED,))
    is_matrix = source.result.rank == 2
    for op in reversed(way):
        axis = op["axes"].index(axis) if is_matrix and op.kind == "permute" else axis
    if not engine.transposes(tile.dtype) and axis == 0 and is_matrix:
        reason = "tensor cores transpose only 16-bit elements"
        return load, (reason, (Remedy.SUMMED_AXIS_CONTIGUOUS,))
    if source.result.dtype is not tile.dtype:
        reason = f"it is converted from {source.result.dtype}"
        return load, (reason, (*swap, Remedy.STORE_CONVERTED))
    if load.kind == "gather":
        reason = "a gather is copied only if it fills whole lines of its buffer"
        return load, (reason, (Remedy.GATHER_LINES,))
    if any(op.kind == "reshape" for op in way):
        return load, ("no copy can reshape it so", (Remedy.FACTOR_AS_LOADED,))
    return load, ("no copy can fill its buffer", ())


def _filler(buffer: Value, code: Code) -> Op:
    fillers = code.kernel.find(*COPIES, "tma_load", "shared_store")
    return next(op for op in fillers if alloc_behind(buffer_of(op)) is alloc_behind(buffer))


def reductions(code: Code, estimates: Estimates) -> Iterator[Remark]:
    for op in filter(code.loop_of, code.kernel.find("reduce", "scan")):
        shuffles, across = code.count(op, "shfl", "redux"), bool(code.count(op, ".shared"))
        if not (shuffles or across):
            continue
        steps = " and ".join(code.trades(op) + ["a barrier between warps"] * across)
        reason = f"this {op.kind} of {typed(op.operands[0])} takes {steps} in every trip"
        share = estimates.share(op, code.warps * (SHUFFLE * shuffles + 2 * BARRIER * across))
        yield Remark(op.location, Miss.NO_SHUFFLES, reason, _fewer_trades(op, across, code), share)


def _fewer_trades(op: Op, across_warps: bool, code: Code) -> tuple[Remedy, ...]:
    # Only a result that is just combined, in the same way, with what the loop carries can wait.
    combiner = op.regions[0].ops[0].kind if len(op.regions[0].ops) == 2 else None
    passed = *MOVES, "cast", "fill_edge", combiner
    takers = code.reached(op.results[0], lambda each: each.kind in passed)
    if op.kind == "reduce" and combiner and all(each.kind == "yield" for each in takers):
        return (Remedy.REDUCE_AFTER_LOOP,)
    fits_a_warp = math.prod(op.operands[0].shape) <= _FOR_ONE_WARP and not code.kernel.find("mma")
    if across_warps and fits_a_warp:
        return (Remedy.ONE_WARP,)
    return (Remedy.LONGER_TILES,) if op.kind == "reduce" else ()
