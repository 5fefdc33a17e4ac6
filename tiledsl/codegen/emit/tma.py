"""Lowers loads and stores by TMA."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ...ir.core import Op, Value
from ...ir.ops.memory import Access
from ...ir.types import Digit
from .. import buffers, layouts, program
from ..layouts import COLUMN, ROW
from ..targets import WARP
from . import transfers
from .fragments import STEP, strip
from .state import Emitter, Registers, lowers
from .transfers import listed, packed
from .writer import TRUE, Index, Register, literal

_STORE_MATRICES = "stmatrix.sync.aligned.m8n8.x4.shared.b16"
_EVICT_FIRST = "createpolicy.fractional.L2::evict_first.b64 $0, 1.0;"
_FRAGMENT_LANES = Digit(4, COLUMN, 2), Digit(8, ROW, 1)


def map_address(emitter: Emitter, number: int) -> Register:
    return emitter.writer.value("i64", f"ptrtoint ptr %map.{number} to i64")


class _Boxes:
    """The operands that name a box of an access: its tensor map, and the box's corner."""

    def __init__(self, emitter: Emitter, op: Op, rows: int = 0) -> None:
        self.writer, self.map = emitter.writer, program.tensor_map(emitter.kernel, op, rows)
        self.address = map_address(emitter, emitter.tensor_maps.index(self.map))
        origins: Sequence[Value] = Access.of(op).origins
        narrow = (
            self.writer.convert("trunc", emitter.scalar(origins[a]), "i32") for a in self.map.axes
        )
        self.origin = [emitter.index(register) for register in narrow]
        self.rank, (self.columns, self.rows) = len(self.origin), (*self.map.box, 1)[:2]
        self.sides = op.attributes.get("box", ())[::-1]
        self.text = f"[#0, {listed('#', range(1, self.rank + 1))}]"

    def at(self, row: Index | int, column: Index | int, is_inside: Register = TRUE) -> Registers:
        """A box that lies before the array's first row is loaded as zeros."""
        corner = [self.origin[0] + column, *self.origin[1:]]
        if self.rank == 1:
            return [self.address, corner[0].register]
        for axis, side in enumerate(self.sides[:-1], 1):
            corner[axis], row = corner[axis] + row % side, row // side
        corner[len(self.sides) or 1] += row
        registers = [coordinate.register for coordinate in corner]
        registers[1] = self.writer.select(is_inside, registers[1], literal(-self.rows))
        return [self.address, *registers]


def _rows_present(emitter: Emitter, op: Op) -> Index:
    access, writer = Access.of(op), emitter.writer
    counts = list(map(emitter.index, access.counts))
    thin = (c.compare("sgt", 0) for axis, c in enumerate(counts) if axis not in access.axes)
    rows = counts[access.axes[ROW]].register
    return emitter.index(writer.select(writer.both(*thin), rows, literal(0)))


class _Loader:
    def __init__(self, emitter: Emitter, op: Op) -> None:
        self.emitter, self.writer, self.op = emitter, emitter.writer, op
        self.buffer, ring, slot = Access.of(op).rest
        self.barrier = emitter[ring].full(emitter.index(slot))
        self.top, self.height = op.attributes.get("part", (0, self.buffer.shape[ROW]))
        self.policies: Registers = []
        if "streamed" in op.attributes:
            self.policies = self.writer.asm(_EVICT_FIRST, outputs=["i64"], is_pure=True)

    def send(
        self,
        boxes: _Boxes,
        rows: Sequence[Index | int],
        is_inside: Register = TRUE,
        to_both: bool = False,
    ) -> Registers:
        rank, extras = boxes.rank, [literal(0b11, "i16")] * to_both + self.policies
        # PTX can name the block's own memory from version 8.6 on.
        space = "cluster" if to_both or self.emitter.target.ptx_version < 86 else "cta"
        text = (
            f"cp.async.bulk.tensor.{rank}d.shared::{space}.global.mbarrier::complete_tx::bytes"
            f"{'.multicast::cluster' * to_both}{'.L2::cache_hint' * len(self.policies)}"
            f" [#{rank + 1}], {boxes.text}, [#{rank + 2}]"
            f"{''.join(f', #{rank + 3 + n}' for n in range(len(extras)))};"
        )
        for column in range(0, self.buffer.shape[COLUMN], boxes.columns):
            for row in rows:
                offset = buffers.plain_offset(buffers.type_of(self.buffer), self.top + row, column)
                target = self.emitter[self.buffer] + offset
                corner = boxes.at(row, column, is_inside)
                self.writer.asm(text, *corner, target.register, self.barrier, *extras)
        return []

    def whole(self) -> Registers:
        boxes = _Boxes(self.emitter, self.op)
        return self.send(boxes, range(0, self.height, math.prod(boxes.map.box[1:])))

    def half_for_both(self) -> Registers:
        boxes, half = _Boxes(self.emitter, self.op), self.height // 2
        first = self.emitter.index(self.writer.special("cluster.ctarank")) * half
        return self.send(boxes, [first + row for row in range(0, half, boxes.rows)], to_both=True)

    def cut_short(self, count: Index, skip: Index | None) -> Registers:
        """In groups of rows, but for those that an edge falls in, which go row by row."""
        writer, (group, _) = self.writer, program.EDGE_BOX_ROWS

        def send_from(row: Index, rows: int) -> Registers:
            is_inside = writer.both(
                row.compare("slt", count), row.compare("sge", skip) if skip else TRUE
            )
            self.send(_Boxes(self.emitter, self.op, rows), [row], is_inside)
            return [(row + rows).register]

        def step(state: Registers) -> Registers:
            row = self.emitter.index(state[0])
            is_cut = (row // group).compare("eq", count // group)
            if skip:
                is_cut = writer.binary("or", is_cut, (row // group).compare("eq", skip // group))
            return writer.branch(is_cut, [lambda: send_from(row, 1), lambda: send_from(row, group)])

        writer.loop([literal(0)], lambda s: writer.binary("icmp slt", s[0], self.height), step)
        return []


@lowers("tma_load")
def _tma_load(emitter: Emitter, op: Op) -> None:
    with emitter.one_producer():
        _load(emitter, op)


def _load(emitter: Emitter, op: Op) -> None:
    loader, writer = _Loader(emitter, op), emitter.writer
    if op.attributes.get("multicast"):
        is_paired = emitter[Access.of(op).rest[1]].is_paired
        writer.branch(is_paired, [loader.half_for_both, loader.whole])
    elif "rows" in op.attributes:
        count, skipped = _rows_present(emitter, op), Access.of(op).skips.get(op["axes"][ROW])
        skip = emitter.index(skipped) if skipped else None
        arms = [loader.whole, lambda: loader.cut_short(count, skip)]
        writer.branch((count - (skip or 0)).compare("eq", op["rows"]), arms)
    else:
        loader.whole()


def _send_strip(
    emitter: Emitter, op: Op, boxes: _Boxes, top: Index, left: Index, source: Index
) -> None:
    """A strip that the count cuts short goes row by row."""
    writer, pitch = emitter.writer, boxes.map.swizzle

    def send(box: _Boxes, row: Index | int) -> Registers:
        form = f"async.bulk.tensor.{box.rank}d.global.shared::cta"
        instruction = f"cp.reduce.{form}.add" if "adds" in op.attributes else f"cp.{form}"
        operands = *box.at(top + row, left), (source + row * pitch).register
        writer.asm(f"{instruction}.bulk_group {box.text}, [#{box.rank + 1}];", *operands)
        return []

    if "rows" not in op.attributes:
        send(boxes, 0)
        return
    count = _rows_present(emitter, op) - top

    def step(state: Registers) -> Registers:
        send(_Boxes(emitter, op, 1), row := emitter.index(state[0]))
        return [(row + 1).register]

    def row_by_row() -> Registers:
        writer.loop([literal(0)], lambda state: count.compare("sgt", emitter.index(state[0])), step)
        return []

    writer.branch(count.compare("sge", STEP), [lambda: send(boxes, 0), row_by_row])


@lowers("tma_store")
def _tma_store(emitter: Emitter, op: Op) -> None:
    writer, (tile, allocation), boxes = emitter.writer, Access.of(op).rest, _Boxes(emitter, op)
    layout, registers, type = tile.layout, emitter[tile], buffers.type_of(allocation)
    warp = emitter.first_of(WARP)
    top, left = layouts.coordinates(layout.threads, warp, 2)
    own = emitter[allocation] + warp // WARP * (2 * STEP * type.swizzle)
    is_narrow = tile.dtype.itemsize == 2
    # stmatrix takes a row's address from each lane. Wider elements go as each lane holds them.
    lanes = (Digit(STEP, ROW, 1), Digit(2, COLUMN, 8)) if is_narrow else _FRAGMENT_LANES
    targets = transfers.SharedAddresses(
        emitter, own, lanes, 2, lambda *at: buffers.offset(type, *at)
    )
    pieces = [
        at
        for at in layouts.register_places(layout, 2)
        if at[ROW] % STEP == at[COLUMN] % boxes.columns == 0
    ]
    if not all(load["read_only"] for load in emitter.kernel.find("load")):
        writer.asm("fence.proxy.async.global;")  # The tile may replace one that the warp loaded.
    is_leader = emitter.is_first_lane()
    for turn, (row, column) in enumerate(pieces):
        # After an odd number of pieces, the next tile starts in the buffer that was used last.
        pending = 0 if turn == 0 and len(pieces) % 2 else 1
        writer.asm(f"cp.async.bulk.wait_group.read {pending};", when=is_leader)
        emitter.sync_warp()
        half = turn % 2 * STEP
        for step in range(0, boxes.columns, STEP):
            places = strip(layout, row, range(column + step, column + step + STEP))
            elements = [registers[place] for place in places]
            if is_narrow:
                target = targets[half, step]
                text = f"{_STORE_MATRICES} {target.operand(0)}, {listed('#', range(1, 5))};"
                writer.asm(text, target.base.register, *packed(emitter, elements))
            else:
                for n in range(4):
                    target = targets[half + n % 2 * 8, step + n // 2 * 8]
                    transfers.store(writer, "shared", target, elements[2 * n : 2 * n + 2])
        emitter.fence_proxy()
        emitter.sync_warp()
        with writer.when(is_leader):
            _send_strip(emitter, op, boxes, top + row, left + column, own + half * type.swizzle)
            writer.asm("cp.async.bulk.commit_group;")


@lowers("drain_stores")
def _drain_stores(emitter: Emitter, op: Op) -> None:
    emitter.writer.asm("cp.async.bulk.wait_group.read 0;", when=emitter.is_first_lane())
