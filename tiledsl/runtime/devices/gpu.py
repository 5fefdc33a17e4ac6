"""What the real and the simulated GPU share: choosing a call's code, and the steps of a launch."""

from __future__ import annotations

import abc
import math
from collections.abc import Sequence
from typing import Any

from ...codegen.sums.planning import Arrangement
from ...codegen.targets import Target
from ...errors import LaunchError
from ..compile.compiled import Compiled
from ..compile.sums import Request, SummingVariants
from ..launch.arguments import ArrayArgument
from ..launch.array_lists import ListArgument
from ..launch.calls import Call
from ..launch.launches import Step, Work, work_of
from ..launch.sums import calls_in
from ..queues.streams import is_capturing
from .mirrors import Memory, mirror_host_arrays
from .print_log import new_log, show_log

MOST_CHOICES = 1024


class GpuBase(abc.ABC):
    target: Target

    @abc.abstractmethod
    def allocate(self, nbytes: int, name: str) -> Memory: ...

    @abc.abstractmethod
    def load(self, compiled: Compiled) -> Any: ...

    @abc.abstractmethod
    def resident_blocks(self, executable: Any, threads: int, shared_bytes: int) -> int: ...

    @abc.abstractmethod
    def start(self, work: Work, call: Call, memories: list[Memory]) -> None: ...

    @abc.abstractmethod
    def table(self, content: bytes) -> Memory:
        """Memory that holds `content` by the time that this returns, and is only ever read."""

    def adapted(self, call: Call) -> Call:
        """With the options that this device compiles it with."""
        return call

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
        call = self.with_tables(call)
        steps, workspace_bytes = self.prepare(call)
        if not steps:
            return
        memories = [mirror.memory for mirror in mirrors]
        printing = next((step.info for step in steps if step.info.prints), None)
        if (mirrors or printing) and is_capturing(call.stream_used()):
            raise LaunchError("a launch in a graph cannot print, or use an array on the host")
        if printing:
            log = new_log(self.allocate, printing)
            self.start(work_of(steps, workspace_bytes, log.address), call, [*memories, log])
            show_log(log, printing)
        else:
            self.start(work_of(steps, workspace_bytes), call, memories)
        for mirror in mirrors:
            mirror.copy_back()

    def prepare(self, call: Call) -> tuple[list[Step], int]:
        """The kernels to launch, and the bytes of their workspace."""
        call = self.adapted(call)
        if isinstance(choice := self._recalled(call), Arrangement):
            steps = [step for each in calls_in(call, choice) for step in self.prepare(each)[0]]
            return steps, choice.nbytes
        return [Step(call, *choice)] if choice else [], 0

    def _recalled(self, call: Call) -> Any:
        """For calls that have no plan, such as those with JAX's arrays, or in a graph."""
        arguments, choices = call.arguments, call.variants.choices
        geometries = [a.geometry for a in arguments if isinstance(a, ArrayArgument | ListArgument)]
        key: Any
        try:
            scalars = [arguments[place].tobytes() for place in call.variants.deciding_scalars]
            choice = choices.get(key := (self, call.options, call.aliases, *geometries, *scalars))
        except (AttributeError, TypeError):  # There are symbols, which have to leave their guards.
            key = choice = None
        if choice is None:
            choice = self._choose(call)
            if len(choices) >= MOST_CHOICES:
                choices.clear()
            if key is not None:
                choices[key] = choice
        return choice

    def compiled(self, call: Call, grid: Sequence[int]) -> Compiled:
        return call.compiled(grid, self.target)

    def _choose(self, call: Call) -> Any:
        variants, grid = call.variants, call.grid()
        if isinstance(variants, SummingVariants):
            request = Request(call.geometries, grid, call.aliases, self.target, call.options)
            return variants.arrange(request)
        if not math.prod(grid):
            return ()
        compiled = self.compiled(call, grid)
        info, executable = compiled._launch_info, self.load(compiled)
        resident = self.resident_blocks(executable, info.threads, info.shared_bytes)
        blocks = info.blocks(grid, lambda: resident)
        return executable, info, blocks, info.overlap(blocks, resident)
