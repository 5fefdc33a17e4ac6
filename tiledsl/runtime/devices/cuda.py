"""The `cuda` device."""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...codegen.targets import TARGETS, Target
from ...errors import DeviceError
from .. import driver
from ..arrays.memory import GpuMemory, OwnMemory, tidy
from ..compile.compiled import Compiled
from ..interop.libraries import holder
from ..launch.calls import Call
from ..launch.cuda_launch import Module, Starter
from ..launch.launches import Work
from ..notices import say_once
from ..queues import commands
from .gpu import GpuBase
from .mirrors import Memory

MOST_TABLES = 64
_TEGRA = {(8, 7), (8, 8), (10, 1), (11, 0)}
"""The capabilities of Jetson's GPUs and their like, which load no other GPU's cubins."""


def capability_of(target: str) -> tuple[int, int]:
    return divmod(int("".join(filter(str.isdecimal, target))), 10)


def _runs_on(target: Target, capability: tuple[int, ...]) -> bool:
    needed = capability_of(target.name)
    return needed <= capability if target.is_portable else needed == capability


def _loads_cubin(target: str, capability: tuple[int, ...]) -> bool:
    """Of a target that runs there. On the desktop, a cubin serves the rest of its generation."""
    needed = capability_of(target)
    return needed == capability or (needed[0] == capability[0] and capability not in _TEGRA)


def _choose_target(context: driver.Context, asked: Target | None) -> Target:
    usable = [target for target in TARGETS.values() if _runs_on(target, context.capability)]
    if not usable:
        has, needs = context.capability, min(map(capability_of, TARGETS))
        raise DeviceError(
            f"{context.name} is too old: it has compute capability {has[0]}.{has[1]}, and tiledsl"
            f" needs {needs[0]}.{needs[1]}. Set TILEDSL_DEVICE=cpu to run kernels without it"
        )
    if asked is not None:
        if not _runs_on(asked, context.capability):
            raise DeviceError(f"TILEDSL_TARGET is {asked.name}, which {context.name} cannot run")
        return asked
    own = [each.name for each in usable if capability_of(each.name)[0] == context.capability[0]]
    name = max(own, key=capability_of, default="sm_89")  # Every later generation runs its PTX.
    return dataclasses.replace(TARGETS[name], shared_bytes=context.shared_bytes)


class Gpu(GpuBase):
    def __init__(self, context: driver.Context, target: Target | None) -> None:
        self.context, self.target = context, _choose_target(context, target)
        self.modules: weakref.WeakKeyDictionary[Compiled, Module] = weakref.WeakKeyDictionary()
        self.starter = Starter(context)
        self._tables = functools.lru_cache(MOST_TABLES)(self._upload)

    def compiled(self, call: Call, grid: Sequence[int]) -> Compiled:
        """TILEDSL_TARGET may allow more shared memory than the card has. What fits is kept."""
        compiled, most = super().compiled(call, grid), self.context.shared_bytes
        if compiled._launch_info.shared_bytes <= most:
            return compiled
        _ = compiled.ptx  # This caches it, so that a run with TILEDSL_JIT=off gets as far.
        return call.compiled(grid, dataclasses.replace(self.target, shared_bytes=most))

    def allocate(self, nbytes: int, name: str) -> Memory:
        return OwnMemory(self.context, nbytes)

    def table(self, content: bytes) -> Memory:
        return self._tables(content)

    def _upload(self, content: bytes) -> Memory:
        memory = OwnMemory(self.context, len(content), self._upload_stream)
        memory.write(0, np.frombuffer(content, np.uint8), self._upload_stream)
        return memory

    @functools.cached_property
    def _upload_stream(self) -> int:
        """One of its own, so that waiting for a copy is not waiting for earlier kernels."""
        return self.context.take_stream()

    def load(self, compiled: Compiled) -> Module:
        if compiled not in self.modules:
            tidy(self.context)
            self.modules[compiled] = self._new_module(compiled)
        return self.modules[compiled]

    def _new_module(self, compiled: Compiled) -> Module:
        """From the cubin if the driver takes it, and else from the PTX."""
        info = compiled._launch_info
        image = compiled._image(_loads_cubin(compiled.target, self.context.capability))
        while True:
            try:
                return Module(self.context, image, info, compiled.name)
            except driver.ImageError as error:
                refusal = f"the NVIDIA driver, which has {driver.version_text()}, refused"
                if not image.startswith(b"\x7fELF"):
                    raise DeviceError(
                        f"{refusal} the PTX of `{compiled.name}`: {error}; try a newer driver"
                    ) from None
                say_once(f"{refusal} a cubin for {compiled.target}, and so needs the PTX: {error}")
                image = compiled._image(is_native=False)

    def resident_blocks(self, executable: Module, threads: int, shared_bytes: int) -> int:
        return executable.resident_blocks(threads, shared_bytes)

    def start(self, work: Work, call: Call, memories: list[Memory]) -> None:
        arrays = call.arrays
        uses: list[Any] = [(array.memory, array.is_written) for array in arrays if array.memory]
        uses += [(memory, True) for memory in memories if isinstance(memory, GpuMemory)]
        uses += [(each.table, False) for each in call.lists]
        launch = commands.Command(
            self.context,
            functools.partial(self.starter, [work]),
            uses,
            code=[each.executable for each in work.launches],
            libraries=call.libraries,
            written_tensors=call.written_tensors,
            arrays=[holder(array.source) for array in arrays] if commands.is_recording() else (),
            name=call.variants.traced.kernel.name,
        )
        is_all_on_host = all(array.gpu is None for array in arrays)  # No graph captures that.
        commands.submit(launch, call.stream_used() if is_all_on_host else call.stream)
