"""The compile driver: tile IR and facts to scheduled IR, LLVM, PTX and a cubin."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

from ..errors import CompileError
from ..ir.core import Kernel
from . import toolchain
from .advice import Remark
from .facts import FactAnalysis, Facts
from .journal import Journal, recording
from .launch_info import LaunchInfo
from .targets import Options, Target

T = TypeVar("T")
Observer = Callable[[str, str | bytes], None]
"""Is given a file name and the contents, for each pass and stage in turn."""


class stage(Generic[T]):
    """A cached property. Python 3.11's has one lock for all objects, so compiles would queue."""

    def __init__(self, make: Callable[[Any], T]) -> None:
        self.make, self.__doc__ = make, make.__doc__

    def __get__(self, compilation: Any, owner: object = None) -> T:
        if compilation is None:
            return self  # type: ignore[return-value]
        made: dict[str, T] = vars(compilation)
        name = self.make.__name__
        if getattr(type(compilation), name) is not self:  # The override keeps the result.
            return self.make(compilation)
        with compilation._lock:
            if name not in made:
                made[name] = self.make(compilation)
        return made[name]


class Scheduling(NamedTuple):
    kernel: Kernel
    remarks: list[Remark]


class Compilation:
    """One kernel, for one set of facts and one target. Each stage is made when it is first read.

    `kernel` is the tile IR, and `source` is the text that it was made from. `analysis` is of that
    kernel without the edges that cannot be met, and `facts` is what it found for some arguments.
    """

    def __init__(
        self,
        source: str,
        kernel: Kernel,
        analysis: FactAnalysis,
        facts: Facts,
        target: Target,
        options: Options,
        observer: Observer | None = None,
    ) -> None:
        self.source, self.kernel, self.analysis, self.facts = source, kernel, analysis, facts
        self.target, self.options, self.observer = target, options, observer
        self._lock = threading.RLock()

    @property
    def name(self) -> str:
        return self.kernel.name

    @stage
    def ir(self) -> str:
        return str(self.kernel)

    @stage
    def scheduling(self) -> Scheduling:
        from .schedule import schedule  # A launch from the cache never needs it.

        journal = Journal()
        if self.observer:
            journal.after_pass = lambda name, kernel: self._report(f"{name}.ir", str(kernel))
            self._report("traced.ir", self.ir)
            journal.after_pass("trim_edges", self.analysis.kernel)
        with recording(journal):
            kernel = schedule(self.analysis, self.facts, self.target, self.options)
        return Scheduling(kernel, journal.remarks)

    @property
    def scheduled(self) -> Kernel:
        return self.scheduling.kernel

    @property
    def remarks(self) -> list[Remark]:
        """The passes' own, unranked. They may be about code that was given up."""
        return self.scheduling.remarks

    @stage
    def scheduled_ir(self) -> str:
        return str(self.scheduled)

    @stage
    def launch_info(self) -> LaunchInfo:
        return LaunchInfo.of(self.scheduled)

    @stage
    def llvm(self) -> str:
        from .emit import emit_llvm

        text = emit_llvm(self.scheduled, self.target, self.options)
        self._report("kernel.ll", text)
        return text

    @stage
    def ptx(self) -> str:
        text = toolchain.to_ptx(self.llvm, self.target)
        self._report("kernel.ptx", text)
        return text

    @stage
    def assembly(self) -> toolchain.Assembly:
        ptx = self.ptx
        try:
            assembly = toolchain.assemble(ptx, self.target)
        except CompileError as error:
            suspects = (op.location for op in self.analysis.kernel.find("inline_ptx"))
            raise CompileError(error.message, next(suspects, None)) from None
        self._report("kernel.cubin", assembly.cubin)
        self._report("ptxas.txt", assembly.report)
        return assembly

    def _report(self, name: str, content: str | bytes) -> None:
        if self.observer:
            self.observer(name, content)
