"""One variant of a kernel, at every stage of its compilation."""

from __future__ import annotations

import json
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from ..codegen import toolchain
from ..codegen.journal import Journal, Remark, recording
from ..codegen.program import entry_name
from ..codegen.targets import Options, Target
from ..codegen.toolchain import Assembly
from ..errors import CompileError
from ..ir.core import Kernel
from ..ir.facts import Edges, Facts, Survey
from . import disk_cache, settings
from .dump import Dump
from .programs import Program

if TYPE_CHECKING:
    from .variants import Variants

T = TypeVar("T")


class _Stage(Generic[T]):
    """Python 3.11's `cached_property` has one lock for all objects, so compiles would queue."""

    def __init__(self, make: Callable[[Any], T]) -> None:
        self.make, self.__doc__ = make, make.__doc__

    def __get__(self, compiled: Any, owner: object = None) -> T:
        if compiled is None:
            return self  # type: ignore[return-value]
        made: dict[str, T] = vars(compiled)
        with compiled._lock:
            if self.make.__name__ not in made:
                made[self.make.__name__] = self.make(compiled)
        return made[self.make.__name__]


class Compiled:
    """One variant of a kernel, at every stage. The text of each is made when it is first read."""

    def __init__(
        self,
        variants: Variants,
        edges: Edges,
        survey: Survey,
        facts: Facts,
        target: Target,
        options: Options,
        wanted_by: str,
    ) -> None:
        """`survey` is of the kernel trimmed for `edges`, and `wanted_by` describes a call."""
        self.source = variants.source
        """The kernel's Python text."""
        self._lock = threading.RLock()
        self._generic, self._interface = variants.traced.kernel, variants.interface
        self._edges, self._survey, self._facts = edges, survey, facts
        self._target, self._options, self._wanted_by = target, options, wanted_by
        assumed = [sorted(fact) if isinstance(fact, frozenset) else fact for fact in facts]
        self._key = disk_cache.digest(
            variants.identity, edges, assumed, target, options, toolchain.ptx_makers()
        )
        self._dump = Dump.requested(
            f"{entry_name(self._generic)[:80]}-{self.target}-{self._key:.12}"
        )
        self._cached_ptx: str | None = None
        if entry := self._recall(self._key):
            fields = json.loads(entry)
            self._program, self._cached_ptx = Program.from_json(fields["program"]), fields["ptx"]
        else:
            self._program = Program.of(self._scheduled)

    @property
    def name(self) -> str:
        return self._generic.name

    @property
    def target(self) -> str:
        return self._target.name

    @_Stage
    def ir(self) -> str:
        """Tile IR: what the kernel means, for arrays of any size and strides."""
        return str(self._generic)

    @_Stage
    def scheduled_ir(self) -> str:
        """The IR with layouts, shared memory, pipelines and barriers decided."""
        return str(self._scheduled)

    @_Stage
    def llvm(self) -> str:
        """The LLVM module, before LLVM's own optimisations."""
        from ..codegen.emit import emit_llvm

        text = emit_llvm(self._scheduled, self._target, self._options)
        self._leave("kernel.ll", text)
        return text

    @_Stage
    def ptx(self) -> str:
        if self._cached_ptx is not None:
            return self._cached_ptx
        self._check_jit("PTX")
        ptx = toolchain.to_ptx(self.llvm, self._target)
        self._leave("kernel.ptx", ptx)
        entry = {"program": self._program.to_json(), "ptx": ptx}
        disk_cache.write(self._key, json.dumps(entry).encode())
        return ptx

    @property
    def cubin(self) -> bytes:
        """The machine code, from ptxas."""
        return self._assembly.cubin

    def explain(self) -> str:
        """A report: resources, how each line runs, and the fast paths that were not taken."""
        from ..inspection import explain

        return explain(self)

    def _repr_html_(self) -> str:
        """Jupyter shows the explorer."""
        from ..inspection import notebook_html

        return notebook_html(self)

    def __repr__(self) -> str:
        return f"<tile.Compiled {self.name} for {self.target}>"

    def _image(self, is_native: bool) -> bytes:
        """What the driver loads. `is_native` says that the GPU can take this target's cubin."""
        if is_native and toolchain.find_ptxas():
            return self.cubin
        self._check_jit("machine code for this GPU")
        return self.ptx.encode()

    @property
    def _scheduled(self) -> Kernel:
        return self._scheduling[0]

    @property
    def _remarks(self) -> list[Remark]:
        return self._scheduling[1]

    @_Stage
    def _scheduling(self) -> tuple[Kernel, list[Remark]]:
        self._check_jit("compiled code")
        from ..codegen.schedule import schedule  # A launch from the cache never needs it.

        journal = Journal()
        if self._dump:
            journal.after_pass = self._dump.after_pass
            self._dump.write("source.py", f"# {self._wanted_by}\n{self.source}")
            self._dump.write("traced.ir", self.ir)
            self._dump.after_pass("trim_edges", self._survey.kernel)
        with recording(journal):
            kernel = schedule(self._survey, self._facts, self._target, self._options)
        return kernel, journal.remarks

    @_Stage
    def _assembly(self) -> Assembly:
        key = disk_cache.digest(self.ptx, self._target, toolchain.cubin_maker())
        if entry := self._recall(key):
            report, _, cubin = entry.partition(b"\0")
            return Assembly(cubin, report.decode())
        self._check_jit("machine code")
        try:
            assembly = toolchain.assemble(self.ptx, self._target)
        except CompileError as error:
            suspects = (op.location for op in self._survey.kernel.find("inline_ptx"))
            raise CompileError(error.message, next(suspects, None)) from None
        self._leave("kernel.cubin", assembly.cubin)
        self._leave("ptxas.txt", assembly.report)
        disk_cache.write(key, assembly.report.encode() + b"\0" + assembly.cubin)
        return assembly

    def _recall(self, key: str) -> bytes | None:
        return None if self._dump else disk_cache.read(key)

    def _leave(self, name: str, content: str | bytes) -> None:
        if self._dump:
            self._dump.write(name, content)

    def _check_jit(self, missing: str) -> None:
        if not settings.is_on("TILEDSL_JIT"):
            raise CompileError(
                f"TILEDSL_JIT is off, and there is no {missing} for {self._wanted_by}"
            )
