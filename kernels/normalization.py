"""Kernels that scale each row. A piece of the output must hold whole rows."""

import tiledsl as tile


@tile.entry
def softmax(out: tile.Out, x: tile.Tensor) -> None:
    assert out.array_shape[-1] <= out.shape[-1], "a piece must hold whole rows"
    row = x.load_like(out).astype(tile.f32)
    e = tile.exp(row - tile.max(row, axis=-1, keepdims=True))
    out.store(e / tile.sum(e, axis=-1, keepdims=True))


@tile.entry
def fused_residual_rmsnorm(
    out: tile.Out, x: tile.Tensor, residual: tile.Tensor, weight: tile.Tensor, eps: float = 1e-5
) -> None:
    assert out.array_shape[-1] <= out.shape[-1], "a piece must hold whole rows"
    h = x.load_like(out).astype(tile.f32) + residual.load_like(out)
    scale = tile.rsqrt(tile.mean(h * h, axis=-1, keepdims=True) + eps)
    out.store(h * scale * weight.load_like(out))
