"""Kernels that move elements and compute nothing."""

import tiledsl as tile


@tile.entry
def transpose(out: tile.Out, x: tile.Tensor) -> None:
    out.store(x.T.load_like(out))


@tile.entry
def batched_transpose(out: tile.Out, x: tile.Tensor) -> None:
    out.store(x.permute((*range(x.ndim - 2), -1, -2)).load_like(out))


@tile.entry
def copy(out: tile.Out, x: tile.Tensor) -> None:
    out.store(x.load_like(out))


@tile.entry
def fill(out: tile.Out, value: float) -> None:
    out.store(value)


@tile.entry
def fill_integer(out: tile.Out, value: int) -> None:
    out.store(tile.full((), value, tile.i64).astype(out.dtype))
