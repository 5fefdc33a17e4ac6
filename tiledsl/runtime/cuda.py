"""The `cuda` device."""

from __future__ import annotations

import weakref
from typing import Any

from ..codegen.targets import TARGETS, Target
from ..errors import DeviceError
from . import driver, work
from .calls import Call
from .compiled import Compiled
from .interop.libraries import holder
from .launching import GpuBase, Plan
from .memory import GpuMemory, OwnMemory, tidy
from .mirrors import Memory
from .modules import Launch, Module, encode_tensor_map


def capability_of(target: str) -> tuple[int, int]:
    return divmod(int("".join(filter(str.isdecimal, target))), 10)


def _runs_on(target: Target, capability: tuple[int, ...]) -> bool:
    needed = capability_of(target.name)
    return needed == capability if target.is_hopper else needed <= capability


def _best_target(context: driver.Context) -> Target:
    """A GPU of a generation with no target of its own gets PTX that asks for little memory."""
    major = context.capability[0]
    usable = [target for target in TARGETS.values() if _runs_on(target, context.capability)]
    if not usable:
        raise DeviceError(f"{context.name} is too old: tiledsl needs compute capability 8.0")
    native = [target for target in usable if capability_of(target.name)[0] == major]
    return native[-1] if native else TARGETS["sm_89"]


class Gpu(GpuBase):
    def __init__(self, context: driver.Context, target: Target | None) -> None:
        self.context = context
        self.target = target or _best_target(context)
        if not _runs_on(self.target, context.capability):
            raise DeviceError(
                f"TILEDSL_TARGET is {self.target.name}, which {context.name} cannot run"
            )
        self.modules: weakref.WeakKeyDictionary[Compiled, Module] = weakref.WeakKeyDictionary()

    def allocate(self, nbytes: int, name: str) -> Memory:
        return OwnMemory(self.context, nbytes)

    def load(self, compiled: Compiled) -> Module:
        if compiled not in self.modules:
            tidy(self.context)
            is_native = capability_of(self.target.name)[0] == self.context.capability[0]
            image, program = compiled._image(is_native) + b"\0", compiled._program
            self.modules[compiled] = Module(
                self.context, image, program.entry, program.shared_bytes, compiled.name
            )
        return self.modules[compiled]

    def resident_blocks(self, executable: Module, threads: int, shared_bytes: int) -> int:
        return executable.resident_blocks(threads, shared_bytes)

    def encode_tensor_map(self, *description: Any) -> bytes:
        return encode_tensor_map(self.context, *description)

    def start(
        self, plan: Plan, parameters: list[bytes], call: Call, memories: list[Memory]
    ) -> None:
        module, arrays = plan.executable, call.arrays
        uses = [(array.memory, array.is_written) for array in arrays if array.memory]
        uses += [(memory, True) for memory in memories if isinstance(memory, GpuMemory)]
        launch = work.Work(
            self.context,
            Launch(module, plan.shape, parameters).start,
            uses,
            code=module,
            libraries=call.libraries,
            written_tensors=call.written_tensors,
            arrays=[holder(array.source) for array in arrays] if work.is_recording() else (),
            name=module.name,
        )
        work.submit(launch, call.stream)
