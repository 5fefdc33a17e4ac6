"""Lists in the disk cache of what else is there, for a process that may not compile."""

from __future__ import annotations

import json
import threading
from typing import Any

from . import disk_cache

_LOCK = threading.Lock()


def read(key: str) -> list[Any]:
    return list(json.loads(disk_cache.read(key) or b"[]"))


def add(key: str, entry: Any) -> None:
    """Two processes that add at once may lose an entry. Its next use puts it back."""
    entry = json.loads(json.dumps(entry, default=sorted))
    with _LOCK:
        if entry not in (known := read(key)):
            disk_cache.write(key, json.dumps([*known, entry]).encode())
