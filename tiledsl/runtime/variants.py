"""The variants of one kernel: traced for dtypes, ranks and constants, then compiled for facts."""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Hashable, Sequence
from typing import Any

from ..codegen.emit import emit_llvm
from ..codegen.schedule import schedule
from ..codegen.targets import Options, Target
from ..codegen.toolchain import Assembly, assemble, to_ptx
from ..errors import CompileError, LaunchError
from ..frontend.tracing import Traced
from ..ir.core import Kernel
from ..ir.facts import Edges, Facts, Survey
from ..ir.interpreter import Preamble
from ..ir.spans import is_integral

MAX_BLOCKS = (1 << 31) - (1 << 16)
"""Block numbers are i32, and a persistent block counts one wave past the last."""


class Compiled:
    """One variant of a kernel, at every stage. The text of each is made when it is first read."""

    def __init__(
        self, source: str, generic: Kernel, scheduled: Kernel, target: Target, options: Options
    ) -> None:
        self.source = source
        """The kernel's Python text."""
        self._generic, self._scheduled = generic, scheduled
        self._target, self._options = target, options

    @property
    def name(self) -> str:
        return self._generic.name

    @property
    def target(self) -> str:
        return self._target.name

    @functools.cached_property
    def ir(self) -> str:
        """Tile IR: what the kernel means, for arrays of any size and strides."""
        return str(self._generic)

    @functools.cached_property
    def scheduled_ir(self) -> str:
        """The IR with layouts, shared memory, pipelines and barriers decided."""
        return str(self._scheduled)

    @functools.cached_property
    def llvm(self) -> str:
        """The LLVM module, before LLVM's own optimisations."""
        return emit_llvm(self._scheduled, self._target, self._options)

    @functools.cached_property
    def ptx(self) -> str:
        return to_ptx(self.llvm, self._target)

    @functools.cached_property
    def _assembly(self) -> Assembly:
        try:
            return assemble(self.ptx, self._target)
        except CompileError as error:
            suspects = (op.location for op in self._scheduled.find("inline_ptx"))
            raise CompileError(error.message, next(suspects, None)) from None

    @property
    def cubin(self) -> bytes:
        """The machine code, from ptxas."""
        return self._assembly.cubin

    def __repr__(self) -> str:
        return f"<tile.Compiled {self.name} for {self.target}>"


class Variants:
    """A traced kernel, and the code that its launches have needed so far.

    `arguments` always has a `Geometry` or a NumPy scalar for each parameter of the IR.
    """

    def __init__(self, source: str, traced: Traced) -> None:
        self.source, self.traced = source, traced
        self.preamble, self.survey = Preamble(traced.kernel), Survey(traced.kernel)
        self.deciding_scalars = [
            place
            for place, parameter in enumerate(traced.kernel.body.arguments)
            if parameter.is_scalar
            and (
                parameter in self.preamble.inputs
                or (parameter in self.survey.inputs and is_integral(parameter))
            )
        ]
        """The scalars that the grid, the checks or the facts depend on."""
        self.plans: dict[Hashable, Any] = {}
        """For devices: what they have worked out for launches with certain sizes."""
        self._trimmed: dict[Edges, Survey] = {}
        self._compiled: dict[tuple[Edges, Facts, Target, Options], Compiled] = {}
        self._lock = threading.Lock()

    def grid(self, arguments: Sequence[Any]) -> tuple[int, ...]:
        """Runs the kernel's checks on the host, and gives its grid."""
        grid = self.preamble.grid(arguments)
        if math.prod(grid) > MAX_BLOCKS:
            raise LaunchError(f"the grid {grid} has over {MAX_BLOCKS} blocks; use larger pieces")
        return grid

    def compiled(
        self,
        arguments: Sequence[Any],
        grid: Sequence[int],
        aliases: tuple[tuple[int, int], ...],
        target: Target,
        options: Options,
    ) -> Compiled:
        with self._lock:
            edges = self.survey.edges(arguments)
            if edges not in self._trimmed:
                self._trimmed[edges] = Survey(self.survey.trimmed(edges))
            survey = self._trimmed[edges]
            facts = survey.facts(arguments, grid, aliases)
            key = edges, facts, target, options
            if key not in self._compiled:
                scheduled = schedule(survey, facts, target, options)
                self._compiled[key] = Compiled(
                    self.source, self.traced.kernel, scheduled, target, options
                )
            return self._compiled[key]
