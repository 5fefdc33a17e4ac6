"""A case for each PyTorch operation: our function, PyTorch's, and their arguments."""

import math

import pytest

from support.attention_options import formula
from tiledsl import kernels as K

torch = pytest.importorskip("torch")
T = pytest.importorskip("tiledsl.kernels.torch")
F = torch.nn.functional


def rope(x, start, interleaved):
    pairs = x.shape[-1] // 2
    angle = (start + torch.arange(x.shape[-2]))[:, None] * 50.0 ** (-torch.arange(pairs) / pairs)
    a, b = (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
    z = torch.complex(a, b) * torch.exp(1j * angle.double())
    return torch.view_as_real(z).flatten(-2) if interleaved else torch.cat([z.real, z.imag], -1)


def attention(q, k, v, start=None, scale=None):
    seen = None if start is None else torch.ones(q.shape[2], k.shape[2], dtype=bool).tril(start)
    return F.scaled_dot_product_attention(q, k, v, seen, scale=scale, enable_gqa=True)


def with_options(attend, q, k, v, bias, sinks, **others):
    options = {"window": 4, "softcap": 2.0, "key_mask": pattern(k, (2, k.shape[2]), 5) > 0}
    return attend(q, k, v, True, start=-1, bias=bias, sinks=sinks, **options, **others)


def two_sequences(q, k, v):
    """The last token is in neither."""
    offsets = torch.tensor([0, 2, 0], device=q.device) + (q.shape[0] - 1) * pattern(q, (3,), 4).eq(
        2
    )
    return T.varlen_attention(q, k, v, offsets, True)


def one_by_one(q, k, v):
    parts = zip(*(x[:-1].transpose(0, 1).tensor_split([2], 1) for x in (q, k, v)))
    return F.pad(torch.cat([formula(*x, True)[0] for x in parts], 1).transpose(0, 1), [0] * 5 + [1])


def dropout(x):
    ones = torch.ones(x.shape).numpy()
    return x * torch.from_numpy(K.dropout(ones, 0.5, 1 << 40))


def pattern(x, shape, modulus):
    """Integers on the device of `x`, which repeat."""
    return (torch.arange(math.prod(shape), device=x.device) * 3 % modulus).reshape(shape)


def targets(x):
    return pattern(x, x.shape[:-1], x.shape[-1])


def rope_qk(q, k, function):
    """Partial, with a table for each sequence."""
    angle = pattern(q, (*q.shape[:2], 3), 7).to(q.dtype)
    return torch.cat(function(q, k, angle.cos(), angle.sin()), 2)


def turned(q, k, cos, sin):
    cos, sin = cos[:, :, None], sin[:, :, None]
    parts = [x.split([3, 3, 6], -1) for x in (q, k)]
    return [torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1) for a, b, rest in parts]


def gated(x, gate, up, activation=F.silu):
    return activation(x @ gate.T) * (x @ up.T)


def smoothed(function, x, *others, classes=19, **options):
    weights = 1.0 + pattern(x, (classes,), 4).to(x.dtype)
    name = "weight" if function is F.cross_entropy else "class_weights"
    labels = pattern(x, x.shape[:-1], classes)
    return function(
        x, *others, labels, ignore_index=3, label_smoothing=0.1, **{name: weights}, **options
    )


def cases(n):
    """For each name: our function, PyTorch's, and the shapes of their arguments."""
    pair, row = [(n, 1, 7), (3, 7)], [(2, n, 19)]
    heads = [(2, 4, n, 16), (2, 2, n + 3, 16), (2, 2, n + 3, 16)]
    return {
        "add": (T.add, torch.add, pair),
        "sub": (T.sub, torch.sub, pair),
        "mul": (T.mul, torch.mul, pair),
        "mul-scalar": (T.mul, torch.mul, [(), (n, 7)]),
        "div": (T.div, torch.div, pair),
        "pow": (lambda a, b: T.pow(a.abs(), b), lambda a, b: a.abs() ** b, pair),
        "fmod": (T.fmod, torch.fmod, pair),
        "minimum": (T.minimum, torch.minimum, pair),
        "maximum": (T.maximum, torch.maximum, pair),
        "sum2": (T.sum2, torch.add, pair),
        "mean2": (T.mean2, lambda a, b: (a + b) / 2, pair),
        "where": (lambda a, b: T.where(b > 0, a, b), lambda a, b: a.where(b > 0, b), pair),
        "clip": (lambda x: T.clip(x, high=0.5), lambda x: x.clip(max=0.5), row),
        "scale": (lambda x: T.scale(x, 3), lambda x: x * 3, row),
        "silu": (T.silu, F.silu, row),
        "gelu": (T.gelu, lambda x: F.gelu(x, approximate="tanh"), row),
        "gelu-erf": (lambda x: T.gelu(x, erf=True), F.gelu, row),
        "swiglu": (T.swiglu, lambda gate, up: F.silu(gate) * up, pair),
        "rope": (lambda x: T.rope(x, x.shape[0], 50), lambda x: rope(x, n, False), [(n, 3, 12)]),
        "rope-pairs": (lambda x: T.rope(x, 2, 50, True), lambda x: rope(x, 2, True), [(n, 12)]),
        "dropout": (lambda x: T.dropout(x, 0.5, 1 << 40), dropout, row),
        "softmax": (T.softmax, lambda x: x.softmax(-1), row),
        "layer_norm": (
            T.layer_norm,
            lambda x, *affine: F.layer_norm(x, (19,), *affine),
            [*row, (19,), (19,)],
        ),
        "layer_norm-bias": (
            lambda x, bias: T.layer_norm(x, bias=bias, eps=0.5),
            lambda x, bias: F.layer_norm(x, (19,), eps=0.5) + bias,
            [*row, (19,)],
        ),
        "rms_norm": (T.rms_norm, lambda x, w: F.rms_norm(x, (19,), w, 1e-5), [*row, (19,)]),
        "rms_norm-offset": (
            lambda x, w: T.rms_norm(x, w, offset=1.0),
            lambda x, w: F.rms_norm(x, (19,), 1 + w, 1e-5),
            [*row, (19,)],
        ),
        "add_rms_norm": (
            lambda x, r, w: torch.cat(T.add_rms_norm(x, r, w)),
            lambda x, r, w: torch.cat([F.rms_norm(x + r, (19,), w, 1e-5), x + r]),
            [*row, *row, (19,)],
        ),
        "rope_qk": (
            lambda q, k: rope_qk(q, k, T.rope_qk),
            lambda q, k: rope_qk(q, k, turned),
            [(2, n, 4, 12), (2, n, 2, 12)],
        ),
        "linear": (
            lambda x, w, b, r: T.linear(x, w, b, residual=r),
            lambda x, w, b, r: F.linear(x, w, b) + r,
            [*row, (7, 19), (7,), (2, n, 7)],
        ),
        "gated_linear": (
            lambda *inputs: T.gated_linear(*inputs, "gelu_erf"),
            lambda *inputs: gated(*inputs, F.gelu),
            [*row, (7, 19), (7, 19)],
        ),
        "gated_mlp": (
            lambda *inputs: T.gated_mlp(*inputs, residual=inputs[0]),
            lambda x, gate, up, down: gated(x, gate, up) @ down.T + x,
            [*row, (7, 19), (7, 19), (19, 7)],
        ),
        "linear_cross_entropy": (
            lambda x, w: smoothed(T.linear_cross_entropy, x, w, classes=7),
            lambda x, w: smoothed(F.cross_entropy, x @ w.T, classes=7),
            [(n, 19), (7, 19)],
        ),
        "linear_cross_entropy-rows": (
            lambda x, w, b: T.linear_cross_entropy(x, w, targets(x), b, reduction="none", chunk=4),
            lambda x, w, b: F.cross_entropy((x @ w.T + b).mT, targets(x), reduction="none"),
            [*row, (19, 19), (19,)],
        ),
        "cross_entropy-options": (
            lambda x: smoothed(T.cross_entropy, x, reduction="sum"),
            lambda x: smoothed(F.cross_entropy, x, reduction="sum"),
            [(n, 19)],
        ),
        "residual_rms_norm": (
            T.residual_rms_norm,
            lambda x, r, w: F.rms_norm(x + r, (19,), w, 1e-5),
            [*row, *row, (19,)],
        ),
        "cross_entropy": (
            lambda x: T.cross_entropy(x, targets(x), 3),
            lambda x: F.cross_entropy(x.mT, targets(x), ignore_index=3, reduction="none"),
            row,
        ),
        "sum": (T.sum, torch.sum, row),
        "sum-axis": (lambda x: T.sum(x, -2), lambda x: x.sum(-2), row),
        "sum-axes": (lambda x: T.sum(x, (0, 2), True), lambda x: x.sum((0, 2), True), row),
        "cumsum": (T.cumsum, lambda x: x.flatten().cumsum(0), row),
        "cumsum-axis": (
            lambda x: T.cumsum(x, -2, True),
            lambda x: x.flip(1).cumsum(1).flip(1),
            row,
        ),
        "transpose": (T.transpose, lambda x: x.mT, row),
        "topk": (
            lambda x: T.topk(x, 3)[0],
            lambda x: x.sort(descending=True, stable=True)[0][..., :3],
            row,
        ),
        "embedding": (
            lambda x: T.embedding(x, pattern(x, (3, x.shape[0]), 4)),
            lambda x: x[pattern(x, (3, n), 4)],
            [(n, 19)],
        ),
        "matmul": (T.matmul, torch.matmul, [*row, (19, 7)]),
        "matmul-batches": (T.matmul, torch.matmul, [(2, 1, n, 9), (3, 9, 7)]),
        "matmul-row": (T.matmul, torch.matmul, [(9,), (2, 9, n)]),
        "matmul-column": (T.matmul, torch.matmul, [(2, n, 9), (9,)]),
        "matmul-dot": (T.matmul, torch.matmul, [(n,), (n,)]),
        "matmul-epilogue": (
            lambda a, b, bias: T.matmul(a, b, bias=bias, activation="gelu_erf"),
            lambda a, b, bias: F.gelu(a @ b + bias),
            [*row, (19, 7), (7,)],
        ),
        "attention": (T.attention, attention, heads),
        "attention-causal": (
            lambda q, k, v: T.attention(q, k, v, True, 0.4, start=k.shape[2] - q.shape[2]),
            lambda q, k, v: attention(q, k, v, 3, 0.4),
            heads,
        ),
        "attention-options": (
            lambda *inputs: with_options(T.attention, *inputs, transposed=True),
            lambda *inputs: with_options(formula, *inputs)[0],
            [*heads, (4, 1, n + 3), (4,)],
        ),
        "varlen_attention": (two_sequences, one_by_one, [(n, 4, 16), (n, 2, 16), (n, 2, 24)]),
    }


NAMES = list(cases(5))


def normal(shapes, place, dtype=torch.float32):
    torch.manual_seed(0)
    return [torch.randn(shape).to(place, dtype).requires_grad_() for shape in shapes]


def assert_near(actual, expected, allowed):
    atol = allowed * expected.abs().max().item()
    torch.testing.assert_close(actual.cpu().double(), expected, rtol=0, atol=atol)


def strided_like(y):
    """A gradient for `y` that is not dense, and is exact in every dtype."""
    return (pattern(y, (*y.shape, 2), 7) - 2.5).to(y)[..., 1]


def gradients(y, inputs):
    return torch.autograd.grad(y, inputs, strided_like(y))


def compare(y, theirs, inputs, allowed, found=None):
    exact = [x.detach().cpu().double().requires_grad_() for x in inputs]
    expected = theirs(*exact)
    assert_near(y, expected, allowed)
    for pair in zip(found or gradients(y, inputs), gradients(expected, exact)):
        assert_near(*pair, allowed)
