"""`tile.precompile`: compiles what some calls would launch, by rehearsing them."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ..codegen.targets import Target, find_target
from ..errors import LaunchError, TileError
from ..ir.dtypes import DType
from ..ir.types import Shape
from ..runtime import devices, settings
from ..runtime.arrays import Array, Ragged, Spec
from ..runtime.arrays.memory import StandIn
from ..runtime.arrays.strided import Strided
from ..runtime.compile.compiled import Compiled
from ..runtime.compile.sums import CompiledSums, SummingVariants
from ..runtime.devices.gpu import GpuBase
from ..runtime.launch.calls import Call
from ..runtime.notices import with_progress
from ..runtime.programs import machine
from ..runtime.queues import commands
from ..runtime.queues.streams import current_context


class _Rehearsal:
    def __init__(self, target: Target | None) -> None:
        self.target = target
        self.variants: dict[object, Compiled] = {}
        self._addresses = map(StandIn.address, itertools.count())

    def empty(self, shape: Shape, dtype: DType) -> Array:
        return Array(StandIn(current_context()), Strided.dense(next(self._addresses), dtype, shape))

    def launch(self, call: Call) -> None:
        if not all(grid := call.grid()) and not isinstance(call.variants, SummingVariants):
            return
        if self.target:
            compiled = call.compiled(grid, self.target)
        elif isinstance(device := devices.device_for(call.arrays, call.stream), GpuBase):
            compiled = device.compiled(device.adapted(call), grid)
        else:
            compiled = call.compiled(grid, device.target)
        parts = tuple(compiled._steps.values()) if isinstance(compiled, CompiledSums) else compiled
        self.variants.setdefault(parts, compiled)

    def with_stand_ins(self, value: Any, offsets: dict[int, Any]) -> Any:
        """A spec is another array each time that it is met, unless partitions share it."""
        if isinstance(value, Spec):
            return self.empty(*value)
        if isinstance(value, Ragged):
            shared = offsets.setdefault(id(value.offsets), self.with_stand_ins(value.offsets, {}))
            return Ragged(self.with_stand_ins(value.array, offsets), value.piece, shared)
        if type(value) is dict:
            return {name: self.with_stand_ins(item, offsets) for name, item in value.items()}
        if not isinstance(value, tuple | list):
            return value
        items = [self.with_stand_ins(item, offsets) for item in value]
        if all(new is old for new, old in zip(items, value)):
            return value
        return items if isinstance(value, list) else tuple.__new__(type(value), items)


def precompile(
    function: Callable[..., Any], calls: Iterable[Sequence[Any]], *, target: str | None = None
) -> list[Compiled]:
    """Compile all that `function(*arguments)` would launch, for each tuple in `calls`.

    `function` is a kernel or any host function, and `tile.spec`s may stand for its arrays. No
    kernel runs, and no GPU is needed. The result has each variant once.
    """
    from concurrent.futures import ThreadPoolExecutor

    if not callable(function):
        raise LaunchError(f"precompile takes a kernel or a host function, not {function!r}")
    listed = list(calls) if isinstance(calls, Iterable) else [calls]
    for each in listed:
        if type(each) not in (tuple, list):
            raise LaunchError(f"each of `calls` is a tuple of arguments, not {each!r}")
    rehearsal = _Rehearsal(None if target is None else find_target(target))
    name = getattr(function, "name", None) or getattr(function, "__name__", "a function")
    # ptxas and LLVM, which take most of the time, run outside Python's lock.
    pool, jobs = ThreadPoolExecutor(os.cpu_count()), list[Any]()
    try:
        for number, arguments in enumerate(with_progress(listed, f"rehearsing {name}", "call")):
            try:
                with commands.scoped(rehearsal=rehearsal, recording=[]):
                    function(*rehearsal.with_stand_ins(arguments, {}))
            except TileError as error:
                error.add_note(f"in calls[{number}]")
                raise
            jobs += (
                pool.submit(each._finish) for each in list(rehearsal.variants.values())[len(jobs) :]
            )
        machine.image(may_compile=settings.is_on("TILEDSL_JIT"))
        for job in with_progress(jobs, f"compiling {name}", "variant"):
            job.result()
    finally:
        pool.shutdown(cancel_futures=True)
    return list(rehearsal.variants.values())
