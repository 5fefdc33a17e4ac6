"""A plan: the loaded code and the grid for some sizes, and how to fill its parameters."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ...codegen.launch_info import LaunchInfo
from ...codegen.program import Slot
from .calls import Call

MAX_PLANS = 4096
_WORD = struct.Struct("<q")


class Plan(NamedTuple):
    """All that launches with the same sizes, strides and alignment have in common."""

    executable: Any
    info: LaunchInfo
    shape: tuple[int, ...]
    """The grid's three extents, the block's three, and the bytes of shared memory."""
    encoders: list[Callable[[int], bytes]]
    """Each gives one of the program's tensor maps, from its array's address."""
    deciding: Sequence[int]
    """The places of the scalars whose values it was made for."""
    added: Sequence[Any] = ()
    """Arguments that come after the call's own, such as the parts of a workspace."""

    def parameters(self, call: Call, log: int = 0) -> list[bytes]:
        """The entry's parameters: 128 bytes for a tensor map, and 8 for each of the others."""
        arguments = [*call.arguments, *self.added]
        return [self._parameter(slot, arguments, log) for slot in self.info.slots]

    def _parameter(self, slot: Slot, arguments: list[Any], log: int) -> bytes:
        kind, number, axis = slot
        if kind == "map":
            array = arguments[self.info.tensor_maps[number].parameter]
            return self.encoders[number](array.view.address)
        if kind == "scalar":
            return bytes(arguments[number].tobytes().ljust(slot.size, b"\0"))
        if kind in ("workers", "log"):
            return _WORD.pack(log if kind == "log" else self.shape[0])
        view = arguments[number].view
        if kind == "address":
            return _WORD.pack(view.address)
        return _WORD.pack((view.shape if kind == "extent" else view.strides)[axis])
