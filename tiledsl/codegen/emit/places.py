"""The addresses and bounds of a thread's part of a load or a store."""

from __future__ import annotations

from ...ir.core import Op, Value, number_of
from ...ir.ops.memory import Access
from ...ir.types import Layout, Shape
from .state import Emitter, GlobalView
from .transfers import Address
from .writer import Index, Register

RELATED_ACCESSES = 64


def array_of(emitter: Emitter, op: Op) -> GlobalView:
    """The array that an access reaches.

    LLVM's strength reduction takes quadratic time in addresses with one base and stride. So each
    later group of accesses sees those through moves of its own, which ptxas then removes.
    """
    array: GlobalView = emitter[op.operands[0]]
    if not (group := emitter.ordinals[op] // RELATED_ACCESSES):
        return array

    def moved(index: Index) -> Index:
        text, register = f"mov.b64 $0, #0; // {op.kind} {group}", index.widened().register
        return emitter.index(emitter.writer.asm(text, register, outputs=["i64"], is_pure=True)[0])

    return array._replace(address=moved(array.address), strides=list(map(moved, array.strides)))


class Place:
    """Where a thread's part of an access lies, and which of it is inside the counts and skips."""

    def __init__(
        self,
        emitter: Emitter,
        op: Op,
        layout: Layout,
        contiguous: int | None,
        shift: Index | None = None,
    ) -> None:
        """The tile starts `shift` elements along the contiguous axis from the op's origin."""
        self.emitter, self.contiguous = emitter, contiguous
        access, array = Access.of(op), array_of(emitter, op)
        self.itemsize = access.array.dtype.itemsize
        self.position = emitter.position(layout.threads, len(access.axes))
        unit_axis = None if contiguous is None else access.axes[contiguous]
        strides = [1 if axis == unit_axis else s for axis, s in enumerate(array.strides)]
        self.strides = [strides[axis] for axis in access.axes]
        origins = [emitter.index(origin).widened() for origin in access.origins]
        # The block's offset and the thread's stay apart, so that each is computed once.
        block = sum(origin * stride for origin, stride in zip(origins, strides))
        thread = sum(p.widened() * stride for p, stride in zip(self.position, self.strides))
        self.start: Index = array.address + thread * self.itemsize + block * self.itemsize
        self.rows: dict[Shape, Index] = {}

        self.counts = [self.count(access.counts[axis]) for axis in access.axes]
        self.skips = {
            axis: emitter.index(access.skips[array_axis]) - self.position[axis]
            for axis, array_axis in enumerate(access.axes)
            if array_axis in access.skips
        }
        """From this thread's first element."""
        if shift is not None and contiguous is not None:
            self.start += shift.widened() * self.itemsize
            self.counts[contiguous] = emitter.index(self.counts[contiguous]) - shift
            if contiguous in self.skips:
                self.skips[contiguous] -= shift
        thin = [self.count(c) for axis, c in enumerate(access.counts) if axis not in access.axes]
        tests = [emitter.index(count).compare("sgt", 0) for count in thin if count != 1]
        self.reaches, self.bounds = emitter.writer.both(*tests), emitter.bounds(layout, self.counts)

    def count(self, value: Value) -> Index | int:
        number = number_of(value)
        return self.emitter.index(value) if number is None else int(number)

    def is_inside(self, offsets: Shape) -> Register:
        past = (skip.compare("sle", offsets[axis]) for axis, skip in self.skips.items())
        return self.emitter.writer.both(self.reaches, self.bounds(offsets), *past)

    def address(self, offsets: Shape, further: int = 0) -> Address:
        """Of the element that lies `further` elements in memory past the one at `offsets`."""
        row = tuple(0 if axis == self.contiguous else o for axis, o in enumerate(offsets))
        if row not in self.rows:
            steps = (stride * (o * self.itemsize) for stride, o in zip(self.strides, row) if o)
            self.rows[row] = self.emitter.index(sum(steps, self.start))
        along = 0 if self.contiguous is None else offsets[self.contiguous]
        return Address(self.rows[row], (along + further) * self.itemsize)
