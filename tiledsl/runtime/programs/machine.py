"""The routines' machine code: compiled once for a kind of host, and then loaded with no LLVM."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import json
import mmap
import os
import platform
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from ...codegen import toolchain
from .. import settings
from ..compile import disk_cache
from . import routines

_FAST_CALL, _ALIGNMENT = 0x80, 64
_IS_SUPPORTED = (sys.platform, sys.implementation.name) == ("linux", "cpython") and (
    platform.machine() in ("x86_64", "aarch64")
)

images: dict[str, bytes] = {}
"""By key. An export brings its own, for a process that has no cache."""
_loaded: list[Machine] = []


class Machine:
    def __init__(self, image: bytes) -> None:
        with open(os.memfd_create("tiledsl"), "wb") as file:
            self.addresses = {}
            for name, code in json.loads(image).items():
                self.addresses[name] = file.seek(-file.tell() % _ALIGNMENT, os.SEEK_CUR)
                file.write(bytes.fromhex(code))
            file.flush()
            self._memory = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ | mmap.PROT_EXEC)
        start = np.frombuffer(self._memory, np.uint8).ctypes.data
        self.addresses = {name: start + offset for name, offset in self.addresses.items()}
        self._name = ctypes.create_string_buffer(b"plan")
        fields = ctypes.addressof(self._name), self.addresses["entry"], _FAST_CALL, 0
        self._method = (ctypes.c_uint64 * 4)(*fields)

    def function(self, header: bytes, kept: Any) -> Callable[..., Any]:
        """A builtin, which keeps `kept` alive."""
        signature = ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
        new = ctypes.PYFUNCTYPE(*signature)(("PyCFunction_NewEx", ctypes.pythonapi))
        return new(self._method, (header, kept, self), None)  # type: ignore[no-any-return]


@functools.cache
def key() -> str:
    return disk_cache.digest(routines.module(), sys.platform, platform.machine())


def image(*, may_compile: bool) -> bytes | None:
    if not _IS_SUPPORTED:
        return None
    if (found := images.get(key()) or disk_cache.read(key())) is None and may_compile:
        sections = toolchain.to_host_sections(routines.module())
        assert not any(name.startswith(".rela.text") for name in sections)
        codes = {name: sections[f".text.{name}"].hex() for name in ("entry", *routines.BODIES)}
        disk_cache.write(key(), found := json.dumps(codes).encode())
    return found and images.setdefault(key(), found)


def current() -> Machine | None:
    """A process that has not needed LLVM is not made to load it."""
    may_compile = "llvmlite.binding" in sys.modules and settings.is_on("TILEDSL_JIT")
    if not _loaded and (found := image(may_compile=may_compile)):
        with contextlib.suppress(OSError):  # The system may forbid memory that can be run.
            _loaded.append(Machine(found))
    return _loaded[0] if _loaded else None
