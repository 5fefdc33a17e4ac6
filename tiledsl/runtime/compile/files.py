"""Writes files that other processes may be reading."""

from __future__ import annotations

import contextlib
import os
import shutil
from pathlib import Path


def replace_file(path: Path, data: bytes, *, keep: bool = False) -> None:
    """Readers see the old file or the new one, and a failure leaves the old one.

    With `keep`, for a user's own file, it outlasts a power cut, and its mode and links to it stay.
    """
    path = path.resolve() if keep else path
    temporary = path.with_name(f"{path.name}.{os.urandom(8).hex()}.tmp")
    try:
        with temporary.open("wb") as file:
            file.write(data)
            if keep:
                file.flush()
                os.fsync(file.fileno())
                with contextlib.suppress(FileNotFoundError):
                    shutil.copymode(path, temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
