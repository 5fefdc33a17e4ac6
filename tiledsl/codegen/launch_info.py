"""How to launch one variant, as plain data that the cache and exported files can hold."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..ir.analysis.symbols import maximum, minimum
from ..ir.core import Kernel, Op
from ..ir.dtypes import DTYPES
from ..ir.formatting import format_print
from . import program
from .layouts import ceil_div, round_up
from .program import SLOT_KINDS, Slot, TensorMap

GRIDS = ("axes", "flat", "persistent")
_DEPENDENT_WAVES = 4


class Print(NamedTuple):
    """A record in the log holds the number of its print, and then the operands."""

    text: tuple[str, ...]
    formats: tuple[str, ...]
    operands: tuple[tuple[int, str, tuple[int, ...]], ...]
    """The offset, dtype and shape of each."""
    size: int

    def show(self, log: Any, start: int) -> str:
        values = [
            np.ndarray(shape, DTYPES[dtype].numpy, log, start + offset)
            for offset, dtype, shape in self.operands
        ]
        op = Op("print", attributes={"text": self.text, "formats": self.formats})
        return format_print(op, values)


class LaunchInfo(NamedTuple):
    """Exported files hold these fields, so each keeps its meaning, and a new one has a default."""

    entry: str
    threads: int
    shared_bytes: int
    grid: str
    """`axes`: the last three, reversed. `flat`: all on x. `persistent`: blocks loop over them."""
    cluster: int
    """Persistent blocks come in whole clusters. Otherwise a cluster stands for one block."""
    slots: tuple[Slot, ...]
    tensor_maps: tuple[TensorMap, ...]
    prints: tuple[Print, ...]
    log_bytes: int
    """No record starts past this."""
    is_piecewise: bool = False
    """Whether its tiles overflow the GPU, and so go slowly, a piece at a time."""
    tapers: bool = False
    """Whether persistent blocks come in rounds, along y. Each takes half of the waves left."""
    waits: bool = False
    """Whether it can wait for the stream's earlier kernels itself, and so may start under them."""

    def blocks(self, grid: Sequence[int], resident: Callable[[], int]) -> tuple[int, int, int]:
        """The hardware's grid. `resident` gives the number of blocks that can run at once."""
        x, y, z = (*(grid[::-1] if self.grid == "axes" else [math.prod(grid)]), 1, 1, 1)[:3]
        if self.grid == "persistent":
            workers = min(round_up(x, self.cluster), resident() // self.cluster * self.cluster)
            return workers, ceil_div(x, workers).bit_length() if self.tapers and x else 1, 1
        return x * self.cluster, y, z

    def overlap(self, blocks: Sequence[int], resident: int) -> int:
        """The value of that slot.

        A launch of many waves gains little, and each block's wait costs it. After one that fills
        over half of the GPU, an early kernel would crowd onto the few free multiprocessors.
        """
        if not self.waits:
            return 0
        limits = _DEPENDENT_WAVES * resident, resident // 2
        return sum(minimum(maximum(most + 1 - math.prod(blocks), 0), 1) for most in limits)

    @staticmethod
    def of(kernel: Kernel) -> LaunchInfo:
        """Describes a scheduled kernel."""
        grid, maps = kernel.attributes.get("grid", "axes"), program.tensor_maps(kernel)
        prints = tuple(map(_describe_print, kernel.find("print")))
        return LaunchInfo(
            program.entry_name(kernel),
            program.block_threads(kernel),
            kernel.attributes["shared_bytes"],
            grid,
            kernel.attributes.get("cluster", 1),
            tuple(program.slots(kernel)),
            tuple(maps),
            prints,
            program.LOG_BYTES,
            "piecewise" in kernel.attributes,
            "tapers" in kernel.attributes,
            bool(kernel.find("wait_for_earlier")),
        )

    def to_json(self) -> dict[str, Any]:
        """Defaults are left out, so that only a file that needs a new field is bound to it."""
        defaults = self._field_defaults
        return {k: v for k, v in self._asdict().items() if v != defaults.get(k, ...)} | {
            "tensor_maps": [each._asdict() for each in self.tensor_maps],
            "prints": [each._asdict() for each in self.prints],
        }

    @staticmethod
    def from_json(fields: dict[str, Any]) -> LaunchInfo:
        plain = LaunchInfo(**frozen(fields))
        info = plain._replace(
            slots=tuple(Slot(*slot) for slot in plain.slots),
            tensor_maps=tuple(TensorMap(**frozen(each)) for each in fields["tensor_maps"]),
            prints=tuple(Print(**frozen(each)) for each in fields["prints"]),
        )
        if info.grid not in GRIDS or any(slot.kind not in SLOT_KINDS for slot in info.slots):
            raise ValueError("it has an unknown kind of grid or parameter")
        return info


def frozen(value: Any) -> Any:
    """JSON's data, with tuples for its lists."""
    if isinstance(value, dict):
        return {name: frozen(item) for name, item in value.items()}
    return tuple(map(frozen, value)) if isinstance(value, list) else value


def _describe_print(op: Op) -> Print:
    *offsets, size = program.record_offsets(op)
    operands = tuple((at, value.dtype.name, value.shape) for at, value in zip(offsets, op.operands))
    return Print(op["text"], op["formats"], operands, size)
