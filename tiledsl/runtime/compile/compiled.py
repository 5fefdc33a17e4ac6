"""`tile.Compiled`: what a user sees of a compilation, and what a device loads."""

from __future__ import annotations

from ...codegen import toolchain
from ...ir.core import Kernel
from .cached import CachedCompilation, check_jit
from .interface import Interface


class Compiled:
    """One variant of a kernel, at every stage. The text of each is made when it is first read."""

    def __init__(self, compilation: CachedCompilation, interface: Interface | None) -> None:
        self.source = compilation.source
        """The kernel's Python text."""
        self._compilation, self._interface = compilation, interface
        self._launch_info, self._made_for = compilation.launch_info, compilation.made_for

    @property
    def name(self) -> str:
        return self._compilation.name

    @property
    def target(self) -> str:
        return self._compilation.target.name

    @property
    def ir(self) -> str:
        """Tile IR: what the kernel means, for arrays of any size and strides."""
        return self._compilation.ir

    @property
    def scheduled_ir(self) -> str:
        """The IR with layouts, shared memory, pipelines and barriers decided."""
        return self._compilation.scheduled_ir

    @property
    def llvm(self) -> str:
        """The LLVM module, before LLVM's own optimisations."""
        return self._compilation.llvm

    @property
    def ptx(self) -> str:
        return self._compilation.ptx

    @property
    def cubin(self) -> bytes:
        """The machine code, from ptxas."""
        return self._compilation.assembly.cubin

    def explain(self) -> str:
        """A report: resources, how each line runs, and the fast paths that were not taken."""
        from ...inspection import explain

        return explain(self._compilation)

    def _repr_html_(self) -> str:
        """Jupyter shows the explorer."""
        from ...inspection import notebook_html

        return notebook_html(self._compilation)

    def __repr__(self) -> str:
        return f"<tile.Compiled {self.name} for {self.target}>"

    @property
    def _traced(self) -> Kernel:
        return self._compilation.kernel

    def _finish(self) -> object:
        """Compiles as far as this machine can."""
        return self.cubin if toolchain.find_ptxas() else self.ptx

    def _image(self, is_native: bool) -> bytes:
        """What the driver loads. `is_native` says that the GPU can take this target's cubin."""
        if is_native and toolchain.find_ptxas():
            return self.cubin
        check_jit("machine code for this GPU", self._made_for)
        return self.ptx.encode()
