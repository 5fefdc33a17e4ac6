"""Arrays whose last axis is short."""

import numpy as np
import torch
import torch.nn.functional as F

import tiledsl as tile
from tiledsl import Const, Out, Tensor

from . import BF16, L, P, against, randn


@tile.entry
def rope_strided(out: Out, x: Tensor, cos: Tensor, sin: Tensor):  # x: (tokens, heads, depth)
    t, (BT, _, D) = out.origin[0], out.shape
    pairs = x.load_like(out).astype(tile.f32)
    even, odd = pairs[..., 0::2], pairs[..., 1::2]
    c, s = cos[t : t + BT, : D // 2].load()[:, None], sin[t : t + BT, : D // 2].load()[:, None]
    out.store(tile.stack([even * c - odd * s, even * s + odd * c], axis=-1).reshape(out.shape))


@tile.entry
def rope_flipped(out: Out, x: Tensor, cos: Tensor, sin: Tensor):
    t, (BT, BH, D) = out.origin[0], out.shape
    pairs = x.load_like(out, pad=0).reshape(BT, BH, D // 2, 2)
    c, s = (table[t : t + BT, : D // 2].load(pad=0)[:, None, :, None] for table in (cos, sin))
    out.store((pairs * c + tile.flip(pairs, -1) * s * [-1, 1]).reshape(out.shape))


def _rope(kernel, small, device):
    T, H, D = (5, 6, 64) if small else (16384, 32, 128)
    x, angles = randn(device, T, H, D, dtype=BF16), randn(device, T, D // 2)

    def f(x, cos, sin):
        even, odd, c, s = x[..., 0::2], x[..., 1::2], cos[:, None], sin[:, None]
        return torch.stack([even * c - odd * s, even * s + odd * c], -1).flatten(2).to(x.dtype)

    args = x, angles.cos(), angles.sin()
    ours = [L(kernel, P(torch.empty_like(x), t), *args) for t in [(1, 32, D), (4, 8, D)]]
    return against(f, *args, ours=ours)


def case_rope_interleaved(small, device):
    return _rope(rope_strided, small, device)


def case_rope_flipped(small, device):
    return _rope(rope_flipped, small, device)


@tile.entry
def quaternion_product(out: Out, p: Tensor, q: Tensor):
    (a, b, c, d), (e, f, g, h) = (tile.unstack(each.load_like(out), axis=1) for each in (p, q))
    parts = [
        a * e - b * f - c * g - d * h,
        a * f + b * e + c * h - d * g,
        a * g - b * h + c * e + d * f,
        a * h + b * g - c * f + d * e,
    ]
    out.store(tile.stack(parts, axis=1))


def case_quaternion_product(small, device):
    p, q = (randn(device, 700 if small else 1 << 23, 4) for _ in range(2))

    def f(p, q):
        real = p[:, :1] * q[:, :1] - (p[:, 1:] * q[:, 1:]).sum(1, keepdim=True)
        cross = torch.linalg.cross(p[:, 1:], q[:, 1:])
        return torch.cat([real, p[:, :1] * q[:, 1:] + q[:, :1] * p[:, 1:] + cross], 1)

    ours = [L(quaternion_product, P(torch.empty_like(p), (n, 4)), p, q) for n in (256, 1024)]
    return against(f, p, q, ours=ours, tolerance=1e-5)


@tile.entry
def lorentz_push(out: Out, v: Tensor, field: Tensor):  # Each is (particles, 3)
    velocity = v.load_like(out)
    turned = velocity + 0.1 * np.cross(velocity, field.load_like(out))
    out.store(turned / np.linalg.norm(turned, axis=1, keepdims=True))


def case_lorentz_push(small, device):
    v, field = (randn(device, 701 if small else 1 << 23, 3) for _ in range(2))

    def f(v, field):
        return F.normalize(v + 0.1 * torch.linalg.cross(v, field))

    ours = [L(lorentz_push, P(torch.empty_like(v), (n, 3)), v, field) for n in (512, 1024)]
    return against(f, v, field, ours=ours, tolerance=1e-5)


@tile.entry
def nearest_site(out: Out, points: Tensor, sites: Tensor, BS: Const[int] = 32):  # In the plane
    (i,), (B,) = out.origin, out.shape
    own, least = points[i : i + B, :2].load(), tile.full((B,), tile.inf)
    for s in range(0, sites.shape[0], BS):
        apart = own[:, None] - sites[s : s + BS, :2].load()[None]
        least = tile.minimum(least, (apart * apart).sum(axis=2).min(axis=1))
    out.store(tile.sqrt(least))


def case_nearest_site(small, device):
    n, m = (200, 70) if small else (1 << 17, 2048)
    points, sites = randn(device, n, 2), randn(device, m, 2)

    def f(points, sites):
        return (points[:, None] - sites).square().sum(2).amin(1).sqrt()

    ours = [L(nearest_site, P(points.new_empty(n), (b,)), points, sites) for b in (128, 256)]
    return against(f, points, sites, ours=ours, tolerance=1e-5)


@tile.entry
def to_planes(out: Out, image: Tensor):  # (H, W, 3) bytes to (3, H, W)
    (_, i, j), (_, BH, BW) = out.origin, out.shape
    pixels = image[i : i + BH, j : j + BW, :3].load().astype(tile.f32)
    out.store(((pixels / 255 - [0.485, 0.456, 0.406]) * 4).transpose(2, 0, 1))


def case_rgb_to_planes(small, device):
    H, W = (5, 80) if small else (8192, 4096)
    image = torch.randint(256, (H, W, 3), device=device, dtype=torch.uint8)
    mean = torch.tensor([0.485, 0.456, 0.406], device=device)
    out = torch.empty(3, H, W, device=device, dtype=torch.float16)

    def f(image, mean):
        return ((image / 255 - mean) * 4).half().permute(2, 0, 1).contiguous()

    ours = [L(to_planes, P(out, t), image) for t in [(3, 4, 256), (3, 1, 2048)]]
    return against(f, image, mean, ours=ours)


@tile.entry
def to_pixels(out: Out, planes: Tensor):  # (3, H, W) to (H, W, 3) bytes
    (i, j, _), (BH, BW, _) = out.origin, out.shape
    colours = [planes[c, i : i + BH, j : j + BW].load() for c in (0, 1, 2)]
    out.store((tile.stack(colours, axis=-1).clip(0, 1) * 255).astype(tile.u8))


def case_planes_to_rgb(small, device):
    H, W = (5, 80) if small else (8192, 4096)
    planes, out = randn(device, 3, H, W), torch.empty(H, W, 3, device=device, dtype=torch.uint8)

    def f(planes):
        return (planes.clip(0, 1) * 255).byte().permute(1, 2, 0).contiguous()

    ours = [L(to_pixels, P(out, t), planes) for t in [(4, 256, 3), (1, 2048, 3)]]
    return against(f, planes, ours=ours)


@tile.entry
def invert(out: Out, x: Tensor):
    t = x.load_like(out)
    a, b, c = t[:, 0], t[:, 1], t[:, 2]
    adjugate = tile.stack([np.cross(b, c), np.cross(c, a), np.cross(a, b)], axis=2)
    out.store(adjugate / (a * adjugate[:, :, 0]).sum(axis=1)[:, None, None])


def case_inverse3x3(small, device):
    x = randn(device, 300 if small else 1 << 22, 3, 3) + 9 * torch.eye(3, device=device)

    def f(x):
        (a, b, c), cross = x.unbind(1), torch.linalg.cross
        adjugate = torch.stack([cross(b, c), cross(c, a), cross(a, b)], 2)
        return adjugate / (a * adjugate[:, :, 0]).sum(1)[:, None, None]

    return against(f, x, ours=[L(invert, P(torch.empty_like(x), (n, 3, 3)), x) for n in (256, 512)])
