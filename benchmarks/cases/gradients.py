"""Derived backward passes, and their peers'. Each contender is a forward function of the inputs."""

import dataclasses
import functools
import importlib
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import tiledsl as tile
from tiledsl.kernels import losses, normalization, products, transformer

from . import forward_kernels, user_kernels

ROWS, WIDTH, HEADS, WINDOW, CAP = 16384, 4096, (2, 16, 4096, 128), 1024, 30.0


@dataclasses.dataclass
class Case:
    inputs: list[torch.Tensor]
    ours: Callable
    formula: Callable
    """Plain PyTorch. In f64 it gives the reference, and in bf16 the error to compare with."""
    peers: dict[str, Callable]
    times_forward: bool = False
    """A peer makes its gradient in its forward pass, so everyone's is timed too."""


def normal(*shape, scale=1.0):
    return (torch.randn(shape, device="cuda") * scale).bfloat16()


def derived(kernel, piece, *others, shape=None, dtype=None):
    """The output is like the first input, unless it has a `shape`."""
    differentiable = tile.differentiable(kernel)

    def forward(first, *inputs):
        out = first.new_empty(shape or first.shape, dtype=dtype)
        return differentiable(tile.partition(out, piece), first, *inputs, *others)

    return forward


def liger(module, function, *others):
    def forward(*inputs):
        ops = importlib.import_module(f"liger_kernel.ops.{module}")
        return getattr(ops, function).apply(*inputs, *others)

    return forward


def compiled(formula):
    return {"torch.compile": torch.compile(formula, dynamic=False)}


def rms_norm():
    def formula(x, w):
        return F.rms_norm(x, w.shape, w, 1e-5)

    peers = compiled(formula) | {"Liger": liger("rms_norm", "LigerRMSNormFunction", 1e-5)}
    ours = derived(forward_kernels.rms_norm, (1, WIDTH))
    return Case([normal(ROWS, WIDTH), normal(WIDTH)], ours, formula, peers)


def layer_norm():
    def formula(x, w, b):
        return F.layer_norm(x, w.shape, w, b)

    peers = compiled(formula) | {"Liger": liger("layer_norm", "LigerLayerNormFunction", 1e-5)}
    ours = derived(forward_kernels.layer_norm, (1, WIDTH))
    return Case([normal(ROWS, WIDTH), normal(WIDTH), normal(WIDTH)], ours, formula, peers)


def softmax():
    def formula(x):
        return x.softmax(-1)

    peers = compiled(formula) | {"Liger": liger("softmax", "LigerSoftmaxFunction")}
    return Case([normal(ROWS, WIDTH)], derived(normalization.softmax, (1, WIDTH)), formula, peers)


def swiglu():
    def formula(gate, up):
        return F.silu(gate) * up

    peers = compiled(formula) | {"Liger": liger("swiglu", "LigerSiLUMulFunction")}
    inputs = [normal(ROWS, WIDTH), normal(ROWS, WIDTH)]
    return Case(inputs, derived(transformer.fused_swiglu, (1, 1024)), formula, peers)


def rope():
    (batch, tokens, depth), kernel = (4, 4096, 128), tile.differentiable(forward_kernels.rope)
    speeds = 1e4 ** (-torch.arange(depth // 2, device="cuda") * 2 / depth)
    angles = (torch.arange(tokens, device="cuda")[:, None] * speeds).repeat(1, 2)
    cos, sin = angles.cos().bfloat16(), angles.sin().bfloat16()

    def ours(q, k):
        outs = (tile.partition(torch.empty_like(x), (1, 1, *x.shape[2:])) for x in (q, k))
        return kernel(*outs, q, k, cos, sin)

    def formula(*inputs):
        turned = [torch.cat((-x[..., depth // 2 :], x[..., : depth // 2]), -1) for x in inputs]
        return tuple(x * cos[:, None] + y * sin[:, None] for x, y in zip(inputs, turned))

    def with_liger(*inputs):
        turn = liger("rope", "LigerRopeFunction", cos[None], sin[None])
        return tuple(y.transpose(1, 2) for y in turn(*(x.transpose(1, 2) for x in inputs)))

    inputs = [normal(batch, tokens, heads, depth) for heads in (32, 8)]
    return Case(inputs, ours, formula, compiled(formula) | {"Liger": with_liger})


def cross_entropy():
    rows, classes = 4096, 32768
    targets = torch.randint(classes, (rows,), device="cuda")
    column = derived(
        losses.cross_entropy,
        (1, 1),
        targets[:, None],
        -100,
        4096,
        shape=(rows, 1),
        dtype=torch.float32,
    )

    def formula(logits):
        return F.cross_entropy(logits, targets, reduction="none")

    def with_liger(logits):
        options = targets, None, -100, 0.0, 0.0, "none"
        return liger("cross_entropy", "LigerCrossEntropyFunction", *options)(logits)[0]

    peers = compiled(formula) | {"Liger": with_liger}
    return Case([normal(rows, classes)], lambda x: column(x).view(rows), formula, peers, True)


def gemm_bias_gelu_residual():
    def formula(x, y, bias, residual):
        return F.gelu(torch.addmm(bias, x, y), approximate="tanh") + residual

    inputs = [
        normal(4096, 4096),
        normal(4096, 4096, scale=1 / 64),
        normal(4096),
        normal(4096, 4096),
    ]
    ours = derived(user_kernels.gemm_bias_gelu_residual, (128, 256))
    return Case(inputs, ours, formula, compiled(formula))


def gated_gemm():
    def formula(x, gate, up):
        return F.silu(x @ gate) * (x @ up)

    inputs = [normal(4096, 4096), *(normal(4096, 14336, scale=1 / 64) for _ in range(2))]
    ours = derived(user_kernels.gated_gemm, (128, 128), shape=(4096, 14336))
    return Case(inputs, ours, formula, compiled(formula))


def attention(kernel, peers, adjust, *others):
    """`adjust` takes the scores, the head, and how far each key lies ahead of its query."""

    def formula(q, k, v):
        places, heads = (torch.arange(q.shape[axis], device="cuda") for axis in (2, 1))
        scores = q @ k.mT * q.shape[-1] ** -0.5
        return (
            adjust(scores, heads[:, None, None], places - places[:, None]).softmax(-1).to(v.dtype)
            @ v
        )

    ours = derived(kernel, (1, 1, 128, HEADS[-1]), HEADS[-1] ** -0.5, *others)
    return Case([normal(*HEADS) for _ in range(3)], ours, formula, peers)


def cudnn(**options):
    def forward(q, k, v):
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return F.scaled_dot_product_attention(q, k, v, **options)

    return {"cuDNN": forward}


def flex(adjust=None, keeps=None):
    """The arguments are FlexAttention's `score_mod` and `mask_mod`."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    mask = keeps and create_block_mask(keeps, None, None, HEADS[2], HEADS[2])
    attend = torch.compile(flex_attention, dynamic=False)
    return {"FlexAttention": functools.partial(attend, score_mod=adjust, block_mask=mask)}


def hidden(scores, is_hidden):
    return scores.masked_fill(is_hidden, -math.inf)


def flash_attention():
    return attention(products.flash_attention, cudnn(), lambda s, *_: s)


def causal_attention():
    kernel = forward_kernels.causal_attention
    return attention(kernel, cudnn(is_causal=True), lambda s, _, ahead: hidden(s, ahead > 0))


def window_attention():
    def adjust(s, _, ahead):
        return hidden(s, (ahead > 0) | (ahead < -WINDOW))

    peers = flex(keeps=lambda b, h, i, j: (j <= i) & (i - j <= WINDOW))
    return attention(user_kernels.window_attention, peers, adjust, WINDOW)


def alibi_attention():
    slopes = 2 ** (-8 * torch.arange(1, HEADS[1] + 1, device="cuda") / HEADS[1])

    def adjust(s, heads, ahead):
        return hidden(s + slopes[heads] * ahead, ahead > 0)

    peers = flex(lambda s, b, h, i, j: s + slopes[h] * (j - i), lambda b, h, i, j: j <= i)
    return attention(user_kernels.alibi_attention, peers, adjust, slopes)


def capped_attention():
    def adjust(s, *_):
        return CAP * torch.tanh(s / CAP)

    return attention(
        user_kernels.capped_attention, flex(lambda s, b, h, i, j: adjust(s)), adjust, CAP
    )


def gated_linear_attention():
    from training.attention import gated_linear_attention as kernel

    shape = 8, 2048, 16, 128
    gates = F.logsigmoid(torch.randn(shape[:-1], device="cuda") + 3)

    def formula(*inputs):
        state, outs = inputs[0].new_zeros(shape[0], shape[2], shape[3], shape[3]), []
        chunks = (x.reshape(*shape[:3], -1).transpose(1, 2).split(64, 2) for x in inputs)
        for q, k, v, g in zip(*chunks):
            d = g.cumsum(2)
            among, past, rest = (
                x.exp().to(q.dtype) for x in ((d - d.mT).tril(), d, d[:, :, -1:] - d)
            )
            outs.append((q @ k.mT * among).tril() @ v + q * past @ state)
            state = state * past[:, :, -1:] + (k * rest).mT @ v
        return torch.cat(outs, 2).transpose(1, 2) * shape[-1] ** -0.5

    def fla(name, *inputs):
        return getattr(importlib.import_module("fla.ops.simple_gla"), name)(*inputs)[0]

    ours = derived(kernel, (1, None, 1, 128), shape[-1] ** -0.5, 64, shape[-1])
    forms = "chunk", "fused_chunk"
    peers = {f"fla's {form}": functools.partial(fla, f"{form}_simple_gla") for form in forms}
    return Case([*(normal(*shape) for _ in range(3)), gates], ours, formula, peers)


CASES = {
    make.__name__: make
    for make in (
        *(rms_norm, layer_norm, softmax, swiglu, rope, cross_entropy),
        *(gemm_bias_gelu_residual, gated_gemm, flash_attention, causal_attention),
        *(window_attention, alibi_attention, capped_attention, gated_linear_attention),
    )
}
