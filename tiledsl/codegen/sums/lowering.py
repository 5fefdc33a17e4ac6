"""Makes the additions to sums stores, updates or atomics, each to its block's copy."""

from __future__ import annotations

from collections.abc import Sequence

from ...ir.analysis import places
from ...ir.core import Constant, Kernel, Op, Value
from ...ir.dtypes import boolean, i32, i64
from ...ir.ops.arrays import parameters_behind
from ...ir.ops.indexed import Indexing
from ...ir.ops.memory import Access
from ...ir.ops.sums import ADDS, wide_dtype
from ...ir.padding import access_with, padded, positions, whole_box
from ...ir.rewrite import Rewriter
from ...ir.types import ArrayType, Shape, TileType
from ...ir.verifier import verify
from .looping import Looper
from .promotion import Promoter
from .scheme import SumScheme


def adds_to(kernel: Kernel, parameter: int) -> list[Op]:
    array = kernel.body.arguments[parameter]
    return [op for op in kernel.find(*ADDS) if array in parameters_behind(op.operands[0])]


class Prepared:
    """A kernel whose blocks loop along some axes of its grid, and keep totals in registers."""

    def __init__(self, kernel: Kernel, looped: Sequence[int]) -> None:
        looper = Looper(kernel, looped)
        promoter = Promoter(looper.run())
        self.kernel = promoter.run()
        self.nesting = places.Nesting(self.kernel)
        ids = looper.blocks.results
        self.grid_axes = {promoter[looper[index]]: axis for axis, index in enumerate(ids)}

    def without_atomics(self, parameter: int, shared: tuple[int, ...]) -> SumScheme:
        adds = adds_to(self.kernel, parameter)
        if not places.adds_once(self.nesting, adds):
            return SumScheme(parameter, shared, "update")
        cover = places.cover(self.nesting, adds, self.grid_axes)
        return SumScheme(parameter, shared, "store", cover)

    def lowered(self, sums: Sequence[SumScheme]) -> Kernel:
        """Its last parameters are the copies of each sum that is not made in place."""
        verify(kernel := _Lowerer(self.kernel, sums).run())
        return kernel


class _Lowerer(Rewriter):
    def __init__(self, kernel: Kernel, sums: Sequence[SumScheme]) -> None:
        super().__init__(kernel)
        (self.blocks,) = kernel.find("blocks")
        self.sums = {kernel.body.arguments[each.parameter]: each for each in sums}
        self.workspaces = {
            array: Value(
                ArrayType(wide_dtype(array.dtype), array.rank + 1), name=f"{array.name}.copies"
            )
            for array, each in self.sums.items()
            if not each.in_place
        }
        self.builder.scopes[0].region.arguments += self.workspaces.values()

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op.kind == "scatter_accumulate":
            array, mask, indices, (tile,) = Indexing.of(Op(op.kind, self.operands(op)))
            self.atomic(array, mask, indices, tile)
        elif op.kind == "accumulate":
            self.accumulate(access_with(self.operands(op), op))
        else:
            return self.copy(op)
        return []

    def copy_of(self, array: Value) -> tuple[Value, list[Value]]:
        """The array that has this block's copy of a sum, and the copy's index there, if any."""
        if restride := array.made_by("restride"):
            return self.restrided_copy(restride), []
        if array not in self.workspaces:
            return array, []
        calculate, workspace = self.builder.elementwise, self.workspaces[array]
        is_atomic = self.sums[array].method == "atomic"
        number: Value = Constant(0, i64)
        for axis in range(len(self.blocks.results)) if is_atomic else self.sums[array].shared:
            number = calculate("mul", number, self[self.blocks.operands[axis]])
            number = calculate("add", number, self[self.blocks.results[axis]])
        if is_atomic:
            copies = self.builder.value("dim", [workspace], TileType(i64), axis=0)
            number = calculate("mod", number, copies)
        return workspace, [number]

    def restrided_copy(self, restride: Op) -> Value:
        """Its offset and strides are those of a dense sum, as each copy is."""
        build, (array, offset, *sizes) = self.builder, restride.operands
        workspace, (number,) = self.copy_of(array)
        stride = build.value("stride", [workspace], TileType(i64), axis=0)
        offset = build.elementwise("add", build.elementwise("mul", number, stride), offset)
        type = ArrayType(workspace.dtype, restride.result.rank)
        return build.value("restride", [workspace, offset, *sizes], type)

    def accumulate(self, access: Access) -> None:
        build, method = self.builder, self.sums[parameters_behind(access.array)[0]].method
        (tile,) = access.rest
        if method == "atomic":
            return self.atomic(access.array, *self.indexing(access, tile.shape), tile)
        # Zeros are stored where the tile stops short, so that the tiles of a grid fill the copy.
        box = whole_box(build, access, tile.shape)
        tile = padded(build, access, box)
        array, copy = self.copy_of(access.array)
        origins, counts = [*copy, *box.origins], [Constant(1, i32)] * len(copy) + box.counts
        skips = {axis + len(copy): skip for axis, skip in box.skips.items()}
        box = Access(array, origins, counts, skips, [], tuple(a + len(copy) for a in box.axes))
        if method == "update":
            old = build.value("load", box.place, tile.type, **box.attributes)
            tile = build.elementwise("add", old, tile)
        build.op("store", [*box.place, build.cast(tile, array.dtype)], **box.attributes)

    def indexing(self, access: Access, shape: Shape) -> tuple[Value, list[Value]]:
        """The mask and the indices of an access."""
        build, calculate, indices = self.builder, self.builder.elementwise, []
        mask: Value = Constant(True, boolean)
        for axis, (origin, count) in enumerate(zip(access.origins, access.counts)):
            steps: Value = Constant(0, i32)
            if axis in access.axes:
                steps = positions(build, shape, access.axes.index(axis))
            mask = calculate("and", mask, calculate("lt", steps, count))
            if axis in access.skips:
                mask = calculate("and", mask, calculate("le", access.skips[axis], steps))
            indices.append(calculate("add", build.cast(steps, origin.dtype), origin))
        return mask, indices

    def atomic(self, array: Value, mask: Value, indices: list[Value], tile: Value) -> None:
        # Every thread holds a scalar, and only one must add it.
        tile = self.builder.broadcast(tile, tile.shape or (1,))
        array, copy = self.copy_of(array)
        operands = [array, mask, *copy, *indices, tile]
        self.builder.op("atomic", operands, [tile.type], operation="add")
