"""Attention over paged caches and sparse blocks."""

import torch
import triton
import triton.language as tl
from harness import Case, cdiv

import tiledsl as tile
from tiledsl import kernels as K

from . import F32, I32, LOG2E, half, rnd


def page_table(lengths, page, device):
    """Shuffled pages, and a table padded with page 0 as vLLM's is."""
    counts = [cdiv(n, page) for n in lengths]
    order, table, at = (
        torch.randperm(sum(counts)),
        torch.zeros(len(lengths), max(counts), dtype=I32),
        0,
    )
    for b, c in enumerate(counts):
        table[b, :c], at = order[at : at + c], at + c
    return table.to(device), sum(counts)


def softmax_step(s, v, m, l, acc):
    """One step of online softmax; `s` is already scaled to base 2."""
    top = tile.maximum(m, tile.max(s, 1))
    p, alpha = tile.exp2(s - top[:, None]), tile.exp2(m - top)
    return top, l * alpha + tile.sum(p, 1), tile.mma(p.astype(v.dtype), v, acc * alpha[:, None])


@triton.jit
def t_softmax_step(s, v, m, l, acc):
    top = tl.maximum(m, tl.max(s, 1))
    p, alpha = tl.exp2(s - top[:, None]), tl.exp2(m - top)
    return top, l * alpha + tl.sum(p, 1), tl.dot(p.to(v.dtype), v, acc * alpha[:, None])


def load_pages(cache, pages, head, start, BN, PAGE, gather):
    """BN tokens from `start` of one head of a cache of shape (pages, PAGE, heads, depth)."""
    D = 128
    if gather:
        at = start + tile.iota(BN)
        page = pages.gather((at // PAGE,), pad=0)
        return cache.gather(
            (page[:, None], (at % PAGE)[:, None], head, tile.iota(D)[None, :]), pad=0
        )
    return tile.cat(
        [
            cache[pages[start // PAGE + i], :, head].partition((PAGE, D)).load((0, 0), pad=0)
            for i in tile.static_range(BN // PAGE)
        ]
    )


@tile.entry
def decode_split(
    part: tile.Out,
    lse: tile.Out,
    q: tile.Tensor,
    kc: tile.Tensor,
    vc: tile.Tensor,
    table: tile.Tensor,
    lengths: tile.Tensor,
    scale: float,
    BN: tile.Const[int],
    GATHER: tile.Const[bool],
    PAGE: tile.Const[int] = 16,
):
    b, split, h = tile.block_id(0), tile.block_id(1), tile.block_id(2)
    _, _, G, D = part.shape
    n = lengths[b]
    span = tile.cdiv(tile.cdiv(n, tile.num_blocks(1)), BN) * BN
    end = min(n, (split + 1) * span)
    qt = q[b].partition((G, D)).load((h, 0), pad=0)
    m, l, acc = tile.full(G, -1e30), tile.zeros(G), tile.zeros((G, D))
    for start in range(split * span, end, BN):
        k = load_pages(kc, table[b], h, start, BN, PAGE, GATHER)
        v = load_pages(vc, table[b], h, start, BN, PAGE, GATHER)
        s = tile.where(
            (start + tile.iota(BN) < end)[None, :], (qt @ k.T) * (scale * LOG2E), -float("inf")
        )
        m, l, acc = softmax_step(s, v, m, l, acc)
    l = tile.maximum(l, 1e-30)
    part.store(acc / l[:, None])
    lse.store(m + tile.log2(l))


@tile.entry
def decode_merge(out: tile.Out, part: tile.Tensor, lse: tile.Tensor, S: tile.Const[int]):
    b, h = tile.block_id(0), tile.block_id(1)
    e = lse[b, :, h].partition((S,)).load((0,))
    w = tile.exp2(e - tile.max(e))
    o = part[b, :, h].partition((S, out.shape[2])).load((0, 0))
    out.store(tile.sum(o * w[:, None], 0) / tile.sum(w))


@triton.jit
def t_decode(
    part,
    lse,
    q,
    kc,
    vc,
    table,
    lengths,
    scale,
    width,
    S: tl.constexpr,
    HK: tl.constexpr,
    G: tl.constexpr,
    D: tl.constexpr,
    PAGE: tl.constexpr,
    BN: tl.constexpr,
):
    h, split, b = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    n = tl.load(lengths + b)
    span = tl.cdiv(tl.cdiv(n, S), BN) * BN
    end = tl.minimum(n, (split + 1) * span)
    g, d = tl.arange(0, 16), tl.arange(0, D)
    qt = tl.load(
        q + (b * HK * G + h * G + g)[:, None] * D + d[None, :], mask=(g < G)[:, None], other=0.0
    )
    m, l, acc = (
        tl.full((16,), -1e30, tl.float32),
        tl.zeros((16,), tl.float32),
        tl.zeros((16, D), tl.float32),
    )
    for start in range(split * span, end, BN):
        at = start + tl.arange(0, BN)
        page = tl.load(table + b * width + at // PAGE, mask=at < end, other=0).to(tl.int64)
        off = ((page * PAGE + at % PAGE) * HK + h)[:, None] * D + d[None, :]
        k, v = tl.load(kc + off), tl.load(vc + off)
        s = tl.where(
            (at < end)[None, :],
            tl.dot(qt, tl.trans(k)) * (scale * 1.4426950408889634),
            -float("inf"),
        )
        m, l, acc = t_softmax_step(s, v, m, l, acc)
    l, row = tl.maximum(l, 1e-30), (b * S + split) * HK * G + h * G + g
    tl.store(part + row[:, None] * D + d[None, :], acc / l[:, None], mask=(g < G)[:, None])
    tl.store(lse + row, m + tl.log2(l), mask=g < G)


@triton.jit
def t_merge(out, part, lse, H: tl.constexpr, S: tl.constexpr, D: tl.constexpr):
    b, h, d = tl.program_id(0), tl.program_id(1), tl.arange(0, D)
    row = (b * S + tl.arange(0, S)) * H + h
    e = tl.load(lse + row)
    w = tl.exp2(e - tl.max(e, 0))
    o = tl.sum(tl.load(part + row[:, None] * D + d[None, :]) * w[:, None], 0) / tl.sum(w, 0)
    tl.store(out + (b * H + h) * D + d, o.to(out.dtype.element_ty))


def paged_decode(small, device, library):
    B, HK, G, D, dt = (
        (2, 2, 4, 128, half(small)) if small else (64, 8, 4, 128, half(small))
    )  # Llama-3-8B
    ns, H = [150, 7] if small else torch.randint(512, 4096, (B,)).tolist(), HK * G
    table, pages = page_table(ns, 16, device)
    lengths, scale = torch.tensor(ns, dtype=I32, device=device), D**-0.5
    q, kc, vc = (
        rnd((B, H, D), dt, device),
        rnd((pages, 16, HK, D), dt, device),
        rnd((pages, 16, HK, D), dt, device),
    )

    def buffers(S):
        return (
            torch.zeros_like(q),
            q.new_zeros((B, S, H, D), dtype=F32),
            q.new_zeros((B, S, H), dtype=F32),
        )

    def ours(S, BN, gather):
        out, part, lse = buffers(S)

        def run():
            decode_split(
                tile.partition(part, (1, 1, G, D)),
                tile.partition(lse, (1, 1, G)),
                q,
                kc,
                vc,
                table,
                lengths,
                scale,
                BN,
                gather,
            )
            return decode_merge(tile.partition(out, (1, 1, D)), part, lse, S)

        return run

    def peer(S, BN, warps, stages):
        out, part, lse = buffers(S)

        def run():
            t_decode[HK, S, B](
                part,
                lse,
                q,
                kc,
                vc,
                table,
                lengths,
                scale,
                table.shape[1],
                S,
                HK,
                G,
                D,
                16,
                BN,
                num_warps=warps,
                num_stages=stages,
            )
            t_merge[B, H](out, part, lse, H, S, D)
            return out

        return run

    def want():
        rows = []
        for b, n in enumerate(ns):
            k, v = (c[table[b].long()].flatten(0, 1)[:n].float().transpose(0, 1) for c in (kc, vc))
            rows.append(((q[b].float().view(HK, G, D) @ k.mT * scale).softmax(-1) @ v).view(H, D))
        return torch.stack(rows)

    mine = [ours(4, 64, True), ours(4, 128, True), ours(4, 64, False)]
    if library:
        o = torch.zeros_like(q)
        mine = lambda: K.paged_attention(
            q, kc.transpose(1, 2), vc.transpose(1, 2), table, lengths, out=o
        )
    return Case(mine, want, {"triton": [peer(4, 64, 4, 3), peer(4, 128, 4, 2), peer(8, 32, 2, 3)]})


def case_paged_decode(small, device):
    return paged_decode(small, device, False)


@tile.entry
def mla_split(
    part: tile.Out,
    lse: tile.Out,
    q: tile.Tensor,
    cache: tile.Tensor,
    table: tile.Tensor,
    lengths: tile.Tensor,
    scale: float,
    BN: tile.Const[int],
    PAGE: tile.Const[int] = 64,
    R: tile.Const[int] = 64,
):
    b, split, h = tile.block_id(0), tile.block_id(1), tile.block_id(2)
    _, _, G, C = part.shape
    n = lengths[b]
    span = tile.cdiv(tile.cdiv(n, tile.num_blocks(1)), BN)
    qc = q[b, :, :C].partition((G, C)).load((h, 0), pad=0)
    qr = q[b, :, C:].partition((G, R)).load((h, 0), pad=0)
    m, l, acc = tile.full(G, -1e30), tile.zeros(G), tile.zeros((G, C))
    for j in range(split * span, min(tile.cdiv(n, BN), (split + 1) * span)):
        page = cache[table[b, j // (PAGE // BN)]]
        c = page[:, :C].partition((BN, C)).load((j % (PAGE // BN), 0))
        r = page[:, C:].partition((BN, R)).load((j % (PAGE // BN), 0))
        s = tile.mma(qr, r.T, qc @ c.T) * (scale * LOG2E)
        m, l, acc = softmax_step(
            tile.where((j * BN + tile.iota(BN) < n)[None, :], s, -float("inf")), c, m, l, acc
        )
    l = tile.maximum(l, 1e-30)
    part.store(acc / l[:, None])
    lse.store(m + tile.log2(l))


@triton.jit
def t_mla(
    part,
    lse,
    q,
    cache,
    table,
    lengths,
    scale,
    width,
    S: tl.constexpr,
    H: tl.constexpr,
    G: tl.constexpr,
    BN: tl.constexpr,
):
    h, split, b = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    n = tl.load(lengths + b)
    span = tl.cdiv(tl.cdiv(n, S), BN)
    g, dc, dr, t = (
        h * G + tl.arange(0, G),
        tl.arange(0, 512),
        512 + tl.arange(0, 64),
        tl.arange(0, BN),
    )
    qp = q + (b * H + g)[:, None] * 576
    qc, qr = tl.load(qp + dc[None, :]), tl.load(qp + dr[None, :])
    m, l, acc = (
        tl.full((G,), -1e30, tl.float32),
        tl.zeros((G,), tl.float32),
        tl.zeros((G, 512), tl.float32),
    )
    for j in range(split * span, tl.minimum(tl.cdiv(n, BN), (split + 1) * span)):
        page = tl.load(table + b * width + j * BN // 64).to(tl.int64)
        p = cache + (page * 64 + j * BN % 64 + t)[:, None] * 576
        c, r = tl.load(p + dc[None, :]), tl.load(p + dr[None, :])
        s = tl.dot(qr, tl.trans(r), tl.dot(qc, tl.trans(c))) * (scale * 1.4426950408889634)
        m, l, acc = t_softmax_step(
            tl.where((j * BN + t < n)[None, :], s, -float("inf")), c, m, l, acc
        )
    l, row = tl.maximum(l, 1e-30), (b * S + split) * H + g
    tl.store(part + row[:, None] * 512 + dc[None, :], acc / l[:, None])
    tl.store(lse + row, m + tl.log2(l))


def mla(small, device, H, configs, peer_configs):
    B, H, dt, scale = 2 if small else 64, min(H, 64) if small else H, half(small), 576**-0.5
    ns = [150, 9] if small else torch.randint(1024, 6144, (B,)).tolist()
    table, pages = page_table(ns, 64, device)
    lengths, q, cache = (
        torch.tensor(ns, dtype=I32, device=device),
        rnd((B, H, 576), dt, device),
        rnd((pages, 64, 576), dt, device),
    )

    def buffers(S):
        return (
            q.new_zeros(B, H, 512),
            q.new_zeros((B, S, H, 512), dtype=F32),
            q.new_zeros((B, S, H), dtype=F32),
        )

    def ours(S, G, BN):
        out, part, lse = buffers(S)

        def run():
            mla_split(
                tile.partition(part, (1, 1, G, 512)),
                tile.partition(lse, (1, 1, G)),
                q,
                cache,
                table,
                lengths,
                scale,
                BN,
            )
            return decode_merge(tile.partition(out, (1, 1, 512)), part, lse, S)

        return run

    def peer(S, G, BN, warps, stages):
        out, part, lse = buffers(S)

        def run():
            t_mla[H // G, S, B](
                part,
                lse,
                q,
                cache,
                table,
                lengths,
                scale,
                table.shape[1],
                S,
                H,
                G,
                BN,
                num_warps=warps,
                num_stages=stages,
            )
            t_merge[B, H](out, part, lse, H, S, 512)
            return out

        return run

    def want():
        kv = (cache[table[b].long()].flatten(0, 1)[:n].float() for b, n in enumerate(ns))
        return torch.stack(
            [(q[b].float() @ c.T * scale).softmax(-1) @ c[:, :512] for b, c in enumerate(kv)]
        )

    return Case([ours(*c) for c in configs], want, {"triton": [peer(*c) for c in peer_configs]})


def case_mla_decode_128_heads(small, device):
    return mla(
        small,
        device,
        128,
        [(4, 64, 64), (4, 64, 32), (4, 32, 64)],
        [(4, 64, 64, 8, 2), (4, 64, 32, 8, 3), (4, 32, 64, 8, 2)],
    )


@tile.entry
def block_sparse(
    out: tile.Out,
    q: tile.Tensor,
    k: tile.Tensor,
    v: tile.Tensor,
    index: tile.Tensor,
    counts: tile.Tensor,
    scale: float,
    BN: tile.Const[int],
    BLOCK: tile.Const[int] = 128,
):
    _, BM, D = out.shape
    h, i = tile.block_id(0), tile.block_id(1)
    qt = q[h].partition((BM, D)).load((i, 0), pad=0)
    ks, vs, row, per = (
        k[h].partition((BN, D)),
        v[h].partition((BN, D)),
        i * BM // BLOCK,
        BLOCK // BN,
    )
    m, l, acc = tile.full(BM, -1e30), tile.zeros(BM), tile.zeros((BM, D))
    for j in range(counts[h, row] * per):
        at = index[h, row, j // per] * per + j % per
        m, l, acc = softmax_step(
            (qt @ ks.load((at, 0), pad=0).T) * (scale * LOG2E), vs.load((at, 0), pad=0), m, l, acc
        )
    out.store(acc / l[:, None])


@triton.jit
def t_sparse(
    out,
    q,
    k,
    v,
    index,
    counts,
    scale,
    L: tl.constexpr,
    W: tl.constexpr,
    D: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
):
    i, h, d = tl.program_id(0), tl.program_id(1), tl.arange(0, D)[None, :]
    where, row = (
        (h * L + i * BM + tl.arange(0, BM))[:, None] * D + d,
        h * (L // 128) + i * BM // 128,
    )
    qt = tl.load(q + where)
    m, l, acc = (
        tl.full((BM,), -1e30, tl.float32),
        tl.zeros((BM,), tl.float32),
        tl.zeros((BM, D), tl.float32),
    )
    for j in range(tl.load(counts + row) * (128 // BN)):
        at = tl.load(index + row * W + j // (128 // BN)) * 128 + j % (128 // BN) * BN
        off = (h * L + at + tl.arange(0, BN))[:, None] * D + d
        s = tl.dot(qt, tl.trans(tl.load(k + off))) * (scale * 1.4426950408889634)
        m, l, acc = t_softmax_step(s, tl.load(v + off), m, l, acc)
    tl.store(out + where, (acc / l[:, None]).to(out.dtype.element_ty))


def case_block_sparse_attention(small, device):
    H, L, D, W = (1, 384, 32, 2) if small else (32, 8192, 128, 16)
    q, k, v = (rnd((H, L, D), half(small), device) for _ in range(3))
    order = torch.rand(H, L // 128, L // 128, device=device).argsort(-1).int()
    index, counts, scale = (
        order[..., :W].contiguous(),
        torch.randint(W // 2, W + 1, (H, L // 128), dtype=I32, device=device),
        D**-0.5,
    )

    def want():
        o, keep = torch.zeros_like(q), order.argsort(-1) < counts[..., None]
        for h in range(H):
            seen = keep[h].repeat_interleave(128, 0).repeat_interleave(128, 1)
            o[h] = (q[h].float() @ k[h].float().T).mul_(scale).masked_fill_(
                ~seen, -torch.inf
            ).softmax(-1) @ v[h].float()
        return o

    def ours(BM, BN):
        o = torch.zeros_like(q)
        return lambda: block_sparse(
            tile.partition(o, (1, BM, D)), q, k, v, index, counts, scale, BN
        )

    def peer(BM, BN, warps, stages):
        o = torch.zeros_like(q)
        return lambda: (
            t_sparse[L // BM, H](
                o,
                q,
                k,
                v,
                index,
                counts,
                scale,
                L,
                W,
                D,
                BM,
                BN,
                num_warps=warps,
                num_stages=stages,
            ),
            o,
        )[1]

    return Case(
        [ours(128, 128), ours(128, 64), ours(64, 64)],
        want,
        {"triton": [peer(128, 128, 8, 3), peer(128, 64, 8, 3), peer(64, 64, 4, 3)]},
    )
