"""What all host functions share: kinds of array, strides, broadcasting, `out` and errors."""

import re

import numpy as np
import pytest
from support import ROOT, assert_equal, normal, poison, whole
from support.library import scattered
from support.manual import run

import tiledsl as tile
from tiledsl import kernels as K

X, ROW, INTEGERS = whole((3, 4)), whole(4), whole((3, 4), tile.i32)
HEADS, OFFSETS = whole((1, 2, 3, 4)), np.array([0, 2, 1])


@pytest.mark.parametrize(
    "shapes",
    [((), ()), ((), (5,)), ((7, 1), (1, 1500)), ((2, 1, 3, 1), (4, 1, 5)), ((0, 3), (3,))],
    ids=str,
)
def test_operands_broadcast(device, shapes):
    a, b = np.asarray(whole(shapes[0])), np.asarray(whole(shapes[1], seed=1))
    assert_equal(K.sub(a, b), a - b)


def test_any_strides(device):
    a, b, room = whole((70, 45)).T, whole((45, 140), seed=1)[::-1, ::2], poison((45, 75))
    out = room[:, :70]
    assert K.mul(a, b, out=out) is out
    assert_equal(out, a * b)
    assert np.isnan(room[:, 70:]).all()


@pytest.mark.parametrize("arrange", [np.copy, scattered])
def test_in_place(cpu, arrange):
    x = arrange(X)
    assert K.mul(x, x, out=x) is x
    assert_equal(x, X * X)


def test_mixed_dtypes_give_f32(cpu):
    a, b = normal(9, tile.f16), normal(9, tile.bf16, 1)
    out = K.add(a, b)
    assert out.dtype == np.float32
    assert_equal(out, a.astype(np.float32) + b.astype(np.float32))


def test_a_tile_array_gives_a_tile_array(device):
    x, out = tile.device.asarray(X, tile.bf16), tile.device.empty((4, 3), tile.bf16).T
    results = K.mul(x, x), K.mul(x, x, out=out), K.sum(x.T)
    assert results[1] is out
    for result, expected in zip(results, (X * X, X * X, X.sum())):
        assert isinstance(result, tile.Array) and result.dtype is tile.bf16
        assert_equal(result.numpy(), expected)


@pytest.mark.parametrize("place", ["cuda", "cpu"])
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_a_tensor_gives_a_tensor(torch, place, dtype):
    x = torch.tensor(X, dtype=getattr(torch, dtype), device=place, requires_grad=True)
    torch.testing.assert_close(K.mul(x, x), x * x)
    torch.testing.assert_close(K.less(x.T, x[:, 0]), x[:, 0] > x.T)
    torch.testing.assert_close(K.sum(x), x.sum())
    torch.testing.assert_close(K.cumsum(x.T), x.T.flatten().cumsum(0))
    torch.testing.assert_close(K.mul_backward(x, x, x[0])[1], (x * x).sum(0))


CALLS = {
    "transpose": lambda x, ids: K.transpose(x),
    "rope": lambda x, ids: K.rope(x),
    "matmul": lambda x, ids: K.matmul(x, x[0, 0, 0]),
    "attention": lambda x, ids: K.attention(x, x, x, causal=True),
    "attention_backward": lambda x, ids: K.attention_backward(x, x, x, x, x, x[..., 0])[1],
    "varlen_attention": lambda x, ids: K.varlen_attention(x[0], x[0], x[1], ids[0, 0]),
    "paged_attention": lambda x, ids: K.paged_attention(
        x[:, :, 0], x, x, ids[0, :, :1], ids[0, :, 1]
    ),
    "grouped_matmul": lambda x, ids: K.grouped_matmul(x[0, :, 0, :3], x[1], ids[0, 0]),
    "int4_matmul": lambda x, ids: K.int4_matmul(x, ids[0, :, :1], x[0, :, 0, :2]),
    "softmax": lambda x, ids: K.softmax(x),
    "layer_norm_backward": lambda x, ids: K.layer_norm_backward(x, x)[1],
    "cross_entropy": lambda x, ids: K.cross_entropy(x, ids),
    "embedding": lambda x, ids: K.embedding(x[0, 0], ids),
    "dropout": lambda x, ids: K.dropout(x, 0.5, 1),
    "topk": lambda x, ids: K.topk(x, 2)[1],
}


def check_kind(name, convert, back):
    x, ids = normal((2, 2, 5, 8)), whole((2, 2, 3), tile.i32) % 3
    ids[0] = [0, 1, 2], [1, 2, 0]  # These also serve as offsets, pages and lengths.
    out = CALLS[name](convert(x)[:, :, :3], convert(ids))
    assert type(out) is type(convert(x))
    assert_equal(back(out), CALLS[name](x[:, :, :3], ids))


@pytest.mark.parametrize("name", CALLS)
def test_a_strided_tile_array_gives_what_numpy_does(cpu, name):
    check_kind(name, tile.device.asarray, tile.Array.numpy)


@pytest.mark.parametrize("name", CALLS)
def test_a_strided_tensor_gives_what_numpy_does(torch, name):
    check_kind(name, lambda array: torch.tensor(array).cuda(), lambda out: out.cpu().numpy())


MISTAKES = {
    "`a` must be a NumPy or CuPy array": lambda: K.mul([1.0], X),
    "`x` has dtype i32, not f32 or f16 or bf16": lambda: K.softmax(INTEGERS),
    "`a` has dtype complex128": lambda: K.less(np.ones(3, complex), X),
    "`a` must be an array, since no other argument is one": lambda: K.add(1, 2),
    "`b` has axes (3,), which do not broadcast with (3, 4)": lambda: K.add(X, ROW[:3]),
    "`out` has shape (4,), not (3, 4)": lambda: K.add(X, X, out=ROW),
    "`out` has dtype f16, not f32": lambda: K.add(X, X, out=poison((3, 4), tile.f16)),
    "`condition` has shape (3, 4), which does not broadcast": lambda: K.where_backward(ROW, X),
    "`high` must be a number": lambda: K.clip(X, 0, "1"),
    "`dy` has shape (4,), not (3, 4)": lambda: K.mul_backward(ROW, X, ROW),
    "`out` must be a tuple of 2 arrays": lambda: K.sub_backward(X, out=X),
    "`out[1]` has shape (4,)": lambda: K.sub_backward(X, out=(poison((3, 4)), ROW)),
    "`axis` is 2, which is not from -2 to 1": lambda: K.sum(X, 2),
    "`axis` is (0, -2), which repeats an axis": lambda: K.sum(X, (0, -2)),
    "`axis` must be an integer": lambda: K.cumsum(X, 1.0),
    "`factor` must be a number": lambda: K.scale(X, "2"),
    "`x` has shape (4,), but needs a rank of 2": lambda: K.transpose(ROW),
    "`x` has rows of 3 elements": lambda: K.rope(X.T),
    "`theta` is 0, which is not positive": lambda: K.rope(X, theta=0),
    "`b` has shape (3, 4), which `a` of (3, 4) cannot": lambda: K.matmul(X, X),
    "`b` has dtype f16, not f32": lambda: K.matmul(X, whole(4, tile.f16)),
    "`q` has shape (3, 4), not (batch,": lambda: K.attention(X, X, X),
    "`k` has 2 heads, which do not divide the 1": lambda: K.attention(HEADS[:, :1], HEADS, HEADS),
    "`v` has shape (1, 2, 2, 4)": lambda: K.attention(HEADS, HEADS, HEADS[:, :, :2]),
    "`bias` has shape (4,), which does not broadcast": lambda: K.matmul(X, X.T, bias=ROW),
    "`scale` must be a NumPy or CuPy array": lambda: K.matmul(X, X.T, scale=2.0),
    "`activation` is 'elu', not a function or one": lambda: K.matmul(X, X.T, activation="elu"),
    "`offsets` has shape (3,), not (2,)": lambda: K.grouped_matmul(X, X.T[None], OFFSETS),
    "`offsets` must be in rising order": lambda: K.varlen_attention(*HEADS[[0] * 3], OFFSETS),
    "`packed` has rows of 32 nibbles, but `a` has 4": lambda: K.int4_matmul(X, INTEGERS, X),
    "`scales` has 3 groups": lambda: K.int4_matmul(whole(32), INTEGERS, X[:, :3]),
    "`start` is 2147483648": lambda: K.attention(HEADS, HEADS, HEADS, start=2**31),
    "`scale` is nan": lambda: K.attention(HEADS, HEADS, HEADS, scale=np.nan),
    "`lse` has shape (1, 2, 3, 4), not (1, 2, 3)": lambda: K.attention_backward(*[HEADS] * 6),
    "`out[0]` shares memory with `dy`": lambda: K.attention_backward(
        *[HEADS] * 5, HEADS[..., 0], out=(HEADS, *poison((2, *HEADS.shape)))
    ),
    "`out[2]` shares memory with `out[1]`": lambda: K.layer_norm_backward(
        X, X, out=(poison((3, 4)), *[poison(4)] * 2)
    ),
    "`out` shares memory with `a`": lambda: K.matmul(X[:, :3], X, out=X),
    "`out` shares memory with `v`": lambda: K.attention(HEADS + 1, HEADS + 1, HEADS, out=HEADS),
    "`causal` must be True or False, not float": lambda: K.attention(HEADS, HEADS, HEADS, 0.5),
    "`erf` must be True or False, not str": lambda: K.gelu(X, "tanh"),
    "`keepdims` must be True or False": lambda: K.sum(X, 0, np.float32),
    "`reverse` must be True or False": lambda: K.cumsum(X, 0, X),
    "`x` must be a NumPy or CuPy array": lambda: K.cumsum(X.view(np.matrix)),
    "`theta` is inf": lambda: K.rope(X, theta=np.inf),
    "`table` has shape (3, 4), not (1, 4)": lambda: K.paged_attention(
        HEADS[:, :, 0], HEADS, HEADS, INTEGERS, OFFSETS[:1]
    ),
    "`bias` has shape (3,), not (4,)": lambda: K.layer_norm(X, ROW, ROW[:3]),
    "`residual` has shape (4,)": lambda: K.residual_rms_norm(X, ROW, ROW),
    "`out[0]` shares memory": lambda: K.rms_norm_backward(X, X, out=(X, poison(4))),
    "`targets` has dtype f32, not i32 or i64": lambda: K.cross_entropy(X, ROW[:3]),
    "`table` has shape (4,)": lambda: K.embedding(ROW, INTEGERS),
    "`p` is 1.5": lambda: K.dropout(X, 1.5, 0),
    "`k` is 5, which is not from 0 to 4": lambda: K.topk(X, 5),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_an_error_names_the_argument(cpu, message):
    with pytest.raises(tile.LaunchError, match=re.escape(f"argument {message}")):
        MISTAKES[message]()


def test_the_manual_runs_and_covers_the_public_names(cpu, monkeypatch):
    page = ROOT / "docs/kernels.md"
    run(page, monkeypatch)
    apart = {"torch", "transformers"}  # Each is there once it is imported, and has its own page.
    assert {name for name in vars(K) if not name.startswith("_")} - apart == set(K.__all__)
    assert set(K.__all__) <= set(re.findall(r"`(\w+)", page.read_text(encoding="utf-8")))
