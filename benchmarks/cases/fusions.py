"""The library's fused layers at the sizes of a Llama. Both of their passes are timed."""

import functools

import torch
import torch.nn.functional as F

from tiledsl.kernels import torch as T

from .gradients import Case, compiled, liger, normal

BATCH, LENGTH, HIDDEN, MLP, CLASSES, DEPTH = 2, 4096, 2048, 8192, 128256, 128
TOKENS = BATCH * LENGTH


def weight(outputs, inputs):
    return normal(outputs, inputs, scale=inputs**-0.5)


def whole(inputs, ours, formula, **peers):
    return Case(inputs, ours, formula, {"PyTorch": formula} | compiled(formula) | peers, True)


def linear_loss(classes=CLASSES):
    targets = torch.randint(classes, (TOKENS,), device="cuda")

    def formula(x, w):
        logits = x @ w.T
        return F.cross_entropy(logits.to(torch.promote_types(x.dtype, torch.float32)), targets)

    fused = liger("fused_linear_cross_entropy", "LigerFusedLinearCrossEntropyFunction", targets)
    return whole(
        [normal(TOKENS, HIDDEN, scale=2), weight(classes, HIDDEN)],
        lambda x, w: T.linear_cross_entropy(x, w, targets),
        formula,
        Liger=lambda x, w: fused(x, w)[0],
    )


def gated_mlp():
    def formula(x, residual, gate, up, down, combine=lambda g, u: F.silu(g) * u):
        return combine(x @ gate.T, x @ up.T) @ down.T + residual

    rows = normal(TOKENS, HIDDEN), normal(TOKENS, HIDDEN)
    return whole(
        [*rows, weight(MLP, HIDDEN), weight(MLP, HIDDEN), weight(HIDDEN, MLP)],
        lambda x, residual, *weights: T.gated_mlp(x, *weights, residual=residual),
        formula,
        Liger=functools.partial(formula, combine=liger("swiglu", "LigerSiLUMulFunction")),
    )


def add_rms_norm():
    def formula(x, residual, w):
        total = x + residual
        return F.rms_norm(total, w.shape, w, 1e-5), total

    inputs = [normal(TOKENS, HIDDEN), normal(TOKENS, HIDDEN), normal(HIDDEN)]
    return whole(inputs, T.add_rms_norm, formula)


def rope_qk():
    angle = 3 * normal(1, LENGTH, DEPTH // 2)
    cos, sin = angle.cos(), angle.sin()

    def formula(*both):
        c, s = cos[:, :, None], sin[:, :, None]
        halves = [x.chunk(2, -1) for x in both]
        return tuple(torch.cat([a * c - b * s, b * c + a * s], -1) for a, b in halves)

    inputs = [normal(BATCH, LENGTH, heads, DEPTH) for heads in (16, 4)]
    return whole(inputs, lambda q, k: T.rope_qk(q, k, cos, sin), formula)


CASES = {
    "fused linear_cross_entropy": linear_loss,
    "fused linear_cross_entropy of 32000": functools.partial(linear_loss, 32000),
    **{f"fused {make.__name__}": make for make in (gated_mlp, add_rms_norm, rope_qk)},
}
