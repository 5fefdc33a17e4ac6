"""The `cuda` device."""

from __future__ import annotations

import ctypes
import sys
import weakref
from typing import Any

from ..codegen import program, toolchain
from ..codegen.targets import TARGETS, Target
from ..errors import DeviceError
from . import driver
from .arguments import is_torch
from .calls import Call
from .launching import GpuBase, Plan
from .mirrors import Memory
from .variants import Compiled


def _capability(target: Target) -> tuple[int, int]:
    return divmod(int(target.name.removeprefix("sm_").rstrip("a")), 10)


def _runs_on(target: Target, capability: tuple[int, ...]) -> bool:
    return (
        _capability(target) == capability if target.is_hopper else _capability(target) <= capability
    )


def _best_target(context: driver.Context) -> Target:
    """A GPU of a generation with no target of its own gets PTX that asks for little memory."""
    major = context.capability[0]
    usable = [target for target in TARGETS.values() if _runs_on(target, context.capability)]
    if not usable:
        raise DeviceError(f"{context.name} is too old: tiledsl needs compute capability 8.0")
    native = [target for target in usable if _capability(target)[0] == major]
    return native[-1] if native else TARGETS["sm_89"]


class Gpu(GpuBase):
    def __init__(self, context: driver.Context, target: Target | None) -> None:
        self.context = context
        self.target = target or _best_target(context)
        if not _runs_on(self.target, context.capability):
            raise DeviceError(
                f"TILEDSL_TARGET is {self.target.name}, which {context.name} cannot run"
            )
        self.functions: weakref.WeakKeyDictionary[Compiled, Any] = weakref.WeakKeyDictionary()

    def allocate(self, nbytes: int, name: str) -> Memory:
        return driver.DeviceMemory(self.context, nbytes)

    def load(self, compiled: Compiled) -> Any:
        if compiled not in self.functions:
            # Machine code serves only its own generation. The driver compiles PTX for the others.
            is_native = _capability(self.target)[0] == self.context.capability[0]
            image = (
                compiled.cubin if is_native and toolchain.find_ptxas() else compiled.ptx.encode()
            )
            kernel = compiled._scheduled
            name, shared_bytes = program.entry_name(kernel), kernel.attributes["shared_bytes"]
            self.functions[compiled] = self.context.load(image + b"\0", name, shared_bytes)
        return self.functions[compiled]

    def resident_blocks(self, executable: Any, threads: int, shared_bytes: int) -> int:
        return self.context.resident_blocks(executable, threads, shared_bytes)

    def encode_tensor_map(self, *description: Any) -> bytes:
        return self.context.encode_tensor_map(*description)

    def start(
        self, plan: Plan, parameters: list[bytes], call: Call, memories: list[Memory]
    ) -> None:
        stream = call.stream
        if stream is None:
            uses_torch = any(a.gpu is not None and is_torch(a.source) for a in call.arrays)
            stream = self.torch_stream() if uses_torch else 0
        pointers = (ctypes.c_char_p * len(parameters))(*parameters)
        self.context.launch(plan.executable, plan.shape, stream, ctypes.addressof(pointers))

    def torch_stream(self) -> int:
        return int(sys.modules["torch"]._C._cuda_getCurrentRawStream(self.context.ordinal))
