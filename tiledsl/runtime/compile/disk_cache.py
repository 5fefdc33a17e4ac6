"""A folder of compiled code that processes share. No fault in it may fail a launch.

An entry appears whole by a rename, and starts with a checksum of its key and its data, so there
are no locks, and anything damaged or misplaced reads as a miss.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import re
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...errors import TileError
from ..notices import say_once
from ..settings import OFF
from .files import replace_file

DEFAULT_LIMIT = 1 << 30
_SHARDS = "0123456789abcdef"
"""Each has an equal share of the limit, so that a write has only one of them to look through."""
_OURS = re.compile(r"[0-9a-f]{64}\.tiledsl(\.[0-9a-f]+\.tmp)?")
"""The folder may be one that the user keeps other files in."""
_CHECKSUM_BYTES = 32


class Usage(NamedTuple):
    entries: int
    bytes: int


def folder() -> Path | None:
    """None if the cache is off."""
    if setting := os.environ.get("TILEDSL_CACHE"):
        return None if setting.lower() in OFF else Path(os.path.expanduser(setting))
    import platformdirs

    try:
        return platformdirs.user_cache_path("tiledsl", appauthor=False)
    except RuntimeError:  # The user has no home.
        return None


def limit() -> int:
    """The most bytes that the entries may take."""
    if not (setting := os.environ.get("TILEDSL_CACHE_SIZE")):
        return DEFAULT_LIMIT
    match = re.fullmatch(r"\s*(\d{1,18}(?:\.\d+)?)\s*(?:([kmgt])i?)?b?\s*", setting.lower())
    if match is None:
        raise TileError(f"TILEDSL_CACHE_SIZE is {setting!r}; give a size such as 500M or 2G")
    return int(float(match[1]) * (1 << 10 * " kmgt".index(match[2] or " ")))


def usage() -> Usage:
    sizes = [size for shard in _shards() for _, size, _ in _entries(shard)]
    return Usage(len(sizes), sum(sizes))


def clear() -> None:
    """Raises `OSError` if an entry cannot be removed."""
    for shard in _shards():
        for _, _, path in _entries(shard):
            Path(path).unlink(missing_ok=True)


def digest(*parts: object) -> str:
    """A key. The `repr` of each part has to say all that there is to it."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


def read(key: str) -> bytes | None:
    if (path := _path(key)) is None:
        return None
    try:
        content = path.read_bytes()
    except OSError:
        return None
    data = content[_CHECKSUM_BYTES:]
    if content[:_CHECKSUM_BYTES] != _checksum(path, data):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # The entries used longest ago are the first to go.
    return data


def write(key: str, data: bytes) -> None:
    if (path := _path(key)) is None or _sources() != _SOURCES_AT_IMPORT:
        return
    room = limit() // len(_SHARDS)
    try:
        if _CHECKSUM_BYTES + len(data) <= room:
            path.parent.parent.mkdir(0o700, parents=True, exist_ok=True)
            path.parent.mkdir(exist_ok=True)
            replace_file(path, _checksum(path, data) + data)
        for _, size, other in sorted(_entries(path.parent), reverse=True):
            room -= size
            if room < 0:
                Path(other).unlink(missing_ok=True)
    except OSError as error:
        say_once(f"cannot write to the cache in {folder()}: {error.strerror}")


def _path(key: str) -> Path | None:
    if (root := folder()) is None or (compiler := _compiler()) is None:
        return None
    name = digest(compiler, key)
    return root / name[0] / f"{name}.tiledsl"


def _checksum(path: Path, data: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + data).digest()


def _shards() -> list[Path]:
    root = folder()
    return [root / shard for shard in _SHARDS] if root else []


def _entries(shard: Path) -> list[tuple[int, int, str]]:
    """The time, size and path of each. Other processes may be removing them."""
    found = []
    with contextlib.suppress(OSError), os.scandir(shard) as files:
        for file in files:
            with contextlib.suppress(OSError):
                if _OURS.fullmatch(file.name):
                    status = file.stat()
                    found.append((status.st_mtime_ns, status.st_size, file.path))
    return found


def _sources() -> list[tuple[str, int, int]]:
    """The files that turn tile IR into code, with their sizes and times."""
    here, found = Path(__file__).parent, []
    pending = [str(part) for part in (here, here.parents[1] / "ir", here.parents[1] / "codegen")]
    with contextlib.suppress(OSError):
        while pending:
            for file in os.scandir(pending.pop()):
                if file.name.endswith(".py"):
                    found.append((file.path, file.stat().st_size, file.stat().st_mtime_ns))
                elif file.is_dir() and file.name != "__pycache__":
                    pending.append(file.path)
        return sorted(found)
    return []


_SOURCES_AT_IMPORT = _sources()
"""After an upgrade or an edit, the files no longer say what this process is running."""


@functools.cache
def _compiler() -> str | None:
    """None if the compiler's source is not to be had, as in a frozen program."""
    try:
        files = [hashlib.sha256(Path(p).read_bytes()).digest() for p, _, _ in _SOURCES_AT_IMPORT]
    except OSError:
        return None
    if not files or _sources() != _SOURCES_AT_IMPORT:
        return None
    return digest(files, sys.version_info[:2], np.__version__)
