"""What the real and the simulated GPU share: plans, parameters, host arrays and the print log."""

from __future__ import annotations

import abc
import functools
import math
import struct
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..codegen.launch_info import LaunchInfo
from ..codegen.program import Slot, TensorMap
from ..codegen.targets import Target
from ..errors import LaunchError
from ..ir.access_facts import VECTOR_BYTES
from .arguments import ArrayArgument
from .calls import Call
from .compiled import Compiled
from .mirrors import Memory, mirror_host_arrays
from .streams import is_capturing
from .strided import Strided

MAX_PLANS = 4096
MAX_TENSOR_MAPS = 256
_WORD = struct.Struct("<q")


class Plan(NamedTuple):
    """All that launches with the same sizes, strides and alignment have in common."""

    executable: Any
    info: LaunchInfo
    shape: tuple[int, ...]
    """The grid's three extents, the block's three, and the bytes of shared memory."""
    encoders: list[Callable[[int], bytes]]
    """Each gives one of the program's tensor maps, from its array's address."""

    def parameters(self, call: Call, log: int = 0) -> list[bytes]:
        """The entry's parameters: 128 bytes for a tensor map, and 8 for each of the others."""
        return [self._parameter(slot, call.arguments, log) for slot in self.info.slots]

    def _parameter(self, slot: Slot, arguments: list[Any], log: int) -> bytes:
        kind, number, axis = slot
        if kind == "map":
            array = arguments[self.info.tensor_maps[number].parameter]
            return self.encoders[number](array.view.address)
        if kind == "scalar":
            return bytes(arguments[number].tobytes().ljust(8, b"\0"))
        if kind in ("workers", "log"):
            return _WORD.pack(log if kind == "log" else self.shape[0])
        view = arguments[number].view
        if kind == "address":
            return _WORD.pack(view.address)
        return _WORD.pack((view.shape if kind == "extent" else view.strides)[axis])


class GpuBase(abc.ABC):
    target: Target

    @abc.abstractmethod
    def allocate(self, nbytes: int, name: str) -> Memory: ...

    @abc.abstractmethod
    def load(self, compiled: Compiled) -> Any: ...

    @abc.abstractmethod
    def resident_blocks(self, executable: Any, threads: int, shared_bytes: int) -> int: ...

    @abc.abstractmethod
    def encode_tensor_map(self, *description: Any) -> bytes: ...

    @abc.abstractmethod
    def start(
        self, plan: Plan, parameters: list[bytes], call: Call, memories: list[Memory]
    ) -> None: ...

    def launch(self, call: Call) -> None:
        call = call._replace(arguments=call.arguments.copy())
        mirrors = mirror_host_arrays(call.arguments, self.allocate)
        plan = self.plan(call)
        if plan is None:
            return
        memories, info = [mirror.memory for mirror in mirrors], plan.info
        if (mirrors or info.prints) and is_capturing(call.stream_used()):
            raise LaunchError("a launch in a graph cannot print, or use an array on the host")
        if info.prints:
            log = self.allocate(8 + _log_size(info), "the print log")
            log.write(0, np.zeros(1, np.int64))
            self.start(plan, plan.parameters(call, log.address), call, [*memories, log])
            _show_log(log, info)
        else:
            self.start(plan, plan.parameters(call), call, memories)
        for mirror in mirrors:
            mirror.copy_back()

    def plan(self, call: Call) -> Plan | None:
        """None for an empty grid."""
        variants, arguments = call.variants, call.arguments
        scalars = [arguments[place].tobytes() for place in variants.deciding_scalars]
        geometries = [a.geometry for a in arguments if isinstance(a, ArrayArgument)]
        key = (self, call.options, call.aliases, *geometries, *scalars)
        plan: Plan | None = variants.plans.get(key)
        if plan is None:
            if len(variants.plans) >= MAX_PLANS:
                variants.plans.clear()
            plan = variants.plans[key] = self.new_plan(call)
        return plan

    def compiled(self, call: Call, grid: Sequence[int]) -> Compiled:
        return call.compiled(grid, self.target)

    def new_plan(self, call: Call) -> Plan | None:
        if not math.prod(grid := call.grid()):
            return None
        compiled = self.compiled(call, grid)
        info, executable = compiled._launch_info, self.load(compiled)
        threads, shared_bytes = info.threads, info.shared_bytes
        blocks = info.blocks(grid, lambda: self.resident_blocks(executable, threads, shared_bytes))
        encoders = [
            self.encoder(each, call.arguments[each.parameter].view) for each in info.tensor_maps
        ]
        return Plan(executable, info, (*blocks, threads, 1, 1, shared_bytes), encoders)

    def encoder(self, tensor_map: TensorMap, view: Strided) -> Callable[[int], bytes]:
        size, axes = view.dtype.itemsize, tensor_map.axes
        extents = [view.shape[axis] for axis in axes]
        strides = [view.strides[axis] * size or VECTOR_BYTES for axis in axes[1:]]
        description = size, extents, strides, tensor_map.box, tensor_map.swizzle, tensor_map.rounds
        return functools.lru_cache(MAX_TENSOR_MAPS)(
            lambda address: self.encode_tensor_map(address, *description)
        )


def _log_size(info: LaunchInfo) -> int:
    """The last record may start just inside the log."""
    return info.log_bytes + max(each.size for each in info.prints)


def _show_log(log: Memory, info: LaunchInfo) -> None:
    claimed = np.zeros(1, np.int64)
    log.read(0, claimed)
    records = np.empty(min(int(claimed[0]), _log_size(info)), np.uint8)
    log.read(8, records)
    start = 0
    while start < min(len(records), info.log_bytes):
        record = info.prints[_WORD.unpack_from(records.data, start)[0]]
        print(record.show(records.data, start), end="")
        start += record.size
    if start < claimed[0]:
        limit = info.log_bytes >> 20
        print(
            f"tiledsl: a launch can print {limit} MB of values; the rest is lost", file=sys.stderr
        )
