"""Lowers the ops that give an array's sizes, or that make an array."""

from __future__ import annotations

from ...ir.core import Op
from .state import Emitter, GlobalView, Registers, lowers
from .writer import Index, literal


@lowers("dim")
def _dim(emitter: Emitter, op: Op) -> Registers:
    return [emitter[op.operands[0]].extents[op["axis"]].register]


@lowers("stride")
def _stride(emitter: Emitter, op: Op) -> Registers:
    return [emitter[op.operands[0]].strides[op["axis"]].register]


@lowers("window")
def _window(emitter: Emitter, op: Op) -> GlobalView:
    array, axis = emitter[op.operands[0]], op["axis"]
    start, size = (emitter.index(value).widened() for value in op.operands[1:])
    extents, strides = list(array.extents), list(array.strides)
    address = array.address + start * strides[axis] * op.result.dtype.itemsize
    stride = emitter.writer.select(size.compare("eq", 1), literal(0, "i64"), strides[axis].register)
    extents[axis], strides[axis] = size, emitter.index(stride)
    return GlobalView(address, extents, strides)


@lowers("view", "restride")
def _view(emitter: Emitter, op: Op) -> GlobalView:
    (offset, *sizes), rank = map(emitter.index, op.operands[1:]), op.result.rank
    address = emitter[op.operands[0]].address + offset * op.result.dtype.itemsize
    return GlobalView(address, sizes[:rank], sizes[rank:])


@lowers("choose")
def _choose(emitter: Emitter, op: Op) -> GlobalView:
    first, second, (takes_first,) = (emitter[operand] for operand in op.operands)

    def chosen(a: Index, b: Index) -> Index:
        return emitter.index(emitter.writer.select(takes_first, a.register, b.register))

    extents, strides = (list(map(chosen, *pair)) for pair in zip(first[1:], second[1:]))
    return GlobalView(chosen(first.address, second.address), extents, strides)


@lowers("pointer")
def _pointer(emitter: Emitter, op: Op) -> GlobalView:
    """A pointer's extent is never read."""
    extent, stride = (emitter.index(literal(number, "i64")) for number in (0, 1))
    return GlobalView(emitter.index(op.operands[0]), [extent], [stride])
