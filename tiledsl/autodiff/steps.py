"""Collects a backward pass's kernels, with the small ones that copy and add whole arrays."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from ..errors import Location
from ..ir.builder import Builder
from ..ir.core import Constant, Kernel, Region, Value
from ..ir.dtypes import DType, i32
from ..ir.ops.arrays import parameters_reached
from ..ir.ops.memory import Access
from ..ir.ops.sums import wide_dtype
from ..ir.types import ArrayType, TileType
from .buffers import Purpose, Workspace
from .flow import WRITES
from .parameters import with_parameters
from .reverse.layouts import Orders, permuting
from .terms import Term, extent_of, zeros

_ROWS, _COLUMNS = 16, 128


def gradient_like(array: Value, dtype: DType, suffix: str = "") -> Value:
    return Value(ArrayType(dtype, array.rank), name=f"d{array.name}{suffix}")


class Steps:
    def __init__(self, forward: Kernel, orders: Orders) -> None:
        self.orders = orders
        self.name, self.location = forward.name, forward.find("blocks")[0].location
        self.kernels: list[Kernel] = []
        self.workspaces: list[Workspace] = []

    def _workspace(self, like: Value, suffix: str, what: str) -> Value:
        array, build = gradient_like(like, wide_dtype(like.dtype), suffix), Builder(Region())
        extents = [extent_of(build, like, axis) for axis in range(like.rank)]
        what = f"{what} of `{like.name}`, in {array.dtype}"
        self.workspaces.append(Workspace(array, extents, Purpose.STAGED, what, self.location))
        return array

    def _add(self, suffix: str, target: Value, sources: Sequence[Value], orders: Orders) -> None:
        kernel = _adding_kernel(self.name + suffix, target, sources, orders, self.location)
        self.kernels.append(with_parameters(kernel, {}))

    def check(self, kernel: Kernel) -> None:
        if kernel.find("assert"):
            kernel.name += "_check"
            self.kernels.append(with_parameters(kernel, {}))

    def copy(self, output: Value, cotangent: Value | None) -> Value:
        """A dense copy of a cotangent, which the reverse pass may change."""
        copy = self._workspace(output, ".copy", "the cotangent")
        orders = {copy: self.orders.get(output, ())}
        self._add("_copy", copy, [cotangent] if cotangent else [], orders)
        return copy

    def write_gradients(
        self, inputs: Sequence[Value], kernels: Sequence[Kernel]
    ) -> dict[Value, Value]:
        """A gradient that several kernels write, or none, is added up from their parts."""
        gradients = {each: gradient_like(each, each.dtype) for each in inputs}
        written = [parameters_reached(kernel.find(*WRITES)) for kernel in kernels]
        writers = Counter(each for own in written for each in own)
        permuted = {v for v, order in self.orders.items() if list(order) != sorted(order)}
        parts = {each: list[Value]() for each in inputs if writers[each] != 1 or each in permuted}
        for number, (kernel, own) in enumerate(zip(kernels, written)):
            targets = {each: gradients[each] for each in inputs if each in own}
            for each in filter(parts.__contains__, targets):
                targets[each] = self._workspace(each, f".{number}", "a part of the gradient")
                parts[each].append(targets[each])
            self.kernels.append(with_parameters(kernel, targets))
        for each, sources in parts.items():
            orders = dict.fromkeys(sources, self.orders.get(each, ()))
            self._add(f"_total_{each.name}", gradients[each], sources, orders)
        return gradients

    def used_workspaces(self) -> list[Workspace]:
        used = {each for kernel in self.kernels for each in kernel.body.arguments}
        return [each for each in self.workspaces if each.array in used]


def _adding_kernel(
    name: str, target: Value, sources: Sequence[Value], orders: Orders, location: Location | None
) -> Kernel:
    """`target = sum(sources)`, for arrays of one shape."""
    build, rank = Builder(body := Region()), target.rank
    build.location = location
    shape = (_ROWS * _COLUMNS,) if rank == 1 else (_ROWS, _COLUMNS)[: rank and 2]
    sizes = (1,) * (rank - len(shape)) + shape
    extents = [Term(build, extent_of(build, target, axis)) for axis in range(rank)]
    grid = [extent.cdiv(size).value for extent, size in zip(extents, sizes)]
    ids = build.op("blocks", grid, [each.type for each in grid]).results
    origins = [(Term(build, id) * size).value for id, size in zip(ids, sizes)]
    counts = [
        build.value("overlap", [at, extent.value], TileType(i32), size=size)
        if size > 1
        else Constant(1, i32)
        for at, extent, size in zip(origins, extents, sizes)
    ]

    def laid_out(array: Value) -> Value:
        numbers = permuting(build, array, orders.get(array))
        return build.value("restride", [array, *numbers], array.type) if numbers else array

    axes = tuple(range(rank - len(shape), rank))
    access = Access(laid_out(target), origins, counts, {}, [], axes)
    total = Term(build, zeros(build, TileType(wide_dtype(target.dtype), shape)))
    for source in sources:
        place = access._replace(array=laid_out(source)).place
        tile = build.value("load", place, TileType(source.dtype, shape), **access.attributes)
        total += build.cast(tile, total.value.dtype)
    build.op("store", [*access.place, total.astype(target.dtype).value], **access.attributes)
    return Kernel(name, body)
