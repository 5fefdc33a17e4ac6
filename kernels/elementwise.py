"""Kernels that treat each position alone."""

import tiledsl as tile

from ._device.loads import comparable, widened


@tile.entry
def add(z: tile.Out, x: tile.Tensor, y: tile.Tensor) -> None:
    z.store(x.load_like(z) + y.load_like(z))


@tile.entry
def sub(out: tile.Out, a: tile.Tensor, b: tile.Tensor) -> None:
    x, y = widened(out, a, b)
    out.store(x - y)


@tile.entry
def mul(out: tile.Out, a: tile.Tensor, b: tile.Tensor) -> None:
    x, y = widened(out, a, b)
    out.store(x * y)


@tile.entry
def div(out: tile.Out, a: tile.Tensor, b: tile.Tensor) -> None:
    x, y = widened(out, a, b)
    out.store(x / y)


@tile.entry
def pow(out: tile.Out, a: tile.Tensor, b: tile.Tensor) -> None:
    x, y = widened(out, a, b)
    out.store(x**y)


@tile.entry
def fmod(out: tile.Out, a: tile.Tensor, b: tile.Tensor) -> None:
    x, y = widened(out, a, b)
    out.store(tile.fmod(x, y))


@tile.entry
def minimum(out: tile.Out, a: tile.Tensor, b: tile.Tensor) -> None:
    x, y = widened(out, a, b)
    out.store(tile.minimum(x, y))


@tile.entry
def maximum(out: tile.Out, a: tile.Tensor, b: tile.Tensor) -> None:
    x, y = widened(out, a, b)
    out.store(tile.maximum(x, y))


@tile.entry
def sum2(out: tile.Out, a: tile.Tensor, b: tile.Tensor) -> None:
    x, y = widened(out, a, b)
    out.store(x + y)


@tile.entry
def mean2(out: tile.Out, a: tile.Tensor, b: tile.Tensor) -> None:
    x, y = widened(out, a, b)
    out.store(x * 0.5 + y * 0.5)  # The sum itself may overflow


@tile.entry
def equal(out: tile.Out, a: tile.Tensor, b: tile.Tensor) -> None:
    x, y = comparable(out, a, b)
    out.store(x == y)


@tile.entry
def greater(out: tile.Out, a: tile.Tensor, b: tile.Tensor) -> None:
    x, y = comparable(out, a, b)
    out.store(x > y)


@tile.entry
def greater_equal(out: tile.Out, a: tile.Tensor, b: tile.Tensor) -> None:
    x, y = comparable(out, a, b)
    out.store(x >= y)


@tile.entry
def less(out: tile.Out, a: tile.Tensor, b: tile.Tensor) -> None:
    x, y = comparable(out, a, b)
    out.store(x < y)


@tile.entry
def less_equal(out: tile.Out, a: tile.Tensor, b: tile.Tensor) -> None:
    x, y = comparable(out, a, b)
    out.store(x <= y)


@tile.entry
def where(out: tile.Out, condition: tile.Tensor, a: tile.Tensor, b: tile.Tensor) -> None:
    out.store(tile.where(condition.load_like(out) != 0, *widened(out, a, b)))


@tile.entry
def clip(out: tile.Out, x: tile.Tensor, low: float, high: float) -> None:
    out.store(tile.clip(widened(out, x)[0], low, high))


@tile.entry
def clip_by_arrays(
    out: tile.Out, x: tile.Tensor, low: tile.Tensor | None, high: tile.Tensor | None
) -> None:
    (t,) = widened(out, x)
    t = t if low is None else tile.maximum(t, *widened(out, low))
    out.store(t if high is None else tile.minimum(t, *widened(out, high)))
