"""The variants in an exported file, and which of them a call gets."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

from .. import ir
from ..codegen.facts import FactAnalysis
from ..codegen.launch_info import LaunchInfo
from ..codegen.targets import Options, Target
from ..errors import CompileError
from ..frontend.dependencies import Dependencies
from ..frontend.tracing import Traced
from ..runtime import settings
from ..runtime.compile import assumptions
from ..runtime.compile.compiled import Compiled
from ..runtime.compile.interface import Interface, show_call
from ..runtime.compile.variants import Variants
from ..runtime.devices.cuda import capability_of
from . import recalls

Members = dict[str, bytes]
"""The files in the zip."""


def _parse(text: str) -> ir.Kernel:
    kernel = ir.parse(text, "<exported IR>")
    for op in kernel.body.walk():
        op.location = None  # It is a place in text that the user never sees.
    return kernel


class ExportedTrace:
    def __init__(self, fields: dict[str, Any], members: Members) -> None:
        self.source, self.ir = fields["source"], members[fields["ir"]].decode()
        self.statics: list[int] = fields.get("statics", [])
        self.pieces_read = {name: set(outs) for name, outs in fields["pieces_read"].items()}
        self.variants = [_Variant(each, members) for each in fields["variants"]]

    def traced(self) -> Traced:
        return Traced(_parse(self.ir), Dependencies(), self.pieces_read)

    def open(self, interface: Interface | None) -> Variants:
        return ExportedVariants(self, interface)


class _Variant:
    def __init__(self, fields: dict[str, Any], members: Members) -> None:
        self.made_for, self.target = fields["made_for"], fields["target"]
        self.options, self.assumes = fields["options"], fields["assumes"]
        self.strength = assumptions.strength(self.assumes)
        self.launch_info = LaunchInfo.from_json(fields["program"])
        self.ir, self.ptx = members[fields["ir"]].decode(), members[fields["ptx"]].decode()
        self.cubin: bytes | None = fields["cubin"] and members[fields["cubin"]]
        self.fault = recalls.fault_in(self.ptx, fields.get("revision", 0))

    def runs_on(self, target: Target) -> bool:
        """A target that ends in a letter, as sm_90a does, has instructions that no other has."""
        is_older = capability_of(self.target) <= capability_of(target.name)
        is_known = self.target == target.name or (is_older and self.target[-1].isdecimal())
        return is_known and self.launch_info.shared_bytes <= target.shared_bytes

    def unmet_options(self, wanted: Options) -> list[str]:
        """An option that the caller has left alone takes whatever was exported."""
        return [
            f"{name}={self.options[name]}"
            for name in ("num_warps", "stages", "precise")
            if getattr(wanted, name) and getattr(wanted, name) != self.options[name]
        ]


class ExportedVariants(Variants):
    """Picks the best variant that fits a call. If none does, the trace's IR can be compiled."""

    def __init__(self, trace: ExportedTrace, interface: Interface | None) -> None:
        super().__init__(trace.source, trace.traced(), interface)
        self._stored = {variant: FactAnalysis(_parse(variant.ir)) for variant in trace.variants}
        self._loaded: dict[_Variant, Compiled] = {}

    def compiled(
        self,
        arguments: Sequence[Any],
        grid: Sequence[int],
        aliases: tuple[tuple[int, int], ...],
        target: Target,
        options: Options,
    ) -> Compiled:
        def rank(variant: _Variant) -> tuple[Any, ...]:
            is_as_asked = variant.options["precise"] == options.precise
            return capability_of(variant.target), is_as_asked, variant.strength

        refusals = ""
        for variant in sorted(self._stored, key=rank, reverse=True):
            needs = variant.unmet_options(options) if variant.runs_on(target) else ["another GPU"]
            needs += assumptions.breaches(
                variant.assumes, self.analysis, self._stored[variant], arguments, grid, aliases
            )
            if not needs and not variant.fault:
                return self._loaded.setdefault(variant, _Loaded(self, variant))
            if not needs and settings.is_on("TILEDSL_JIT"):
                return super().compiled(
                    arguments, grid, aliases, target, Options(**variant.options)
                )
            needs = needs or [
                f"compiling again, as its code is from a release that had {variant.fault}."
                " Export it with this release, or turn TILEDSL_JIT on"
            ]
            refusals += f"\n  {variant.made_for}\n    needs {'; '.join(dict.fromkeys(needs))}"
        if settings.is_on("TILEDSL_JIT"):
            return super().compiled(arguments, grid, aliases, target, options)
        if held := self.held_for(arguments, grid, aliases, target, options):
            return held
        call = show_call(self.traced.kernel, self.interface, arguments, aliases, target, options)
        raise CompileError(f"TILEDSL_JIT is off, and no exported variant fits {call}:{refusals}")


class _Loaded(Compiled):
    """It has the stages that were exported, and no way to make the others."""

    def __init__(self, variants: Variants, variant: _Variant) -> None:
        self.source, self._kernel, self._variant = variants.source, variants.traced.kernel, variant
        self._launch_info, self._made_for = variant.launch_info, variant.made_for

    @property
    def name(self) -> str:
        return self._kernel.name

    @property
    def ir(self) -> str:
        return str(self._kernel)

    @property
    def ptx(self) -> str:
        return self._variant.ptx

    @property
    def target(self) -> str:
        return str(self._variant.target)

    @property
    def cubin(self) -> bytes:
        return self._variant.cubin or self._lacks("cubin, since there was no ptxas")

    def _image(self, is_native: bool) -> bytes:
        if is_native and self._variant.cubin:
            return self._variant.cubin
        return super()._image(is_native=False)

    @property
    def _compilation(self) -> NoReturn:  # type: ignore[override]
        self._lacks("scheduled IR or LLVM; compile the Python kernel to see them")

    def explain(self) -> NoReturn:
        self._lacks("report; compile the Python kernel to see one")

    def _repr_html_(self) -> Any:
        """Jupyter then shows the `repr`."""

    def _lacks(self, what: str) -> NoReturn:
        raise CompileError(f"the exported variant of `{self.name}` has no {what}")
