"""The cross-entropy of a linear layer's logits, a chunk of rows at a time.

A chunk's gradients are formed while its logits are at hand, so the loss and both gradients take
three products. Chunks of classes would take four, since a gradient needs its row's whole sum.
"""

from collections.abc import Sequence
from typing import Any

import tiledsl as tile

from .. import losses as kernels
from .._private import maximum, minimum, planned
from .._tiling import layers, pieces
from .._tiling.pieces import Shape
from . import reductions
from .arguments import as_flag, as_integer, as_names, check, output, refuse
from .arrays import Array, empty, swapped
from .launch import matrix_shape, reshaped
from .losses import Objective
from .products import check_linear, matmul

_MERGED = 16, 128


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
    out = output(out, x, shape, tile.f32, x=x, weight=weight)
    _by_chunks(out, {}, None, x, weight, bias, objective, chunk)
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
    x, (targets, options) = reshaped(x, (rows, depth)), objective.prepare(classes)
    count, held = int(maximum(tile.cdiv(rows, chunk), 1)), minimum(rows, chunk)
    config = layers.for_epilogue((held, classes), depth, dtype)
    (height, width), ignore_index = config.piece, objective.ignore_index

    # Rows lie side by side in the sums. TMA wants the logits' rows aligned, and in whole tiles.
    shape = 3 if options.smoothing is None else 4, tile.cdiv(classes, width), held
    padded = shape[1] * width
    sums, moments = swapped(empty(x, shape, tile.f32)), empty(x, (2, held, 1), tile.f32)
    logits = empty(x, (held if found else 0, tile.cdiv(padded, 64) * 64), dtype)
    dweight = running = found.get("weight")
    if dweight is not None and count > (layers.MOST_ROUNDINGS if dtype is tile.bf16 else 1):
        running = dweight if dtype is tile.f32 else empty(x, weight.shape, tile.f32)
    dbiases = empty(x, (count if "bias" in found else 0, classes), tile.f32)

    with objective.losses(loss, options) as losses:
        for i in range(count):
            is_last = i == count - 1
            own = slice(i * chunk, rows if is_last else (i + 1) * chunk)
            size = own.stop - own.start
            partials = [sums[each, :size] for each in range(shape[0])]
            outs: list[Any] = [tile.partition(each, (height, 1)) for each in partials]
            config.applied_to(kernels.linear_logits)(
                kernels.Partials(*outs),
                tile.partition(logits[:size, :padded], config.piece) if found else None,
                *(x[own], weight, bias, targets[own], options, (height, width, config.step)),
            )
            top, total = moments[0, :size], moments[1, :size]
            kernels.merge_logits(
                *[tile.partition(each, (_MERGED[0], 1)) for each in (losses[own], top, total)],
                *(tuple(partials), targets[own], classes, ignore_index, options, _MERGED[1]),
            )
            if not found:
                continue
            dz = logits[:size, :classes]
            kernels.lowered_backward(
                tile.partition(dz, (pieces.LOOPED // pieces.power_of_two(width), width)),
                dy[own] if dy is not None and dy.ndim else dy,
                *(partials[0], top, total, targets[own], ignore_index, options),
            )
            if "x" in found:
                matmul(dz, weight, out=reshaped(found["x"], x.shape)[own])
            if dweight is not None:
                earlier, out = running if i else None, dweight if is_last else running
                matmul(swapped(dz), x[own], bias=earlier, out=out)
            if "bias" in found:
                reductions.sum(dz, 0, out=dbiases[i])
    if "bias" in found:
        reductions.sum_into(found["bias"][None], dbiases)
