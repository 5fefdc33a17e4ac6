"""Gather, scatter and atomics on a view."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ..errors import CompileError
from ..ir.core import Constant, Value
from ..ir.dtypes import boolean, i64
from ..ir.ops.indexed import has_atomic
from ..ir.types import TileType
from . import arithmetic, gaps, integers
from . import promotion as rules
from .context import builder
from .gaps import Gap
from .tiles import Tile, describe

if TYPE_CHECKING:
    from .views import Tensor


class Places:
    """The positions that index tiles name in a view, and the values that go there."""

    def __init__(self, view: Tensor, indices: Any, mask: Any, values: Sequence[Any] = ()) -> None:
        build, listed = builder(), indices if isinstance(indices, tuple) else (indices,)
        if len(listed) != view.ndim or not listed:
            raise CompileError(f"{view} needs a tuple of {view.ndim} indices, not {len(listed)}")
        for index in listed:
            if not rules.dtype_of(index).is_integer:
                raise CompileError(f"an index must be an integer, not {describe(index)}")
            if isinstance(index, int):
                rules.as_view_index(index)
        for value in values:
            rules.expect_convertible(value, view.dtype, "store")
        operands = [*listed, *values, *([] if mask is None else [mask])]
        self.shape = rules.broadcast_shapes(*map(rules.shape_of, operands))
        self.values = [
            arithmetic.astype(v, view.dtype).broadcast(self.shape)._value for v in values
        ]
        missing = [gap for o in operands for gap in self.widened(rules.gaps_of(o), o)]
        if mask is not None:
            missing += self.gap(rules.coerce(mask, boolean))

        self.indices, self.is_inside = [], []
        along = dict(zip(view._axes, listed))
        for axis, extent in enumerate(view._clipped()._ranges):
            if extent.fixed_count is not None:
                self.indices.append(extent.start)
                self.is_inside.append(Gap((), build.elementwise("ne", extent.fixed_count, 0)))
                continue
            index = rules.coerce(along[axis], i64)
            origin = extent.origin(index)
            tests = [build.elementwise("le", 0, index), build.elementwise("lt", index, extent.size)]
            if extent.limit is not None:
                tests.append(build.elementwise("lt", origin, extent.limit))
            missing += [gap for test in tests for gap in self.gap(test)]
            self.indices.append(build.broadcast(origin, self.shape) if origin.shape else origin)
        self.gaps = gaps.union(missing)
        self.array = view._array
        view._note_read()

    def widened(self, missing: gaps.Gaps, operand: Any) -> gaps.Gaps:
        return gaps.widened(missing, len(rules.shape_of(operand)), len(self.shape))

    def gap(self, test: Value) -> gaps.Gaps:
        if test == Constant(True, boolean):
            return ()
        axes = [axis for axis, size in enumerate(test.shape) if size > 1]
        gap = gaps.from_mask(test, test.shape, axes, builder().location)
        return gaps.widened((gap,), test.rank, len(self.shape))

    def operands(self) -> list[Value]:
        mask = gaps.present([*self.gaps, *self.is_inside], self.shape)
        return [self.array, mask, *self.indices, *self.values]


def gather(view: Tensor, indices: Any, mask: Any, pad: Any) -> Tile:
    places = Places(view, indices, mask)
    value = builder().value("gather", places.operands(), TileType(view.dtype, places.shape))
    if pad is None:
        return Tile(value, places.gaps)
    outside = [*places.gaps, *places.is_inside]
    return Tile(gaps.filled(value, outside, arithmetic.filler(pad, view.dtype)))


def scatter(view: Tensor, indices: Any, t: Any, mask: Any) -> None:
    view._expect_writable()
    builder().op("scatter", Places(view, indices, mask, [t]).operands())


def atomic(view: Tensor, operation: str, indices: Any, mask: Any, *values: Any) -> Tile:
    view._expect_writable()
    if not has_atomic(operation, view.dtype):
        kinds = "integers" if operation in ("and", "or", "xor") else "numbers"
        raise CompileError(f"atomic_{operation} takes {kinds} of 16 bits or more, not {view.dtype}")
    if operation in ("max", "min"):
        values = (integers.saturated(values[0], view.dtype),)
    build, places = builder(), Places(view, indices, mask, values)
    # Every thread holds a scalar, but only one may update it, so it becomes a tile of one element.
    places.values = [build.broadcast(value, places.shape or (1,)) for value in places.values]
    old = build.op("atomic", places.operands(), [places.values[0].type], operation=operation)
    return Tile(build.reshape(old.result, places.shape), places.gaps)
