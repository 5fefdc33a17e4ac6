"""The library on PyTorch's own sample inputs, for each function that has a counterpart.

An adapter spells a sample as a call of ours. It gives None for an option that ours does not have.
"""

import warnings

import pytest

from tiledsl import kernels as K

torch = pytest.importorskip("torch")
T = pytest.importorskip("tiledsl.kernels.torch")
pytest.importorskip("expecttest")


def scaled(function):
    return lambda a, b, alpha=1: function(a, b if alpha == 1 else b * alpha)


def along(function, x, dim):
    """`function` works along the last axis."""
    results = function(x.movedim(dim, -1))
    if isinstance(results, tuple):
        return tuple(each.movedim(-1, dim) for each in results)
    return results.movedim(-1, dim)


def over_last_axes(function):
    def call(x, shape, *vectors, eps=None):
        flat = (each if each is None else each.flatten() for each in vectors)
        eps = eps or (1e-5 if function is T.layer_norm else torch.finfo(torch.float32).eps)
        return function(x.flatten(-len(shape)), *flat, eps=eps).reshape(x.shape)

    return call


def topk(x, k, dim=-1, largest=True, sorted=True):
    return along(lambda rows: T.topk(rows, k), x, dim)[0] if largest else None


def embedding(table, indices, padding_idx=None, **others):
    return None if others else T.embedding(table, indices)


def cross_entropy(logits, targets, weight=None, ignore_index=-100, reduction="mean"):
    if targets.is_floating_point():
        return None
    options = {"class_weights": weight, "reduction": reduction}
    return T.cross_entropy(logits.movedim(1, -1), targets, ignore_index, **options)


def attention(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, enable_gqa=False):
    if dropout_p:
        return None
    batch = torch.broadcast_shapes(q.shape[:-3], k.shape[:-3], (1,))
    heads = (x.expand(*batch, *x.shape[-3:]) for x in (q, k, v))
    is_mask = attn_mask is not None and attn_mask.dtype is torch.bool
    y = T.attention(*heads, is_causal, **{"mask" if is_mask else "bias": attn_mask})
    return y[0] if max(q.ndim, k.ndim) == 3 else y


ANY_DTYPE = {
    **{name: getattr(T, name) for name in ["mul", "pow", "fmod", "minimum", "maximum"]},
    **{"eq": K.equal, "gt": K.greater, "ge": K.greater_equal, "lt": K.less, "le": K.less_equal},
    "add": scaled(T.add),
    "sub": scaled(T.sub),
    "true_divide": T.div,
    "where": lambda a, condition, b: T.where(condition, a, b),
    "clamp": K.clip,
    "sum": lambda x, dim=None, keepdim=False: T.sum(x, None if dim == () else dim, keepdim),
    "cumsum": lambda x, dim, dtype=None: T.cumsum(x, dim),
    "mT": T.transpose,
    "topk": topk,
}
FLOATS = {
    **dict.fromkeys(["matmul", "mm", "bmm"], T.matmul),
    "softmax": lambda x, dim: along(T.softmax, x, dim),
    "nn.functional.silu": T.silu,
    "nn.functional.gelu": lambda x, approximate: T.gelu(x, approximate == "none"),
    "nn.functional.layer_norm": over_last_axes(T.layer_norm),
    "nn.functional.rms_norm": over_last_axes(T.rms_norm),
    "nn.functional.linear": T.linear,
    "nn.functional.embedding": embedding,
    "nn.functional.cross_entropy": cross_entropy,
    "nn.functional.scaled_dot_product_attention": attention,
}


def samples():
    """Listing the operators takes seconds, so it is left out of collection."""
    with warnings.catch_warnings(action="ignore"):
        from torch.testing._internal.common_methods_invocations import op_db

    for info in op_db:
        ours = (ANY_DTYPE | FLOATS).get(info.name)
        others = [torch.float64, torch.int32, torch.uint8, torch.bool] * (info.name in ANY_DTYPE)
        for dtype in [torch.float32, *others] if ours and not info.variant_test_name else []:
            if dtype in info.supported_dtypes("cpu"):
                yield from ((info, ours, each) for each in info.sample_inputs("cpu", dtype))


@pytest.mark.devices("cpu")
def test_every_sample_gives_what_pytorch_does(device):
    compared = 0
    for info, ours, sample in samples():
        arguments = sample.input, *sample.args
        if (actual := ours(*arguments, **sample.kwargs)) is not None:
            expected = info(*arguments, **sample.kwargs)
            torch.testing.assert_close(
                actual,
                expected[0] if info.name == "topk" else expected,
                **({"rtol": 1e-4, "atol": 1e-4} if actual.is_floating_point() else {}),
                equal_nan=True,
                check_dtype=False,  # Promotion is NumPy's.
                msg=lambda problem, case=(info.name, sample): f"{case}: {problem}",
            )
            compared += 1
    assert compared > 900
