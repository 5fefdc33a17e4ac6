"""The cross-entropy of a linear layer's logits, a chunk of rows at a time.

A chunk's gradients are formed while its logits are at hand, so the loss and both gradients take
three products. Chunks of classes would take four, since a gradient needs its row's whole sum.
"""

from collections.abc import Collection, Sequence
from typing import Any

import tiledsl as tile

from .. import losses as kernels
from .. import movement, transformer
from .._private import maximum, minimum, planned
from .._tiling import layers, pieces
from .._tiling.pieces import Shape
from . import reductions
from .arguments import as_flag, as_integer, as_names, check, output, refuse
from .arrays import Array, dense_like, empty, swapped
from .launch import matrix_shape, over_positions, reshaped
from .losses import Objective
from .products import check_linear, matmul

_ROWS, _MERGED, _LEVELLED = 16, 128, 16
"""A block's rows, and how many of their tiles it merges in a trip, or levels in all."""


@planned
def linear_cross_entropy(
    x: Array,
    weight: Array,
    targets: Array,
    bias: Array | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    class_weights: Array | None = None,
    z_loss: float = 0.0,
    softcap: float | None = None,
    chunk: int | None = None,
    out: Array | None = None,
) -> Array:
    """`cross_entropy(x @ weight.T + bias, targets)`. No logit leaves the registers."""
    objective = Objective(
        targets, ignore_index, reduction, label_smoothing, class_weights, z_loss, softcap
    )
    shape, chunk = _check(x, weight, bias, objective, chunk)
    is_given, out = out is not None, output(out, x, shape, tile.f32, x=x, weight=weight)
    # A given array may overlap what later chunks read, which no single launch would notice.
    loss = dense_like(out) if is_given and shape and matrix_shape(x)[0] > chunk else out
    _by_chunks(loss, {}, None, x, weight, bias, objective, chunk)
    if loss is not out:
        over_positions(movement.copy, [out], [loss])
    return out


@planned
def linear_cross_entropy_backward(
    dy: Array | None,
    x: Array,
    weight: Array,
    targets: Array,
    bias: Array | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    class_weights: Array | None = None,
    z_loss: float = 0.0,
    softcap: float | None = None,
    chunk: int | None = None,
    wrt: Sequence[str] | None = None,
    return_loss: bool = False,
) -> tuple[Array, ...]:
    """The gradients of `x`, `weight` and any `bias`, or of those that `wrt` names.

    A `dy` of None stands for ones. With `return_loss`, the loss comes first, at no further cost.
    """
    objective = Objective(
        targets, ignore_index, reduction, label_smoothing, class_weights, z_loss, softcap
    )
    shape, chunk = _check(x, weight, bias, objective, chunk)
    if dy is not None:
        check("dy", dy, shape=shape)
    inputs = {"x": x, "weight": weight} | ({} if bias is None else {"bias": bias})
    names, return_loss = as_names("wrt", wrt, inputs), as_flag("return_loss", return_loss)
    found = {name: empty(x, inputs[name].shape, check(name, inputs[name])) for name in names}
    loss, dy = empty(x, shape, tile.f32), None if dy is None else objective.cotangents(dy)
    _by_chunks(loss, found, dy, x, weight, bias, objective, chunk)
    return (loss, *found.values()) if return_loss else tuple(found.values())


def _check(
    x: Array, weight: Array, bias: Array | None, objective: Objective, chunk: int | None
) -> tuple[Shape, int]:
    """Gives the shape of the loss, and the rows of a chunk."""
    dtype = check_linear(x, "weight", weight)
    if not (classes := weight.shape[0]):
        raise refuse("weight", "has no classes")
    if not x.shape[-1]:  # A product of no trips has no gaps, so a tile's spare classes would count.
        raise refuse("x", "has rows of no elements")
    if bias is not None:
        check("bias", bias, shape=(classes,))
    if chunk is None:
        chunk = layers.logit_rows((matrix_shape(x)[0], classes), x.shape[-1], dtype)
    return objective.check(x.shape[:-1], classes), as_integer("chunk", chunk, 1, 1 << 31)


def _by_chunks(
    loss: Array,
    found: dict[str, Array],
    dy: Array | None,
    x: Array,
    weight: Array,
    bias: Array | None,
    objective: Objective,
    chunk: int,
) -> None:
    """Writes `loss`, and the gradients in `found`."""
    dtype, (rows, depth), classes = check("x", x), matrix_shape(x), weight.shape[0]
    x, count = reshaped(x, (rows, depth)), int(maximum(tile.cdiv(rows, chunk), 1))
    logits = _Logits(weight, bias, objective, minimum(rows, chunk), dy, found)
    dweight = running = found.get("weight")
    if dweight is not None and count > (layers.MOST_ROUNDINGS if dtype is tile.bf16 else 1):
        running = dweight if dtype is tile.f32 else empty(x, weight.shape, tile.f32)
    dbiases = empty(x, (count if "bias" in found else 0, classes), tile.f32)

    with objective.losses(loss, logits.options) as losses:
        for i in range(count):
            is_last = i == count - 1
            own = slice(i * chunk, rows if is_last else (i + 1) * chunk)
            logits.forward(losses[own], x[own], own)
            if not found:
                continue
            dz, scales = logits.backward(own)
            if "x" in found:
                matmul(dz, weight, scale=scales, out=reshaped(found["x"], x.shape)[own])
            if dweight is not None:
                earlier, out = running if i else None, dweight if is_last else running
                matmul(swapped(dz), logits.scaled(x[own], scales), bias=earlier, out=out)
            if "bias" in found:
                reductions.sum(dz, 0, out=dbiases[i])
    if "bias" in found:
        reductions.sum_into(found["bias"][None], dbiases)


class _Logits:
    """The arrays that each chunk of up to `held` rows uses in turn, and the kernels that do."""

    def __init__(
        self,
        weight: Array,
        bias: Array | None,
        objective: Objective,
        held: int,
        dy: Array | None,
        wrt: Collection[str],
    ) -> None:
        dtype, (self.classes, depth) = check("weight", weight), weight.shape
        self.weight, self.bias, self.dy, self.ignore_index = (
            weight,
            bias,
            dy,
            objective.ignore_index,
        )
        self.targets, options = objective.prepare(self.classes)
        self.options = options
        self.config = layers.for_epilogue((held, self.classes), depth, dtype)
        # A plain gradient is `exp(z)` times a factor for each row, which the products can apply.
        # So it needs no pass of its own, where the dtype has the range.
        is_plain = options.smoothing is None and options.softcap is None and options.z_loss == 0
        fits = dtype is tile.bf16 and dy is None and "bias" not in wrt
        self.exponentiates = bool(wrt and is_plain and fits)

        # Rows lie side by side in the sums. TMA wants the logits' rows aligned, and in whole tiles.
        tiles = tile.cdiv(self.classes, width := self.config.piece[1])
        kinds = 3 if self.options.smoothing is None else 4
        self.sums = swapped(empty(weight, (kinds, tiles, held), tile.f32))
        self.columns = empty(weight, (3, held, 1), tile.f32)
        shape = held, tile.cdiv(tiles * width, 64) * 64
        self.stored = empty(weight, shape, dtype)[:, : tiles * width] if wrt else None
        self.inputs = empty(weight, (held if self.exponentiates else 0, depth), dtype)

    def _first(self, own: slice) -> tuple[tuple[Array, ...], list[Array]]:
        """As many rows as `own` has of the partial sums, and of `top`, `total` and the scales."""
        size, count = own.stop - own.start, self.sums.shape[0]
        partials = tuple(self.sums[each, :size] for each in range(count))
        return partials, [self.columns[each, :size] for each in range(3)]

    def forward(self, losses: Array, x: Array, own: slice) -> None:
        (partials, (top, total, _)), config = self._first(own), self.config
        outs: list[Any] = [tile.partition(each, (config.piece[0], 1)) for each in partials]
        stored = None if self.stored is None else self.stored[: x.shape[0]]
        config.applied_to(kernels.linear_logits)(
            kernels.Partials(*outs),
            None if stored is None else tile.partition(stored, config.piece),
            *(x, self.weight, self.bias, self.targets[own], self.options),
            *((*config.piece, config.step), self.exponentiates),
        )
        kernels.merge_logits(
            *[tile.partition(each, (_ROWS, 1)) for each in (losses, top, total)],
            *(partials, self.targets[own], self.classes, self.ignore_index, self.options, _MERGED),
        )

    def backward(self, own: slice) -> tuple[Array, Array | None]:
        """The gradient of the logits; or it divided by a column, and that column."""
        assert self.stored is not None
        (partials, (top, total, scales)), width = self._first(own), self.config.piece[1]
        dz = self.stored[: top.shape[0], : self.classes]
        last = top, total, self.targets[own], self.ignore_index, self.options
        if self.exponentiates:
            grid = tile.cdiv(dz.shape[0], _ROWS), tile.cdiv(self.classes, _LEVELLED * width)
            sizes = _ROWS, _LEVELLED, width
            kernels.exponentials_backward[grid](dz, scales, partials, *last, sizes)
            return dz, scales
        dy = self.dy[own] if self.dy is not None and self.dy.ndim else self.dy
        piece = 2 * pieces.ELEMENTWISE // pieces.power_of_two(width), width
        kernels.lowered_backward(tile.partition(dz, piece), dy, partials[0], *last)
        return dz, None

    def scaled(self, x: Array, scales: Array | None) -> Array:
        if scales is None:
            return x
        over_positions(transformer.elementwise_mul, [out := self.inputs[: x.shape[0]]], [x, scales])
        return out
