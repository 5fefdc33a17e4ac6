"""What the real and the simulated GPU share: plans, parameters, host arrays and the print log."""

from __future__ import annotations

import abc
import math
import struct
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..codegen import program
from ..codegen.program import TensorMap
from ..codegen.targets import Target
from ..ir.access_facts import VECTOR_BYTES
from ..ir.core import Op
from ..ir.formatting import format_print
from .arguments import ArrayArgument
from .calls import Call
from .mirrors import Memory, mirror_host_arrays
from .strided import Strided
from .variants import Compiled

MAX_PLANS = 1024
MAX_TENSOR_MAPS = 64
_WORD = struct.Struct("<Q")


@dataclass
class Plan:
    """All that launches with the same sizes, strides and alignment have in common."""

    executable: Any
    shape: tuple[int, ...]
    """The grid's three extents, the block's three, and the bytes of shared memory."""
    tensor_maps: list[TensorMap]
    sizes: list[list[bytes]]
    """For each argument: the extents and strides that follow its address."""
    workers: list[bytes]
    prints: list[Op]
    encoded: dict[tuple[TensorMap, int], bytes] = field(default_factory=dict)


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

    def launch(self, call: Call) -> tuple[GpuBase, Plan, list[bytes]] | None:
        mirrors = mirror_host_arrays(call.arguments, self.allocate)
        plan = self.plan(call)
        if plan is None:
            return None
        parameters, memories = self.parameters(plan, call), [m.memory for m in mirrors]
        if plan.prints:
            # The last record may start just inside the log.
            slack = max(program.record_offsets(op)[-1] for op in plan.prints)
            memories.append(log := self.allocate(8 + program.LOG_BYTES + slack, "the print log"))
            log.write(0, np.zeros(1, np.int64))
            parameters.append(_WORD.pack(log.address))
        self.start(plan, parameters, call, memories)
        if plan.prints:
            _show_log(log, plan.prints, slack)
        for mirror in mirrors:
            mirror.copy_back()
        return None if memories else (self, plan, parameters)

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

    def new_plan(self, call: Call) -> Plan | None:
        if not math.prod(grid := call.grid()):
            return None
        compiled = call.compiled(grid, self.target)
        kernel, executable = compiled._scheduled, self.load(compiled)
        threads, shared_bytes = program.block_threads(kernel), kernel.attributes["shared_bytes"]
        blocks, workers = program.hardware_grid(kernel, grid), []
        if kernel.attributes.get("grid") == "persistent":
            blocks = min(blocks[0], self.resident_blocks(executable, threads, shared_bytes)), 1, 1
            workers.append(_WORD.pack(blocks[0]))
        sizes = [
            [struct.pack("<q", size) for size in a.view.shape + a.view.strides]
            if isinstance(a, ArrayArgument)
            else []
            for a in call.arguments
        ]
        maps, prints = program.tensor_maps(kernel), kernel.find("print")
        shape = *blocks, threads, 1, 1, shared_bytes
        return Plan(executable, shape, maps, sizes, workers, prints)

    def parameters(self, plan: Plan, call: Call) -> list[bytes]:
        """The entry's parameters: 128 bytes for a tensor map, and 8 for each of the others."""
        parameters = [
            self.tensor_map(plan, m, call.arguments[m.parameter].view) for m in plan.tensor_maps
        ]
        for argument, sizes in zip(call.arguments, plan.sizes):
            if isinstance(argument, ArrayArgument):
                parameters.append(_WORD.pack(argument.view.address))
                parameters += sizes
            else:
                parameters.append(argument.tobytes().ljust(8, b"\0"))
        return parameters + plan.workers

    def tensor_map(self, plan: Plan, tensor_map: TensorMap, view: Strided) -> bytes:
        encoded = plan.encoded.get((tensor_map, view.address))
        if encoded is None:
            if len(plan.encoded) >= MAX_TENSOR_MAPS:
                plan.encoded.clear()
            size, axes = view.dtype.itemsize, tensor_map.axes
            extents = [view.shape[axis] for axis in axes]
            strides = [view.strides[axis] * size or VECTOR_BYTES for axis in axes[1:]]
            encoded = plan.encoded[tensor_map, view.address] = self.encode_tensor_map(
                view.address, size, extents, strides, tensor_map.box, tensor_map.swizzle
            )
        return encoded


def _show_log(log: Memory, prints: Sequence[Op], slack: int) -> None:
    claimed = np.zeros(1, np.int64)
    log.read(0, claimed)
    records = np.empty(min(int(claimed[0]), program.LOG_BYTES + slack), np.uint8)
    log.read(8, records)
    start = 0
    while start < min(len(records), program.LOG_BYTES):
        op = prints[_WORD.unpack_from(records.data, start)[0]]
        offsets = program.record_offsets(op)
        values = [
            np.ndarray(operand.shape, operand.dtype.numpy, records.data, start + offset)
            for operand, offset in zip(op.operands, offsets)
        ]
        print(format_print(op, values), end="")
        start += offsets[-1]
    if start < claimed[0]:
        limit = program.LOG_BYTES >> 20
        print(
            f"tiledsl: a launch can print {limit} MB of values; the rest is lost", file=sys.stderr
        )
