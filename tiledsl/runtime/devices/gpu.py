"""What the real and the simulated GPU share: making plans, and the steps of a launch."""

from __future__ import annotations

import abc
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from ...codegen.access_facts import VECTOR_BYTES
from ...codegen.program import TensorMap
from ...codegen.sums.planning import Arrangement
from ...codegen.targets import Target
from ...errors import LaunchError
from ..arrays.strided import Strided
from ..compile.compiled import Compiled
from ..compile.sums import Request, SummingVariants
from ..launch.arguments import ArrayArgument
from ..launch.array_lists import ListArgument
from ..launch.calls import Call
from ..launch.plans import MAX_PLANS, Plan
from ..launch.sums import joined_plan
from ..queues.streams import is_capturing
from .mirrors import Memory, mirror_host_arrays
from .print_log import new_log, show_log

MAX_TENSOR_MAPS = 256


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

    @abc.abstractmethod
    def table(self, content: bytes) -> Memory:
        """Memory that holds `content` by the time that this returns, and is only ever read."""

    def with_tables(self, call: Call) -> Call:
        arguments = [
            a._replace(table=self.table(a.table_bytes())) if isinstance(a, ListArgument) else a
            for a in call.arguments
        ]
        return call._replace(arguments=arguments)

    def launch(self, call: Call) -> None:
        call.check_offsets()
        call = call._replace(arguments=call.arguments.copy())
        mirrors = mirror_host_arrays(call.arguments, self.allocate)
        plan = self.plan(call)
        if plan is None:
            return
        call = self.with_tables(call)
        memories, info = [mirror.memory for mirror in mirrors], plan.info
        if (mirrors or info.prints) and is_capturing(call.stream_used()):
            raise LaunchError("a launch in a graph cannot print, or use an array on the host")
        if info.prints:
            log = new_log(self.allocate, info)
            self.start(plan, plan.parameters(call, log.address), call, [*memories, log])
            show_log(log, info)
        else:
            self.start(plan, plan.parameters(call), call, memories)
        for mirror in mirrors:
            mirror.copy_back()

    def plan(self, call: Call) -> Plan | None:
        """None for an empty grid."""
        variants, arguments = call.variants, call.arguments
        scalars = [arguments[place].tobytes() for place in variants.deciding_scalars]
        geometries = [a.geometry for a in arguments if isinstance(a, ArrayArgument | ListArgument)]
        key = (self, call.options, call.aliases, *geometries, *scalars)
        plan: Plan | Arrangement | None = variants.plans.get(key)
        if plan is None:
            if len(variants.plans) >= MAX_PLANS:
                variants.plans.clear()
            plan = variants.plans[key] = self.new_plan(call)
        # The steps' plans may depend on more scalars than the key has, so each is looked up.
        return joined_plan(call, plan, self.plan) if isinstance(plan, Arrangement) else plan

    def compiled(self, call: Call, grid: Sequence[int]) -> Compiled:
        return call.compiled(grid, self.target)

    def new_plan(self, call: Call) -> Plan | Arrangement | None:
        variants, grid = call.variants, call.grid()
        if isinstance(variants, SummingVariants):
            request = Request(call.geometries, grid, call.aliases, self.target, call.options)
            return variants.arrange(request)
        if not math.prod(grid):
            return None
        compiled = self.compiled(call, grid)
        info, executable = compiled._launch_info, self.load(compiled)
        threads, shared_bytes = info.threads, info.shared_bytes
        blocks = info.blocks(grid, lambda: self.resident_blocks(executable, threads, shared_bytes))
        encoders = [
            self.encoder(each, call.arguments[each.parameter].view) for each in info.tensor_maps
        ]
        shape = *blocks, threads, 1, 1, shared_bytes
        return Plan(executable, info, shape, encoders, variants.deciding_scalars)

    def encoder(self, tensor_map: TensorMap, view: Strided) -> Callable[[int], bytes]:
        size, axes = view.dtype.itemsize, tensor_map.axes
        extents = [view.shape[axis] for axis in axes]
        strides = [view.strides[axis] * size or VECTOR_BYTES for axis in axes[1:]]
        element = "TFLOAT32" if tensor_map.rounds else "FLOAT32" if tensor_map.adds else None
        description = size, extents, strides, tensor_map.box, tensor_map.swizzle, element
        return functools.lru_cache(MAX_TENSOR_MAPS)(
            lambda address: self.encode_tensor_map(address, *description)
        )
