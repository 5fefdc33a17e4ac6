"""The kernels that memory limits. Bytes are each input read once and each output written once."""

import functools

import torch
from peers import memory as peers

from tiledsl import kernels
from tiledsl.kernels import elementwise, movement, normalization, transformer

from . import user_kernels
from .case import Case, named, normal, ours


def memory_bound(formula, launches, peer, out, *inputs, eager=None):
    """`launches` are ours. PyTorch runs `eager`, which writes `out`, or else the `formula`."""
    contenders = {
        "tiledsl": launches,
        "PyTorch": [eager or functools.partial(formula, *inputs)],
        "torch.compile": [functools.partial(torch.compile(formula, dynamic=False), *inputs)],
    }
    if peer:
        contenders["Triton"] = peer(out, *inputs)
    expected = formula(*(x.float() if isinstance(x, torch.Tensor) else x for x in inputs))
    nbytes = sum(x.nbytes for x in (out, *inputs) if isinstance(x, torch.Tensor))
    return Case(out, expected, nbytes / 1e9, "GB/s", contenders)


def add(n):
    out, x, y = (normal(n, dtype=torch.float32) for _ in range(3))
    launches = ours(elementwise.add, out, [(512,), (1024,), (2048,)], x, y)
    eager = functools.partial(torch.add, x, y, out=out)
    return memory_bound(lambda x, y: x + y, launches, peers.add, out, x, y, eager=eager)


def swiglu(n):
    def formula(gate, up):
        return torch.nn.functional.silu(gate) * up

    out, gate, up = (normal(n) for _ in range(3))
    launches = ours(transformer.fused_swiglu, out, [(512,), (1024,), (2048,)], gate, up)
    return memory_bound(formula, launches, peers.swiglu, out, gate, up)


def transpose(n):
    out, x = normal(n, n), normal(n, n)
    launches = ours(movement.transpose, out, [(64, 64), (128, 64), (128, 128)], x)
    eager, peer = functools.partial(out.copy_, x.T), peers.transpose
    return memory_bound(lambda x: x.T.contiguous(), launches, peer, out, x, eager=eager)


def stencil(rows, columns):
    """Five points, by a window with a halo."""

    def formula(x):
        h = torch.nn.functional.pad(x, (1, 1, 1, 1))
        return h[:-2, 1:-1] + h[2:, 1:-1] + h[1:-1, :-2] + h[1:-1, 2:]

    out, x = (normal(rows, columns, dtype=torch.float32) for _ in range(2))
    launches = ours(user_kernels.blur, out, [(4, 256), (8, 128), (16, 128)], x)
    return memory_bound(formula, launches, None, out, x)


def sum_all(n):
    # With a mean of 1, the sum is not a small difference that rounding could swamp.
    out, x = normal(1, dtype=torch.float32), normal(n, dtype=torch.float32) + 1
    launches = [functools.partial(kernels.sum, x, keepdims=True, out=out)]
    return memory_bound(lambda x: x.sum(0, keepdim=True), launches, peers.total, out, x)


def cumsum(rows, length):
    out, x = (normal(rows, length, dtype=torch.float32) for _ in range(2))
    launches = [functools.partial(kernels.cumsum, x, -1, out=out)]
    eager = functools.partial(torch.cumsum, x, -1, out=out)
    return memory_bound(lambda x: x.cumsum(-1), launches, peers.cumsum, out, x, eager=eager)


def row_pieces(length):
    return [(1, length), (2, length), (4, length)] if length <= 1024 else [(1, length)]


def residual_rmsnorm(rows, length):
    def formula(x, residual, weight, eps):
        return torch.nn.functional.rms_norm(x + residual, (length,), weight, eps)

    out, *inputs = *(normal(rows, length) for _ in range(3)), normal(length), 1e-5
    launches = ours(normalization.fused_residual_rmsnorm, out, row_pieces(length), *inputs)
    return memory_bound(formula, launches, peers.residual_rmsnorm, out, *inputs)


def softmax(rows, length):
    out, x = normal(rows, length), normal(rows, length)
    launches = ours(normalization.softmax, out, row_pieces(length), x)
    return memory_bound(lambda x: torch.softmax(x, -1), launches, peers.softmax, out, x)


CASES = {
    **named(add, "f32", (1 << 27,)),
    **named(swiglu, "bf16", (1 << 27,)),
    **named(transpose, "bf16", (16384,)),
    **named(stencil, "f32", (8192, 8192)),
    **named(sum_all, "f32", (1 << 28,)),
    **named(cumsum, "f32", (16384, 4096)),
    **named(residual_rmsnorm, "bf16", (32768, 4096), (131072, 768), (16384, 5120)),
    **named(softmax, "bf16", (32768, 4096), (131072, 768)),
    **named(softmax, "bf16", (4096, 32768), (2048, 50257), (1024, 131072)),
}
