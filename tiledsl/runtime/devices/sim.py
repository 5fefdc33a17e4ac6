"""The `sim` device: the PTX that a GPU would get, run by the simulator."""

from __future__ import annotations

import dataclasses
import itertools
import os
import weakref
from typing import Any

import numpy as np

from ...codegen.targets import Target
from ...errors import DeviceError
from ...ir.dtypes import DTYPES
from .. import simulator
from ..arrays.memory import host_memories
from ..arrays.strided import Strided
from ..compile.compiled import Compiled
from ..launch.calls import Call
from ..launch.launches import Encoding, Work
from .gpu import GpuBase
from .mirrors import Memory

RESIDENT_BLOCKS = 2
"""Few, so that even small problems take a persistent block round its loop."""


class _HostMemory:
    # Far apart, so that running off the end of one never lands in another.
    _addresses = itertools.cycle(range(1 << 40, 1 << 48, 1 << 36))

    def __init__(self, nbytes: int, name: str) -> None:
        self.name, self.address = name, next(self._addresses)
        self.data = np.zeros(nbytes, np.uint8)

    def write(self, offset: int, data: Any) -> None:
        self.data[offset : offset + data.nbytes] = data.view(np.uint8)

    def read(self, offset: int, data: Any) -> None:
        data.view(np.uint8)[:] = self.data[offset : offset + data.nbytes]

    def as_buffer(self, call: Call) -> simulator.Buffer:
        """Only the bytes of an argument's elements may be touched, and only if it is written."""
        arrays = [a for a in call.arrays if 0 <= a.view.address - self.address <= len(self.data)]
        if not arrays:
            return simulator.Buffer(self.name, self.address, self.data, writable=True)
        valid = np.zeros(len(self.data), np.uint8)
        for array in arrays:
            _mark(valid, array.view, array.view.address - self.address)
        writable = any(array.is_written for array in arrays)
        return simulator.Buffer(
            f"`{self.name}`", self.address, self.data, writable, valid.view(bool)
        )


def _mark(marks: Any, view: Strided, offset: int) -> None:
    """Sets each byte of a view's elements to 1."""
    size = view.dtype.itemsize
    view.over(marks, offset).view(f"u{size}")[...] = int("01" * size, 16)


def _addressed(address: int, data: Any, call: Call) -> simulator.Buffer:
    """A `tile.Array`'s own memory, which an address may reach, but for what arguments write."""
    taken = np.zeros(len(data), np.uint8)
    for array in (each.on_host for each in call.arrays if each.is_written):
        if array.size and 0 <= (offset := array.ctypes.data - address) < len(data):
            strides = tuple(stride // array.itemsize for stride in array.strides)
            _mark(taken, Strided(0, DTYPES[f"u{8 * array.itemsize}"], array.shape, strides), offset)
    return simulator.Buffer(f"the tile.Array at {address:#x}", address, data, True, taken == 0)


def _schedule() -> simulator.Schedule:
    setting = os.environ.get("TILEDSL_SIM_SCHEDULE") or "late"
    if setting.isdecimal():
        return simulator.Schedule("seeded", int(setting))
    if setting not in ("early", "late"):
        raise DeviceError(f"TILEDSL_SIM_SCHEDULE is {setting!r}; use early, late or a seed")
    return simulator.Schedule("early" if setting == "early" else "late")


class SimulatedGpu(GpuBase):
    def __init__(self, target: Target) -> None:
        self.target = target
        self.programs: weakref.WeakKeyDictionary[Compiled, simulator.Program] = (
            weakref.WeakKeyDictionary()
        )

    def adapted(self, call: Call) -> Call:
        # With line information, a report can name the kernel's Python line.
        return call._replace(options=dataclasses.replace(call.options, line_info=True))

    def allocate(self, nbytes: int, name: str) -> Memory:
        return _HostMemory(nbytes, name)

    def table(self, content: bytes) -> Memory:
        memory = _HostMemory(len(content), "a list's table")
        memory.write(0, np.frombuffer(content, np.uint8))
        return memory

    def load(self, compiled: Compiled) -> simulator.Program:
        if compiled not in self.programs:
            self.programs[compiled] = simulator.Program(compiled.ptx)
        return self.programs[compiled]

    def resident_blocks(self, executable: Any, threads: int, shared_bytes: int) -> int:
        return RESIDENT_BLOCKS

    def start(self, work: Work, call: Call, memories: list[Memory]) -> None:
        workspace = _HostMemory(work.workspace_bytes, "the workspace")
        workspace.data[:] = 0xFF  # NaN, as any float.
        memories = [*memories, *(each.table for each in call.lists)]
        memories += [workspace] * bool(work.workspace_bytes)
        buffers = [m.as_buffer(call) for m in memories if isinstance(m, _HostMemory)]
        if call.variants.traced.kernel.find("pointer"):
            buffers += (_addressed(*pair, call) for pair in host_memories().items())
        for launch in work.launches:
            launch.executable.launch(
                grid=launch.shape[:3],
                threads=launch.shape[3],
                shared_bytes=launch.shape[-1],
                parameters=launch.packed(_encode, workspace.address),
                buffers=buffers,
                schedule=_schedule(),
                is_dependent=bool(launch.is_dependent),
            )


def _encode(encoding: Encoding) -> bytes:
    return simulator.encode_tensor_map(*encoding)
