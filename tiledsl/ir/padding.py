"""Adding zeros changes nothing, so an addition can be widened to all of its tile's box."""

from __future__ import annotations

from collections.abc import Sequence

from .builder import Builder
from .core import Constant, Op, Value
from .dtypes import i32, i64
from .ops.memory import Access
from .types import Shape, TileType, resized


def access_with(operands: Sequence[Value], add: Op) -> Access:
    """That of an `accumulate`, with other operands."""
    return Access.of(Op(add.kind, operands, attributes=add.attributes))


def positions(build: Builder, shape: Shape, axis: int) -> Value:
    """A tile of each position's index along `axis`."""
    steps = build.value("iota", [], TileType(i32, (shape[axis],)))
    return build.broadcast(
        build.reshape(steps, resized((1,) * len(shape), axis, shape[axis])), shape
    )


def whole_box(build: Builder, access: Access, shape: Shape) -> Access:
    """The same place, cut short only by the ends of its array."""
    counts, skips, type = [], {}, TileType(i32)
    for axis, (origin, size) in enumerate(zip(access.origins, access.box(shape))):
        extent = build.value("dim", [access.array], TileType(i64), axis=axis)
        if axis in access.skips:
            counts.append(build.value("overlap", [origin, extent], type, size=size, signed=True))
            skips[axis] = build.value("overhang", [origin], type, size=size)
        else:
            counts.append(build.value("overlap", [origin, extent], type, size=size))
    return access._replace(counts=counts, skips=skips)


def padded(build: Builder, access: Access, wider: Access) -> Value:
    """The tile that adds as much at `wider` as that of `access` does at its own place."""
    (tile,) = access.rest
    calculate, zero = build.elementwise, Constant(0, tile.dtype)
    for axis, size in enumerate(access.box(tile.shape)):
        count, skip = access.counts[axis], access.skips.get(axis)
        if skip is not None and skip != wider.skips[axis]:
            is_reached = calculate(
                "le", skip, positions(build, tile.shape, access.axes.index(axis))
            )
            tile = calculate("select", is_reached, tile, zero)
        if count == wider.counts[axis]:
            continue
        if size > 1:
            along = access.axes.index(axis)
            tile = build.value("fill_edge", [tile, count, zero], tile.type, axis=along)
        else:
            tile = calculate("select", calculate("lt", 0, count), tile, zero)
    return tile
