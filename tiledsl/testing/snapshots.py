"""Syrupy extensions that keep one stage of a compiled kernel in a text file of its own:

assert compiled == snapshot(extension_class=PTXSnapshot)
"""

from __future__ import annotations

from typing import Any

from syrupy.extensions.single_file import SingleFileSnapshotExtension, WriteMode

from ..codegen.toolchain import to_ptx
from ..inspection.ptx import without_line_info
from ..runtime.compile.compiled import Compiled

__all__ = ["IRSnapshot", "PTXSnapshot", "ScheduledIRSnapshot", "SourceSnapshot"]


class _Stage(SingleFileSnapshotExtension):
    _write_mode = WriteMode.TEXT
    _attribute: str

    def serialize(self, data: Any, **_: Any) -> str:
        """Takes a `tile.Compiled`, or the text of this stage."""
        if not isinstance(data, Compiled | str):
            raise TypeError(f"expected the result of kernel.compile(...), not {data!r}")
        return data if isinstance(data, str) else str(getattr(data, self._attribute))


class SourceSnapshot(_Stage):
    file_extension = _attribute = "source"


class IRSnapshot(_Stage):
    file_extension = _attribute = "ir"


class ScheduledIRSnapshot(_Stage):
    file_extension, _attribute = "ir", "scheduled_ir"


class PTXSnapshot(_Stage):
    """Without line numbers and paths, so that moving a kernel changes nothing.

    libdevice is called and not inlined: its code is NVIDIA's, and differs by release.
    """

    file_extension = _attribute = "ptx"

    def serialize(self, data: Any, **_: Any) -> str:
        if isinstance(data, Compiled) and "@__nv_" in data.llvm:
            data = to_ptx(data.llvm.replace("@__nv_", "@libdevice_"), data._compilation.target)
        return without_line_info(super().serialize(data))
