"""The variants of a kernel that has sums, whose launch is that of several ordinary kernels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ...codegen.access_facts import Geometry
from ...codegen.sums import report
from ...codegen.sums.planning import MAIN, Arrangement, Part, Step, SumPlanner
from ...codegen.sums.scheme import Scheme
from ...codegen.targets import Options, Target
from ...errors import CompileError
from ...frontend.dependencies import Dependencies
from ...frontend.tracing import Traced
from ...ir.core import Kernel
from ...ir.ops.sums import sums_of
from .. import settings
from ..arrays.strided import Strided
from . import disk_cache, holdings
from .compiled import Compiled
from .interface import Interface, show_call
from .variants import Variants

Aliases = tuple[tuple[int, int], ...]


class Request(NamedTuple):
    """What code is compiled for, as `Variants.compiled` takes it."""

    arguments: Sequence[Any]
    grid: Sequence[int]
    aliases: Aliases
    target: Target
    options: Options


def variants_of(source: str, traced: Traced, interface: Interface | None = None) -> Variants:
    return (SummingVariants if sums_of(traced.kernel) else Variants)(source, traced, interface)


def view_of(part: Part) -> Strided:
    """Its address counts from the start of the workspace."""
    return Strided.dense(part.offset, part.dtype, part.shape)


def settings_of(step: Step, aliases: Aliases, options: Options) -> tuple[Aliases, Options]:
    return (aliases, options) if step.kernel == MAIN else ((), _of_others(options))


def _of_others(options: Options) -> Options:
    """The caller's options are for its own kernel, and not for those that clear and merge."""
    return Options(line_info=options.line_info)


class SummingVariants(Variants):
    held_kind = "compiled code"

    def __init__(self, source: str, traced: Traced, interface: Interface | None = None) -> None:
        super().__init__(source, traced, interface)
        self.planner = SumPlanner(traced.kernel)
        self.derived: dict[tuple[str, Scheme], Variants] = {}
        self.schemes: list[Scheme] = []
        """Those that may have code."""
        self._by_text: dict[str, Variants] = {}

    def arrange(self, request: Request) -> Arrangement:
        """The best, if its kernels can be compiled; and otherwise any whose kernels are held."""
        grid = tuple(request.grid)
        scheme = self.planner.choose(request.arguments, grid, request.options.ordered)
        best = self.planner.arrange(scheme, request.arguments, grid)
        assert best is not None
        if not settings.is_on("TILEDSL_JIT"):
            return self._held_instead(best, request)
        if scheme not in self.schemes:
            self.schemes.append(scheme)
            holdings.add(self._schemes_key, scheme.to_json())
        return best

    @property
    def _schemes_key(self) -> str:
        return disk_cache.digest("schemes", self.identity)

    def _held_instead(self, best: Arrangement, request: Request) -> Arrangement:
        cached, refusals = map(Scheme.from_json, holdings.read(self._schemes_key)), ""
        for scheme in dict.fromkeys([best.scheme, *self.schemes, *cached]):
            arrangement = self.planner.arrange(scheme, request.arguments, best.grid)
            if request.options.ordered and self.planner.gives_up_order(scheme):
                refusals += "\n  one needs the option ordered=False"
            elif arrangement is None:
                refusals += "\n  one needs a launch with fewer blocks that add to one place"
            else:
                try:
                    for step in arrangement.steps:
                        if step.kernel != MAIN or all(best.grid):
                            self.compile_step(step, scheme, request)
                except CompileError as error:
                    refusals += "".join(error.message.partition("\n")[1:])
                else:
                    return arrangement
        arguments, _, aliases, target, options = request
        call = show_call(self.traced.kernel, self.interface, arguments, aliases, target, options)
        raise CompileError(
            f"TILEDSL_JIT is off, and no {self.held_kind} fits {call}{refusals and ':'}{refusals}"
        )

    def named(self, name: str, scheme: Scheme) -> Variants:
        """Those of one of a scheme's kernels. Schemes share the kernels that they agree on."""
        if (name, scheme) not in self.derived:
            kernel = self.planner.kernel_named(name, scheme)
            traced = Traced(kernel, Dependencies(), {})
            variants = Variants(self.source, traced, self.interface if name == MAIN else None)
            self.derived[name, scheme] = self._by_text.setdefault(str(kernel), variants)
        return self.derived[name, scheme]

    def compile_step(self, step: Step, scheme: Scheme, request: Request) -> Compiled:
        def geometry(each: Any) -> Any:
            if isinstance(each, Part):
                return Geometry(each.shape, view_of(each).strides, 0, is_workspace=True)
            return request.arguments[each] if type(each) is int else each

        variants, arguments = self.named(step.kernel, scheme), list(map(geometry, step.arguments))
        aliases, options = settings_of(step, request.aliases, request.options)
        grid = variants.grid(arguments)
        return variants.compiled(arguments, grid, aliases, request.target, options)

    def compiled(
        self,
        arguments: Sequence[Any],
        grid: Sequence[int],
        aliases: Aliases,
        target: Target,
        options: Options,
    ) -> Compiled:
        request = Request(arguments, grid, aliases, target, options)
        arrangement = self.arrange(request)
        steps = {
            s.kernel: self.compile_step(s, arrangement.scheme, request) for s in arrangement.steps
        }
        return CompiledSums(self, arrangement, steps)


class CompiledSums(Compiled):
    """Its IR has the sums. Its later stages are those of the kernel that fills their copies."""

    def __init__(
        self, variants: SummingVariants, arrangement: Arrangement, steps: dict[str, Compiled]
    ) -> None:
        self._variants, self._arrangement, self._steps = variants, arrangement, steps
        self._main, self._interface = steps[MAIN], variants.interface
        self.source = variants.source
        self._launch_info, self._made_for = self._main._launch_info, self._main._made_for

    @property
    def _compilation(self) -> Any:  # type: ignore[override]
        return self._main._compilation

    @property
    def name(self) -> str:
        return self._main.name

    @property
    def target(self) -> str:
        return self._main.target

    @property
    def ir(self) -> str:
        return str(self._traced)

    @property
    def _traced(self) -> Kernel:
        return self._variants.traced.kernel

    @property
    def ptx(self) -> str:
        """Reading this, or the cubin, leaves that of every step in the disk cache."""
        return {name: step.ptx for name, step in self._steps.items()}[MAIN]

    @property
    def cubin(self) -> bytes:
        return {name: step.cubin for name, step in self._steps.items()}[MAIN]

    def explain(self) -> str:
        from ...inspection import explain

        launch = self._variants.planner, self._arrangement
        return explain(self._compilation, report.describe(*launch), report.remarks(*launch))

    def _repr_html_(self) -> str:
        return self._main._repr_html_()

    def _others(self) -> dict[str, list[Compiled]]:
        """The scheme's other kernels: as this launch has them, and for launches of any size."""
        variants, scheme, main = self._variants, self._arrangement.scheme, self._compilation
        others, options = {}, _of_others(main.options)
        for name in variants.planner.other_kernels(scheme):
            general = variants.named(name, scheme).for_any_call(main.target, options)
            others[name] = [self._steps[name], general] if name in self._steps else [general]
        return others
