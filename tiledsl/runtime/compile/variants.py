"""The variants of one kernel: traced for dtypes, ranks and constants, then compiled for facts."""

from __future__ import annotations

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from ...codegen.access_facts import AccessFacts
from ...codegen.facts import Edges, FactAnalysis, Facts
from ...codegen.targets import Options, Target
from ...errors import CompileError, LaunchError
from ...frontend.tracing import Traced
from ...ir.analysis.ranges import is_integral
from ...ir.analysis.symbols import concrete
from ...ir.preamble import Preamble
from .. import settings
from . import assumptions, disk_cache, holdings
from .cached import CachedCompilation
from .compiled import Compiled
from .interface import Interface, show_call

MAX_BLOCKS = (1 << 31) - (1 << 16)
"""Block numbers are i32, and a persistent block counts one wave past the last."""


class Variants:
    """A traced kernel, and the code that its launches have needed so far.

    `arguments` always has a `Geometry` or a NumPy scalar for each parameter of the IR.
    """

    def __init__(self, source: str, traced: Traced, interface: Interface | None = None) -> None:
        self.source, self.traced = source, traced
        self.interface = interface and interface.snapshot()
        self.preamble, self.analysis = Preamble(traced.kernel), FactAnalysis(traced.kernel)
        self.deciding_scalars = [
            place
            for place, parameter in enumerate(traced.kernel.body.arguments)
            if parameter.is_scalar
            and (
                parameter in self.preamble.inputs
                or (parameter in self.analysis.inputs and is_integral(parameter))
            )
        ]
        """The scalars that the grid, the checks or the facts depend on."""
        self.choices: dict[Hashable, Any] = {}
        """For devices: what they have worked out for launches with certain sizes."""
        self._trimmed: dict[Edges, FactAnalysis] = {}
        self._compiled: dict[tuple[Edges, Facts, Target, Options], Compiled] = {}
        self._lock = threading.Lock()

    @functools.cached_property
    def identity(self) -> str:
        """The IR has every constant in it. Line information and asserts add its locations."""
        kernel = self.traced.kernel
        return disk_cache.digest(str(kernel), [op.location for op in kernel.body.walk()])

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
        is_off = not settings.is_on("TILEDSL_JIT")
        if is_off and (held := self.held_for(arguments, grid, aliases, target, options)):
            return held
        with self._lock:
            edges = self.analysis.edges(arguments)
            facts = self._analysis_for(edges).facts(arguments, grid, aliases)
            kernel, interface = self.traced.kernel, self.interface
            return self._variant(
                (edges, facts, target, options),
                lambda: show_call(kernel, interface, arguments, aliases, target, options),
                arguments,
            )

    def holdings_key(self, target: Target, options: Options) -> str:
        return disk_cache.digest("variants", self.identity, target, options)

    def held_for(
        self,
        arguments: Sequence[Any],
        grid: Sequence[int],
        aliases: tuple[tuple[int, int], ...],
        target: Target,
        options: Options,
    ) -> Compiled | None:
        """Of the variants that need no compiling and are right for a call, the best."""
        with self._lock:
            for edges, fields in holdings.read(self.holdings_key(target, options)):
                self._analysis_for(edges := tuple(edges))
                with contextlib.suppress(CompileError):  # It has left the cache.
                    key = edges, Facts.from_json(fields), target, options
                    self._variant(key, lambda: f"{self.traced.kernel.name} on {target.name}")
            held = [
                (assumptions.state(self.analysis, edges, self._trimmed[edges], facts), edges, each)
                for (edges, facts, *made_with), each in self._compiled.items()
                if made_with == [target, options] and each._compilation.is_held
            ]
        held.sort(key=lambda each: assumptions.strength(each[0]), reverse=True)
        held.sort(key=lambda each: not each[2]._compilation.has_machine_code)
        for assumed, edges, compiled in held:
            analyses = self.analysis, self._trimmed[edges]
            if not any(assumptions.breaches(assumed, *analyses, arguments, grid, aliases)):
                return compiled
        return None

    def for_any_call(self, target: Target, options: Options) -> Compiled:
        """The variant that assumes nothing, except that no array is passed twice."""
        with self._lock:
            edges = *range(len(self.analysis.overlaps)), *range(len(self.analysis.clips))
            accesses = (AccessFacts(),) * len(self._analysis_for(edges).accesses)
            key = edges, Facts(accesses, frozenset(), False, ()), target, options
            return self._variant(key, lambda: f"{self.traced.kernel.name} on {target.name}")

    def _analysis_for(self, edges: Edges) -> FactAnalysis:
        if edges not in self._trimmed:
            self._trimmed[edges] = FactAnalysis(self.analysis.trimmed(edges))
        return self._trimmed[edges]

    def _variant(
        self,
        key: tuple[Edges, Facts, Target, Options],
        made_for: Callable[[], str],
        example: Sequence[Any] | None = None,
    ) -> Compiled:
        if key not in self._compiled:
            compilation = CachedCompilation(
                self, key[0], self._trimmed[key[0]], *key[1:], made_for(), concrete(example)
            )
            self._compiled[key] = Compiled(compilation, self.interface)
        return self._compiled[key]
