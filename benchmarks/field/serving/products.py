"""Products with experts, quantised weights and few rows."""

import torch
import triton
import triton.language as tl
from harness import Case, cdiv, compiled

import tiledsl as tile
from tiledsl import kernels as K

from . import F32, FP8, I32, half, rnd


@tile.entry
def moe_gemm(
    c: tile.Mut,
    a: tile.Tensor,
    w: tile.Tensor,
    sorted_ids: tile.Tensor,
    experts: tile.Tensor,
    padded: tile.Tensor,
    routing: tile.Tensor,
    TOPK: tile.Const[int],
    BM: tile.Const[int],
    BN: tile.Const[int],
    BK: tile.Const[int],
):
    m, n = divmod(tile.block_id(0), tile.cdiv(c.shape[1], BN))
    if m * BM >= padded[0]:
        return
    slots = sorted_ids.partition((BM,)).load((m,), pad=c.shape[0])  # padding slots are out of range
    rows = (slots // TOPK)[:, None]
    ws = w[experts[m]].partition((BN, BK))
    acc = tile.zeros((BM, BN))
    for k in range(ws.count[1]):
        x = a.gather((rows, k * BK + tile.iota(BK)[None, :]), pad=0)
        acc = tile.mma(x, ws.load((n, k)).T, acc)
    c.scatter(
        (slots[:, None], n * BN + tile.iota(BN)[None, :]), acc * routing.gather((slots,))[:, None]
    )


@triton.jit
def t_moe(
    c,
    a,
    w,
    sorted_ids,
    experts,
    padded,
    routing,
    valid,
    N: tl.constexpr,
    KK: tl.constexpr,
    TOPK: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
):
    m, n = tl.program_id(0) // tl.cdiv(N, BN), tl.program_id(0) % tl.cdiv(N, BN)
    if m * BM >= tl.load(padded):
        return
    slots = tl.load(sorted_ids + m * BM + tl.arange(0, BM)).to(tl.int64)
    live, cols, ks = slots < valid, n * BN + tl.arange(0, BN), tl.arange(0, BK)
    ap = a + (slots // TOPK)[:, None] * KK + ks[None, :]
    wp = w + tl.load(experts + m).to(tl.int64) * N * KK + (cols % N)[None, :] * KK + ks[:, None]
    acc = tl.zeros((BM, BN), tl.float32)
    for k in range(0, KK // BK):
        acc = tl.dot(tl.load(ap, mask=live[:, None], other=0.0), tl.load(wp), acc)
        ap += BK
        wp += BK
    acc *= tl.load(routing + slots, mask=live, other=0.0)[:, None]
    tl.store(
        c + slots[:, None] * N + cols[None, :],
        acc.to(c.dtype.element_ty),
        mask=live[:, None] & (cols < N)[None, :],
    )


def moe(small, device, T, configs, peer_configs):
    T, E, N, D, topk = (
        (13, 4, 72, 128, 2) if small else (T, 128, 1536, 2048, 8)
    )  # Qwen3-30B-A3B, gate and up
    dt = half(small)
    a, w = rnd((T, D), dt, device), rnd((E, N, D), dt, device, D**-0.5)
    chosen, routing = (
        torch.rand(T, E).topk(topk).indices.flatten(),
        torch.rand(T * topk, device=device),
    )
    groups = [(chosen == e).nonzero().flatten() for e in range(E)]

    def align(BM):
        size = cdiv(T * topk + E * (BM - 1), BM)
        ids, experts, at = (
            torch.full((size * BM,), T * topk, dtype=I32),
            torch.zeros(size, dtype=I32),
            0,
        )
        for e, g in enumerate(groups):
            ids[at * BM : at * BM + len(g)] = g
            experts[at : at + cdiv(len(g), BM)] = e
            at += cdiv(len(g), BM)
        return ids.to(device), experts.to(device), torch.tensor([at * BM], dtype=I32, device=device)

    def ours(BM, BN, BK):
        c, meta = a.new_zeros(T * topk, N), align(BM)
        return lambda: (
            moe_gemm[len(meta[1]) * cdiv(N, BN)](c, a, w, *meta, routing, topk, BM, BN, BK),
            c,
        )[1]

    def peer(BM, BN, BK, warps, stages):
        c, meta = a.new_zeros(T * topk, N), align(BM)
        return lambda: (
            t_moe[(len(meta[1]) * cdiv(N, BN),)](
                c,
                a,
                w,
                *meta,
                routing,
                T * topk,
                N,
                D,
                topk,
                BM,
                BN,
                BK,
                num_warps=warps,
                num_stages=stages,
            ),
            c,
        )[1]

    def want():
        c = a.new_zeros(T * topk, N)
        for e, g in enumerate(groups):
            g = g.to(device)
            c[g] = (a[g // topk].float() @ w[e].float().T * routing[g, None]).to(dt)
        return c

    return Case([ours(*c) for c in configs], want, {"triton": [peer(*c) for c in peer_configs]})


def case_moe_gemm_prefill(small, device):
    return moe(
        small,
        device,
        4096,
        [(128, 256, 64), (128, 128, 64), (64, 256, 64)],
        [(128, 256, 64, 8, 4), (128, 128, 64, 8, 3), (64, 256, 64, 4, 4)],
    )


@tile.entry
def w4a16(
    out: tile.Out,
    x: tile.Tensor,
    packed: tile.Tensor,
    scales: tile.Tensor,
    FLIP: tile.Const[bool],
    GROUP: tile.Const[int] = 128,
):
    BM, BN = out.shape
    m, n = tile.block_id(0), tile.block_id(1)
    xs, ws, ss = (
        x.partition((BM, GROUP)),
        packed.partition((BN, GROUP // 8)),
        scales.partition((BN, 1)),
    )
    acc = tile.zeros((BN, BM) if FLIP else (BM, BN))
    for k in range(xs.count[1]):
        nibbles = (ws.load((n, k))[:, :, None] >> tile.iota(8, tile.i32) * 4) & 15
        w = (nibbles.reshape((BN, GROUP)) - 8).astype(x.dtype) * ss.load((n, k))
        acc = tile.mma(w, xs.load((m, k)).T, acc) if FLIP else tile.mma(xs.load((m, k)), w.T, acc)
    out.store(acc.T if FLIP else acc)


@triton.jit
def t_w4(out, x, packed, scales, M, N: tl.constexpr, KK: tl.constexpr, BN: tl.constexpr):
    r, c, ks = tl.arange(0, 16), tl.program_id(0) * BN + tl.arange(0, BN), tl.arange(0, 128)
    acc = tl.zeros((BN, 16), tl.float32)
    for k in range(KK // 128):
        a = tl.load(x + r[None, :] * KK + k * 128 + ks[:, None], mask=(r < M)[None, :], other=0.0)
        p = tl.load(packed + c[:, None] * (KK // 8) + k * 16 + tl.arange(0, 16)[None, :])
        q = tl.reshape((p[:, :, None] >> (tl.arange(0, 8) * 4)[None, None, :]) & 15, (BN, 128))
        acc = tl.dot((q - 8).to(a.dtype) * tl.load(scales + c * (KK // 128) + k)[:, None], a, acc)
    tl.store(out + r[None, :] * N + c[:, None], acc.to(out.dtype.element_ty), mask=(r < M)[None, :])


def w4(small, device, M):
    N, D, dt = (128, 256, half(small)) if small else (14336, 8192, half(small))
    x, scales = rnd((M, D), dt, device), rnd((N, D // 128), dt, device, 0.01)
    packed = torch.randint(-(2**31), 2**31, (N, D // 8), dtype=I32, device=device)
    shifts = torch.arange(0, 32, 4, dtype=I32, device=device)

    def nibbles(p):
        return ((p[:, :, None] >> shifts) & 15).flatten(1)

    def want():
        return torch.cat(
            [
                x.float() @ ((nibbles(p) - 8) * s.float().repeat_interleave(128, 1)).T
                for p, s in zip(packed.split(1024), scales.split(1024))
            ],
            1,
        )

    def ours(BN, flip):
        o = x.new_zeros(M, N)
        return lambda: w4a16(tile.partition(o, (16, BN)), x, packed, scales, flip)

    def peer(BN, warps, stages):
        o = x.new_zeros(M, N)
        return lambda: (
            t_w4[(N // BN,)](o, x, packed, scales, M, N, D, BN, num_warps=warps, num_stages=stages),
            o,
        )[1]

    peers, state, o = (
        {"triton": [peer(64, 4, 4), peer(32, 2, 4), peer(32, 4, 3)]},
        [],
        x.new_zeros(M, N),
    )

    def tinygemm():
        if not state:
            q = torch.cat([nibbles(p).to(torch.uint8) for p in packed.split(1024)])
            state.append(torch._convert_weight_to_int4pack(q[:, ::2] << 4 | q[:, 1::2], 8))
            state.append(torch.stack([scales.T, torch.zeros_like(scales.T)], -1).contiguous())
        return torch._weight_int4pack_mm(x, state[0], 128, state[1])

    return Case(
        [ours(64, True), ours(32, False), lambda: K.int4_matmul(x, packed, scales, out=o)],
        want,
        {**peers, "torch": tinygemm},
    )


def case_w4a16_m1(small, device):
    return w4(small, device, 1)


@tile.entry
def w8a8(
    out: tile.Out,
    x: tile.Tensor,
    w: tile.Tensor,
    x_scale: tile.Tensor,
    w_scale: tile.Tensor,
    BK: tile.Const[int] = 128,
):
    BM, BN = out.shape
    xs, ws, acc = x.partition((BM, BK)), w.partition((BN, BK)), tile.zeros((BM, BN), tile.i32)
    for k in range(xs.count[1]):
        acc = tile.mma(xs.load((tile.block_id(0), k)), ws.load((tile.block_id(1), k)).T, acc)
    out.store(acc * x_scale.load_like(out) * w_scale.load_like(out))


@triton.jit
def t_8bit(
    out,
    x,
    w,
    xs,
    ws,
    M,
    N: tl.constexpr,
    KK: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BLOCKWISE: tl.constexpr,
):
    pid, per = tl.program_id(0), 8 * tl.cdiv(N, BN)
    size = tl.minimum(tl.cdiv(M, BM) - pid // per * 8, 8)
    m, n = pid // per * 8 + pid % per % size, pid % per // size
    r, c, ks = m * BM + tl.arange(0, BM), n * BN + tl.arange(0, BN), tl.arange(0, 128)
    xp, wp = x + (r % M)[:, None] * KK + ks[None, :], w + (c % N)[None, :] * KK + ks[:, None]
    if BLOCKWISE:
        acc = tl.zeros((BM, BN), tl.float32)
        for k in range(KK // 128):
            s = tl.load(xs + k * M + r % M) * tl.load(ws + n * BN // 128 * (KK // 128) + k)
            acc += tl.dot(tl.load(xp + k * 128), tl.load(wp + k * 128)) * s[:, None]
    else:
        sums = tl.zeros((BM, BN), tl.int32)
        for k in range(KK // 128):
            sums = tl.dot(tl.load(xp + k * 128), tl.load(wp + k * 128), sums, out_dtype=tl.int32)
        acc = sums.to(tl.float32) * tl.load(xs + r % M)[:, None] * tl.load(ws + c % N)[None, :]
    tl.store(
        out + r[:, None] * N + c[None, :],
        acc.to(out.dtype.element_ty),
        mask=(r < M)[:, None] & (c < N)[None, :],
    )


def eight_bit(kernel, dt, x, w, xs, ws, pieces, peer_configs):
    (M, D), N = x.shape, len(w)

    def ours(piece):
        o = x.new_zeros((M, N), dtype=dt)
        return lambda: kernel(tile.partition(o, piece), x, w, xs, ws)

    def peer(BM, BN, warps, stages):
        o = x.new_zeros((M, N), dtype=dt)
        return lambda: (
            t_8bit[(cdiv(M, BM) * cdiv(N, BN),)](
                o, x, w, xs, ws, M, N, D, BM, BN, x.dtype == FP8, num_warps=warps, num_stages=stages
            ),
            o,
        )[1]

    return [ours(p) for p in pieces], [peer(*c) for c in peer_configs]


def case_w8a8_int8(small, device):
    M, N, D, dt = (37, 72, 256, half(small)) if small else (2000, 8192, 4096, half(small))
    x, w = (torch.randint(-127, 128, (n, D), dtype=torch.int8, device=device) for n in (M, N))
    xs, ws = rnd((M, 1), F32, device, 0.01), rnd((1, N), F32, device, 0.01)
    ours, peers = eight_bit(
        w8a8,
        dt,
        x,
        w,
        xs,
        ws,
        [(128, 256), (128, 128), (256, 128)],
        [(128, 256, 8, 3), (128, 128, 4, 3), (256, 128, 8, 4)],
    )
    return Case(
        ours,
        lambda: x.float() @ w.float().T * xs * ws,
        {
            "triton": peers,
            "compile": compiled(
                lambda x, w, xs, ws: (torch._int_mm(x, w.T) * xs * ws).to(dt), x, w, xs, ws
            ),
        },
    )


@tile.entry
def skinny(out: tile.Out, x: tile.Tensor, w: tile.Tensor, BK: tile.Const[int]):
    BM, BN = out.shape
    xs, ws, acc = x.partition((BM, BK)), w.partition((BN, BK)), tile.zeros((BM, BN))
    for k in range(xs.count[1]):
        acc = tile.mma(xs.load((tile.block_id(0), k)), ws.load((tile.block_id(1), k)).T, acc)
    out.store(acc)


def case_skinny_gemm_m24(small, device):
    M, N, D = (5, 72, 200) if small else (24, 4096, 14336)  # Llama-3-8B down_proj
    x, w = rnd((M, D), half(small), device), rnd((N, D), half(small), device)
    o = [x.new_zeros(M, N) for _ in range(4)]
    return Case(
        [
            lambda: skinny(tile.partition(o[0], (32, 32)), x, w, 256),
            lambda: skinny(tile.partition(o[1], (64, 32)), x, w, 128),
            lambda: K.matmul(x, w.T, out=o[2]),
        ],
        lambda: x.float() @ w.float().T,
        {"torch": lambda: torch.mm(x, w.T, out=o[3])},
    )
