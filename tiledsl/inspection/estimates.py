"""A rough estimate of the cycles that a block's ops take of an SM, to rank remarks by.

The rates are an H100's, rounded, and sizes are not known. Instructions and waits add up. Memory
works beside them, so a block takes about the longer of the two times: here, their `hypot`.
"""

from __future__ import annotations

import math

from ..codegen.engines import engine_of
from ..codegen.targets import WARP
from ..ir.core import Op, number_of
from ..ir.ops.control import Loop
from ..ir.ops.memory import ACCESSES
from .code import COPIES, Code, moved_tile, shape_moved
from .ptx import access_bytes

WORTH_A_REMARK = 0.1
"""The part of a block's time that the misses of one kind must cost together."""
TRIPS = 32
"""What a loop is taken to run for, unless its bounds are constants."""
DRAM_BYTES, L2_BYTES, SHARED_BYTES = 16, 64, 128
"""For each cycle."""
TENSOR_CORE_BITS = 2048 * 16
"""Multiply-adds for each cycle, times the bits of a factor."""
PLAIN_MULTIPLY_ADDS = 128
LATENCY = 600
"""Of a load from global memory."""
BUSY_WARPS = 16
"""The warps that are taken to share an SM, if its shared memory has room."""
ARITHMETIC, ACCESS, SHUFFLE, BARRIER, ATOMIC = 0.25, 1, 1, 4, 32
"""For one warp's instruction."""


def instruction_cycles(name: str) -> float:
    if name.startswith(("mov", "ld.param", "mma", "wgmma", "tcgen05.mma")):
        return 0
    if name.startswith(("atom", "red.")):
        return ATOMIC if ".global" in name else BARRIER
    if name.startswith(("ldmatrix", "stmatrix", "bar")):
        return BARRIER
    if name.startswith(("ld.shared", "st.shared")):
        return max(WARP * access_bytes(name) / SHARED_BYTES, ACCESS)
    if name.startswith(("shfl", "redux")):
        return SHUFFLE
    return ACCESS if ".global" in name else ARITHMETIC


def multiply_adds(product: Op) -> int:
    return int(math.prod(product.result.shape) * product["k"])


def tensor_core_cycles(product: Op) -> float:
    bits = product.operands[1].dtype.bits
    return multiply_adds(product) / (PLAIN_MULTIPLY_ADDS if bits == 64 else TENSOR_CORE_BITS / bits)


def _is_skinny(product: Op) -> bool:
    """Such tiles are chosen for a few rows, past which the other factor streams once."""
    short, long = sorted(product.result.shape)
    return bool(short <= 32 and max(long, product["k"]) >= 128)


def moved_bytes(op: Op) -> int:
    """To or from global memory. A tile with no contiguous axis wastes half of them or more."""
    if op.kind not in (*ACCESSES, *COPIES, "tma_load", "tma_store"):
        return 0
    tile = moved_tile(op)
    return math.prod(shape_moved(op)) * tile.dtype.itemsize * (1 + is_strided(op))


def is_strided(op: Op) -> bool:
    return op.kind in ("load", "store") and op["contiguous"] is None


class Estimates:
    def __init__(self, code: Code) -> None:
        self.code = code
        self.runs = {op: math.prod(map(self._runs, around)) for op, around in code.around.items()}
        """How often each op runs in a block."""
        room = code.target.shared_bytes // max(code.kernel.attributes["shared_bytes"], 1)
        self.wait = LATENCY / max(min(BUSY_WARPS // code.warps, room), 1)
        """What other blocks leave idle of the time that a block waits for a load."""
        self.producing = 4 * any(op.kind in COPIES for op in code.producer)
        """The producer's warps. The one thread that drives TMA costs nothing."""
        # Blocks share the factors of a loop of products through L2.
        is_shared = any(code.loop_of(op) and not _is_skinny(op) for op in code.kernel.find("mma"))
        self.bandwidth = L2_BYTES if is_shared else DRAM_BYTES
        waits = 1 + sum(self.runs[op] for loop in code.loops for op in self._awaited(loop)[:1])
        self.busy = waits * self.wait + sum(n * self.once(op) for op, n in self.runs.items())
        self.memory = sum(n * self.traffic(op) for op, n in self.runs.items())

    def _awaited(self, loop: Op) -> list[Op]:
        code = self.code
        return code.late_loads(loop) + [op for op in code.copies(loop) if code.slots(op) == 1]

    def _runs(self, holder: Op) -> float:
        if holder.kind == "if":
            return 0.5 if all(len(arm.ops) > 1 for arm in holder.regions) else 1
        if holder not in self.code.loops or "edge" in holder.attributes:
            return 1
        start, stop, step = map(number_of, Loop.of(holder).bounds)
        return TRIPS if start is None or stop is None or not step else len(range(start, stop, step))

    def issue(self, op: Op) -> float:
        """For one run of an op's instructions."""
        warps = self.producing if op in self.code.producer else self.code.warps
        return warps * sum(map(instruction_cycles, self.code.instructions[op]))

    def traffic(self, op: Op) -> float:
        return moved_bytes(op) / self.bandwidth

    def once(self, op: Op) -> float:
        """The same, with a product's time on its units."""
        if op.kind != "mma":
            return self.issue(op)
        if engine_of(op).uses_tensor_cores:
            return self.issue(op) + tensor_core_cycles(op)
        return max(self.issue(op), multiply_adds(op) / PLAIN_MULTIPLY_ADDS)

    def share(self, op: Op, cycles: float, traffic: float = 0) -> float:
        """The part of a block's time that is lost, if each run of an op loses so many cycles."""
        lost = cycles * self.busy + traffic * self.memory
        return self.runs[op] * lost / (self.busy**2 + self.memory**2)
