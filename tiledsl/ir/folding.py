"""Local simplifications. Each keeps a result exact, bit for bit."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from .core import Constant, Op, Value, number_of
from .dtypes import boolean, i32
from .ops.elementwise import ELEMENTWISE
from .ops.kinds import KINDS
from .ops.memory import Access
from .types import TileType, unit_reshape_axes

if TYPE_CHECKING:
    from .builder import Builder


def fold(builder: Builder, op: Op) -> Value | None:
    """A value that equals the result of `op`, which is not yet in any region, or None."""
    if op.kind in ("dim", "stride"):
        return _fold_geometry(builder, op)
    if op.kind == "choose":
        first, second, takes_first = op.operands
        known = True if first is second else number_of(takes_first)
        return None if known is None else first if known else second
    if op.kind in ELEMENTWISE and op.kind != "inline_ptx":
        return _fold_elementwise(builder, op)
    if op.kind in ("broadcast", "reshape", "permute", "slice"):
        return _fold_shape(builder, op)
    if op.kind == "fill_edge":
        return _fold_fill_edge(op)
    if op.kind in ("overlap", "overhang"):
        return _evaluate(op)
    if op.kind == "tile_start":
        return _evaluate(op) or _fold_tile_start(builder, op)
    return None


def repeated_scalar(value: Value) -> Value | None:
    """The scalar that fills all of `value`, if one does."""
    if value.is_scalar:
        return value
    op = value.made_by("broadcast")
    return op.operands[0] if op is not None and op.operands[0].is_scalar else None


def is_zero(value: Value) -> bool:
    """Whether every bit of `value` is known to be clear."""
    scalar = repeated_scalar(value)
    return isinstance(scalar, Constant) and not any(scalar.data.tobytes())


def is_true(mask: Value) -> bool:
    """Whether `mask` is known to leave nothing out."""
    return repeated_scalar(mask) == Constant(True, boolean)


def unwidened(index: Value) -> Value:
    """An index without a cast that only widens it."""
    cast = index.made_by("cast")
    return cast.operands[0] if cast and cast.operands[0].dtype is i32 else index


def _evaluate(op: Op) -> Value | None:
    meaning = KINDS[op.kind].meaning
    data = [operand.data for operand in op.operands if isinstance(operand, Constant)]
    if meaning is None or len(data) < len(op.operands):
        return None
    with np.errstate(all="ignore"):
        return Constant(meaning(None, op, *data), op.result.dtype)


def _fold_geometry(builder: Builder, op: Op) -> Value | None:
    """Leaves only a parameter's own, which the host knows."""
    (array,), axis = op.operands, int(op["axis"])

    def of(source: Value) -> Value:
        return builder.value(op.kind, [source], op.result.type, axis=axis)

    if made := array.made_by("view", "restride"):
        return made.operands[2 + axis + array.rank * (op.kind == "stride")]
    if made := array.made_by("choose"):
        first, second, takes_first = made.operands
        return builder.elementwise("select", takes_first, of(first), of(second))
    if made := array.made_by("window"):
        whole, _, size = made.operands
        if made["axis"] != axis:
            return of(whole)
        if op.kind == "dim":
            return builder.cast(size, op.result.dtype)
        return builder.elementwise("select", builder.elementwise("eq", size, 1), 0, of(whole))
    return None


def _fold_elementwise(builder: Builder, op: Op) -> Value | None:
    op.operands = [repeated_scalar(operand) or operand for operand in op.operands]
    result = op.result
    if result.shape and all(operand.is_scalar for operand in op.operands):
        simpler: Value | None = builder.value(op.kind, op.operands, TileType(result.dtype))
    else:
        simpler = _evaluate(op) or _apply_identity(builder, op)
    if simpler is not None and simpler.shape != result.shape:
        return builder.value("broadcast", [simpler], result.type)
    return simpler


def _apply_identity(builder: Builder, op: Op) -> Value | None:
    dtype, first, last = op.result.dtype, op.operands[0], op.operands[-1]
    if op.kind in ("cast", "bitcast") and first.dtype is dtype:
        return first
    if op.kind == "cast" and (inner := first.made_by("cast")):
        original = inner.operands[0]
        if original.dtype.kind == first.dtype.kind and original.dtype.bits < first.dtype.bits:
            return builder.cast(original, dtype)  # The inner cast lost nothing.
    if op.kind == "select":
        if isinstance(first, Constant):
            return op.operands[1 if first.number else 2]
        return op.operands[1] if op.operands[1] == last or _zeroes_skipped(op) else None
    if first.dtype.is_float or len(op.operands) != 2:
        return None
    if first == last and op.kind in ("minimum", "maximum", "and", "or"):
        return first
    if first == last and op.kind in ("eq", "le", "ne", "lt"):
        return Constant(op.kind in ("eq", "le"), dtype)
    if not (isinstance(first, Constant) or isinstance(last, Constant)):
        return None
    if op.kind == "lt" and first.made_by("iota") and (number_of(last) or 0) >= first.shape[0]:
        return Constant(True, dtype)
    if op.kind == "le" and last.made_by("iota") and number_of(first) == 0:
        return Constant(True, dtype)
    if (op.kind, number_of(last)) in (("sub", 0), ("floordiv", 1)):
        return first
    if (op.kind, number_of(last)) == ("mod", 1):
        return Constant(0, dtype)
    if _literal_term(op) and first.op and _literal_term(first.op) == -_literal_term(op):
        return first.op.operands[0]
    for known, other in ((first, last), (last, first)):
        if isinstance(known, Constant) and (simpler := _with_literal(op.kind, known, other)):
            return simpler
    return None


def _literal_term(op: Op) -> int:
    """What an op of integers adds to its first operand, if that is a literal; else 0."""
    sign = {"add": 1, "sub": -1}.get(op.kind)
    return sign * (number_of(op.operands[1]) or 0) if sign and op.result.dtype.is_integer else 0


def _with_literal(kind: str, known: Constant, other: Value) -> Value | None:
    number = known.number
    if (kind, number) in (("add", 0), ("mul", 1), ("or", 0), ("xor", 0)) or (
        kind == "and" and number is True
    ):
        return other
    if (kind, number) in (("mul", 0), ("and", 0)) or (kind == "or" and number is True):
        return known
    if kind == "minimum" and (overlap := other.made_by("overlap")) and number >= overlap["size"]:
        return other
    return None


def _fold_shape(builder: Builder, op: Op) -> Value | None:
    (source,), result = op.operands, op.result
    assert isinstance(result.type, TileType)
    moves = {
        "permute": lambda: op["axes"] != tuple(range(source.rank)),
        "slice": lambda: op["step"] != 1,
    }
    if source.type == result.type and not moves.get(op.kind, bool)():
        return source
    scalar = repeated_scalar(source)
    if scalar is not None and (scalar is not source or op.kind != "broadcast"):
        return builder.value("broadcast", [scalar], result.type)
    if result.type.layout is not None or (inner := source.made_by(op.kind)) is None:
        return None
    if op.kind == "permute":
        return builder.permute(inner.operands[0], tuple(inner["axes"][a] for a in op["axes"]))
    if op.kind == "slice":
        return None
    return builder.value(op.kind, inner.operands, result.type)


def _fold_tile_start(builder: Builder, op: Op) -> Value | None:
    (index,) = op.operands
    cast = index.made_by("cast")
    is_short = cast and cast.operands[0].dtype.is_integer and cast.operands[0].dtype.bits <= 32
    if op["size"] == 1 or is_short or index.made_by("blocks"):
        return builder.elementwise("mul", index, op["size"])
    return None


def _fold_fill_edge(op: Op) -> Value | None:
    tile, count, value = op.operands
    axis = op["axis"]
    if (number_of(count) or 0) >= tile.shape[axis]:
        return tile
    if is_zero(value) and (load := _load_behind(tile, axis)):
        access, array_axis = load
        return tile if access.counts[array_axis] == count else None
    return None


def _zeroes_skipped(select: Op) -> bool:
    """Whether it puts zeros just where a load has skipped."""
    mask, tile, value = select.operands
    if not (is_zero(value) and tile.is_tile and mask.is_tile):
        return False
    while spread := mask.made_by("broadcast"):
        mask = spread.operands[0]
    long = [axis for axis, size in enumerate(mask.shape) if size > 1]
    test = (reshape.operands[0] if (reshape := mask.made_by("reshape")) else mask).made_by("le")
    if len(long) != 1 or test is None or not test.operands[1].made_by("iota"):
        return False
    load = _load_behind(tile, long[0])
    return load is not None and load[0].skips.get(load[1]) == test.operands[0]


def _load_behind(source: Value, axis: int | None) -> tuple[Access, int] | None:
    """The load whose zeros a tile still has, and the array axis behind the tile's `axis`."""
    while axis is not None and (maker := source.op) is not None:
        if maker.kind == "load":
            return Access.of(maker), maker["axes"][axis]
        if maker.kind == "permute":
            axis = maker["axes"][axis]
        elif maker.kind == "reshape":
            axis = (unit_reshape_axes(source.shape, maker.operands[0].shape) or {}).get(axis)
        elif maker.kind != "cast" and not (
            maker.kind == "fill_edge" and is_zero(maker.operands[2])
        ):
            break
        source = maker.operands[0]
    return None
