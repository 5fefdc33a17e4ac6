"""The code that came out: each scheduled op with its instructions, its loop and its neighbours."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator

from ..codegen.buffers import alloc_behind
from ..codegen.driver import Compilation
from ..codegen.schedule.pipeline.dependences import Dependences
from ..codegen.schedule.pipeline.expansion import can_expand
from ..codegen.schedule.pipeline.loads import is_light
from ..ir.core import Op, Region, Value
from ..ir.ops.control import Loop
from ..ir.ops.elementwise import ELEMENTWISE
from ..ir.ops.memory import READS, accessed_tile
from ..ir.types import Shape, SharedType
from .listings import ptx_listing
from .ptx import access_bytes, opcodes
from .resources import counted

COPIES = "copy_async", "copy_gathered", "produce_copy", "produce_gathered"
"""The ops that use `cp.async`."""
IN_PLACE = *ELEMENTWISE, "fill_edge"
"""The ops that leave each element at its position."""
MOVES = "relayout", "permute", "reshape"


class Code:
    def __init__(self, compiled: Compilation) -> None:
        self.kernel, self.target = compiled.scheduled, compiled.target
        self.options, self.ptx = compiled.options, ptx_listing(compiled)
        self.users, self.warps = self.kernel.users(), int(self.kernel.attributes["warps"])
        self.instructions: dict[Op | None, list[str]] = collections.defaultdict(list)
        for line, owner in self.ptx:
            self.instructions[owner] += opcodes(line)
        self.around = dict(_nested(self.kernel.body, ()))
        """For each op, in program order: those that hold it, from the outermost."""
        roles = [region for op in self.kernel.find("warp_specialise") for region in op.regions]
        self.producer = {op for region in roles[:1] for op in region.walk()}
        # The loops that make a block persistent, or give it several parts of a sum, are not the
        # author's.
        over_blocks = {op for region in roles for op in region.ops}
        if definition := compiled.kernel.find("blocks")[0].location:
            over_blocks.update(op for op in self.around if op.location == definition)
        self.loops = [op for op in self.kernel.find("for") if op not in over_blocks]
        self.successors = {
            carry: following
            for loop in map(Loop.of, self.loops)
            for carry, following in zip(loop.carries, loop.body.yielded)
        }
        """What each carry is in the next trip."""

    def loop_of(self, op: Op) -> Op | None:
        return next((each for each in self.around[op][::-1] if each in self.loops), None)

    def count(self, op: Op, *parts: str) -> int:
        """The instructions whose names have one of `parts`."""
        return sum(any(part in name for part in parts) for name in self.instructions[op])

    def widths(self, op: Op) -> list[int]:
        """The bytes that a thread moves with each of an op's plain accesses to global memory."""
        names = (n for n in self.instructions[op] if ".global" in n and ".bulk" not in n)
        itemsize = op.operands[0].dtype.itemsize
        return [op["vector"] * itemsize if n.startswith("cp.") else access_bytes(n) for n in names]

    def trades(self, op: Op) -> list[str]:
        """In words: an op's instructions that move values within a warp."""
        counts = {"shuffle": self.count(op, "shfl"), "warp reduction": self.count(op, "redux")}
        return [counted(count, noun) for noun, count in counts.items() if count]

    def slots(self, transfer: Op) -> int:
        return int(alloc_behind(buffer_of(transfer))["slots"])

    def behind(self, tile: Value, *kinds: str) -> list[Op]:
        """The ops of `kinds` that lead to a tile, from the last; and then the op before those."""
        found: list[Op] = []
        while (op := self.successors.get(tile, tile).op) and op not in found:
            found.append(op)
            tiles = [value for value in op.operands if value.is_tile]
            if op.kind not in kinds or not tiles:
                break
            tile = tiles[op.kind == "select" and op.operands[0].is_tile and len(tiles) > 1]
        return found

    def reached(self, value: Value, passes: Callable[[Op], bool]) -> list[Op]:
        """The ops that take a value, or what those that `passes` accepts make of it."""
        found = dict.fromkeys(self.users.get(value, ()))
        pending = list(found)
        for op in filter(passes, pending):
            later = (user for result in op.results for user in self.users.get(result, ()))
            new = [user for user in dict.fromkeys(later) if user not in found]
            found |= dict.fromkeys(new)
            pending += new
        return [op for op in found if not passes(op)]

    def waited_for(self, load: Op) -> bool:
        """Whether the step of a loop that starts a load also needs what it gives."""
        loop = self.loop_of(load)
        if loop is None or load.result not in Loop.of(loop).body.yielded:
            return True
        return any(user.kind != "yield" for user in self.users[load.result])

    def late_loads(self, loop: Op) -> list[Op]:
        """The loads into registers that each trip of an innermost loop stops for."""
        ops = list(Loop.of(loop).body.walk())
        if loop in self.producer or any(op.kind == "for" for op in ops):
            return []
        # What the producer has just read is in the cache.
        by_producer = {op.location for op in self.producer if op.kind in READS}

        def is_under_product(load: Op) -> bool:
            uses = (ops.index(user) for user in self.users.get(load.result, ()) if user in ops)
            between = ops[ops.index(load) : min(uses, default=0)]
            return any(op.kind in ("wait_mma", "wait_tensors") for op in between)

        loads = (op for op in ops if op.kind in READS and op.location not in by_producer)
        late = [op for op in loads if self.waited_for(op) and not is_under_product(op)]
        return [op for op in late if not self.is_left_to_ptxas(op, loop)]

    def is_left_to_ptxas(self, load: Op, loop: Op) -> bool:
        """It unrolls a light loop, and then starts early the loads that nothing holds back."""
        dependences = Dependences(loop)
        is_plain = can_expand(loop) and all(op.kind != "assert" for op in loop.walk())
        is_free = load in dependences.ops and load["read_only"] and not self.count(load, ".shared")
        is_known = dependences.feeders(load) is not None
        return bool(is_light(dependences) and is_plain and is_free and is_known)

    def copies(self, loop: Op) -> list[Op]:
        """A loop's own loads into shared memory."""

        def is_for_epilogue(op: Op) -> bool:  # The producer sends it in just one trip.
            return op in self.producer and self.around[op][-1].kind == "if" and self.slots(op) == 1

        found = self.kernel.find(*COPIES, "tma_load")
        return [op for op in found if self.loop_of(op) is loop and not is_for_epilogue(op)]

    def lead(self, op: Op) -> int:
        """How many trips before the one that it serves a load or a copy starts."""
        if (holder := self.loop_of(op)) is None:
            return 0
        loop = Loop.of(holder)
        if op.kind in COPIES:
            waits = (each["pending"] for each in loop.body.ops if each.kind == "wait_copies")
            return int(next(waits, -1)) + 1 if self.slots(op) > 1 else 0
        if self.waited_for(op):
            return 0
        # A load that gives another its place leads that one.
        carry = loop.carries[loop.body.yielded.index(op.result)]
        later = self.reached(carry, lambda each: each.kind not in (*READS, *COPIES, "yield"))
        fed = (each for each in later if each.kind != "yield" and op.result.dtype.is_integer)
        return 1 + max((self.lead(each) for each in fed if self.is_before(op, each)), default=0)

    def is_before(self, load: Op, other: Op) -> bool:
        """A pipeline keeps its loads in the order in which they need each other."""
        ops = list(self.around)
        return ops.index(load) < ops.index(other) and self.loop_of(load) is self.loop_of(other)


def buffer_of(transfer: Op) -> Value:
    return next(value for value in transfer.operands if isinstance(value.type, SharedType))


def moved_tile(access: Op) -> Value:
    return buffer_of(access) if access.kind in (*COPIES, "tma_load") else accessed_tile(access)


def shape_moved(access: Op) -> Shape:
    """A copy may fill only some rows of its buffer."""
    shape = moved_tile(access).shape
    return (access["part"][1], *shape[1:]) if "part" in access.attributes else shape


def typed(value: Value) -> str:
    return f"{value.dtype}{list(value.shape) or ''}"


def _nested(region: Region, around: tuple[Op, ...]) -> Iterator[tuple[Op, tuple[Op, ...]]]:
    for op in region.ops:
        yield op, around
        for inner in op.regions:
            yield from _nested(inner, (*around, op))
