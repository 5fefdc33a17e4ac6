"""Host functions for the cross-entropy of logits that are given."""

import contextlib
import math
from collections.abc import Iterator
from typing import NamedTuple

import tiledsl as tile

from .. import losses as kernels
from .._device.objective import Options, Smoothing
from .._private import planned
from .._tiling import pieces
from .._tiling.pieces import Shape
from . import elementwise, reductions
from .arguments import INDICES, as_choice, as_float, as_integer, check, check_rank, output, refuse
from .arrays import Array, empty
from .launch import matrix_shape, reshaped, writing_as

REDUCTIONS = "none", "mean", "sum"


class Objective(NamedTuple):
    """The arguments that all forms of the loss take, in the order of their signatures."""

    targets: Array
    ignore_index: int
    reduction: str
    label_smoothing: float
    class_weights: Array | None
    z_loss: float
    softcap: float | None

    def check(self, rows: Shape, classes: int) -> Shape:
        """Gives the shape of the loss."""
        check("targets", self.targets, INDICES, rows)
        as_integer("ignore_index", self.ignore_index, *tile.i64.limits)
        if not 0 <= (smoothing := as_float("label_smoothing", self.label_smoothing)) <= 1:
            raise refuse("label_smoothing", f"is {smoothing:g}, which is not from 0 to 1")
        if self.class_weights is not None:
            check("class_weights", self.class_weights, shape=(classes,))
        if not 0 <= (z_loss := as_float("z_loss", self.z_loss)) < math.inf:
            raise refuse("z_loss", f"is {z_loss:g}, which is negative or not finite")
        if self.softcap is not None and not 0 < as_float("softcap", self.softcap) < math.inf:
            raise refuse("softcap", f"is {float(self.softcap):g}, which is not positive and finite")
        reduction = as_choice("reduction", self.reduction, REDUCTIONS)
        return tuple(rows) if reduction == "none" else ()

    def prepare(self, classes: int) -> tuple[Array, Options]:
        """The targets as a column, and the kernels' options. It launches the sums they need."""
        targets = reshaped(self.targets, (math.prod(self.targets.shape), 1))
        cap = None if self.softcap is None else float(self.softcap)
        options = Options(cap, self.class_weights, z_loss=as_float("z_loss", self.z_loss))
        if self.label_smoothing != 0:
            total: Array = classes
            if self.class_weights is not None:
                total = reductions.sum(self.class_weights, out=empty(targets, (), tile.f32))
            share = as_float("label_smoothing", self.label_smoothing)
            options = options._replace(smoothing=Smoothing(share, total))
        if self.reduction == "mean":
            count = kernels.counted_weight[tile.cdiv(targets.shape[0], pieces.LOOPED)]
            divisor, weights = empty(targets, (), tile.f32), Options(weights=self.class_weights)
            count(divisor, targets, self.ignore_index, pieces.LOOPED, weights)
            options = options._replace(divisor=divisor)
        return targets, options

    @contextlib.contextmanager
    def losses(self, out: Array, options: Options) -> Iterator[Array]:
        """A column for the loss of each row, from which `out` is then made."""
        column = math.prod(self.targets.shape), 1
        if self.reduction == "none":
            with writing_as(out, column) as losses:
                yield losses
            return
        yield (losses := empty(out, column, tile.f32))
        reductions.sum(losses, out=out)
        if self.reduction == "mean":
            elementwise.div(out, options.divisor, out=out)

    def cotangents(self, dy: Array) -> Array:
        """As the kernels take them."""
        return reshaped(dy, (math.prod(dy.shape), 1)) if self.reduction == "none" else dy


@planned
def cross_entropy(
    logits: Array,
    targets: Array,
    ignore_index: int = -100,
    *,
    reduction: str = "none",
    label_smoothing: float = 0.0,
    class_weights: Array | None = None,
    z_loss: float = 0.0,
    softcap: float | None = None,
    out: Array | None = None,
) -> Array:
    """`-log(softmax(logits)[target])` for each row, in f32; or their "mean" or "sum".

    A target of `ignore_index` gives 0, and any other that is not a class gives NaN.
    """
    objective = Objective(
        targets, ignore_index, reduction, label_smoothing, class_weights, z_loss, softcap
    )
    check("logits", logits)
    check_rank("logits", logits, 1)
    shape = matrix_shape(logits)
    out = output(out, logits, objective.check(logits.shape[:-1], shape[1]), tile.f32)
    rows, chunk = pieces.whole_rows((shape[0], min(shape[1], pieces.LOOPED)))
    logits, (targets, options) = reshaped(logits, shape), objective.prepare(shape[1])
    with objective.losses(out, options) as losses:
        loss = tile.partition(losses, (rows, 1))
        kernels.cross_entropy(loss, logits, targets, ignore_index, chunk, options)
    return out


@planned
def cross_entropy_backward(
    dy: Array,
    logits: Array,
    targets: Array,
    ignore_index: int = -100,
    *,
    reduction: str = "none",
    label_smoothing: float = 0.0,
    class_weights: Array | None = None,
    z_loss: float = 0.0,
    softcap: float | None = None,
    out: Array | None = None,
) -> Array:
    """The gradient of the logits, where `dy` is that of the loss."""
    objective = Objective(
        targets, ignore_index, reduction, label_smoothing, class_weights, z_loss, softcap
    )
    dtype = check("logits", logits)
    check_rank("logits", logits, 1)
    shape = matrix_shape(logits)
    check("dy", dy, shape=objective.check(logits.shape[:-1], shape[1]))
    out, (piece, chunk) = output(out, dy, logits.shape, dtype), pieces.for_rows(shape)
    targets, options = objective.prepare(shape[1])
    inputs = objective.cotangents(dy), reshaped(logits, shape), targets
    with writing_as(out, shape) as dlogits:
        parts = tile.partition(dlogits, piece)
        kernels.cross_entropy_backward(parts, *inputs, ignore_index, chunk, options)
    return out
