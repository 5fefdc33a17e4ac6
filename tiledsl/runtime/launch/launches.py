"""A checked call as the numbers that a device starts it with, in the order of the kernel's ABI."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ...codegen.access_facts import VECTOR_BYTES
from ...codegen.launch_info import LaunchInfo
from ...codegen.program import WORD_BYTES, Slot, TensorMap
from ...ir.analysis.guards import WORD
from ...ir.analysis.symbols import Symbol, minimum
from ..arrays.strided import Strided
from ..programs.nodes import Real, word_of
from .calls import Call


class Encoding(NamedTuple):
    """What a tensor map is made from. Axes come innermost first, and the first has no stride."""

    address: int
    itemsize: int
    extents: tuple[int, ...]
    byte_strides: tuple[int, ...]
    box: tuple[int, ...]
    swizzle: int
    element: str | None


class InWorkspace(NamedTuple):
    """An address that is known only as the launch starts."""

    offset: int


class Launch(NamedTuple):
    executable: Any
    shape: tuple[int, ...]
    """The grid's three extents, the block's three, and the bytes of shared memory."""
    parameters: tuple[int | Encoding | InWorkspace, ...]
    is_dependent: int
    """1 if it may start under the kernel before it, and else 0."""

    def packed(self, encode: Callable[[Encoding], bytes], workspace: int) -> list[bytes]:
        return [
            encode(each)
            if isinstance(each, Encoding)
            else (workspace + each.offset if isinstance(each, InWorkspace) else each).to_bytes(
                WORD_BYTES, "little", signed=True
            )
            for each in self.parameters
        ]


class Work(NamedTuple):
    """What one call launches: several kernels if it has sums."""

    launches: tuple[Launch, ...]
    workspace_bytes: int


class Step(NamedTuple):
    """An ordinary kernel's call, with its code loaded."""

    call: Call
    executable: Any
    info: LaunchInfo
    blocks: tuple[int, int, int]
    overlap: int

    def launch(self, log: int) -> Launch:
        shape = *self.blocks, self.info.threads, 1, 1, self.info.shared_bytes
        parameters = [self._parameter(slot, log) for slot in self.info.slots]
        return Launch(self.executable, shape, tuple(parameters), minimum(self.overlap, 1))

    def _parameter(self, slot: Slot, log: int) -> Any:
        (kind, number, axis), arguments = slot, self.call.arguments
        if kind == "map":
            tensor_map = self.info.tensor_maps[number]
            return _encoding(tensor_map, arguments[tensor_map.parameter].view)
        if kind in ("workers", "log"):
            return log if kind == "log" else self.blocks[0]
        if kind == "overlap":
            return self.overlap
        if kind == "scalar":
            dtype = self.call.variants.traced.kernel.body.arguments[number].dtype
            return _word(arguments[number], dtype)
        view = arguments[number].view
        if kind == "address":
            return InWorkspace(view.address) if arguments[number].is_workspace else view.address
        return (view.shape if kind == "extent" else view.strides)[axis]


def _word(scalar: Any, dtype: Any) -> Any:
    if isinstance(scalar, Symbol):
        return scalar - (1 << 64) if scalar > WORD[1] else scalar
    return scalar.word(dtype) if isinstance(scalar, Real) else word_of(scalar)


def _encoding(tensor_map: TensorMap, view: Strided) -> Encoding:
    size, axes = view.dtype.itemsize, tensor_map.axes
    return Encoding(
        view.address,
        size,
        tuple([view.shape[axis] for axis in axes]),
        tuple([view.strides[axis] * size or VECTOR_BYTES for axis in axes[1:]]),
        tensor_map.box,
        tensor_map.swizzle,
        "TFLOAT32" if tensor_map.rounds else "FLOAT32" if tensor_map.adds else None,
    )


def work_of(steps: Sequence[Step], workspace_bytes: int, log: int = 0) -> Work:
    return Work(tuple([step.launch(log) for step in steps]), workspace_bytes)
