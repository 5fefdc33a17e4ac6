"""The variants of an exported kernel that has sums.

Each variant is of a scheme's main kernel. Its field `sums` has the scheme, that kernel's IR, and
the scheme's other kernels, each with IR and variants of its own.
"""

from __future__ import annotations

from typing import Any

from ..codegen.sums.planning import MAIN
from ..codegen.sums.scheme import Scheme
from ..runtime.compile.interface import Interface
from ..runtime.compile.sums import SummingVariants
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
    held_kind = "exported variant"

    def __init__(self, trace: SummingTrace, interface: Interface | None) -> None:
        super().__init__(trace.source, trace.traced(), interface)
        self.schemes = list(trace.schemes)
        for scheme, traces in trace.schemes.items():
            for name, each in traces.items():
                own = interface if name == MAIN else None
                self.derived[name, scheme] = ExportedVariants(each, own)
