"""NumPy's ways to join, cut and lay out tiles, beyond the standard's. Gaps travel along."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from ..errors import CompileError
from ..frontend import limits, reductions, shapes
from ..frontend import promotion as rules
from ..frontend.numpy_calls import INDEXERS, numpy_form
from ..frontend.tiles import Tile
from ..ir.dtypes import DType, boolean, i64, u8
from .creation import arange, asarray, linspace, meshgrid, tril
from .manipulation import concat, moveaxis, pad, ravel, swapaxes


def _along(t: Tile, axis: int, part: slice) -> Tile:
    return t[(*[slice(None)] * axis, part)]


@numpy_form("array_split")
def _array_split(t: Tile, indices_or_sections: Any, axis: int = 0) -> tuple[Tile, ...]:
    size = t.shape[axis := rules.as_axis(axis, t.ndim)]
    cuts: Any = rules.constant_ints(indices_or_sections, "where to split")
    if isinstance(count := indices_or_sections, int):
        if not 0 < count <= size:
            raise CompileError(f"cannot split {size} positions into {count} parts")
        cuts = [n * (size // count) + min(n, size % count) for n in range(1, count)]
    limits.spend(len(cuts))
    return tuple(_along(t, axis, slice(*ends)) for ends in itertools.pairwise([None, *cuts, None]))


@numpy_form("split")
def _split(t: Tile, indices_or_sections: Any, axis: int = 0) -> tuple[Tile, ...]:
    size, count = t.shape[rules.as_axis(axis, t.ndim)], indices_or_sections
    if isinstance(count, int) and (count <= 0 or size % count):
        raise CompileError(f"cannot split {size} positions into {count} equal parts")
    return _array_split(t, indices_or_sections, axis)


def _with_rank(values: Any, rank: int) -> Tile:
    t = asarray(values)
    return t[(None,) * (rank - t.ndim)]


def _as_columns(values: Any) -> Tile:
    return t if (t := _with_rank(values, 1)).ndim > 1 else t[:, None]


def _as_layers(values: Any) -> Tile:
    return t if (t := _with_rank(values, 2)).ndim > 2 else t[..., None]


@numpy_form("hstack")
def _hstack(tiles: tuple[Tile, ...]) -> Tile:
    parts = [_with_rank(each, 1) for each in tiles]
    return shapes.cat(parts, int(parts[0].ndim > 1))


@numpy_form("rot90")
def _rot90(t: Tile, k: int = 1, axes: tuple[int, int] = (0, 1)) -> Tile:
    first, second = rules.as_axes(axes, t.ndim)
    for _ in range(rules.constant_ints((k,), "the number of turns")[0] % 4):
        t = swapaxes(shapes.flip(t, second), first, second)
    return t


@numpy_form("lib.stride_tricks.sliding_window_view")
def _sliding_window_view(t: Tile, window_shape: Any, axis: Any = None) -> Tile:
    sizes, rank = rules.as_shape(window_shape), t.ndim
    axes = range(rank) if axis is None else rules.constant_ints(axis, "an axis")
    if len(sizes) != len(axes):
        raise CompileError(f"a window along {len(axes)} axes needs as many sizes, not {sizes}")
    for size, each in zip(sizes, (rules.as_axis(each, rank) for each in axes)):
        if (count := t.shape[each] - size + 1) < 1:
            raise CompileError(f"a window of {size} does not fit {t.shape[each]} positions")
        limits.spend(size)
        t = shapes.stack([_along(t, each, slice(n, n + count)) for n in range(size)], -1)
    return t


def _shifts(bitorder: str) -> Tile:
    if bitorder not in ("big", "little"):
        raise CompileError(f'bitorder is "big" or "little", not {bitorder!r}')
    return shapes.iota(8, u8) if bitorder == "little" else 7 - shapes.iota(8, u8)


@numpy_form("packbits")
def _packbits(t: Tile, axis: int | None = None, bitorder: str = "big") -> Tile:
    """A missing bit is 0, and a byte is missing if all its bits are."""
    bits = moveaxis(ravel(t) if axis is None else t, axis or 0, -1).astype(boolean)
    widths = [(0, 0)] * (bits.ndim - 1) + [(0, -bits.shape[-1] % 8)]
    present = Tile(shapes.ones(bits.shape, boolean)._value, bits._gaps)
    bits = pad(bits.fill(False), widths).reshape(*bits.shape[:-1], -1, 8)
    packed = reductions.sum(bits.astype(u8) << _shifts(bitorder), -1).astype(u8)
    # What fills the last byte repeats the gaps of the last bit.
    whole = reductions.any(pad(present, widths, "edge").reshape(bits.shape), -1)
    return moveaxis(Tile(packed._value, whole._gaps), -1, axis or 0)


@numpy_form("unpackbits")
def _unpackbits(t: Tile, axis: int | None = None, *, bitorder: str = "big") -> Tile:
    if t.dtype is not u8:
        raise CompileError(f"unpackbits takes u8, not {t}; use .bitcast(tile.u8)")
    bits = moveaxis(ravel(t) if axis is None else t, axis or 0, -1)[..., None] >> _shifts(bitorder)
    return moveaxis((bits & 1).reshape(*bits.shape[:-2], -1), -1, axis or 0)


def _open_grid(*rows: Any) -> tuple[Tile, ...]:
    rank, tiles = len(rows), [asarray(row) for row in rows]
    if any(t.ndim != 1 or t.dtype is boolean for t in tiles):
        raise CompileError("an open grid is made of rows of numbers")
    return tuple(t[(*[None] * n, ..., *[None] * (rank - n - 1))] for n, t in enumerate(tiles))


@numpy_form("indices")
def _indices(dimensions: Any, dtype: DType = i64, sparse: bool = False) -> Any:
    rows = [shapes.iota(size, dtype) for size in rules.as_shape(dimensions)]
    return _open_grid(*rows) if sparse else shapes.stack(meshgrid(*rows, indexing="ij"))


def _triangle_indices(function: Callable[..., Any]) -> Callable[..., Any]:
    def form(n: int, k: int = 0, m: int | None = None) -> tuple[Tile, ...]:
        rows, columns = rules.as_shape((n, n if m is None else m))
        return tuple(asarray(tuple(each.tolist())) for each in function(rows, k, columns))

    return form


_FORMS: dict[str, Callable[..., Any]] = {
    "append": lambda t, values, axis=None: concat([asarray(t), asarray(values)], axis),
    "ascontiguousarray": lambda t, dtype=None: _with_rank(asarray(t, dtype), 1),
    "atleast_1d": lambda t: _with_rank(t, 1),
    "atleast_2d": lambda t: _with_rank(t, 2),
    "column_stack": lambda tiles: shapes.cat([_as_columns(each) for each in tiles], 1),
    "dstack": lambda tiles: shapes.cat([_as_layers(each) for each in tiles], 2),
    "fliplr": lambda t: shapes.flip(t, 1),
    "flipud": lambda t: shapes.flip(t, 0),
    "hsplit": lambda t, indices_or_sections: _split(t, indices_or_sections, int(t.ndim > 1)),
    "ix_": _open_grid,
    "tri": lambda N, M=None, k=0, dtype=None: tril(shapes.full((N, M or N), 1.0, dtype), k),
    "tril_indices": _triangle_indices(np.tril_indices),
    "triu_indices": _triangle_indices(np.triu_indices),
    "vsplit": lambda t, indices_or_sections: _split(t, indices_or_sections),
    "vstack": lambda tiles: shapes.cat([_with_rank(each, 2) for each in tiles]),
}
for _name, _form in _FORMS.items():
    numpy_form(_name)(_form)


def _row(part: Any) -> Tile:
    """A slice, in which an imaginary step is a number of points."""
    if not isinstance(part, slice) or part.stop is None:
        raise CompileError("a grid is made of slices that have a stop, as in [:4, i : i + 8]")
    start = 0 if part.start is None else part.start
    if isinstance(part.step, complex):
        return linspace(start, part.stop, int(abs(part.step)))
    return arange(start, part.stop, 1 if part.step is None else part.step)


def _grid(spread: Callable[..., Any]) -> Callable[[Any], Any]:
    return lambda key: spread(*map(_row, key)) if isinstance(key, tuple) else _row(key)


def _joined(join: Callable[..., Tile]) -> Callable[[Any], Tile]:
    def form(key: Any) -> Tile:
        items = key if type(key) is tuple else (key,)
        return join([_row(item) if isinstance(item, slice) else item for item in items])

    return form


INDEXERS[id(np.mgrid)] = _grid(lambda *rows: shapes.stack(meshgrid(*rows, indexing="ij")))
INDEXERS[id(np.ogrid)] = _grid(_open_grid)
INDEXERS[id(np.r_)] = _joined(lambda parts: shapes.cat([_with_rank(each, 1) for each in parts]))
INDEXERS[id(np.c_)] = _joined(lambda parts: shapes.cat([_as_columns(each) for each in parts], -1))
