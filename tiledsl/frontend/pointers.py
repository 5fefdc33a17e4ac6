"""Raw pointers, and the views that a kernel makes of them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, Self, TypeVar

from ..errors import CompileError
from ..ir.core import Constant, Value
from ..ir.dtypes import DType, i64, tf32, u64
from ..ir.types import ArrayType
from . import promotion as rules
from .context import builder, kernel_only
from .tiles import Tile, describe
from .views import ZERO, Mut, whole_view

T = TypeVar("T")


@dataclass(frozen=True, eq=False, repr=False)
class Pointer(Generic[T]):
    """An unchecked address. `Pointer[tile.f32]` annotates one; adding `n` moves it `n` elements."""

    _name: str
    _memory: Value
    _offset: Value

    _as_tile_advice = "; make a view of it with tile.view(pointer, shape)"

    def __repr__(self) -> str:
        return f"the pointer `{self._name}`"

    @property
    def dtype(self) -> DType:
        return self._memory.dtype

    def __add__(self, elements: int) -> Self:
        return self._moved("add", elements)

    __radd__ = __add__

    def __sub__(self, elements: int) -> Self:
        return self._moved("sub", elements)

    def _moved(self, kind: str, elements: int) -> Self:
        rules.as_index(elements, "a pointer's offset")
        # Addresses wrap, so a u64 does not saturate as an index would.
        step = rules.coerce(elements, i64)
        return replace(self, _offset=builder().elementwise(kind, self._offset, step))


def _pointer_to(address: Any, dtype: Any) -> Pointer[Any]:
    if isinstance(address, Pointer):
        if dtype is not None and rules.as_dtype(dtype) is not address.dtype:
            raise CompileError(
                f"{address} is to {address.dtype}, not {dtype}; load a tile, and .bitcast that"
            )
        return address
    kind = rules.dtype_of(address) if isinstance(address, Tile | int) else None
    if kind not in (i64, u64):
        raise CompileError(
            f"tile.view takes a tile.Pointer or a 64-bit integer address, not {describe(address)}"
        )
    if dtype is None or (dtype := rules.as_dtype(dtype)) is tf32:
        raise CompileError("a view of an address needs an array's dtype; add dtype=tile.f32")
    value = rules.coerce(rules.as_scalar(address, "an address"), i64)
    memory = builder().value("pointer", [value], ArrayType(dtype, 1))
    return Pointer("tile.view(...)", memory, ZERO)


@kernel_only
def view(
    pointer: Pointer[T] | int | Tile,
    shape: Sequence[int],
    strides: Sequence[int] | None = None,
    dtype: DType | None = None,
) -> Mut:
    """A writable view of the memory at `pointer`, or at an address in bytes, given its `dtype`.

    Strides count elements; by default, row-major.
    """
    build, pointer = builder(), _pointer_to(pointer, dtype)

    def indices(sizes: object, role: str) -> list[Value]:
        return [rules.as_index(s, role) for s in (sizes if isinstance(sizes, tuple) else (sizes,))]

    extents = [build.elementwise("maximum", size, 0) for size in indices(shape, "a view's size")]
    steps: list[Value] = [Constant(1, i64)] if extents else []
    for extent in reversed(extents[1:]):
        steps.insert(0, build.elementwise("mul", steps[0], extent))
    steps = steps if strides is None else indices(strides, "a view's stride")
    if len(steps) != len(extents):
        raise CompileError(
            f"a view with {len(extents)} axes needs as many strides, not {len(steps)}"
        )
    operands = [pointer._memory, pointer._offset, *extents, *steps]
    array = build.value("view", operands, ArrayType(pointer.dtype, len(extents)))
    return whole_view(Mut, pointer._name, array)
