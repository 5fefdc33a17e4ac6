"""Host functions for the kernels of `losses`."""

import tiledsl as tile

from .. import losses as kernels
from .._private import planned
from .._tiling import pieces
from .arguments import INDICES, as_integer, check, check_rank, output
from .arrays import Array
from .launch import matrix_shape, reshaped, writing_as


def _check(logits: Array, targets: Array, ignore_index: int) -> tile.DType:
    dtype = check("logits", logits)
    check_rank("logits", logits, 1)
    check("targets", targets, INDICES, logits.shape[:-1])
    as_integer("ignore_index", ignore_index, *tile.i64.limits)
    return dtype


@planned
def cross_entropy(
    logits: Array, targets: Array, ignore_index: int = -100, *, out: Array | None = None
) -> Array:
    """`-log(softmax(logits)[target])` for each row, in f32.

    A target of `ignore_index` gives 0, and any other that is not a class gives NaN.
    """
    _check(logits, targets, ignore_index)
    out, shape = output(out, logits, targets.shape, tile.f32), matrix_shape(logits)
    column = shape[0], 1
    rows, chunk = pieces.whole_rows((shape[0], min(shape[1], pieces.LOOPED)))
    logits, targets = reshaped(logits, shape), reshaped(targets, column)
    with writing_as(out, column) as loss:
        kernels.cross_entropy(tile.partition(loss, (rows, 1)), logits, targets, ignore_index, chunk)
    return out


@planned
def cross_entropy_backward(
    dy: Array, logits: Array, targets: Array, ignore_index: int = -100, *, out: Array | None = None
) -> Array:
    """The gradient of the logits, where `dy` has that of each row's loss."""
    dtype = _check(logits, targets, ignore_index)
    check("dy", dy, shape=targets.shape)
    out, shape = output(out, dy, logits.shape, dtype), matrix_shape(logits)
    column, (piece, chunk) = (shape[0], 1), pieces.for_rows(shape)
    inputs = reshaped(dy, column), reshaped(logits, shape), reshaped(targets, column)
    with writing_as(out, shape) as dlogits:
        kernels.cross_entropy_backward(tile.partition(dlogits, piece), *inputs, ignore_index, chunk)
    return out
