"""Loops of products: GEMMs, attention as users vary it, and linear attention."""

import math
import re

import numpy as np
import pytest
from support import wide
from support.gradients import check_gradient, out, randoms

import tiledsl as tile
from benchmarks.cases import forward_kernels, user_kernels
from tiledsl import Const, Out, Tensor, bf16, block_id, f16
from tiledsl.autodiff.reverse import tapes
from tiledsl.kernels import products

torch = pytest.importorskip("torch")
F = torch.nn.functional


@tile.entry
def attention(
    y: Out,
    lse: Out,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor,
    sinks: Tensor,
    adjust: Const,
    window: Const,
):
    """Grouped heads, a sink for each head, and its statements in an order of its own."""
    h, first, (_, BM, D), BN = block_id(0), y.origin[1], y.shape, 32
    group = h // (q.shape[0] // k.shape[0])
    ks, vs = k[group].partition((BN, D)), v[group].partition((BN, D))
    tq, rows = q.load_like(y)[0], first + tile.iota(BM)[:, None]
    start, stop = 0, ks.count[0]
    if window is not None:
        start, stop = max(first - window, 0) // BN, min(tile.cdiv(first + BM, BN), stop)
    top = tile.zeros((BM, 1)) + sinks[h]
    total, acc = tile.ones((BM, 1)), tile.zeros((BM, D))
    for j in range(start, stop):
        ahead = j * BN + tile.iota(BN) - rows
        s = adjust(
            tq @ ks.load((j, 0)).T / 4, bias.partition((BM, BN)).load((block_id(1), j)), tile
        )
        if window is not None:
            s = tile.where((ahead <= 0) & (ahead >= -window), s, -math.inf)
        before, top = top, tile.maximum(s.max(1, keepdims=True), top)
        p = tile.exp(s - top)
        acc = p.astype(v.dtype) @ vs.load((j, 0)) + tile.exp(before - top) * acc
        total = p.sum(1, keepdims=True) + total * tile.exp(before - top)
    y.store(acc / total)
    lse.store((top + tile.log(total)).T)


def plain(s, bias, xp):
    return s


def biased(s, bias, xp):
    return s + bias


def capped(s, bias, xp):
    return 3 * xp.tanh(s * bias / 3)


def masked_by_integers(s, bias, xp):
    hides = (bias > 1).long().double() if xp is torch else (bias > 1).astype(tile.i32)
    return s * 0.5 + hides * float(np.finfo(np.float32).min)


def attention_formula(adjust, window):
    def formula(q, k, v, bias, sinks):
        k, v = (x.repeat_interleave(len(q) // len(k), 0) for x in (k, v))
        s = adjust(q @ k.mT / 4, bias, torch)
        if window is not None:
            ahead = torch.arange(k.shape[1]) - torch.arange(q.shape[1])[:, None]
            s = s.masked_fill((ahead > 0) | (ahead < -window), -math.inf)
        s = torch.cat((s, sinks[:, None, None].expand(-1, q.shape[1], 1)), -1)
        return s.softmax(-1)[..., :-1] @ v, s.logsumexp(-1)

    return formula


@tile.entry
def linear_attention(y: Out, q: Tensor, k: Tensor, v: Tensor, gates: Tensor, C: Const[int] = 16):
    h, D = block_id(0), y.shape[2]
    ys, qs, ks, vs = (x.partition((C, D)) for x in (y[0], q[h], k[h], v[h]))
    state = tile.zeros((D, D))
    for c in range(qs.count[0]):
        tq, tk, tv = (x.load((c, 0)) for x in (qs, ks, vs))
        gate = -abs(gates[h].partition((C,)).load((c,)).astype(tile.f32)) / 4
        decay, whole = gate.cumsum(0)[:, None], gate.sum()
        scores = tile.tril(tq @ tk.T * tile.exp(decay - decay.T))
        ys.store((c, 0), scores.astype(v.dtype) @ tv + tq @ state.astype(v.dtype) * tile.exp(decay))
        state = state * tile.exp(whole) + tk.T @ (tv * tile.exp(whole - decay)).astype(v.dtype)


def linear_attention_formula(q, k, v, gates):
    decay = (-gates.abs() / 4).cumsum(1)[..., None]
    return (q @ k.mT * (decay - decay.mT).tril().exp()).tril() @ v


def gelu_gemm_formula(x, y, bias, residual):
    return F.gelu(x @ y + bias, approximate="tanh") + residual


def causal_formula(q, k, v):
    ahead = torch.ones(q.shape[2], k.shape[2], device=q.device).triu(1).bool()
    return (q @ k.mT / 8).masked_fill(ahead, -math.inf).softmax(-1) @ v


@pytest.mark.parametrize("sizes", [(64, 128, 64), (100, 72, 90)])
def test_a_gemm_with_an_epilogue(device, sizes):
    m, k, n = sizes
    inputs = randoms((m, k), (k, n), n, (m, n), dtype=f16)
    kernel = user_kernels.gemm_bias_gelu_residual
    check_gradient(kernel, gelu_gemm_formula, [out((m, n), (64, 64), f16)], inputs)


def test_two_products_of_one_factor(device):
    inputs = [x / 4 for x in randoms((70, 136), (136, 80), (136, 80), dtype=f16)]
    outs = [out((70, 80), (64, 64), f16)]
    check_gradient(user_kernels.gated_gemm, lambda x, g, u: F.silu(x @ g) * (x @ u), outs, inputs)


@pytest.mark.parametrize(("adjust", "window"), [(plain, None), (biased, 1000), (capped, 40)])
def test_attention(device, adjust, window):
    outs = [out((2, 100, 16), (1, 64, 16), f16), out((2, 100), (1, 64), tile.f32)]
    inputs = randoms((2, 100, 16), (1, 90, 16), (1, 90, 16), (100, 90), 2, dtype=f16)
    check_gradient(attention, attention_formula(adjust, window), outs, inputs, adjust, window)


def test_attention_with_a_mask_of_the_least_float(cpu):
    outs = [out((2, 100, 16), (1, 64, 16), f16), out((2, 100), (1, 64), tile.f32)]
    inputs = randoms((2, 100, 16), (1, 90, 16), (1, 90, 16), (100, 90), 2, dtype=f16)
    formula = attention_formula(masked_by_integers, None)
    check_gradient(attention, formula, outs, inputs, masked_by_integers, None, wrt=list("qkv"))


def test_logits_whose_total_is_saved_are_not_rounded(cpu):
    @tile.entry
    def log_total(y: Out, x: Tensor, w: Tensor):
        logits = tile.zeros((8, 8))
        for k in range(x.shape[1] // 16):
            logits = tile.mma(
                x.partition((8, 16)).load((0, k)), w.partition((16, 8)).load((k, 0)), logits
            )
        y.store(tile.log(tile.exp(logits).sum(1, keepdims=True)))

    x, w = randoms((8, 256), (256, 8), dtype=bf16)
    w[0] = 1  # So the first column of the gradient is each row's sum of weights.
    y, pullback = tile.vjp(log_total, "x")(out((8, 1), (8, 1), bf16), x, w)
    np.testing.assert_allclose(wide(pullback(np.ones_like(y))[0])[:, 0], 1, atol=2**-7)


def test_linear_attention(device):
    inputs = randoms(*[(2, 40, 16)] * 3, (2, 40), dtype=f16)
    outs = [out((2, 40, 16), (1, None, 16), f16)]
    check_gradient(linear_attention, linear_attention_formula, outs, inputs)


@tile.entry
def decayed(y: Out, x: Tensor, w: Tensor):
    xs, ws, state = x.partition((8, 64)), w.partition((64, 8)), tile.zeros((8, 8), tile.f64)
    total = state
    for k in range(xs.count[1]):
        total += x[:8, :8].load() @ state
        state = tile.mma(xs.load((0, k)), ws.load((k, 0)), state * 0.5)
    y.store(total)


def test_a_sum_that_decays_in_each_trip_keeps_its_step(device, monkeypatch):
    def formula(x, w):
        parts = [x[:, k : k + 64] @ w[k : k + 64] for k in range(0, 320, 64)]
        return x[:, :8] @ sum(part * (2 - 0.5 ** (4 - k)) for k, part in enumerate(parts))

    monkeypatch.setattr(tapes, "WHOLE_TAPE_BYTES", 0)
    check_gradient(decayed, formula, [out((8, 8), (8, 8))], randoms((8, 384), (384, 8)))


@tile.entry
def greatest(y: Out, x: Tensor, w: Tensor):
    t, total = x[:16, :16].load(), tile.zeros((16, 16), tile.f64)
    for k in range(w.shape[0] // 16):
        total += t @ w.partition((16, 16)).load((k, 0))
    y.store(tile.max(total * 1.0 + t * t * t, 1, keepdims=True) ** 2)


def test_an_extreme_after_a_loop_is_found_again_and_not_saved(device):
    def formula(x, w):
        return (x @ (w[:16] + w[16:]) + x**3).amax(1, True) ** 2

    outs, inputs = [out((16, 1), (16, 1))], randoms((16, 16), (32, 16))
    check_gradient(greatest, formula, outs, inputs)
    assert tile.vjp(greatest, "w").compile(*outs, *inputs).explain().count("is saved by") == 1


@tile.entry
def biased_in_each_trip(y: Out, x: Tensor, w: Tensor, bias: Tensor, start: Tensor):
    total = start.load_like(y)
    for k in range(x.shape[1] // 8):
        product = x.partition((8, 8)).load((0, k)) @ w.partition((8, 8)).load((k, 0))
        total += product + bias.load_like(y)
    y.store(total)


def test_a_cotangent_that_each_trip_adds_has_other_users_too(device):
    inputs = randoms((8, 24), (24, 8), (8, 8), (8, 8))
    outs = [out((8, 8), (8, 8))]
    check_gradient(biased_in_each_trip, lambda x, w, b, c: x @ w + 3 * b + c, outs, inputs)


@tile.entry
def nested(y: Out, x: Tensor, shift: Tensor, w: Tensor):
    total = tile.zeros((8, 8), tile.f64)
    for j in range(x.shape[0]):
        h = (x[j, :8, :8].load(pad=0) + shift[:8, :8].load(pad=0)) * 0.5
        for n in range(w.shape[0]):
            total += h @ w[n, :8, :8].load(pad=0)
    y.store(total)


def test_an_inner_sum_that_each_trip_needs_starts_from_zero(device):
    outs, inputs = [out((8, 8), (8, 8))], randoms((3, 8, 8), (8, 8), (2, 8, 8))
    check_gradient(nested, lambda x, s, w: (x + s).sum(0) @ w.sum(0) / 2, outs, inputs)


@tile.entry
def averaged(y: Out, x: Tensor, w: Tensor, counts: Tensor):
    total, count = tile.zeros((8, 8), tile.f64), counts[block_id(0)]
    for j in range(count):
        total += (x.load_like(y, pad=0) / count) @ w[j, :8, :8].load(pad=0)
    y.store(total)


def test_a_loop_of_no_trips_divides_by_nothing(device):
    outs, inputs = [out((16, 8), (8, 8))], [*randoms((16, 8), (2, 8, 8)), np.array([2, 0])]
    check_gradient(averaged, lambda x, w, _: F.pad(x[:8] @ w.mean(0), (0, 0, 0, 8)), outs, inputs)


@pytest.mark.parametrize("lowest", [-1e9, -1e30])
def test_rows_that_a_finite_mask_hides_before_they_are_scaled(device, lowest):
    @tile.entry(precise=True)  # Otherwise the forward pass may fuse the scale.
    def padded(y: Out, q: Tensor, k: Tensor, v: Tensor, scale: float):
        m, l, acc = tile.full((32, 1), -math.inf), tile.zeros((32, 1)), tile.zeros((32, 32))
        for j in range(tile.cdiv(k.shape[0], 32)):
            s = q.load_like(y) @ k.partition((32, 32)).load((j, 0)).T
            s = tile.where(tile.iota(32)[:, None] < 20, s, lowest) * scale
            top = tile.maximum(m, s.max(1, keepdims=True))
            p, alpha = tile.exp(s - top), tile.exp(m - top)
            l, m = l * alpha + p.sum(1, keepdims=True), top
            acc = tile.mma(p.astype(f16), v.partition((32, 32)).load((j, 0)), acc * alpha)
        y.store(acc / l)

    def formula(q, k, v):
        return (q @ k.T * scale * (torch.arange(32) < 20)[:, None]).softmax(1) @ v

    outs, inputs = [out((32, 32), (32, 32), f16)], randoms((32, 32), (64, 32), (64, 32), dtype=f16)
    for scale in 32**-0.5, 88**-0.5:
        check_gradient(padded, formula, outs, inputs, scale)


@tile.entry
def cosines(y: Out, x: Tensor, w: Tensor, f: Const):
    t = x.load_like(y)
    y.store(f(t / tile.sqrt((t * t).sum(1, keepdims=True)) @ w[:8, :8].load()))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (tile.softplus, F.softplus),
        (tile.sort, lambda s: s.sort()[0]),
        (lambda s: tile.tanh(s.reshape(16, 4)).reshape(8, 8), torch.tanh),
    ],
    ids=["softplus", "sort", "reshape"],
)
def test_nan_in_missing_rows_reaches_no_factors_gradient(device, ours, theirs):
    outs, inputs = [out((5, 8), (8, 8))], randoms((5, 8), (8, 8))
    check_gradient(cosines, lambda x, w: theirs(F.normalize(x) @ w), outs, inputs, ours)


def kept_bytes(compiled):
    sizes = re.findall(r": ([\d,]+) bytes$", compiled._summary, re.MULTILINE)
    return sum(int(each.replace(",", "")) for each in sizes)


def test_a_gemm_keeps_nothing():
    x = tile.spec((1024, 1024), bf16)
    compiled = tile.vjp(products.gemm, ["x", "y"]).compile(x.partition((128, 256)), x, x)
    assert len(compiled.backward) == 2 and kept_bytes(compiled) == 0
    assert "Nothing is saved" in compiled.explain()


@pytest.mark.parametrize("window", [None, 100])
def test_attention_keeps_memory_linear_in_the_length(window):
    def kept(length):
        x, rows = tile.spec((8, length, 64), bf16), tile.spec((8, length), tile.f32)
        outs = x.partition((1, 64, 64)), rows.partition((1, 64))
        others = tile.spec((length, length), bf16), tile.spec(8, tile.f32), capped, window
        gradient = tile.vjp(attention, ["q", "k", "v", "sinks"])
        return kept_bytes(gradient.compile(*outs, x, x, x, *others))

    assert 0 < kept(16384) <= 4 * kept(4096) < 4 * 8 * 4096 * 64 * 8


def test_the_edge_of_a_blocks_own_rows_is_masked_once_and_not_in_each_trip():
    x, gradient = tile.spec((2, 2, 200, 64), bf16), tile.vjp(forward_kernels.causal_attention, "v")
    ir = gradient.compile(x.partition((1, 1, 128, 64)), x, x, x, 0.1).backward[-1].ir
    trip, _, after = ir[ir.index("for(") :].rpartition("yield(")
    assert not re.search("fill_edge.*axis=0", trip) and re.search("fill_edge.*axis=0", after)


def test_products_that_are_not_summed_leave_a_total_less_room():
    @tile.entry
    def shifted(y: Out, x: Tensor, w: Tensor, v: Tensor, bias: Tensor):
        b, t, total = block_id(0), x.load_like(y)[0], tile.zeros((128, 128))
        for j in range(w.shape[1] // 128):
            s = t @ w[b].partition((128, 128)).load((j, 0)).T
            p = tile.tanh(s + bias.partition((128, 128)).load((block_id(1), j)))
            total = tile.mma(p.astype(bf16), v[b].partition((128, 128)).load((j, 0)), total)
        y.store(total)

    x, bias = tile.spec((4, 2048, 128), bf16), tile.spec((2048, 2048), bf16)
    gradient = tile.vjp(shifted, "bias").compile(x.partition((1, 128, 128)), x, x, x, bias)
    assert set(re.findall(r"= mma.*: (.*)", gradient.backward[-1].ir)) == {"f32[128, 64]"}


ROWS, HEADS = (3000, 1000), (2, 8, 1000, 64)
LARGE = {
    "layer norm": (
        (forward_kernels.layer_norm, (1, 1024)),
        lambda x, w, b: F.layer_norm(x, w.shape, w, b),
        [ROWS, 1000, 1000],
    ),
    "gemm": (
        (user_kernels.gemm_bias_gelu_residual, (128, 256)),
        gelu_gemm_formula,
        [ROWS, (1000, 1000), 1000, ROWS],
    ),
    "attention": (
        (forward_kernels.causal_attention, (1, 1, 128, 64), 1 / 8),
        causal_formula,
        [HEADS] * 3,
    ),
    "linear attention": (
        (linear_attention, (1, None, 64), 64),
        linear_attention_formula,
        [*[(200, 500, 64)] * 3, (200, 500)],
    ),
}


@pytest.mark.parametrize("name", LARGE)
def test_bf16_errs_no_more_than_twice_pytorch_and_repeats_its_bits(gpu, name):
    (kernel, piece, *others), formula, shapes = LARGE[name]
    inputs = [torch.tensor(wide(x)).cuda().bfloat16() for x in randoms(*shapes, dtype=bf16)]
    cotangent = torch.randn_like(inputs[0])

    def ours(*leaves):
        y = tile.partition(torch.empty_like(cotangent), piece)
        return tile.differentiable(kernel)(y, *leaves, *others)

    def gradients(forward, dtype=torch.bfloat16):
        leaves = [x.detach().to(dtype).requires_grad_() for x in inputs]
        return torch.autograd.grad(forward(*leaves), leaves, cotangent.to(dtype))

    first = gradients(ours)
    for own, theirs, exact in zip(first, gradients(formula), gradients(formula, torch.float64)):
        assert (own - exact).norm() <= 2 * (theirs - exact).norm()
    for _ in range(20):
        assert all(map(torch.equal, gradients(ours), first))
