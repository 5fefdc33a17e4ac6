"""The allocator of tensor memory.

Only tensors of one type share columns. Each warp then has the same cells of both, so no barrier
has to come between its load of one and its store of the other.
"""

from __future__ import annotations

from ....ir.core import Kernel, Op, Region, Value
from ....ir.ops.control import Loop
from ....ir.ops.tiles import Product, scales_of
from ....ir.types import TensorType
from ... import tensors


def allocate_columns(kernel: Kernel) -> int:
    """Gives each `tensor_alloc` its column, in place. Returns how many the block asks for."""
    used, places = 0, dict[tuple[TensorType, int], dict[int, int]]()
    for op, (first, last) in _lifetimes(kernel).items():
        type = tensors.type_of(op.result)
        busy_until = places.setdefault((type, op["slots"]), {})
        column = next((column for column, end in busy_until.items() if end < first), used)
        used = max(used, column + op["slots"] * tensors.columns(type))
        op.attributes["column"], busy_until[column] = column, last
    return 1 << (used - 1).bit_length()


def _lifetimes(kernel: Kernel) -> dict[Op, list[int]]:
    """The first and the last time at which each allocation is in use, in program order."""
    lifetimes: dict[Op, list[int]] = {}
    # The allocation of each tensor, and then those of the others that its product may be reading.
    held: dict[Value, list[Op]] = {}
    clock = 0

    def visit(region: Region) -> list[Op]:
        nonlocal clock
        touched = []
        for op in region.ops:
            start = clock = clock + 1
            used = [each for operand in op.operands for each in held.get(operand, ())]
            if op.kind == "tensor_alloc":
                lifetimes[op], held[op.result] = [start, start], [op]
            elif op.kind == "for":
                for initial, *later in zip(Loop.of(op).initial, Loop.of(op).carries, op.results):
                    held.update(dict.fromkeys(later, held.get(initial, [])))
            elif op.kind == "mma" and used:
                left, _, sums = Product.of(op)
                held[op.result] = [held[v][0] for v in (sums, left, *scales_of(op)) if v in held]
            elif op.kind in ("tensor_slot", "tensor_store", "wait_tensors"):
                held.update((new, held[old][:1]) for old, new in zip(op.operands, op.results))
            # What comes from outside a loop has to last through all its trips.
            inside = [each for inner in op.regions for each in visit(inner)]
            used += [each for each in inside if lifetimes[each][0] < start]
            for allocation in used:
                lifetimes[allocation][1] = clock
            touched += used
        return touched

    visit(kernel.body)
    return lifetimes
