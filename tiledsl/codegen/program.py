"""The ABI of a scheduled kernel: its entry's name, parameters and block, and the print log."""

from __future__ import annotations

import math
import re
from typing import NamedTuple

from ..ir.core import Kernel, Op
from ..ir.ops.memory import Access
from ..ir.types import ArrayType, SharedType
from .buffers import is_row
from .layouts import divisors, round_up
from .targets import WARP, WARPGROUP

MAX_BOX_SIDE = 256
STORED_ROWS = 16
"""Each warp sends its own strips of an accumulator."""
EDGE_BOX_ROWS = 8, 1
"""The boxes in which a tile travels when a slice cuts it short."""
MAX_PARAMETER_BYTES = 4096
TENSOR_MAP_BYTES = 128
WORD_BYTES = 8
SLOT_KINDS = ("map", "address", "extent", "stride", "scalar", "workers", "overlap", "log")
LOG_BYTES = 16 << 20
"""A launch's prints go to a log: an 8-byte count of the bytes claimed, and then the records."""


class Slot(NamedTuple):
    """One parameter of the entry. `workers` is the number of blocks in a persistent launch.

    `overlap` is 1 in a dependent launch, and 2 if that also lets the next kernel start early.
    """

    kind: str
    number: int = 0
    """Which tensor map, or which parameter of the IR."""
    axis: int = 0

    @property
    def size(self) -> int:
        """The bytes that a launch gives it. A narrow scalar is the low bits of its word."""
        return TENSOR_MAP_BYTES if self.kind == "map" else WORD_BYTES


class TensorMap(NamedTuple):
    """How TMA sees an array parameter. Axes and box sides come innermost first."""

    parameter: int
    axes: tuple[int, ...]
    box: tuple[int, ...]
    swizzle: int
    rounds: bool = False
    """Whether f32s are rounded to tf32 as they are loaded."""
    adds: bool = False
    """Whether TMA adds to it, and so has to know that it holds f32s."""


def tensor_map(kernel: Kernel, op: Op, rows: int = 0) -> TensorMap:
    access = Access.of(op)
    (buffer,) = (value.type for value in access.rest if isinstance(value.type, SharedType))
    others = [axis for axis in reversed(range(access.array.rank)) if axis not in access.axes]
    parameter, axes = kernel.body.arguments.index(access.array), (*access.axes[::-1], *others)
    if is_row(buffer):
        return TensorMap(parameter, axes, (buffer.shape[1], *[1] * len(others)), 0)
    sides = op.attributes.get("box", ())[::-1]
    if op.kind == "tma_store":
        sides = (rows or STORED_ROWS, *[1] * len(sides[1:]))
    elif not sides:
        most = op.attributes.get("part", (0, buffer.shape[0]))[1] // (
            2 if op.attributes.get("multicast") else 1
        )
        sides = (rows or 8 * max(n for n in divisors(most // 8) if 8 * n <= MAX_BOX_SIDE),)
    box = (buffer.swizzle // buffer.dtype.itemsize, *sides, *[1] * len(others))
    rounds = buffer.dtype is not access.array.dtype
    return TensorMap(parameter, axes, box, buffer.swizzle, rounds, "adds" in op.attributes)


def tensor_maps(kernel: Kernel) -> list[TensorMap]:
    maps = (
        tensor_map(kernel, op, rows)
        for op in kernel.find("tma_load", "tma_store")
        for rows in (0, *EDGE_BOX_ROWS * ("rows" in op.attributes))
    )
    return list(dict.fromkeys(maps))


def slots(kernel: Kernel) -> list[Slot]:
    """The entry's parameters, in order. The emitter declares these, and a launch fills them."""
    found = [Slot("map", number) for number in range(len(tensor_maps(kernel)))]
    for number, parameter in enumerate(kernel.body.arguments):
        if isinstance(parameter.type, ArrayType):
            found.append(Slot("address", number))
            for kind in ("extent", "stride"):
                found += [Slot(kind, number, axis) for axis in range(parameter.rank)]
        else:
            found.append(Slot("scalar", number))
    if kernel.attributes.get("grid") == "persistent":
        found[-1] = Slot("workers")  # Making it persistent gave the IR this last parameter.
    found += [Slot("overlap")] * bool(kernel.find("start_later"))
    return [*found, Slot("log")] if kernel.find("print") else found


def parameter_bytes(kernel: Kernel) -> int:
    """At most. Words are always kept for the last two kinds, so they never change the schedule."""
    return 2 * WORD_BYTES + sum(s.size for s in slots(kernel) if s.kind not in ("overlap", "log"))


def blocks_per_tile(kernel: Kernel) -> int:
    """How many hardware blocks act as one. In a persistent cluster, each has its own work."""
    is_persistent = kernel.attributes.get("grid") == "persistent"
    return 1 if is_persistent else int(kernel.attributes.get("cluster", 1))


def block_threads(kernel: Kernel) -> int:
    warps = kernel.attributes["warps"] // blocks_per_tile(kernel)
    return int(WARP * warps + WARPGROUP * bool(kernel.find("warp_specialise")))


def record_offsets(op: Op) -> list[int]:
    """A print's record holds the op's number, then each operand. The last offset is its end."""
    offsets = [8]
    for operand in op.operands:
        offsets.append(round_up(offsets[-1] + math.prod(operand.shape) * operand.dtype.itemsize, 8))
    return offsets


def entry_name(kernel: Kernel) -> str:
    """The kernel's own name, unless PTX or LLVM would reject or misread it."""
    name = re.sub(r"[^A-Za-z0-9_]", lambda match: f"_u{ord(match[0]):04x}", kernel.name)
    is_reserved = name in ("_", "WARP_SZ") or name.startswith("__") or not name[:1].isidentifier()
    return f"kernel{name}" if is_reserved else name
