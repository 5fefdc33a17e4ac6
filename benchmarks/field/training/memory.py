"""Steps that memory bounds: norms, rotations and the optimiser."""

import torch
from harness import Case, cdiv, compiled

import tiledsl as tile
from tiledsl import Const, Out, Tensor, block_id, f32
from tiledsl import partition as part

from . import BF, configs, empty, randn


@tile.entry
def rms_backward(dx: Out, dw: Out, dy: Tensor, x: Tensor, w: Tensor, rstd: Tensor, R: Const[int]):
    rows, H = dx.shape
    xs, dys, dxs = (
        x.view_like(dx).partition((R, H)),
        dy.view_like(dx).partition((R, H)),
        dx.partition((R, H)),
    )
    rs = rstd.view_like(dx).partition((R, 1))
    gain, acc = w.load_like(dx).astype(f32), tile.zeros((R, H))
    for i in range(xs.count[0]):
        r, g = rs.load((i, 0)), dys.load((i, 0)).astype(f32)
        unit = xs.load((i, 0)).astype(f32) * r
        wg = g * gain
        dxs.store((i, 0), (wg - unit * tile.mean(wg * unit, 1, keepdims=True)) * r)
        acc += (g * unit).fill(0)
    dw.store(tile.sum(acc, 0, keepdims=True))


@tile.entry
def column_sums(out: Out, x: Tensor, R: Const[int]):
    xs, acc = x.partition((R, out.shape[0])), tile.zeros((R, out.shape[0]))
    for i in range(xs.count[0]):
        acc += xs.load((i, block_id(0)), pad=0)
    out.store(tile.sum(acc, 0))


def case_rmsnorm_backward(small, device):
    N, H = (77, 200) if small else (16384, 4096)
    x, dy, w = randn(device, N, H), randn(device, N, H), randn(device, H)
    rstd = (x.float().square().mean(1, keepdim=True) + 1e-6).rsqrt()
    dx, dw, partial = (
        torch.empty_like(x),
        torch.empty_like(w),
        empty(device, cdiv(N, 32), H, dtype=torch.float32),
    )

    def ours(rows, R):
        p = partial[: cdiv(N, rows)]
        rms_backward(part(dx, (rows, H)), part(p, (1, H)), dy, x, w, rstd, R)
        return dx, column_sums(part(dw, (32,)), p, 128)

    def plain(dy, x, w, r):
        unit, wg = x.float() * r, dy.float() * w.float()
        return ((wg - unit * (wg * unit).mean(1, keepdim=True)) * r).to(BF), (
            dy.float() * unit
        ).sum(0).to(BF)

    def liger():
        from liger_kernel.ops.rms_norm import rms_norm_backward

        return rms_norm_backward(dy, x, w, rstd.view(-1), 0.0, 1, 4096, 8, False, None)

    def eager():
        return torch.ops.aten._fused_rms_norm_backward(dy, x, [H], rstd, w, [True, True])

    peers = {"eager": eager, "compile": compiled(plain, dy, x, w, rstd), "liger": liger}
    return Case(configs(ours, (32, 1), (64, 1), (128, 2)), lambda: plain(dy, x, w, rstd), peers)


@tile.entry
def rope_qk(qo: Out, ko: Out, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor):
    _, BT, _, D = qo.shape
    c = cos.partition((BT, D // 2)).load((block_id(1), 0))[:, None]
    s = sin.partition((BT, D // 2)).load((block_id(1), 0))[:, None]
    for out, x in ((qo, q), (ko, k)):
        t = x.load_like(out).astype(f32)
        a, b = t[..., : D // 2], t[..., D // 2 :]
        out.store(tile.cat((a * c - b * s, b * c + a * s), -1))


def case_rope_qk(small, device, kernel=rope_qk):
    B, T, HQ, HK, D = (2, 7, 4, 2, 32) if small else (4, 4096, 32, 8, 128)
    q, k = randn(device, B, T, HQ, D), randn(device, B, T, HK, D)
    angle = torch.arange(T, device=device)[:, None] * 1e4 ** (
        -torch.arange(D // 2, device=device) * 2 / D
    )
    cos, sin = angle.cos().repeat(1, 2).to(BF), angle.sin().repeat(1, 2).to(BF)
    qo, ko, q2, k2 = torch.empty_like(q), torch.empty_like(k), q.clone(), k.clone()

    def ours(BT):
        return kernel(part(qo, (1, BT, HQ, D)), part(ko, (1, BT, HK, D)), q, k, cos, sin)

    def plain(q, k, cos, sin):
        return tuple(
            x * cos[:, None] + torch.cat((-x[..., D // 2 :], x[..., : D // 2]), -1) * sin[:, None]
            for x in (q, k)
        )

    def liger():  # In place on its own copies
        from liger_kernel.ops.rope import rope_forward

        a, b = rope_forward(q2.transpose(1, 2), k2.transpose(1, 2), cos[None], sin[None])[:2]
        return a.transpose(1, 2), b.transpose(1, 2)

    return Case(
        configs(ours, (1,), (2,), (4,)),
        lambda: plain(q, k, cos, sin),
        {"compile": compiled(plain, q, k, cos, sin), "liger": liger},
    )


@tile.entry
def adamw(
    p: Out,
    m: Out,
    v: Out,
    g: Tensor,
    lr: float,
    b1: float,
    b2: float,
    eps: float,
    decay: float,
    step: int,
):
    grad = g.load_like(p).astype(f32)
    mean, square = b1 * m.load() + (1 - b1) * grad, b2 * v.load() + (1 - b2) * grad * grad
    update = (mean / (1 - b1**step)) / (tile.sqrt(square / (1 - b2**step)) + eps)
    p.store(p.load() * (1 - lr * decay) - lr * update)
    m.store(mean)
    v.store(square)


@tile.entry
def adamw_host_bias(
    p: Out,
    m: Out,
    v: Out,
    g: Tensor,
    lr: float,
    b1: float,
    b2: float,
    eps: float,
    decay: float,
    c1: float,
    c2: float,
):
    grad = g.load_like(p).astype(f32)
    mean, square = b1 * m.load() + (1 - b1) * grad, b2 * v.load() + (1 - b2) * grad * grad
    p.store(p.load() * (1 - lr * decay) - lr * c1 * mean / (tile.sqrt(square * c2) + eps))
    m.store(mean)
    v.store(square)


def case_adamw(small, device, on_host=False):
    n = 3001 if small else 4096 * 6144
    p, m, v, g = (randn(device, n, dtype=torch.float32, scale=0.02) for _ in range(4))
    v = v.square()
    lr, b1, b2, eps, decay, step = 1e-2, 0.9, 0.95, 1e-8, 0.1, 10
    count = torch.tensor(float(step), device=device)

    def state():
        return p.clone(), m.clone(), v.clone()

    def ours(s, size):
        if on_host:
            return adamw_host_bias(
                *(part(a, (size,)) for a in s),
                g,
                lr,
                b1,
                b2,
                eps,
                decay,
                1 / (1 - b1**step),
                1 / (1 - b2**step),
            )
        return adamw(*(part(a, (size,)) for a in s), g, lr, b1, b2, eps, decay, step)

    def plain(p, m, v, g):
        m.copy_(b1 * m + (1 - b1) * g)
        v.copy_(b2 * v + (1 - b2) * g * g)
        p.copy_(
            p * (1 - lr * decay) - lr * (m / (1 - b1**step)) / ((v / (1 - b2**step)).sqrt() + eps)
        )
        return p, m, v

    def fused(s=state()):
        torch._fused_adamw_(
            [s[0]],
            [g],
            [s[1]],
            [s[2]],
            [],
            [count],
            lr=lr,
            beta1=b1,
            beta2=b2,
            weight_decay=decay,
            eps=eps,
            amsgrad=False,
            maximize=False,
        )
        return s

    peers = {"eager": fused, "compile": compiled(plain, *state(), g)}
    return Case(
        configs(ours, (state(), 1024), (state(), 4096)), lambda: plain(*state(), g), peers, 1e-4
    )
