"""The variants of an exported kernel that has sums, and which scheme a call gets.

Each variant is of a scheme's main kernel. Its field `sums` has the scheme, that kernel's IR, and
the scheme's other kernels, each with IR and variants of its own.
"""

from __future__ import annotations

from typing import Any

from ..codegen.sums.planning import MAIN, Arrangement
from ..codegen.sums.scheme import Scheme
from ..errors import CompileError
from ..runtime import settings
from ..runtime.compile.interface import Interface, show_call
from ..runtime.compile.sums import Request, SummingVariants
from ..runtime.compile.variants import Variants
from .stored import ExportedTrace, ExportedVariants, Members


class SummingTrace(ExportedTrace):
    def __init__(self, fields: dict[str, Any], members: Members) -> None:
        super().__init__(fields | {"variants": []}, members)
        schemes: dict[Scheme, dict[str, dict[str, Any]]] = {}
        for variant in fields["variants"]:
            sums = variant["sums"]
            known = schemes.setdefault(Scheme.from_json(sums["scheme"]), {})
            kernels = {MAIN: {"ir": sums["ir"], "variants": [variant]}} | sums["others"]
            for name, kernel in kernels.items():
                trace = known.setdefault(name, fields | {"ir": kernel["ir"], "variants": []})
                trace["variants"] += [v for v in kernel["variants"] if v not in trace["variants"]]
        self.schemes = {
            scheme: {name: ExportedTrace(each, members) for name, each in traces.items()}
            for scheme, traces in schemes.items()
        }

    def open(self, interface: Interface | None) -> Variants:
        return _ExportedSums(self, interface)


class _ExportedSums(SummingVariants):
    def __init__(self, trace: SummingTrace, interface: Interface | None) -> None:
        super().__init__(trace.source, trace.traced(), interface)
        self._schemes = list(trace.schemes)
        for scheme, traces in trace.schemes.items():
            for name, each in traces.items():
                own = interface if name == MAIN else None
                self.derived[name, scheme] = ExportedVariants(each, own)

    def arrange(self, request: Request) -> Arrangement:
        """The best, if its kernels can be compiled; and otherwise any whose stored kernels fit."""
        best, refusals = super().arrange(request), ""
        if settings.is_on("TILEDSL_JIT"):
            return best
        for scheme in sorted(self._schemes, key=lambda scheme: scheme != best.scheme):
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
                    refusals += "\n" + error.message.partition("\n")[2]
                else:
                    return arrangement
        arguments, _, aliases, target, options = request
        call = show_call(self.traced.kernel, self.interface, arguments, aliases, target, options)
        raise CompileError(f"TILEDSL_JIT is off, and no exported variant fits {call}:{refusals}")
