"""The kernels that the tensor cores limit. Work that a mask removes is not counted."""

import functools
import os
from unittest import mock

import torch
from peers import products as peers
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import tiledsl as tile
from tiledsl.kernels import flash, products

from . import user_kernels
from .case import Case, named, normal, ours

WINDOW, CAP = 1024, 30.0
WIDE_PIECES = [(128, 256), (256, 128)]


def compute_bound(out, expected, operations, tolerance=None, **contenders):
    contenders = {name.replace("_", "."): tunings for name, tunings in contenders.items()}
    return Case(out, expected, operations / 1e12, "TFLOP/s", contenders, tolerance)


def gemm(m, n, k):
    out, x, y = normal(m, n), normal(m, k), normal(k, n)
    pieces = WIDE_PIECES if m >= 128 else [(64, 64), (64, 128), (16, 64)]
    return compute_bound(
        out,
        x.float() @ y.float(),
        2 * m * n * k,
        tiledsl=ours(products.gemm, out, pieces, x, y),
        PyTorch=[lambda: torch.matmul(x, y, out=out)],
        Triton=peers.gemm(out, x, y),
    )


def gemm_fp8(m, n, k):
    """All three keep the tensor cores' short sums."""
    out, one = normal(m, n), torch.ones((), device="cuda")
    x, y = normal(m, k).to(torch.float8_e4m3fn), normal(n, k).to(torch.float8_e4m3fn).T
    return compute_bound(
        out,
        x.float() @ y.float(),
        2 * m * n * k,
        tolerance=1e-2,
        tiledsl=ours(products.gemm, out, WIDE_PIECES, x, y, 128),
        PyTorch=[lambda: torch._scaled_mm(x, y, one, one, None, None, out.dtype, True, out=out)],
        Triton=peers.gemm(out, x, y),
    )


def gemm_bias_gelu_residual(m, n, k):
    def formula(x, y, bias, residual):
        return torch.nn.functional.gelu(x @ y + bias, approximate="tanh") + residual

    out, *inputs = normal(m, n), normal(m, k), normal(k, n) / k**0.5, normal(n), normal(m, n)
    case = compute_bound(
        out,
        formula(*(x.float() for x in inputs)),
        2 * m * n * k,
        tiledsl=ours(user_kernels.gemm_bias_gelu_residual, out, WIDE_PIECES, *inputs),
        PyTorch=[functools.partial(formula, *inputs)],
        torch_compile=[functools.partial(torch.compile(formula, dynamic=False), *inputs)],
    )
    case.yardstick = ours(products.gemm, out, WIDE_PIECES[:1], *inputs[:2])[0]
    return case


def gated_gemm(m, n, k):
    def formula(x, gate, up):
        return torch.nn.functional.silu(x @ gate) * (x @ up)

    def in_one_product(x, both):
        gate, up = (x @ both).chunk(2, dim=1)
        return torch.nn.functional.silu(gate) * up

    out, x, gate, up = normal(m, n), normal(m, k), normal(k, n) / k**0.5, normal(k, n) / k**0.5
    forms = (formula, x, gate, up), (in_one_product, x, torch.cat([gate, up], dim=1))
    return compute_bound(
        out,
        formula(x.float(), gate.float(), up.float()),
        4 * m * n * k,
        tiledsl=ours(user_kernels.gated_gemm, out, [(128, 128), (192, 128)], x, gate, up),
        PyTorch=[functools.partial(*form) for form in forms],
        torch_compile=[functools.partial(torch.compile(f, dynamic=False), *a) for f, *a in forms],
    )


def by_backend(backend, *inputs, causal=False):
    with sdpa_kernel(backend):
        return torch.nn.functional.scaled_dot_product_attention(*inputs, is_causal=causal)


def beside_pytorch(shape, make_ours, causal=False, backend=SDPBackend.CUDNN_ATTENTION):
    (batch, heads, length, depth), (out, *inputs) = shape, (normal(*shape) for _ in range(4))
    wide = (x.float() for x in inputs)
    return compute_bound(
        out,
        by_backend(SDPBackend.EFFICIENT_ATTENTION, *wide, causal=causal),
        4 * batch * heads * length**2 * depth / (1 + causal),
        PyTorch=[functools.partial(by_backend, backend, *inputs, causal=causal)],
        **make_ours(out, *inputs),
    )


def head_pieces(depth):
    return [(1, 1, rows, depth) for rows in ((128, 192) if depth <= 64 else (128,))]


def attention(*shape, causal=False):
    """The library's kernel, whose source folds the scale into `exp2`."""

    def contenders(out, *inputs):
        arguments = None, *inputs, shape[-1] ** -0.5, causal
        return {
            "tiledsl": ours(flash.attention, out, head_pieces(shape[-1]), *arguments),
            "Triton": peers.attention(out, *inputs, causal),
        }

    return beside_pytorch(shape, contenders, causal)


def causal_attention(*shape):
    return attention(*shape, causal=True)


def plain_attention(*shape):
    """The plainest source, which writes `exp(s * scale - m)`."""

    def contenders(out, *inputs):
        pieces, scale = head_pieces(shape[-1]), shape[-1] ** -0.5
        return {"tiledsl": ours(products.flash_attention, out, pieces, *inputs, scale)}

    return beside_pytorch(shape, contenders)


def attention_for_sm_80(*shape):
    """The code that an A100 would run, beside FlashAttention-2, which is also `mma.sync`."""

    def contenders(out, *inputs):
        arguments = None, *inputs, shape[-1] ** -0.5
        with mock.patch.dict(os.environ, TILEDSL_TARGET="sm_80"):
            launches = [
                flash.attention.bind(tile.partition(out, (1, 1, rows, shape[-1])), *arguments, BN=n)
                for rows, n in ((128, 128), (256, 64))
            ]
        return {"tiledsl": launches}

    return beside_pytorch(shape, contenders, backend=SDPBackend.FLASH_ATTENTION)


def beside_flex(shape, kernel, argument, adjust=None, keeps=None):
    """`adjust` and `keeps` are FlexAttention's `score_mod` and `mask_mod`."""
    (batch, heads, length, depth), (out, q, k, v) = shape, (normal(*shape) for _ in range(4))
    places = torch.arange(length, device="cuda")
    pairs = places[:, None], places
    kept = keeps(0, 0, *pairs) if keeps else torch.ones(length, length, device="cuda").bool()

    def exactly(b, h):
        scores = q[b, h].float() @ k[b, h].float().T * depth**-0.5
        scores = adjust(scores, b, h, *pairs) if adjust else scores
        return scores.masked_fill(~kept, -torch.inf).softmax(-1) @ v[b, h].float()

    mask = keeps and create_block_mask(keeps, None, None, length, length)
    flex = functools.partial(torch.compile(flex_attention, dynamic=False), q, k, v, adjust, mask)
    tunings = None, {"BLOCK_M": 128, "BLOCK_N": 128, "num_warps": 8, "num_stages": 3}
    return compute_bound(
        out,
        torch.stack([exactly(b, h) for b in range(batch) for h in range(heads)]).view(shape),
        4 * batch * heads * int(kept.sum()) * depth,
        tiledsl=ours(kernel, out, head_pieces(depth), q, k, v, depth**-0.5, argument),
        torch_compile=[functools.partial(flex, kernel_options=tuning) for tuning in tunings],
    )


def window_attention(*shape):
    def keeps(b, h, query, key):
        return (key <= query) & (query - key <= WINDOW)

    return beside_flex(shape, user_kernels.window_attention, WINDOW, keeps=keeps)


def alibi_attention(*shape):
    slopes = 2 ** (-8 * torch.arange(1, shape[1] + 1, device="cuda") / shape[1])
    return beside_flex(
        shape,
        user_kernels.alibi_attention,
        slopes,
        adjust=lambda score, b, h, query, key: score + slopes[h] * (key - query),
        keeps=lambda b, h, query, key: key <= query,
    )


def capped_attention(*shape):
    def adjust(score, *_):
        return CAP * torch.tanh(score / CAP)

    return beside_flex(shape, user_kernels.capped_attention, CAP, adjust)


HEADS = 4, 32, 4096, 128
CASES = {
    **named(gemm, "bf16", *[(n, n, n) for n in (2048, 4096, 8192)]),
    **named(gemm, "bf16", (4096, 14336, 4096), (4000, 5000, 3000), (16, 14336, 4096)),
    **named(gemm_fp8, "e4m3", (8192, 8192, 8192)),
    **named(attention, "bf16", HEADS, (4, 32, 4096, 64)),
    **named(causal_attention, "bf16", HEADS, (4, 32, 4096, 64)),
    **named(attention_for_sm_80, "bf16", HEADS),
}
USER_CASES = {
    **named(gemm_bias_gelu_residual, "bf16", (4096, 4096, 4096), (8192, 8192, 8192)),
    **named(gated_gemm, "bf16", (4096, 14336, 4096)),
    **named(plain_attention, "bf16", HEADS, (4, 32, 4000, 128), (4, 32, 4096, 96)),
    **named(window_attention, "bf16", HEADS),
    **named(alibi_attention, "bf16", HEADS),
    **named(capped_attention, "bf16", HEADS),
}
