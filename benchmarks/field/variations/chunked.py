"""Linear recurrences that take a chunk at a time, and carry a matrix from each to the next."""

import torch
import torch.nn.functional as F

import tiledsl as tile
from tiledsl import Const, Out, Tensor, bf16

from . import BF16, L, P, against, randn


def chunks(C, *heads):
    return [each.partition((C, tile.static(each.shape[1]))) for each in heads]


@tile.entry
def retention(o: Out, q: Tensor, k: Tensor, v: Tensor, rates: Tensor, C: Const[int]):
    h, D = tile.block_id(0), o.shape[2]
    (qs, ks, vs), at = chunks(C, q[h], k[h], v[h]), tile.iota(C)[:, None]
    fading = tile.where(at >= at.T, tile.exp(rates[h] * (at - at.T)), 0)
    state = tile.zeros((D, D))
    for c in range(qs.count[0]):
        qc, kc, vc = qs.load((c, 0)), ks.load((c, 0)), vs.load((c, 0))
        inner = (qc @ kc.T * fading).astype(bf16) @ vc
        cross = qc @ state.astype(bf16) * tile.exp(rates[h] * (at + 1))
        o[0].partition((C, D)).store((c, 0), inner + cross)
        kept = (kc * tile.exp(rates[h] * (C - 1 - at))).astype(bf16)
        state = state * tile.exp(rates[h] * C) + kept.T @ vc


@tile.entry
def channel_gates(o: Out, q: Tensor, k: Tensor, v: Tensor, g: Tensor, C: Const[int]):
    h, DV = tile.block_id(0), o.shape[2]
    (qs, ks, vs, gs), at = chunks(C, q[h], k[h], v[h], g[h]), tile.iota(C)[:, None]
    state = tile.zeros((tile.static(q.shape[2]), DV))
    for c in range(qs.count[0]):
        gates, vc = gs.load((c, 0)).astype(tile.f32), vs.load((c, 0))
        decay = tile.cumsum(gates, 0)
        qc = (qs.load((c, 0)) * tile.exp(decay)).astype(bf16)
        kc = (ks.load((c, 0)) * tile.exp(-decay)).astype(bf16)
        scores = tile.where(at >= at.T, qc @ kc.T, 0).astype(bf16)
        o[0].partition((C, DV)).store((c, 0), qc @ state.astype(bf16) + scores @ vc)
        state = (state + kc.T @ vc) * tile.exp(gates.sum(axis=0))[:, None]


@tile.entry
def state_space(y: Out, c: Tensor, b: Tensor, x: Tensor, dt: Tensor, A: Tensor, C: Const[int]):
    h, width = tile.block_id(0), y.shape[2]
    (cs, bs, xs), at = chunks(C, c[h], b[h], x[h]), tile.iota(C)
    state = tile.zeros((width, tile.static(b.shape[2])))
    for n in range(xs.count[0]):
        step = dt[h].partition((C,)).load((n,))
        decay, whole = tile.cumsum(step * A[h], 0), tile.sum(step * A[h])
        cn, bn, xn = cs.load((n, 0)), bs.load((n, 0)), xs.load((n, 0))
        mixing = tile.where(at[:, None] >= at, tile.exp(decay[:, None] - decay) * step, 0)
        past = cn @ state.astype(bf16).T * tile.exp(decay)[:, None]
        y[0].partition((C, width)).store((n, 0), past + (cn @ bn.T * mixing).astype(bf16) @ xn)
        weighted = (xn * (tile.exp(whole - decay) * step)[:, None]).astype(bf16)
        state = state * tile.exp(whole) + weighted.T @ bn


def recurrence(q, k, v, g):
    """`g` has the logarithm of each position's gate, for each channel of the keys or for all."""
    q, k, v, g = (x.unflatten(1, (-1, 64)) for x in (q, k, v, g.float()))
    decay = g.cumsum(2)
    q, k, fading = (q * decay.exp()).to(v.dtype), (k / decay.exp()).to(v.dtype), decay[:, :, -1]
    parts = (k.mT @ v).float()
    states = [torch.zeros_like(parts[:, 0])]
    for n in range(q.shape[1] - 1):
        states.append((states[-1] + parts[:, n]) * fading[:, n, :, None].exp())
    return ((q @ k.mT).tril() @ v + q @ torch.stack(states, 1).to(v.dtype)).flatten(1, 2)


def _heads(small, device, *depths):
    return [randn(device, *(2, 128) if small else (128, 2048), d, dtype=BF16) for d in depths]


def _launch(kernel, like, *others):
    return L(kernel, P(torch.empty_like(like), (1, None, like.shape[2])), *others, 64)


def case_retention(small, device):
    q, k, v = _heads(small, device, 128, 128, 128)
    rates = -0.1 * torch.rand(len(q), device=device)

    def f(q, k, v, rates):
        return recurrence(q, k, v, rates[:, None, None].expand(-1, q.shape[1], 1))

    return against(f, q, k, v, rates, ours=_launch(retention, v, q, k, v, rates))


def case_channel_gates(small, device):
    q, k, v, g = _heads(small, device, 64, 64, 128, 64)
    g = F.logsigmoid(g) / 16
    return against(recurrence, q, k, v, g, ours=_launch(channel_gates, v, q, k, v, g))


def case_state_space(small, device):
    c, b, x = _heads(small, device, 128, 128, 64)
    dt, A = 0.1 * torch.rand(x.shape[:2], device=device), -torch.rand(len(x), device=device)

    def f(c, b, x, dt, A):
        return recurrence(c, b * dt[..., None], x, (dt * A[:, None])[..., None])

    return against(f, c, b, x, dt, A, ours=_launch(state_space, x, c, b, x, dt, A))
