"""What is timed. A case makes its data only when it is called."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
import triton_peers
from torch.nn.attention import SDPBackend, sdpa_kernel

import tiledsl as tile
from tiledsl.kernels import elementwise, movement, normalization, products


@dataclass
class Case:
    out: torch.Tensor
    expected: torch.Tensor
    work: float
    unit: str
    contenders: dict[str, list[Callable]]
    """Each one's tunings. A launch writes `out`, or returns a tensor of its own."""


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device="cuda", dtype=dtype)


def ours(kernel, out, pieces, *inputs):
    """Default options always: only the piece's shape is tuned."""
    return [functools.partial(kernel, tile.partition(out, piece), *inputs) for piece in pieces]


def memory_bound(formula, eager, peer, kernel, pieces, out, *inputs):
    tensors = [value for value in inputs if isinstance(value, torch.Tensor)]
    contenders = {
        "tiledsl": ours(kernel, out, pieces, *inputs),
        "PyTorch": [lambda: eager(out, *inputs)],
        "torch.compile": [functools.partial(torch.compile(formula, dynamic=False), *inputs)],
        "Triton": peer(out, *inputs),
    }
    expected = formula(*(x.float() if isinstance(x, torch.Tensor) else x for x in inputs))
    return Case(out, expected, sum(t.nbytes for t in (out, *tensors)) / 1e9, "GB/s", contenders)


def add(n):
    def eager(out, x, y):
        return torch.add(x, y, out=out)

    arrays = (normal(n, dtype=torch.float32) for _ in range(3))
    return memory_bound(
        lambda x, y: x + y, eager, triton_peers.add, elementwise.add, [(512,), (1024,)], *arrays
    )


def transpose(n):
    def eager(out, x):
        return out.copy_(x.T)

    peer, kernel, pieces = triton_peers.transpose, movement.transpose, [(64, 64), (128, 128)]
    return memory_bound(
        lambda x: x.T.contiguous(), eager, peer, kernel, pieces, normal(n, n), normal(n, n)
    )


def row_pieces(length):
    return [(1, length), (2, length), (4, length)] if length <= 1024 else [(1, length)]


def softmax(rows, length):
    def formula(x):
        return torch.softmax(x, -1)

    peer, kernel, arrays = (
        triton_peers.softmax,
        normalization.softmax,
        (normal(rows, length) for _ in range(2)),
    )
    return memory_bound(
        formula, lambda out, x: formula(x), peer, kernel, row_pieces(length), *arrays
    )


def residual_rmsnorm(rows, length):
    def formula(x, residual, weight, eps):
        return torch.nn.functional.rms_norm(x + residual, (length,), weight, eps)

    def eager(out, *inputs):
        return formula(*inputs)

    peer, kernel = triton_peers.residual_rmsnorm, normalization.fused_residual_rmsnorm
    arrays = *(normal(rows, length) for _ in range(3)), normal(length), 1e-5
    return memory_bound(formula, eager, peer, kernel, row_pieces(length), *arrays)


def gemm(m, n, k):
    out, x, y = normal(m, n), normal(m, k), normal(k, n)
    pieces = [(128, 256), (256, 128)] if m >= 128 else [(64, 64), (64, 128), (16, 64)]
    contenders = {
        "tiledsl": ours(products.gemm, out, pieces, x, y),
        "PyTorch": [lambda: torch.matmul(x, y, out=out)],
        "Triton": triton_peers.gemm(out, x, y),
    }
    return Case(out, x.float() @ y.float(), 2 * m * n * k / 1e12, "TFLOP/s", contenders)


def attention(batch, heads, length, depth):
    out, q, k, v = (normal(batch, heads, length, depth) for _ in range(4))

    def by(backend, *inputs):
        with sdpa_kernel(backend):
            return torch.nn.functional.scaled_dot_product_attention(*inputs)

    pieces = [(1, 1, rows, depth) for rows in ((128, 192) if depth <= 64 else (128,))]
    contenders = {
        "tiledsl": ours(products.flash_attention, out, pieces, q, k, v, depth**-0.5),
        "PyTorch": [functools.partial(by, SDPBackend.CUDNN_ATTENTION, q, k, v)],
    }
    expected = by(SDPBackend.EFFICIENT_ATTENTION, q.float(), k.float(), v.float())
    return Case(out, expected, 4 * batch * heads * length**2 * depth / 1e12, "TFLOP/s", contenders)


def _named(make, dtype, *all_sizes):
    return {
        f"{make.__name__} {dtype} {'x'.join(map(str, sizes))}": functools.partial(make, *sizes)
        for sizes in all_sizes
    }


CASES = {
    **_named(add, "f32", (1 << 27,)),
    **_named(transpose, "bf16", (16384,)),
    **_named(softmax, "bf16", (32768, 4096), (131072, 768), (4096, 32768)),
    **_named(residual_rmsnorm, "bf16", (32768, 4096), (131072, 768), (16384, 5120)),
    **_named(gemm, "bf16", *[(n, n, n) for n in (2048, 4096, 8192)]),
    **_named(gemm, "bf16", (4096, 14336, 4096), (4000, 5000, 3000), (16, 14336, 4096)),
    **_named(attention, "bf16", (4, 32, 4096, 128), (4, 32, 4096, 64), (4, 32, 4000, 128)),
}
