"""Starts loads before the slow arithmetic that is written ahead of them.

A division or a library function has branches, over which ptxas moves no load. A thread would then
wait for memory once more, with nothing else in flight. So would it behind a reduction or a store,
but only a load from the block's own place passes those: others are likely to be in the cache.
"""

from __future__ import annotations

from ....ir.core import Constant, Kernel, Op, Region, number_of, slice_of
from ....ir.ops.elementwise import ELEMENTWISE
from ....ir.ops.memory import READS
from ...scratch import bytes_needed
from ...targets import WARP
from ..context import PassContext, Strategy
from ..pressure import registers
from .dependences import is_arithmetic

MOST_HOISTED_REGISTERS = 32
_CALLS = "pow", "fmod", "sin", "cos", "tan", "atan2"
_BRANCHING = "div", "sqrt", "log1p", *_CALLS


def hoist_loads(kernel: Kernel, context: PassContext) -> Kernel:
    """Moves loads, in place, above the slow arithmetic, reductions and stores that precede them."""
    if context.strategy is Strategy.FAST and not kernel.find("mma"):
        kernel.body.ops = _invariants_first(kernel.body)
        kernel.body.ops = _streams_first(kernel.body)
        for region in kernel.regions():
            _hoist(region, WARP * kernel.attributes["warps"])
    return kernel


def _invariants_first(body: Region) -> list[Op]:
    """Calls on the launch's scalars precede all loads, whose registers they would add to."""
    known, invariant = set(body.arguments), []
    for op in body.ops:
        if op.kind in ELEMENTWISE and all(
            v in known or isinstance(v, Constant) for v in op.operands
        ):
            known.add(op.result)
            invariant.append(op)
    slow = [op for op in invariant if op.kind in _CALLS]
    first = dict.fromkeys(each for op in slow for each in (*_needed(op, invariant), op))
    return [*first, *(op for op in body.ops if op not in first)]


def _streams_first(body: Region) -> list[Op]:
    """The loads from the block's own place come before its first reduction or store."""
    stops = (n for n, op in enumerate(body.ops) if op.kind in ("reduce", "store"))
    first = next(stops, len(body.ops))
    early, late, room = body.ops[:first], list[Op](), MOST_HOISTED_REGISTERS
    axes = (pair for op in early if op.kind == "blocks" for pair in zip(op.results, op.operands))
    ids = {id for id, extent in axes if number_of(extent) != 1}
    for op in body.ops[first:]:
        if op.kind in ("for", "if", "assert"):  # An assert may keep a load inside its array.
            room = 0
        is_input = op.kind == "load" and op.attributes.get("read_only") and op.result.is_tile
        if is_input and registers(op.result) <= room and ids <= set(slice_of(op.operands)):
            addressing = _needed(op, late)
            if all(is_arithmetic(each) and not each.regions for each in addressing):
                early += [*addressing, op]
                late = [each for each in late if each not in addressing]
                room -= registers(op.result)
                continue
        late.append(op)
    return early + late


def _hoist(region: Region, threads: int) -> None:
    ops: list[Op] = []
    passed: list[Op] = []
    """Arithmetic, from the first op that branches."""
    room = MOST_HOISTED_REGISTERS
    for op in region.ops:
        is_plain = op.kind != "yield" and not op.regions and not bytes_needed(op, threads)
        if is_plain and op.kind in READS and passed:
            addressing = _needed(op, passed)
            is_ready = all(each.kind not in (*_BRANCHING, *READS) for each in addressing)
            if is_ready and registers(op.result) <= room:
                ops += [*addressing, op]
                passed = [each for each in passed if each not in addressing]
                room -= registers(op.result)
            else:
                passed.append(op)
        elif is_plain and is_arithmetic(op) and (passed or op.kind in _BRANCHING):
            passed.append(op)
        else:
            ops += [*passed, op]
            passed, room = [], MOST_HOISTED_REGISTERS
    region.ops = ops + passed


def _needed(op: Op, earlier: list[Op]) -> list[Op]:
    wanted, found = set(op.operands), []
    for each in reversed(earlier):
        if not wanted.isdisjoint(each.results):
            wanted.update(each.operands)
            found.append(each)
    return found[::-1]
