"""Ops on global memory.

An access names an array and, for each of the array's axes, an origin and a count. It touches
only the first `count` positions from `origin`; a load gives zero for the rest. Tile axis `i` runs
along array axis `axes[i]`, and the tile is one element thick along the other array axes.
An array axis of extent 1 repeats, as in NumPy's broadcasting.

Along the array axes in `skipping`, it also leaves out the first `skip` positions, so the origin may
lie before the array's start.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ..core import Op, Value
from ..dtypes import boolean, i32, i64
from ..types import Shape, TileType
from .effects import Effect, reads, writes
from .kinds import Machine, declare, expect_tiles
from .signatures import expect, optional

READS, WRITES = ("load", "gather"), ("store", "scatter", "atomic")
ACCESSES = READS + WRITES
PLACE = "array: array, origins: index[axes], counts: i32[axes], skips: i32[skipping]"
PLACED: dict[str, Any] = {"axes": tuple, "skipping": optional(tuple)}
ACCESS_FACTS: dict[str, Any] = {
    "contiguous": optional(int, None),
    "vector": optional(int),
    "unit_axis": optional(int),
    "dense": optional(tuple),
    **dict.fromkeys(["whole_vectors", "boxed", "row_boxed"], optional(bool)),
}
"""What specialising writes into an access. `AccessFacts` says what each means."""


class Access(NamedTuple):
    """The parts of an op whose operands start with an array and a place in it."""

    array: Value
    origins: list[Value]
    counts: list[Value]
    skips: dict[int, Value]
    """By array axis."""
    rest: list[Value]
    axes: tuple[int, ...]

    @staticmethod
    def of(op: Op) -> Access:
        array, *others = op.operands
        rank, skipping = array.rank, op.attributes.get("skipping", ())
        origins, counts, others = others[:rank], others[rank : 2 * rank], others[2 * rank :]
        skips = dict(zip(skipping, others))
        return Access(array, origins, counts, skips, others[len(skipping) :], op["axes"])

    @property
    def place(self) -> list[Value]:
        return [self.array, *self.origins, *self.counts, *self.skips.values()]

    @property
    def attributes(self) -> dict[str, Any]:
        """Those that say how to read `place`."""
        return {"axes": self.axes} | ({"skipping": tuple(self.skips)} if self.skips else {})

    def box(self, shape: Shape) -> Shape:
        """The size along each array axis of a tile of `shape`."""
        sizes = dict(zip(self.axes, shape))
        return tuple(sizes.get(axis, 1) for axis in range(self.array.rank))


def accessed_tile(op: Op) -> Value:
    """What an access gives, or else what it writes."""
    if op.results:
        return op.result
    return op.operands[-1] if op.kind == "scatter" else Access.of(op).rest[0]


def expect_access(op: Op) -> Access:
    access = Access.of(op)
    rank = access.array.rank
    expect(len(set(access.axes) & set(range(rank))) == len(access.axes), "has bad axes")
    skipping = op.attributes.get("skipping", ())
    expect(len(set(skipping) & set(access.axes)) == len(skipping), "skips along bad axes")
    return access


def _transfer_rule(op: Op) -> None:
    access, tile = expect_access(op), accessed_tile(op)
    expect_tiles([tile])
    expect(tile.dtype is access.array.dtype, "keeps the array's dtype")
    expect(tile.rank == len(access.axes), "needs an array axis for each tile axis")
    expect(len(op.results) == (op.kind == "load"), "has the wrong number of results")
    for mask in access.rest[1:]:
        expect(mask.dtype is boolean and mask.shape in ((), tile.shape), "has a bad mask")


def touched(op: Op, array: Any, indices: tuple[Any, ...], tile: Any) -> tuple[Any, Any]:
    """The touched part of the array and of the tile, both in the array's axis order."""
    access, rank = Access.of(op), array.ndim
    skips = dict(zip(access.skips, indices[2 * rank :]))
    inside = [
        range(size)[max(int(skips.get(axis, 0)), 0) : max(int(count), 0)]
        for axis, (count, size) in enumerate(zip(indices[rank:], access.box(tile.shape)))
    ]
    spans = []
    for origin, part, extent in zip(map(int, indices), inside, array.shape):
        start, stop = origin + part.start, origin + part.stop
        if all(inside) and extent != 1 and not (start >= 0 and stop <= extent):
            raise IndexError(f"{op.kind} reaches outside its array")
        spans.append(slice(0, min(len(part), 1)) if extent == 1 else slice(start, stop))
    boxed: Any = tile.transpose(np.argsort(access.axes))
    boxed = np.expand_dims(boxed, tuple(set(range(rank)) - set(access.axes)))
    return array[(*spans, ...)], boxed[(*(slice(p.start, p.stop) for p in inside), ...)]


@declare(
    "load",
    PLACE,
    _transfer_rule,
    Effect.READS,
    reads("array"),
    **PLACED,
    **ACCESS_FACTS,
    shift=optional(int),
    clipped=optional(bool),
    streamed=optional(bool),
    read_only=optional(bool),
    warp_buffers=optional(tuple),
)
def _load(_: Machine, op: Op, array: Any, *indices: Any) -> Any:
    """A tile of an array, with zeros past the counts and before the skips."""
    tile = np.zeros(op.result.shape, array.dtype)
    source, target = touched(op, array, indices, tile)
    if target.size:
        target[...] = source
    return tile


@declare(
    "store",
    f"{PLACE}, tile: tile, mask: tile?",
    _transfer_rule,
    Effect.WRITES,
    writes("array"),
    **PLACED,
    **ACCESS_FACTS,
    warp_buffers=optional(tuple),
)
def _store(_: Machine, op: Op, array: Any, *operands: Any) -> Any:
    """Writes a tile from the skips to the counts, where the mask is true."""
    placed = len(Access.of(op).place) - 1
    indices, (tile, *mask) = operands[:placed], operands[placed:]
    target, source = touched(op, array, indices, np.asarray(tile))
    where = touched(op, array, indices, np.broadcast_to(mask[0], tile.shape))[1] if mask else True
    if source.size:
        np.copyto(target, source, where=where)
    return []


def farthest_index(size: int) -> int:
    """The greatest index of a tile of `size` whose start fits 64 bits."""
    return i64.limits[1] // size


def _tile_start_rule(op: Op) -> None:
    expect(op.result.type == TileType(i64), "gives an i64")
    expect(0 < op["size"] < 1 << 31, "needs a positive size")


@declare("tile_start", "index: i64", _tile_start_rule, size=int)
def _tile_start(_: Machine, op: Op, index: Any) -> Any:
    """`index * size`, but it saturates: a tile far outside its view must not wrap back in."""
    farthest = farthest_index(op["size"])
    return np.int64(min(max(int(index), -farthest), farthest) * op["size"])


def _overlap_rule(op: Op) -> None:
    expect(op.result.type == TileType(i32), "gives an i32 count")
    expect(0 < op["size"] < 1 << 31, "needs a positive size")


@declare("overlap", "origin: index, limit: index", _overlap_rule, size=int, signed=optional(bool))
def _overlap(_: Machine, op: Op, origin: Any, limit: Any) -> Any:
    """How many of `size` positions from `origin` lie below `limit`. Unless it is `signed`, none do
    if `origin` < 0."""
    if origin < 0 and not is_signed(op):
        return np.int32(0)
    return np.int32(min(max(int(limit) - int(origin), 0), op["size"]))


def is_signed(overlap: Op) -> bool:
    return bool(overlap.attributes.get("signed"))


@declare("overhang", "origin: index", _overlap_rule, size=int)
def _overhang(_: Machine, op: Op, origin: Any) -> Any:
    """How many of `size` positions from `origin` lie below 0."""
    return np.int32(min(max(-int(origin), 0), op["size"]))
