"""The errors that users see, and the source locations that they point at."""

from __future__ import annotations

import linecache
import warnings
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Location:
    """A span of one source line, and the call through which its function was inlined."""

    file: str
    line: int
    column: int = 0
    end_column: int = 0
    function: str = ""
    caller: Location | None = None

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    def excerpt(self) -> str:
        """The chain of calls as a traceback shows it, outermost first, with carets."""
        chain: list[Location] = []
        location: Location | None = self
        while location is not None:
            chain.append(location)
            location = location.caller
        frames = [location._frame() for location in reversed(chain)]
        if len(frames) > 8:
            frames[4:-4] = [f"  ... {len(frames) - 8} more calls ..."]
        return "\n".join(frames)

    def _frame(self) -> str:
        header = f'  File "{self.file}", line {self.line}'
        if self.function:
            header += f", in {self.function}"
        text = linecache.getline(self.file, self.line).rstrip()
        if not text:
            return header
        # Python counts columns in UTF-8 bytes.
        start, end = (
            len(text.encode()[:column].decode(errors="ignore"))
            for column in (self.column, self.end_column)
        )
        indent = len(text) - len(text.lstrip())
        carets = " " * max(start - indent, 0) + "^" * max(end - start, 1)
        return f"{header}\n    {text.lstrip()}\n    {carets}"


class TileError(Exception):
    """The base of every error that tiledsl raises."""


class CompileError(TileError):
    """A kernel, or IR text, that cannot be compiled."""

    def __init__(self, message: str, location: Location | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.location = location

    def __str__(self) -> str:
        if self.location is None:
            return self.message
        return f"{self.location}: {self.message}\n{self.location.excerpt()}"


class CompileWarning(UserWarning):
    """A kernel that is valid, but whose result is unlikely to be the one that was meant."""


def warn(message: str, location: Location) -> None:
    warnings.warn_explicit(message, CompileWarning, location.file, location.line)


class LaunchError(TileError):
    """Arguments that a kernel cannot take. Nothing has been written."""


class DeviceError(TileError):
    """A failure of the device, or of a kernel running on it."""


class OutOfMemoryError(DeviceError, MemoryError):
    """An allocation that the device has no room for. Later ones may succeed."""
