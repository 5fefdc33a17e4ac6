"""Attention, and the linear forms that stand in for it."""

import functools
import math

import torch
import torch.nn.functional as F
from harness import Case, compiled

import tiledsl as tile
from tiledsl import Const, Mut, Out, Tensor, bf16, block_id, f32
from tiledsl import partition as part

from . import BF, LOG2E, configs, empty, randn


@tile.entry
def gated_linear_attention(
    o: Out, q: Tensor, k: Tensor, v: Tensor, g: Tensor, scale: float, C: Const[int], DK: Const[int]
):
    b, h, j = block_id(0), block_id(2), block_id(3)
    BV = o.shape[3]
    qs, ks = q[b, :, h].partition((C, DK)), k[b, :, h].partition((C, DK))
    vs, gs, os = (
        v[b, :, h].partition((C, BV)),
        g[b, :, h].partition((C,)),
        o[0, :, 0].partition((C, BV)),
    )
    causal = tile.iota(C)[:, None] >= tile.iota(C)
    state = tile.zeros((DK, BV))
    for c in range(qs.count[0]):
        qc, kc, vc, gate = qs.load((c, 0)), ks.load((c, 0)), vs.load((c, j)), gs.load((c,))
        decay, whole = tile.cumsum(gate, 0), tile.sum(gate)
        scores = tile.where(causal, (qc @ kc.T) * tile.exp(decay[:, None] - decay), 0)
        past = (qc @ state.astype(bf16)) * tile.exp(decay)[:, None]
        os.store((c, 0), tile.mma(scores.astype(bf16), vc, past) * scale)
        state = tile.mma(
            kc.T, (vc * tile.exp(whole - decay)[:, None]).astype(bf16), state * tile.exp(whole)
        )


def case_gated_linear_attention(small, device):
    B, T, H, D = (1, 150, 2, 32) if small else (8, 2048, 16, 128)
    q, k, v = (randn(device, B, T, H, D) for _ in range(3))
    g, o = F.logsigmoid(randn(device, B, T, H, dtype=torch.float32) + 3), torch.empty_like(v)

    def ours(C, BV):
        return gated_linear_attention(part(o, (1, None, 1, BV)), q, k, v, g, D**-0.5, C, D)

    def want():
        state, outs = torch.zeros(B, H, D, D, device=device), []
        for qc, kc, vc, gc in zip(
            *(t.transpose(1, 2).float().split(64, 2) for t in (q, k, v, g[..., None]))
        ):
            d = gc.cumsum(2)
            outs.append(((qc @ kc.mT) * (d - d.mT).exp()).tril() @ vc + (qc * d.exp()) @ state)
            state = state * d[:, :, -1:].exp() + (kc * (d[:, :, -1:] - d).exp()).mT @ vc
        return torch.cat(outs, 2).transpose(1, 2) * D**-0.5

    def fla(name):
        import fla.ops.simple_gla as ops

        return getattr(ops, name)(q, k, v, g)[0]

    peers = {
        "fla_chunk": lambda: fla("chunk_simple_gla"),
        "fla_fused": lambda: fla("fused_chunk_simple_gla"),
    }
    return Case(configs(ours, (64, 64), (64, 128), (128, 128)), want, peers)


@tile.entry
def ssd_chunk_state(states: Out, x: Tensor, Bm: Tensor, dt: Tensor, A: Tensor, C: Const[int]):
    b, c, h = block_id(0), block_id(1), block_id(2)
    P, N = states.shape[3:]
    step = dt[b, h].partition((C,)).load((c,))
    log_decay = step * A[h]
    weight = tile.exp(tile.sum(log_decay) - tile.cumsum(log_decay, 0)) * step
    xc = x[b, :, h].partition((C, P)).load((c, 0)) * weight[:, None]
    states.store(xc.astype(bf16).T @ Bm[b].partition((C, N)).load((c, 0)))


def case_ssd_chunk_state(small, device):
    B, T, H, P, N, C = (1, 128, 2, 24, 32, 64) if small else (4, 4096, 80, 64, 128, 256)
    x, Bm = randn(device, B, T, H, P), randn(device, B, T, N)
    dt, A = torch.rand(B, H, T, device=device) * 0.1, -torch.rand(H, device=device)
    states = empty(device, B, T // C, H, P, N, dtype=torch.float32)

    def plain(x, Bm, dt, A):
        step = dt.view(B, H, -1, C)
        d = (step * A[:, None, None]).cumsum(-1)
        weight = ((d[..., -1:] - d).exp() * step).permute(0, 2, 3, 1)
        left = (x.view(B, -1, C, H, P) * weight[..., None]).to(BF).view(B, -1, C, H * P)
        return (left.mT @ Bm.view(B, -1, C, N)).float()

    kernels = [
        (ssd_chunk_state,),
        (ssd_chunk_state.options(num_warps=4),),
        (ssd_chunk_state.options(num_warps=8),),
    ]
    ours = configs(lambda kernel: kernel(part(states, (1, 1, 1, P, N)), x, Bm, dt, A, C), *kernels)
    return Case(ours, lambda: plain(x, Bm, dt, A), {"compile": compiled(plain, x, Bm, dt, A)})


@tile.entry
def attention_delta(delta: Out, dq: Out, o: Tensor, do: Tensor):
    delta.store(tile.sum(o.load_like(dq).astype(f32) * do.load_like(dq), -1))
    dq.store(0)


@tile.entry
def attention_backward(
    dk: Out,
    dv: Out,
    dq: Mut,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    do: Tensor,
    lse: Tensor,
    delta: Tensor,
    scale: float,
    BM: Const[int],
):
    _, BN, D = dk.shape
    h, j = block_id(0), block_id(1)
    keys, values = k.load_like(dk)[0], v.load_like(dk)[0]
    qs, dos = q[h].partition((BM, D)), do[h].partition((BM, D))
    lses, deltas = lse[h].partition((BM,)), delta[h].partition((BM,))
    dk_acc, dv_acc = tile.zeros((BN, D)), tile.zeros((BN, D))
    for i in range(j * BN // BM, qs.count[0]):
        qi, doi, rows = qs.load((i, 0)), dos.load((i, 0)), i * BM + tile.iota(BM)
        p = tile.exp2((keys @ qi.T) * (scale * LOG2E) - lses.load((i,)) * LOG2E)
        p = tile.where(rows >= j * BN + tile.iota(BN)[:, None], p, 0)
        dv_acc = tile.mma(p.astype(bf16), doi, dv_acc)
        ds = (p * (values @ doi.T - deltas.load((i,))) * scale).astype(bf16)
        dk_acc = tile.mma(ds, qi, dk_acc)
        dq[h].atomic_add((rows[:, None], tile.iota(D)), ds.T @ keys)
    dk.store(dk_acc)
    dv.store(dv_acc)


@tile.entry
def convert(out: Out, x: Tensor):
    out.store(x.load_like(out))


def case_attention_backward_atomic(small, device):
    B, H, T, D = (1, 2, 150, 32) if small else (2, 16, 4096, 128)
    q, k, v, do = (randn(device, B * H, T, D) for _ in range(4))
    o, lse, scale = torch.empty_like(q), empty(device, B * H, T, dtype=torch.float32), D**-0.5

    def scores(q, k):
        return (q @ k.T * scale).masked_fill(
            torch.ones(T, T, dtype=torch.bool, device=device).triu(1), -math.inf
        )

    for h in range(B * H):
        s = scores(q[h].float(), k[h].float())
        lse[h], o[h] = s.logsumexp(1), s.softmax(1) @ v[h].float()
    delta, dq32 = torch.empty_like(lse), torch.empty_like(q, dtype=torch.float32)
    dq, dk, dv = (torch.empty_like(q) for _ in range(3))

    def ours(BN, BM):
        attention_delta(part(delta, (1, 32)), part(dq32, (1, 32, D)), o, do)
        attention_backward(
            part(dk, (1, BN, D)), part(dv, (1, BN, D)), dq32, q, k, v, do, lse, delta, scale, BM
        )
        return convert(part(dq, (1, 32, D)), dq32), dk, dv

    def want():
        grads = []
        for h in range(B * H):
            a, b, c = (t[h].float().requires_grad_() for t in (q, k, v))
            grads.append(torch.autograd.grad(scores(a, b).softmax(1) @ c, (a, b, c), do[h].float()))
        return tuple(map(torch.stack, zip(*grads)))

    @functools.cache
    def forward(backend):
        from torch.nn.attention import SDPBackend, sdpa_kernel

        leaves = [t.view(B, H, T, D).detach().requires_grad_() for t in (q, k, v)]
        with sdpa_kernel(getattr(SDPBackend, backend)):
            return F.scaled_dot_product_attention(*leaves, is_causal=True), leaves

    def sdpa(backend):
        return torch.autograd.grad(*forward(backend), do.view(B, H, T, D), retain_graph=True)

    peers = {"cudnn": lambda: sdpa("CUDNN_ATTENTION"), "flash2": lambda: sdpa("FLASH_ATTENTION")}
    return Case(configs(ours, (128, 64), (64, 64), (128, 32)), want, peers)


@tile.entry
def document_attention(
    o: Out, q: Tensor, k: Tensor, v: Tensor, start: Tensor, scale: float, BN: Const[int]
):
    _, _, BM, D = o.shape  # start[b, t] is where the document of token t begins.
    b, h, i = block_id(0), block_id(1), block_id(2)
    queries, rows = q.load_like(o)[0, 0], i * BM + tile.iota(BM)[:, None]
    first = start[b].partition((BM,)).load((i,))[:, None]
    keys, values = k[b, h].partition((BN, D)), v[b, h].partition((BN, D))
    top, total, acc = tile.full((BM, 1), -1e30, f32), tile.zeros((BM, 1)), tile.zeros((BM, D))
    for j in range(start[b, i * BM] // BN, min(tile.cdiv((i + 1) * BM, BN), keys.count[0])):
        columns = j * BN + tile.iota(BN)
        s = (queries @ keys.load((j, 0)).T) * (scale * LOG2E)
        s = tile.where((columns >= first) & (columns <= rows), s, -math.inf)
        new = tile.maximum(top, tile.max(s, 1, keepdims=True))
        p, shrink = tile.exp2(s - new), tile.exp2(top - new)
        total = total * shrink + tile.sum(p, 1, keepdims=True)
        acc = tile.mma(p.astype(bf16), values.load((j, 0)), acc * shrink)
        top = new
    o.store(acc / total)


def case_document_attention(small, device):
    B, H, T, D = (1, 2, 200, 32) if small else (2, 16, 8192, 128)
    q, k, v = (randn(device, B, H, T, D) for _ in range(3))
    at, o = torch.arange(T, device=device), torch.empty_like(q)
    begins = torch.rand(B, T, generator=torch.Generator().manual_seed(1)).to(device) < 5 / T
    start = (begins * at).cummax(1).values.int()

    def want():
        masks = [(at >= s[:, None]) & (at <= at[:, None]) for s in start]
        return torch.cat(
            [
                F.scaled_dot_product_attention(q[b, None], k[b, None], v[b, None], masks[b])
                for b in range(B)
            ]
        )

    @functools.cache
    def flex():
        from torch.nn.attention.flex_attention import create_block_mask, flex_attention

        mask = create_block_mask(
            lambda b, h, i, j: (j >= start[b, i]) & (j <= i), B, None, T, T, device=device
        )
        return functools.partial(
            torch.compile(flex_attention, dynamic=False), q, k, v, block_mask=mask
        )

    ours = configs(
        lambda BM, BN: document_attention(part(o, (1, 1, BM, D)), q, k, v, start, D**-0.5, BN),
        (128, 128),
        (128, 64),
        (64, 64),
    )
    return Case(ours, want, {"flex": lambda: flex()()})
