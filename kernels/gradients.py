"""The gradients of the kernels of `elementwise`. Ties and boundaries follow PyTorch.

`dy` is the gradient of the result. Every output has its shape, even if an operand was broadcast.
"""

import tiledsl as tile

from ._device.loads import widened


@tile.entry
def sub_backward(da: tile.Out, db: tile.Out, dy: tile.Tensor) -> None:
    g = dy.load_like(da)
    da.store(g)
    db.store(-g)


@tile.entry
def sum2_backward(da: tile.Out, db: tile.Out, dy: tile.Tensor) -> None:
    g = dy.load_like(da)
    da.store(g)
    db.store(g)


@tile.entry
def mean2_backward(da: tile.Out, db: tile.Out, dy: tile.Tensor) -> None:
    half = widened(da, dy)[0] * 0.5
    da.store(half)
    db.store(half)


@tile.entry
def mul_backward(
    da: tile.Out, db: tile.Out, dy: tile.Tensor, a: tile.Tensor, b: tile.Tensor
) -> None:
    g, x, y = widened(da, dy, a, b)
    da.store(g * y)
    db.store(g * x)


@tile.entry
def div_backward(
    da: tile.Out, db: tile.Out, dy: tile.Tensor, a: tile.Tensor, b: tile.Tensor
) -> None:
    g, x, y = widened(da, dy, a, b)
    da.store(g / y)
    db.store(-g * (x / y / y))  # y * y may overflow


@tile.entry
def pow_backward(
    da: tile.Out, db: tile.Out, dy: tile.Tensor, a: tile.Tensor, b: tile.Tensor
) -> None:
    g, x, y = widened(da, dy, a, b)
    da.store(tile.where(y == 0, 0, g * y * x ** (y - 1)))
    db.store(g * tile.where((x == 0) & (y >= 0), 0, x**y * tile.log(x)))


def _share_of_greater(g: tile.Tile, x: tile.Tile, y: tile.Tile) -> tile.Tile:
    """What `x` gets of the gradient of `maximum(x, y)`. A tie splits it, and a NaN copies it."""
    return tile.where(x < y, 0, tile.where(x == y, g * 0.5, g))


@tile.entry
def minimum_backward(
    da: tile.Out, db: tile.Out, dy: tile.Tensor, a: tile.Tensor, b: tile.Tensor
) -> None:
    g, x, y = widened(da, dy, a, b)
    da.store(_share_of_greater(g, y, x))
    db.store(_share_of_greater(g, x, y))


@tile.entry
def maximum_backward(
    da: tile.Out, db: tile.Out, dy: tile.Tensor, a: tile.Tensor, b: tile.Tensor
) -> None:
    g, x, y = widened(da, dy, a, b)
    da.store(_share_of_greater(g, x, y))
    db.store(_share_of_greater(g, y, x))


@tile.entry
def where_backward(da: tile.Out, db: tile.Out, dy: tile.Tensor, condition: tile.Tensor) -> None:
    g, chosen = dy.load_like(da), condition.load_like(da) != 0
    da.store(tile.where(chosen, g, 0))
    db.store(tile.where(chosen, 0, g))


@tile.entry
def clip_backward(dx: tile.Out, dy: tile.Tensor, x: tile.Tensor, low: float, high: float) -> None:
    (t,) = widened(dx, x)
    dx.store(tile.where((t >= low) & (t <= high), dy.load_like(dx), 0))
