"""Kernels that treat each position alone."""

import tiledsl as tile

from ._device.loads import as_f32


@tile.entry
def add(z: tile.Out, x: tile.Tensor, y: tile.Tensor) -> None:
    z.store(x.load_like(z) + y.load_like(z))


@tile.entry
def sub(out: tile.Out, a: tile.Tensor, b: tile.Tensor) -> None:
    out.store(as_f32(a, out) - as_f32(b, out))


@tile.entry
def mul(out: tile.Out, a: tile.Tensor, b: tile.Tensor) -> None:
    out.store(as_f32(a, out) * as_f32(b, out))


@tile.entry
def div(out: tile.Out, a: tile.Tensor, b: tile.Tensor) -> None:
    out.store(as_f32(a, out) / as_f32(b, out))


@tile.entry
def pow(out: tile.Out, a: tile.Tensor, b: tile.Tensor) -> None:
    out.store(as_f32(a, out) ** as_f32(b, out))


@tile.entry
def fmod(out: tile.Out, a: tile.Tensor, b: tile.Tensor) -> None:
    out.store(tile.fmod(as_f32(a, out), as_f32(b, out)))


@tile.entry
def minimum(out: tile.Out, a: tile.Tensor, b: tile.Tensor) -> None:
    out.store(tile.minimum(as_f32(a, out), as_f32(b, out)))


@tile.entry
def maximum(out: tile.Out, a: tile.Tensor, b: tile.Tensor) -> None:
    out.store(tile.maximum(as_f32(a, out), as_f32(b, out)))


@tile.entry
def sum2(out: tile.Out, a: tile.Tensor, b: tile.Tensor) -> None:
    out.store(as_f32(a, out) + as_f32(b, out))


@tile.entry
def mean2(out: tile.Out, a: tile.Tensor, b: tile.Tensor) -> None:
    out.store(as_f32(a, out) * 0.5 + as_f32(b, out) * 0.5)  # The sum itself may overflow


@tile.entry
def equal(out: tile.Out, a: tile.Tensor, b: tile.Tensor) -> None:
    out.store(as_f32(a, out) == as_f32(b, out))


@tile.entry
def greater(out: tile.Out, a: tile.Tensor, b: tile.Tensor) -> None:
    out.store(as_f32(a, out) > as_f32(b, out))


@tile.entry
def greater_equal(out: tile.Out, a: tile.Tensor, b: tile.Tensor) -> None:
    out.store(as_f32(a, out) >= as_f32(b, out))


@tile.entry
def less(out: tile.Out, a: tile.Tensor, b: tile.Tensor) -> None:
    out.store(as_f32(a, out) < as_f32(b, out))


@tile.entry
def less_equal(out: tile.Out, a: tile.Tensor, b: tile.Tensor) -> None:
    out.store(as_f32(a, out) <= as_f32(b, out))


@tile.entry
def where(out: tile.Out, condition: tile.Tensor, a: tile.Tensor, b: tile.Tensor) -> None:
    out.store(tile.where(condition.load_like(out) != 0, a.load_like(out), b.load_like(out)))


@tile.entry
def clip(out: tile.Out, x: tile.Tensor, low: float, high: float) -> None:
    out.store(tile.clip(as_f32(x, out), low, high))
