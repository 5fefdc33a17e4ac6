"""`TILEDSL_DUMP`: every stage of every compile, in a folder for each variant."""

from __future__ import annotations

import os
from pathlib import Path

from ...errors import TileError
from .files import replace_file


class Dump:
    """Numbers the files in the order in which they were made."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._count = folder, 0

    @staticmethod
    def requested(name: str) -> Dump | None:
        root = os.environ.get("TILEDSL_DUMP")
        return Dump(Path(os.path.expanduser(root), name)) if root else None

    def write(self, name: str, content: str | bytes) -> None:
        data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            replace_file(self._folder / f"{self._count:02}-{name}", data)
        except OSError as error:
            problem = f"cannot write to {self._folder}: {error.strerror}"
            raise TileError(f"TILEDSL_DUMP is set, but tiledsl {problem}") from None
        self._count += 1
