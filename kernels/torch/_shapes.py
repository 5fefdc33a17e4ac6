"""Operations that sum, pick or move elements."""

from collections.abc import Sequence

import torch
from torch import Tensor

import tiledsl as tile

from .._host import movement, reductions, selection
from .._host.arguments import as_axis, check
from .._host.launch import matrix_shape
from .._host.promotion import NUMBERS, summed
from .._tiling import pieces
from .._tiling.pieces import Shape
from . import _kernels
from ._operators import as_torch, define, like


def _axes(axis: list[int] | None, rank: int) -> list[int]:
    return list(range(rank)) if axis is None else [as_axis(each, rank) for each in axis]


def _new_sums(x: Tensor, shape: Sequence[int]) -> Tensor:
    return x.new_empty(shape, dtype=as_torch(summed(check("x", x, NUMBERS))))


def _like_sum(x: Tensor, axis: list[int] | None, keepdims: bool) -> Tensor:
    axes = _axes(axis, x.ndim)
    kept = [i for i in range(x.ndim) if keepdims or i not in axes]
    return _new_sums(x, [1 if i in axes else x.shape[i] for i in kept])


def _sum_gradient(dy: Tensor, shape: Shape, axis: list[int] | None) -> Tensor:
    axes = _axes(axis, len(shape))
    return dy.reshape([1 if i in axes else size for i, size in enumerate(shape)]).expand(shape)


_sum = define(
    "sum(Tensor x, int[]? axis, bool keepdims) -> Tensor",
    lambda x, axis, keepdims: reductions.sum(x, axis if axis is None else tuple(axis), keepdims),
    _like_sum,
    _sum_gradient,
)
_cumsum = define(
    "cumsum(Tensor x, int? axis, bool reverse) -> Tensor",
    reductions.cumsum,
    lambda x, axis, reverse: _new_sums(x, [x.numel()] if axis is None else x.shape),
    lambda dy, shape, axis, reverse: cumsum(dy, axis, not reverse).reshape(shape),
)
_transpose = define(
    "transpose(Tensor x) -> Tensor", movement.transpose, lambda x: like(x.mT), lambda dy: dy.mT
)


def _like_topk(x: Tensor, k: int) -> tuple[Tensor, Tensor]:
    shape = (*x.shape[:-1], k)[: x.ndim]
    return x.new_empty(shape), x.new_empty(shape, dtype=torch.int64)


_topk = define(
    "topk(Tensor x, SymInt k) -> (Tensor, Tensor)",
    selection.topk,
    _like_topk,
    lambda dy, shape, extra: dy.new_zeros(shape).scatter(-1, extra, dy),
)


def _add_rows(dy: Tensor, indices: Tensor, rows: int) -> Tensor:
    """The gradient of a table of `rows`, in f32 or f64. An index outside it adds nothing."""
    dy, indices = dy.reshape(matrix_shape(dy)), indices.flatten()
    dtable = dy.new_zeros((rows, dy.shape[1]), dtype=torch.promote_types(dy.dtype, torch.float32))
    if torch.are_deterministic_algorithms_enabled():  # Atomics add in no set order
        inside = (indices >= 0) & (indices < rows)
        return dtable.index_add_(0, indices[inside], dy[inside].to(dtable))
    piece = pieces.fitted(dy.shape, pieces.ELEMENTWISE)
    _kernels.embedding_backward[tuple(map(tile.cdiv, dy.shape, piece))](dtable, dy, indices, piece)
    return dtable


_embedding_backward = define(
    "embedding_backward(Tensor dy, Tensor indices, SymInt rows) -> Tensor",
    _add_rows,
    lambda dy, indices, rows: dy.new_empty(
        (rows, dy.shape[-1]), dtype=torch.promote_types(dy.dtype, torch.float32)
    ),
)
_embedding = define(
    "embedding(Tensor table, Tensor indices) -> Tensor",
    selection.embedding,
    lambda table, indices: table.new_empty((*indices.shape, table.shape[-1])),
    lambda dy, indices, shape: _embedding_backward(dy, indices, shape[0]),
)


def sum(x: Tensor, axis: int | tuple[int, ...] | None = None, keepdims: bool = False) -> Tensor:
    """The sum along one axis, several, or all."""
    return _sum(x, axis if axis is None or isinstance(axis, (tuple, list)) else (axis,), keepdims)


def cumsum(x: Tensor, axis: int | None = None, reverse: bool = False) -> Tensor:
    """The running sum along an axis, or of the flattened tensor."""
    return _cumsum(x, axis, reverse)


def transpose(x: Tensor) -> Tensor:
    """A copy of `x` with its last two axes swapped."""
    return _transpose(x)


def topk(x: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The `k` greatest values along the last axis, descending, and their indices."""
    values, indices = _topk(x, k)
    return values, indices


def embedding(table: Tensor, indices: Tensor) -> Tensor:
    """`table[indices]`. An index that is negative or too large gives a row of NaN."""
    return _embedding(table, indices)
