"""The rules for memory. A write reads its output's cotangent, and a read adds to a gradient."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping

from ...ir.builder import Builder
from ...ir.core import Op, Value
from ...ir.ops.gradients import cotangent_type
from ...ir.ops.indexed import Indexing
from ...ir.ops.memory import Access
from ...ir.padding import positions
from ...ir.types import Shape, TileType, resized
from ..flow import written_tile
from ..terms import Term, extent_of, zeros
from .cotangents import Cotangent, Mask, edges_of, least_of, masks_of
from .views import Target, Views


def masks_at(build: Builder, access: Access, shape: Shape) -> list[Mask]:
    masks = []
    for axis, (count, size) in enumerate(zip(access.counts, access.box(shape))):
        along = access.axes.index(axis) if axis in access.axes else None
        masks += edges_of(build, count, along, size)
        if along is not None and axis in access.skips:
            places = positions(build, resized((1,) * len(shape), along, size), along)
            masks += masks_of(build, (Term(build, places) >= access.skips[axis]).value)
    return masks


def _with_own_edges(build: Builder, access: Access, parameter: Value) -> Access:
    """Without the other bounds on each count. Only such a load can go by TMA."""
    counts = []
    for axis, (origin, count) in enumerate(zip(access.origins, access.counts)):
        ends = [origin, extent_of(build, parameter, axis)]
        own = (v for v in least_of(count) if (op := v.made_by("overlap")) and op.operands == ends)
        counts.append(next(own, count))
    return access._replace(counts=counts)


class Memory:
    """Its methods take an op whose operands are those of the reverse pass.

    A gradient is added to its input itself, until the kernels get their parameters.
    """

    def __init__(
        self,
        views: Views,
        inputs: Collection[Value],
        cotangents: Mapping[Value, Value],
        consumed: Collection[Value],
    ) -> None:
        """An output that is read, or that may be written twice, has its cotangent `consumed`: the
        reverse pass has a copy, which each write clears and each read adds to."""
        self.build, self.views = views.build, views
        self.inputs, self.cotangents, self.consumed = inputs, cotangents, consumed

    def undo_write(self, op: Op) -> Iterator[Cotangent]:
        for target in self.views.targets(op.operands[0]):
            if (array := self.cotangents.get(target.parameter)) is not None:
                read = self._read_box if "axes" in op.attributes else self._read_elements
                g = read(op, target, array).masked(masks_of(self.build, target.is_chosen.value))
                yield g.moved(self.build.cast(g.tile, cotangent_type(written_tile(op)).dtype))

    def _read_box(self, op: Op, target: Target, array: Value) -> Cotangent:
        build, (tile, *mask) = self.build, Access.of(op).rest
        access, type = target.access(Access.of(op), array), TileType(array.dtype, tile.shape)
        box = access if target.restride else _with_own_edges(build, access, target.parameter)
        g = Cotangent(build, build.value("load", box.place, type, **box.attributes))
        kept = masks_at(build, access, tile.shape) + [m for v in mask for m in masks_of(build, v)]
        g = g.masked([m for m in masks_at(build, box, tile.shape) if m in kept], are_applied=True)
        if target.parameter in self.consumed:
            self._store(access, target, zeros(build, type), *mask)
        return g.masked(kept)

    def _store(self, access: Access, target: Target, tile: Value, *masks: Value) -> None:
        if not access.counts:
            masks = ((target.is_chosen & masks[0] if masks else target.is_chosen).value,)
        self.build.op("store", [*access.place, tile, *masks], **access.attributes)

    def _read_elements(self, op: Op, target: Target, array: Value) -> Cotangent:
        build, place = self.build, target.indexing(Indexing.of(op), array)
        type = TileType(array.dtype, written_tile(op).shape)
        g = Cotangent(build, build.value("gather", place, type))
        if target.parameter in self.consumed:
            build.op("scatter", [*place, zeros(build, type)])
        return g.masked(masks_of(build, place[1]), are_applied=True)

    def undo_read(self, op: Op, g: Cotangent) -> None:
        build = self.build
        for target in self.views.targets(op.operands[0]):
            parameter, own = target.parameter, g.masked(masks_of(build, target.is_chosen.value))
            is_input = parameter in self.inputs
            if not is_input and parameter not in self.consumed:
                continue
            array = parameter if is_input else self.cotangents[parameter]
            if op.kind == "gather":
                place = target.indexing(Indexing.of(op), array)
                tile = own.but_for(masks_of(build, place[1]))
                if is_input:
                    build.op("scatter_accumulate", [*place, tile])
                else:
                    tile = build.broadcast(tile, tile.shape or (1,))
                    build.op("atomic", [*place, tile], [tile.type], operation="add")
                continue
            access = target.access(Access.of(op), array)
            tile = own.but_for(masks_at(build, access, g.tile.shape))
            if is_input:
                build.op("accumulate", [*access.place, tile], **access.attributes)
            else:
                old = build.value("load", access.place, tile.type, **access.attributes)
                self._store(access, target, build.elementwise("add", old, tile))
