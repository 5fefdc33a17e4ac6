"""A compilation that uses the disk cache, and obeys `TILEDSL_JIT` and `TILEDSL_DUMP`."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ...codegen import toolchain
from ...codegen.driver import Compilation, Scheduling, stage
from ...codegen.facts import Edges, FactAnalysis, Facts
from ...codegen.launch_info import LaunchInfo
from ...codegen.program import entry_name
from ...codegen.targets import Options, Target
from ...codegen.toolchain import Assembly
from ...errors import CompileError
from .. import settings
from . import disk_cache, holdings
from .dump import Dump

if TYPE_CHECKING:
    from .variants import Variants


def check_jit(missing: str, made_for: str) -> None:
    if not settings.is_on("TILEDSL_JIT"):
        raise CompileError(f"TILEDSL_JIT is off, and there is no {missing} for {made_for}")


class CachedCompilation(Compilation):
    """`analysis` is of the kernel trimmed for `edges`, and `made_for` describes a call.

    `example` has that call's arguments, unless the code is for any call.
    """

    def __init__(
        self,
        variants: Variants,
        edges: Edges,
        analysis: FactAnalysis,
        facts: Facts,
        target: Target,
        options: Options,
        made_for: str,
        example: Sequence[Any] | None = None,
    ) -> None:
        kernel = variants.traced.kernel
        assumed = [sorted(fact) if isinstance(fact, frozenset) else fact for fact in facts]
        self._variants, self.edges, self.made_for = variants, edges, made_for
        self._example = example
        self._key = disk_cache.digest(
            variants.identity, edges, assumed, target, options, toolchain.ptx_makers()
        )
        dump = Dump.requested(f"{entry_name(kernel)[:80]}-{target.name}-{self._key:.12}")
        observer = dump.write if dump else None
        super().__init__(variants.source, kernel, analysis, facts, target, options, observer)
        if entry := self._recall(self._key):
            fields = json.loads(entry)
            vars(self).update(launch_info=LaunchInfo.from_json(fields["launch"]), ptx=fields["ptx"])
            self._note_held()

    @property
    def is_held(self) -> bool:
        return "ptx" in vars(self)

    @property
    def has_machine_code(self) -> bool:
        """For a process that may not compile."""
        try:
            return bool(self.assembly)
        except CompileError:
            return False

    def _note_held(self) -> None:
        holdings.add(
            self._variants.holdings_key(self.target, self.options), [self.edges, self.facts]
        )

    def coarse(self) -> CachedCompilation:
        """Code for calls that differ from this one's in the finer facts. It may be this."""
        if self._example is None:
            return self
        facts = self.analysis.coarse(self.facts, self._example)
        if facts == self.facts:
            return self
        given = self.analysis, facts, self.target, self.options, self.made_for
        return CachedCompilation(self._variants, self.edges, *given)

    @stage
    def scheduling(self) -> Scheduling:
        check_jit("compiled code", self.made_for)
        self._report("source.py", f"# {self.made_for}\n{self.source}")
        return super().scheduling

    @stage
    def ptx(self) -> str:
        check_jit("PTX", self.made_for)
        ptx = super().ptx
        entry = {"launch": self.launch_info.to_json(), "ptx": ptx}
        disk_cache.write(self._key, json.dumps(entry).encode())
        self._note_held()
        return ptx

    @stage
    def assembly(self) -> Assembly:
        key = disk_cache.digest(self.ptx, self.target, toolchain.cubin_maker())
        if entry := self._recall(key):
            report, _, cubin = entry.partition(b"\0")
            return Assembly(cubin, report.decode())
        check_jit("machine code", self.made_for)
        assembly = super().assembly
        disk_cache.write(key, assembly.report.encode() + b"\0" + assembly.cubin)
        return assembly

    def _recall(self, key: str) -> bytes | None:
        """A dump has every stage, so it takes nothing from the cache."""
        return None if self.observer else disk_cache.read(key)
