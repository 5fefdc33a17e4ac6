"""Each kernel of the library, and what a user of PyTorch would call in its place."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import tiledsl as tile
from tiledsl import kernels as K

CASES = {}
"""Functions that make a case, and its data, only when they are called."""
ROWS = 8192, 4096
F32, BF16 = torch.float32, torch.bfloat16


class Case(NamedTuple):
    ours: Callable
    theirs: Callable
    expected: Callable | None = None
    """Makes the right results from ours, where PyTorch's are not the only right ones."""
    tolerance: float | None = None


def case(name, *all_sizes):
    def register(make):
        for sizes in all_sizes:
            CASES[f"{name} {'x'.join(map(str, sizes))}"] = partial(make, *sizes)
        return make

    return register


def normal(*shape, dtype=BF16):
    return torch.randn(shape, device="cuda").to(dtype)


def integers(limit, *shape, dtype=torch.int64):
    return torch.randint(limit, shape, device="cuda", dtype=dtype)


def alike(ours, theirs, *inputs):
    return Case(partial(ours, *inputs), partial(theirs, *inputs))


def by_autograd(function, dy, *inputs):
    """Only the backward pass is left to time."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    return partial(torch.autograd.grad, function(*leaves), leaves, dy, retain_graph=True)


def on_arrays(name, ours, theirs, count, dtype=BF16, sizes=(ROWS,)):
    def make(*shape):
        return alike(ours, theirs, *(normal(*shape, dtype=dtype) for _ in range(count)))

    case(f"{name} {'f32' if dtype is F32 else 'bf16'}", *sizes)(make)


# Binary operations and their gradients


def mean2(a, b):
    return torch.lerp(a, b, 0.5)


SAME_NAMES = "add sub mul div pow fmod minimum maximum greater greater_equal less less_equal"
BINARY = {name: getattr(torch, name) for name in SAME_NAMES.split()}
BINARY |= {"equal": torch.eq, "sum2": torch.add, "mean2": mean2}


def operands(*shape):
    """Positive, so that every power is real, and coarse, so that some are equal."""
    return [(integers(64, *shape) + 1) / 16 for _ in range(2)]


def binary(name, *shape):
    return alike(getattr(K, name), BINARY[name], *operands(*shape))


def binary_backward(name, *shape):
    dy, inputs = normal(*shape, dtype=F32), operands(*shape)
    ours = partial(getattr(K, f"{name}_backward"), dy)
    if name == "sum2":  # Autograd returns `dy` itself twice, which takes no time.
        return Case(ours, lambda: (dy.clone(), dy.clone()))
    ours = ours if name in ("sub", "mean2") else partial(ours, *inputs)
    return Case(ours, by_autograd(BINARY[name], dy, *inputs))


for name in BINARY:
    case(f"{name} f32", ROWS)(partial(binary, name))
for name in ["sub", "mul", "div", "pow", "minimum", "maximum", "sum2", "mean2"]:
    case(f"{name}_backward f32", ROWS)(partial(binary_backward, name))
on_arrays("clip", partial(K.clip, low=-1, high=1), partial(torch.clamp, min=-1, max=1), 1, F32)


@case("where f32", ROWS)
def where(*shape):
    return alike(K.where, torch.where, normal(*shape) > 0, *operands(*shape))


@case("where_backward f32", ROWS)
def where_backward(*shape):
    dy, condition = normal(*shape, dtype=F32), normal(*shape) > 0
    theirs = by_autograd(partial(torch.where, condition), dy, dy, dy)
    return Case(partial(K.where_backward, dy, condition), theirs)


@case("clip_backward f32", ROWS)
def clip_backward(*shape):
    dy, x = (normal(*shape, dtype=F32) for _ in range(2))
    # `hardtanh` has the faster gradient, but it differs from that of `clamp` on the bounds.
    ours, theirs = partial(K.clip_backward, dy, x, -1, 1), by_autograd(F.hardtanh, dy, x)
    return Case(ours, theirs, lambda _: dy * (x.abs() <= 1))


# Transformer pieces


def launched(name, *scalars):
    """A kernel that has no host function of its own."""
    kernel = getattr(K.transformer, name)
    return lambda *x: kernel(tile.partition(torch.empty_like(x[0]), (1, 1024)), *x, *scalars)


def swiglu(gate, up):
    return F.silu(gate) * up


def transposed(x):
    return x.mT.contiguous()


on_arrays("residual_add", launched("residual_add"), torch.add, 2)
on_arrays("batched_residual_add", launched("batched_residual_add"), torch.add, 2)
on_arrays("elementwise_mul", launched("elementwise_mul"), torch.mul, 2)
on_arrays("scale", partial(K.scale, factor=3), partial(torch.mul, other=3), 1)
on_arrays("batched_scale", launched("batched_scale", 3.0), partial(torch.mul, other=3), 1)
on_arrays("silu", K.silu, F.silu, 1)
on_arrays("gelu", K.gelu, partial(F.gelu, approximate="tanh"), 1)
on_arrays("gelu with erf", partial(K.gelu, erf=True), F.gelu, 1)
on_arrays("swiglu", K.swiglu, swiglu, 2)
on_arrays("batched_swiglu", launched("batched_swiglu"), swiglu, 2)
on_arrays("transpose", K.transpose, transposed, 1, sizes=[ROWS, (32, 1024, 1024)])


@case("rope bf16", (2, 32, 4096, 128))
def rope(*shape):
    x, (length, depth) = normal(*shape), shape[2:]
    frequencies = 10000 ** (torch.arange(0, depth, 2, device="cuda") / -depth)
    angles = (torch.arange(length, device="cuda")[:, None] * frequencies).repeat(1, 2)
    cos, sin, (a, b) = angles.cos().to(BF16), angles.sin().to(BF16), x.chunk(2, -1)
    return Case(partial(K.rope, x), lambda: x * cos + torch.cat((-b, a), -1) * sin)


# Rows, sums and selection

WIDTHS = ROWS, (32768, 768), (512, 65536)
NORMS = {
    "layer_norm": lambda x, weight, bias: F.layer_norm(x, weight.shape, weight, bias),
    "rms_norm": lambda x, weight: F.rms_norm(x, weight.shape, weight, 1e-5),
}


def norm_inputs(name, rows, width):
    return normal(rows, width), *normal(2 if name == "layer_norm" else 1, width)


def norm(name, *shape):
    return alike(getattr(K, name), NORMS[name], *norm_inputs(name, *shape))


def norm_backward(name, *shape):
    dy, inputs = normal(*shape), norm_inputs(name, *shape)
    ours = partial(getattr(K, f"{name}_backward"), dy, *inputs[:2])
    return Case(ours, by_autograd(NORMS[name], dy, *inputs))


on_arrays("softmax", K.softmax, partial(torch.softmax, dim=-1), 1, sizes=WIDTHS)
for name in NORMS:
    case(f"{name} bf16", *WIDTHS)(partial(norm, name))
    case(f"{name}_backward bf16", *WIDTHS)(partial(norm_backward, name))
for axis in (None, 0, 1):
    along = "of all" if axis is None else f"along {axis}"
    on_arrays(f"sum {along}", partial(K.sum, axis=axis), partial(torch.sum, dim=axis), 1, F32)
for axis in (0, 1):
    functions = partial(K.cumsum, axis=axis), partial(torch.cumsum, dim=axis)
    on_arrays(f"cumsum along {axis}", *functions, 1, F32)
on_arrays("cumsum of all", K.cumsum, lambda x: x.flatten().cumsum(0), 1, F32)


@case("residual_rms_norm bf16", ROWS)
def residual_rms_norm(rows, width):
    def theirs(x, residual, weight):
        return NORMS["rms_norm"](x + residual, weight)

    return alike(K.residual_rms_norm, theirs, *normal(2, rows, width), normal(width))


@case("softmax_backward bf16", *WIDTHS)
def softmax_backward(*shape):
    dy, x = normal(2, *shape)
    theirs = by_autograd(partial(torch.softmax, dim=-1), dy, x)
    return Case(partial(K.softmax_backward, dy, x.softmax(-1)), theirs)


@case("cross_entropy bf16", (4096, 50257))
def cross_entropy(rows, classes):
    inputs = normal(rows, classes), integers(classes, rows)
    made = alike(K.cross_entropy, partial(F.cross_entropy, reduction="none"), *inputs)
    return made._replace(tolerance=1e-2)  # PyTorch's loss is in bf16.


@case("cross_entropy_backward bf16", (4096, 50257))
def cross_entropy_backward(rows, classes):
    dy, logits, targets = normal(rows), normal(rows, classes), integers(classes, rows)
    theirs = by_autograd(partial(F.cross_entropy, target=targets, reduction="none"), dy, logits)
    return Case(partial(K.cross_entropy_backward, dy, logits, targets), theirs)


@case("embedding bf16", ROWS)
def embedding(rows, width):
    table, indices = normal(32000, width), integers(32000, rows)
    return Case(partial(K.embedding, table, indices), partial(F.embedding, indices, table))


@case("dropout bf16", ROWS)
def dropout(*shape):
    x = normal(*shape)

    def expected(y):
        is_fair = abs(float((y == 0).float().mean()) - 0.1) < 1e-3
        return x / 0.9 * (y != 0) if is_fair else x

    return Case(partial(K.dropout, x, 0.1, 0), partial(F.dropout, x, 0.1), expected)


def topk(dtype, rows, width, k):
    x = normal(rows, width, dtype=dtype)

    def expected(values, indices):
        return [each[:, :k] for each in x.sort(descending=True, stable=True)]

    return Case(partial(K.topk, x, k), partial(torch.topk, x, k), expected)


case("topk bf16", (1024, 50257, 50), (32768, 256, 8))(partial(topk, BF16))
case("topk f32", (64, 131072, 50), (4096, 4096, 256))(partial(topk, F32))


# Products. Sizes are M x N x K.

CUBE = 4096, 4096, 4096


@case("matmul bf16", CUBE, (1024,) * 3, (16, 14336, 4096), (1, 4096, 14336), (768, 768, 32768))
def matmul(m, n, k):
    return alike(K.matmul, torch.matmul, normal(m, k), normal(k, n))


@case("matmul f16, both transposed", CUBE)
def transposed_matmul(m, n, k):
    a, b = normal(k, m, dtype=torch.float16), normal(n, k, dtype=torch.float16)
    return alike(K.matmul, torch.matmul, a.T, b.T)


@case("matmul bf16, batched", (64, 512, 512, 512))
def batched_matmul(batch, m, n, k):
    return alike(K.matmul, torch.matmul, normal(batch, m, k), normal(batch, k, n))


@case("matmul bf16 with bias and gelu", CUBE, (8192, 3072, 768))
def fused_matmul(m, n, k):
    a, b, bias = normal(m, k), normal(n, k).T / k**0.5, normal(n)
    theirs = partial(torch._addmm_activation, bias, a, b, use_gelu=True)
    return Case(partial(K.matmul, a, b, bias=bias, activation="gelu"), theirs)


@case("matmul f32", CUBE, (1024,) * 3)
def f32_matmul(m, n, k):
    return alike(K.matmul, torch.matmul, normal(m, k, dtype=F32), normal(k, n, dtype=F32))


@case("matmul f32, one transposed", CUBE)
def f32_linear(m, n, k):
    return alike(K.matmul, torch.matmul, normal(m, k, dtype=F32), normal(n, k, dtype=F32).T)


@case("matmul tf32", CUBE)
def tf32_matmul(m, n, k):
    def theirs(a, b):
        torch.set_float32_matmul_precision("high")
        product = a @ b
        torch.set_float32_matmul_precision("highest")
        return product

    inputs = normal(m, k, dtype=F32), normal(n, k, dtype=F32).T
    return alike(partial(K.matmul, tf32=True), theirs, *inputs)._replace(tolerance=1e-3)


@case("matmul fp8", CUBE)
def fp8_matmul(m, n, k):
    a, b = (normal(rows, k, dtype=torch.float8_e4m3fn) for rows in (m, n))
    half, one = torch.tensor(0.5, device="cuda"), torch.tensor(1.0, device="cuda")
    theirs = partial(torch._scaled_mm, a, b.T, half, one, out_dtype=BF16, use_fast_accum=True)
    return Case(partial(K.matmul, a, b.T, scale=half), theirs)


@case("matmul int8", CUBE)
def int8_matmul(m, n, k):
    a, b = ((integers(256, rows, k) - 128).to(torch.int8) for rows in (m, n))
    return alike(K.matmul, torch._int_mm, a, b.T)


def offsets_of(lengths):
    return torch.tensor([0, *itertools.accumulate(lengths)], device="cuda", dtype=torch.int32)


@case("grouped_matmul bf16", (8, 16384, 4096, 4096), (64, 16384, 1536, 2048))
def grouped_matmul(groups, m, n, k):
    offsets = offsets_of(torch.randint(groups, (m,)).bincount(minlength=groups).tolist())
    a, b = normal(m, k), normal(groups, n, k).mT
    theirs = partial(torch._grouped_mm, a, b, offsets[1:].clone())
    return Case(partial(K.grouped_matmul, a, b, offsets), theirs)


@case("int4_matmul bf16", (1, 14336, 4096), (16, 14336, 4096), (1024, 4096, 4096))
def int4_matmul(m, n, k, group=128):
    a, nibbles, scales = normal(m, k), integers(16, n, k, dtype=torch.uint8), normal(n, k // group)
    first, second = nibbles[:, 0::2], nibbles[:, 1::2]
    packed = (first | second << 4).view(torch.int32)
    their_packed = torch._convert_weight_to_int4pack(first << 4 | second, 8)
    their_scales = torch.stack((scales.T, torch.zeros_like(scales.T)), -1).contiguous()
    theirs = partial(torch._weight_int4pack_mm, a, their_packed, group, their_scales)
    return Case(partial(K.int4_matmul, a, packed, scales), theirs)


@case("scaled_matmul mxfp4", (1, 14336, 4096), (16, 14336, 4096))
def scaled_matmul(m, n, k):
    """PyTorch gets the same weights in bf16."""
    a, (values, scales) = normal(m, k), K.quantize(normal(n, k), "mxfp4")
    sizes, pairs = a.new_tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]), values.view(torch.uint8).long()
    numbers = torch.cat((sizes, -sizes))[torch.stack((pairs & 15, pairs >> 4), -1)]
    weights = (numbers.view(n, -1, 32) * scales.to(BF16)[..., None]).view(n, k)
    return Case(partial(K.scaled_matmul, a, None, values, scales), partial(torch.mm, a, weights.T))


# Attention. Sizes are batch x heads x heads of keys x length x depth.


def sdpa(q, k, v, causal=False):
    fastest_first = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION]
    with sdpa_kernel(fastest_first, set_priority=True):
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)


def heads_of(batch, heads, key_heads, length, depth):
    return normal(batch, heads, length, depth), *normal(2, batch, key_heads, length, depth)


def attention(causal, *sizes):
    return alike(K.attention, sdpa, *heads_of(*sizes), causal)


def attention_backward(causal, *sizes, **options):
    inputs = heads_of(*sizes)
    y, lse = K.attention(*inputs, causal, return_lse=True)
    dy = normal(*y.shape)
    theirs = by_autograd(partial(sdpa, causal=causal), dy, *inputs)
    return Case(partial(K.attention_backward, dy, *inputs, y, lse, causal, **options), theirs)


DEPTHS = {depth: (2, 16, 16, 4096, depth) for depth in (64, 80, 96, 128, 256)}
GROUPED = 2, 32, 8, 4000, 128
case("attention bf16", *DEPTHS.values())(partial(attention, False))
case("attention bf16, causal", DEPTHS[64], DEPTHS[128], GROUPED)(partial(attention, True))
case("attention_backward bf16", DEPTHS[64], DEPTHS[128])(partial(attention_backward, False))
case("attention_backward bf16, unordered", DEPTHS[64], DEPTHS[128])(
    partial(attention_backward, False, ordered=False)
)
case("attention_backward bf16, causal", DEPTHS[64], DEPTHS[128])(partial(attention_backward, True))


@case("varlen_attention bf16, causal", (16, 16, 16, 4096, 128))
def varlen_attention(batch, heads, key_heads, longest, depth):
    lengths = torch.linspace(100, longest, batch).int().tolist()
    offsets = offsets_of(lengths)
    inputs = normal(sum(lengths), heads, depth), *normal(2, sum(lengths), key_heads, depth)

    def theirs():
        sizes = offsets, offsets, longest, longest
        return torch.ops.aten._flash_attention_forward(*inputs, *sizes, 0.0, True, False)[0]

    return Case(partial(K.varlen_attention, *inputs, offsets, True), theirs)


@case(
    "paged_attention bf16", (32, 32, 8, 4096, 128), (1, 32, 8, 32768, 128), (32, 12, 12, 1024, 64)
)
def paged_attention(batch, heads, key_heads, length, depth, page=16):
    """PyTorch has no pages, and gets the same keys in one dense array."""
    q, dense = normal(batch, heads, depth), normal(2, batch, key_heads, length, depth)
    table = torch.randperm(batch * length // page, device="cuda").int().view(batch, -1)
    pages = dense.new_empty(2, table.numel(), key_heads, page, depth)
    pages[:, table] = dense.unflatten(3, (-1, page)).transpose(2, 3)
    lengths = torch.full((batch,), length, device="cuda")
    queries, (k, v) = q[:, :, None], dense
    ours = partial(K.paged_attention, q, *pages, table, lengths)
    return Case(ours, lambda: sdpa(queries, k, v)[:, :, 0])
