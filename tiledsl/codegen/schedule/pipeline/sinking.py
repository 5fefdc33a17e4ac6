"""Waits for an asynchronous product where its result is needed, not where it is issued.

What lies between then runs under it: arithmetic, loads, and the issue of further products.
"""

from __future__ import annotations

from itertools import pairwise

from ....ir.core import Kernel, Op, Region
from ....ir.ops.elementwise import ELEMENTWISE
from ....ir.ops.tiles import is_asynchronous
from ...buffers import alloc_behind
from ...exchange import EXCHANGES
from ...scratch import bytes_needed
from ...targets import WARP
from ..context import PassContext
from ..memory.effects import ring_allocations, shared_effects
from ..pressure import registers

MOST_HOISTED_REGISTERS = 32
_STRAIGHT = {*ELEMENTWISE, "iota", "broadcast", "permute", "alloc", "slot", "mma"} - {"div"}
"""A division may call a subroutine, at which ptxas would wait for every product."""


def sink_waits(kernel: Kernel, context: PassContext) -> Kernel:
    """Moves, in place, each wait for a product down to the first op that needs it."""
    if kernel.find("wait_mma"):
        sinker = _Sinker(kernel)
        for region in kernel.regions():
            waits = [op for op in region.ops if op.kind == "wait_mma"]
            # A pipelined loop's are where they should be.
            if waits and all(follows_product(wait, region.ops) for wait in waits):
                sinker.sink(region)
    return kernel


def follows_product(wait: Op, ops: list[Op]) -> bool:
    product = wait.operands[0].made_by("mma") if len(wait.operands) == 1 else None
    return product in ops and not wait["pending"]


def count_pending(wait: Op, earlier: list[Op]) -> None:
    """Lets the products that were issued after its own run on."""
    issued = [op.result for op in earlier if is_asynchronous(op)]
    wait.attributes["pending"] = len(issued) - 1 - issued.index(wait.operands[0])


class _Sinker:
    def __init__(self, kernel: Kernel) -> None:
        self.threads, self.rings = WARP * kernel.attributes["warps"], ring_allocations(kernel)
        self.placed: list[Op] = []
        self.held: list[Op] = []
        """Waits, each followed by the releases that it allows."""

    def sink(self, region: Region) -> None:
        self.placed, ahead = [], region.ops[::-1]
        while ahead:
            op = ahead.pop()
            if op.kind == "wait_mma" or (op.kind == "release" and self.held):
                self.held.append(op)
                continue
            waits = [each for each in self.held if each.kind == "wait_mma"]
            waits = [w for w in waits if w.result in op.operands or not self.can_pass(op, w)]
            if waits:
                self.hoist_loads([op, *ahead[::-1]], ahead)
                self.place_through(waits[-1])
            self.placed.append(op)
        if self.held:
            self.place_through(self.held[-1])
        region.ops = self.placed

    def can_pass(self, op: Op, wait: Op) -> bool:
        if op.kind == "acquire":  # The producer may be waiting for a slot.
            return all(each.kind != "release" for each in self.held)
        if op.kind in ("shared_store", "tma_store"):
            # Only a ring's bytes are sure not to be this buffer's.
            product = wait.operands[0].op
            assert product is not None
            return all(buffer in self.rings for buffer, _ in shared_effects(product))
        if op.kind in EXCHANGES:
            return not bytes_needed(op, self.threads)
        return op.kind in _STRAIGHT or _is_small_load(op)

    def hoist_loads(self, later: list[Op], ahead: list[Op]) -> None:
        """Those that come before the next product start before this wait."""
        unmade = {result for op in (*self.held, *later) for result in op.results}
        for before, op in pairwise(later):
            # An assert may be what keeps a load inside its array.
            is_guarded = any(each.kind == "assert" for each in before.walk())
            if op.regions or is_asynchronous(op) or is_guarded:
                break
            is_steady = op.kind != "shared_load" or alloc_behind(op.operands[0]) in self.rings
            is_ready = is_steady and "late" not in op.attributes and unmade.isdisjoint(op.operands)
            if _is_small_load(op) and is_ready:
                ahead.remove(op)
                self.placed.append(op)

    def place_through(self, last: Op) -> None:
        """Products finish in order, so earlier waits come too."""
        while last in self.held or (self.held and self.held[0].kind == "release"):
            op = self.held.pop(0)
            if op.kind == "wait_mma":
                count_pending(op, self.placed)
            self.placed.append(op)


def _is_small_load(op: Op) -> bool:
    is_plain = op.kind == "load" and op["read_only"] and op["whole_vectors"]
    is_plain = is_plain or op.kind == "shared_load"
    return bool(is_plain and registers(op.result) <= MOST_HOISTED_REGISTERS)
