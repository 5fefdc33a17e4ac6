"""Loads and stores of a box of a view, which has a span of each of its array's axes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ..errors import CompileError
from ..ir.core import Value, number_of
from ..ir.dtypes import i32
from ..ir.folding import is_zero
from ..ir.ops.effects import Effect
from ..ir.ops.kinds import KINDS
from ..ir.ops.memory import Access
from ..ir.types import Shape, TileType
from . import arithmetic, gaps
from . import promotion as rules
from .axis_ranges import NO_SKIP, Span
from .context import builder
from .gaps import Gap
from .tiles import Operand, Tile, describe

if TYPE_CHECKING:
    from .views import Tensor

Box = list[Span]
_LATELY = 32
"""Ops."""


def has_rows(box: Box) -> bool:
    """Whether a tile of indices lies between the box and its array, so that it takes a gather."""
    return any(span.within.rows for span in box)


def shape_of(view: Tensor, box: Box) -> Shape:
    return tuple(box[axis].size for axis in view._axes)


def access(view: Tensor, box: Box) -> Access:
    origins, counts = [span.origin for span in box], [span.count for span in box]
    skips = {axis: span.skip for axis, span in enumerate(box) if span.skip != NO_SKIP}
    return Access(view._array, origins, counts, skips, [], view._axes)


def edges(view: Tensor, box: Box) -> gaps.Gaps:
    """The gaps of a tile that lies at `box`. An axis of size 1 has none."""
    build, found = builder(), []
    for axis, array_axis in enumerate(view._axes):
        size, count, skip = box[array_axis].size, box[array_axis].count, box[array_axis].skip
        if size > 1 and number_of(count) != size:
            found.append(Gap((axis,), count, build.location))
        if skip != NO_SKIP:
            positions = build.value("iota", [], TileType(i32, (size,)))
            found.append(Gap((axis,), build.elementwise("le", skip, positions), build.location))
    return tuple(found)


def outside(box: Box) -> gaps.Gaps:
    """Being outside along an axis of size 1 leaves no gap, but does read `pad`."""
    thin = (span.count for span in box if span.size == 1)
    return tuple(Gap((), builder().elementwise("ne", count, 0)) for count in thin)


def _loaded_lately(element: Access) -> Value | None:
    """With one value for both its loads, `x[starts[b] : starts[b] + 8]` has a constant length."""
    for op in reversed(builder().scopes[-1].region.ops[-_LATELY:]):
        if op.kind == "load" and Access.of(op) == element:
            return op.result
        if any(KINDS[inner.kind].effect is Effect.WRITES for inner in op.walk()):
            break
    return None


def load(view: Tensor, box: Box, pad: Operand | None) -> Tile:
    place, type = access(view, box), TileType(view.dtype, shape_of(view, box))
    earlier = None if type.shape else _loaded_lately(place)
    value = earlier or builder().value("load", place.place, type, **place.attributes)
    if pad is None:
        return Tile(value, edges(view, box))
    filler = arithmetic.filler(pad, view.dtype)
    if is_zero(filler):  # The load has seen to that.
        return Tile(value)
    return Tile(gaps.filled(value, [*edges(view, box), *outside(box)], filler))


def fitted(view: Tensor, shape: Shape, t: Any) -> Tile:
    """`t`, converted and broadcast to be written to a box of `shape`."""
    rules.expect_convertible(t, view.dtype, "store")
    tile = arithmetic.astype(t, view.dtype)
    surplus = max(tile.ndim - len(shape), 0)
    if set(tile.shape[:surplus]) <= {1}:
        tile = tile.reshape(tile.shape[surplus:])
    try:
        return tile.broadcast(shape)
    except CompileError:
        raise CompileError(
            f"cannot store {describe(t)} to a piece of shape {shape}; reshape or permute it"
        ) from None


def store(view: Tensor, box: Box, t: Any) -> None:
    build, tile, place = builder(), fitted(view, shape_of(view, box), t), access(view, box)
    for gap in tile._gaps:
        if gap.is_edge:
            axis = view._axes[gap.axes[0]]
            place.counts[axis] = build.elementwise("minimum", place.counts[axis], gap.value)
    others = [gap for gap in tile._gaps if not gap.is_edge]
    mask = [gaps.present(others, tile.shape)] if others else []
    build.op("store", [*place.place, tile._value, *mask], **place.attributes)
