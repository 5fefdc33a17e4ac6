"""Lowers the ops on tensor memory. A tensor is its address, and whether it has been written."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator

from ...ir.core import Constant, Op, Value
from .. import buffers, layouts, tensors
from ..targets import WARP, WARPGROUP
from . import transfers
from .fragments import STEP, left_fragments, row_steps, scale_words, strip
from .state import Emitter, Registers, constant, lowers
from .transfers import listed
from .warp_specialisation import Ring
from .writer import TRUE, Register, literal

_MOST_REPEATS = 16
"""Of a load or a store, each of 8 columns."""


class TensorMemory:
    """The block's columns, and the products that its first thread has in flight."""

    def __init__(self, emitter: Emitter, op: Op) -> None:
        self.emitter, self.writer, self.columns = emitter, emitter.writer, op["columns"]
        self.ring: Ring = emitter[op.operands[0]] if op.operands else None  # type: ignore[assignment]
        self.in_flight = self.writer.variable("i32")
        self.in_flight.set(literal(0))
        self.warp = emitter.first_of(WARP)
        answer = transfers.Address(emitter.shared + op["scratch"])
        with self.writer.when(self.warp.compare("eq", 0)):
            text = f"tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [#0], {self.columns};"
            self.writer.asm(text, answer.base.register)
            self.writer.asm("tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;")
        emitter.fence_tensors("before")
        self.writer.asm("bar.sync 0;")
        emitter.fence_tensors("after")
        (start,) = self.writer.asm("ld.shared.b32 $0, [#0];", answer.base.register, outputs=["i32"])
        self.start = emitter.index(start)

    @contextlib.contextmanager
    def issuing(self) -> Iterator[None]:
        """For one product, which signals the ring's next barrier when it ends."""
        slot, _ = self.ring.advance(self.ring.next)
        self.in_flight.set((self.emitter.index(self.in_flight.get()) + 1).register)
        with self.writer.when(self.emitter.thread.compare("eq", 0)):
            self.emitter.fence_tensors("after")
            yield
            self.emitter.commit_products(self.ring.full(slot))

    def wait(self, pending: int) -> None:
        def wait_for_oldest(state: Registers) -> Registers:
            slot, phase = self.ring.advance(self.ring.oldest)
            self.emitter.wait_for_mbarrier(self.ring.full(slot), phase)
            return [self.writer.binary("sub", state[0], 1)]

        (left,) = self.writer.loop(
            [self.in_flight.get()],
            lambda state: self.writer.binary("icmp sgt", state[0], pending),
            wait_for_oldest,
        )
        self.in_flight.set(left)
        self.emitter.fence_tensors("after")

    def pieces(self, tensor: Value) -> Iterator[tuple[Register, int, range]]:
        """The address, the first row and the columns of each of a warp's loads or stores."""
        type = tensors.type_of(tensor)
        corner = layouts.coordinates(type.layout.threads, self.warp, 2)
        own = self.emitter.index(self.emitter[tensor][0]) + tensors.offset(type, *corner)
        width = buffers.warp_columns(type.layout)
        step = math.gcd(width, 8 * _MOST_REPEATS)
        for row in row_steps(type.layout):
            for column in range(0, width, step):
                address = own + tensors.offset(type, row, column)
                yield address.register, row, range(column, column + step)


@lowers("open_tensor_memory")
def _open(emitter: Emitter, op: Op) -> None:
    emitter.tensor_memory = TensorMemory(emitter, op)


@lowers("close_tensor_memory")
def _close(emitter: Emitter, op: Op) -> None:
    memory = emitter.tensor_memory
    emitter.barrier()
    with emitter.writer.when(memory.warp.compare("eq", 0)):
        emitter.fence_tensors("after")
        text = f"tcgen05.dealloc.cta_group::1.sync.aligned.b32 #0, {memory.columns};"
        emitter.writer.asm(text, memory.start.register)


@lowers("tensor_alloc")
def _alloc(emitter: Emitter, op: Op) -> Registers:
    return [(emitter.tensor_memory.start + op["column"]).register, Register("i1", "false")]


@lowers("tensor_slot")
def _slot(emitter: Emitter, op: Op) -> Registers:
    allocation, slot, is_written = op.operands
    offset = emitter.index(slot) * tensors.columns(tensors.type_of(allocation))
    return [(offset + emitter.index(emitter[allocation][0])).register, emitter.scalar(is_written)]


@lowers("tensor_store")
def _store(emitter: Emitter, op: Op) -> Registers:
    writer, (tensor, tile) = emitter.writer, op.operands
    if tensors.holds_scales(tensors.type_of(tensor)):
        stores, is_owner = _scale_stores, emitter.tensor_memory.warp.compare("ult", WARPGROUP)
    else:
        stores, is_owner = _matrix_stores, emitter.is_owner(tile.layout)
    with writer.when(is_owner):
        for shape, address, words in stores(emitter, tensor, tile):
            sources = listed("#", range(1, len(words) + 1))
            writer.asm(f"tcgen05.st.sync.aligned.{shape}.b32 [#0], {sources};", address, *words)
        writer.asm("tcgen05.wait::st.sync.aligned;")
        emitter.fence_tensors("before")
    return [emitter[tensor][0], TRUE]


_Stores = Iterator[tuple[str, Register, Registers]]
"""The shape, the address and the words of each."""


def _matrix_stores(emitter: Emitter, tensor: Value, tile: Value) -> _Stores:
    is_factor = tile.dtype.bits == 16
    fragments = left_fragments(emitter, tile, tile.shape[1]) if is_factor else {}
    for address, row, columns in emitter.tensor_memory.pieces(tensor):
        if is_factor:
            words = [word for start in columns[::STEP] for word in fragments[row, start]]
        else:
            words = [emitter[tile][place] for place in strip(tile.layout, row, columns)]
        yield f"16x{128 if is_factor else 256}b.x{len(columns) // 8}", address, words


def _scale_stores(emitter: Emitter, tensor: Value, tile: Value) -> _Stores:
    type, words = tensors.type_of(tensor), scale_words(emitter, tile)
    own = emitter.tensor_memory.warp * tensors.LANE + emitter.index(emitter[tensor][0])
    for row, group in words:
        if row % tensors.LANES == 0:
            four = [words[each, group] for each in range(row, row + tensors.LANES, WARP)]
            yield "32x32b.x4", (own + tensors.scale_offset(type, row, group)).register, four


@lowers("tensor_load")
def _load(emitter: Emitter, op: Op) -> Registers:
    writer, (tensor,), layout = emitter.writer, op.operands, op.result.layout
    zeros = [constant(Constant(0, tensor.dtype))] * layout.register_count

    def load() -> Registers:
        loaded = list(zeros)
        for address, row, columns in emitter.tensor_memory.pieces(tensor):
            places = strip(layout, row, columns)
            instruction = f"tcgen05.ld.sync.aligned.16x256b.x{len(columns) // 8}.b32"
            text = f"{instruction} {listed('$', range(len(places)))}, [#0];"
            words = writer.asm(text, address, outputs=[zeros[0].type] * len(places))
            for place, word in zip(places, words):
                loaded[place] = word
        loaded = writer.asm("tcgen05.wait::ld.sync.aligned;", outputs=loaded)
        emitter.fence_tensors("before")
        return loaded

    return writer.branch(emitter[tensor][1], [load, lambda: zeros])


@lowers("wait_tensors")
def _wait(emitter: Emitter, op: Op) -> tuple[Registers, ...]:
    emitter.tensor_memory.wait(op["pending"])
    return tuple(emitter[sums] for sums in op.operands)


@lowers("publish")
def _publish(emitter: Emitter, op: Op) -> None:
    _, ring, slot = op.operands
    emitter.commit_products(emitter[ring].full(emitter.index(slot)))
