"""Kernels that a model wrote from NumPy's habits, without the manual. Do not reword one to pass."""

import numpy as np
import pytest

import tiledsl as tile

CASES = []
LEVELS = np.array([-1.0, -0.5, -0.2, 0.0, 0.15, 0.4, 0.7, 1.0], np.float32)


def case(function):
    """It gives what its kernel found, and NumPy's result."""
    CASES.append(function)
    return function


def normal(rng, *shape):
    return rng.standard_normal(shape).astype(np.float32)


def empty(*shape, dtype=np.float32):
    return np.full(shape, -99, dtype)


@case
def conv2d(rng):
    @tile.entry
    def kernel(out: tile.Out, x: tile.Tensor, w: tile.Tensor):
        (i, j), (H, W) = out.origin, out.shape
        acc = np.zeros((H, W), dtype=np.float32)
        for di, dj in np.ndindex(3, 3):
            acc += w[di, dj] * x[i + di - 1 : i + di - 1 + H, j + dj - 1 : j + dj - 1 + W].load(
                pad=0
            )
        out.store(acc)

    x, w = normal(rng, 40, 50), normal(rng, 3, 3)
    p = np.pad(x, 1)
    want = sum(w[a, b] * p[a : a + 40, b : b + 50] for a in range(3) for b in range(3))
    return kernel(tile.partition(empty(40, 50), (16, 32)), x, w), want


@case
def avg_pool_strided(rng):
    @tile.entry
    def kernel(out: tile.Out, x: tile.Tensor):
        index = (tile.block_id(0), tile.block_id(1))
        corners = []
        for a in range(2):
            for b in range(2):
                corners.append(x[a::2, b::2].partition(out.shape).load(index))
        out.store(np.mean(np.stack(corners), axis=0))

    x = normal(rng, 40, 72)
    return kernel(tile.partition(empty(20, 36), (8, 16)), x), x.reshape(20, 2, 36, 2).mean((1, 3))


@case
def kmeans_assign(rng):
    @tile.entry
    def kernel(labels: tile.Out, points: tile.Tensor, centres: tile.Tensor):
        K, D = tile.static(centres.shape[0]), tile.static(centres.shape[1])
        p = points.partition((labels.shape[0], D)).load((tile.block_id(0), 0))
        c = centres[:K, :D].load()
        labels.store(np.linalg.norm(p[:, None, :] - c[None], axis=-1).argmin(axis=1))

    p, c = normal(rng, 100, 3), normal(rng, 5, 3)
    want = np.linalg.norm(p[:, None] - c[None], axis=-1).argmin(1)
    return kernel(tile.partition(empty(100, dtype=np.int32), (32,)), p, c), want


@case
def fft16(rng):
    def fft(re, im):
        n = re.shape[-1]
        if n == 1:
            return re, im
        er, ei = fft(re[:, ::2], im[:, ::2])
        odd_r, odd_i = fft(re[:, 1::2], im[:, 1::2])
        angle = -2 * np.pi * np.arange(n // 2) / n
        c, s = np.cos(angle), np.sin(angle)
        tr, ti = c * odd_r - s * odd_i, c * odd_i + s * odd_r
        return np.concatenate([er + tr, er - tr], axis=1), np.concatenate(
            [ei + ti, ei - ti], axis=1
        )

    @tile.entry
    def kernel(re: tile.Out, im: tile.Out, x: tile.Tensor):
        t = x.partition(re.shape).load((tile.block_id(0), 0))
        a, b = fft(t, np.zeros_like(t))
        re.store(a)
        im.store(b)

    x = normal(rng, 20, 16)
    want = np.fft.fft(x)
    return kernel(
        tile.partition(empty(20, 16), (8, 16)), tile.partition(empty(20, 16), (8, 16)), x
    ), (want.real, want.imag)


@case
def sample_inverse_cdf(rng):
    @tile.entry
    def kernel(token: tile.Out, logits: tile.Tensor, uniform: tile.Tensor, temperature: float):
        (B,) = token.shape
        z = (
            logits.partition((B, tile.static(logits.shape[1]))).load((tile.block_id(0), 0))
            / temperature
        )
        p = np.exp(z - z.max(axis=1, keepdims=True))
        p /= p.sum(axis=1, keepdims=True)
        u = uniform.partition((B,)).load((tile.block_id(0),))
        token.store(np.count_nonzero(np.cumsum(p, axis=1) < u[:, None], axis=1))

    z, u = normal(rng, 10, 50), rng.random(10).astype(np.float32)
    p = np.exp(z / 0.7)
    p /= p.sum(1, keepdims=True)
    return kernel(tile.partition(empty(10, dtype=np.int32), (4,)), z, u, 0.7), (
        p.cumsum(1) < u[:, None]
    ).sum(1)


@case
def quantise_codebook(rng):
    @tile.entry
    def kernel(out: tile.Out, x: tile.Tensor):
        t = x.partition(out.shape).load((tile.block_id(0),))
        edges = (LEVELS[1:] + LEVELS[:-1]) / 2
        out.store(LEVELS[np.digitize(t, edges)])

    x = normal(rng, 100)
    return kernel(tile.partition(empty(100), (64,)), x), LEVELS[
        np.abs(x[:, None] - LEVELS).argmin(1)
    ]


@case
def adam(rng):
    @tile.entry
    def kernel(
        p: tile.Mut,
        m: tile.Mut,
        v: tile.Mut,
        g: tile.Tensor,
        lr: float,
        step: int,
        betas: tuple[float, float],
    ):
        b1, b2 = betas
        i = tile.block_id(0) * 128
        s = slice(i, i + 128)
        grad = g[s].load()
        m1 = b1 * m[s].load() + (1 - b1) * grad
        v1 = b2 * v[s].load() + (1 - b2) * np.square(grad)
        m[s] = m1
        v[s] = v1
        p[s] -= lr * (m1 / (1 - b1**step)) / (np.sqrt(v1 / (1 - b2**step)) + 1e-8)

    p, m, v, g = normal(rng, 300), normal(rng, 300), normal(rng, 300) ** 2, normal(rng, 300)
    m1, v1 = 0.9 * m + 0.1 * g, 0.99 * v + 0.01 * g * g
    want = p - 0.01 * (m1 / (1 - 0.9**3)) / (np.sqrt(v1 / (1 - 0.99**3)) + 1e-8)
    kernel[3](p, m, v, g, 0.01, 3, (0.9, 0.99))
    return (p, m, v), (want, m1, v1)


@case
def mandelbrot(rng):
    @tile.entry
    def kernel(out: tile.Out, step: float):
        (i, j), (H, W) = out.origin, out.shape
        cr, ci = np.meshgrid(-2 + step * (j + np.arange(W)), -1 + step * (i + np.arange(H)))
        zr = zi = np.zeros((H, W), np.float32)
        count = np.zeros((H, W), int)
        for _ in range(8):
            alive = zr**2 + zi**2 <= 4
            if not alive.any():
                break
            zr, zi = np.where(alive, zr**2 - zi**2 + cr, zr), np.where(alive, 2 * zr * zi + ci, zi)
            count += alive
        out.store(count)

    cr, ci = np.meshgrid(-2 + 0.125 * np.arange(24), -1 + 0.125 * np.arange(17))
    c, z, count = cr + 1j * ci, np.zeros((17, 24), complex), np.zeros((17, 24), int)
    for _ in range(8):
        alive = z.real**2 + z.imag**2 <= 4
        z = np.where(alive, z * z + c, z)
        count += alive
    return kernel(tile.partition(empty(17, 24, dtype=np.int32), (8, 16)), 0.125), count


@case
def cross_entropy(rng):
    @tile.entry
    def kernel(loss: tile.Out, logits: tile.Tensor, labels: tile.Tensor):
        (B,) = loss.shape
        z = logits.partition((B, 64)).load((tile.block_id(0), 0))
        y = labels.partition((B,)).load((tile.block_id(0),))
        loss.store(np.logaddexp.reduce(z, axis=1) - z[np.arange(B), y])

    z, y = normal(rng, 10, 50), rng.integers(0, 50, 10)
    return kernel(tile.partition(empty(10), (4,)), z, y), np.logaddexp.reduce(z, 1) - z[
        np.arange(10), y
    ]


@case
def runge_kutta(rng):
    def lorenz(s):
        x, y, z = s.T
        return np.column_stack([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z])

    def advance(s, dt, steps):
        for _ in range(steps):
            k = [lorenz(s)]
            for c in (0.5, 0.5, 1):
                k.append(lorenz(s + c * dt * k[-1]))
            s = s + dt / 6 * sum(w * slope for w, slope in zip((1, 2, 2, 1), k))
        return s

    @tile.entry
    def kernel(out: tile.Out, start: tile.Tensor, dt: float, steps: int):
        out.store(advance(start.partition(out.shape).load((tile.block_id(0), 0)), dt, steps))

    s = normal(rng, 40, 3)
    return kernel(tile.partition(empty(40, 3), (32, 3)), s, 0.01, 5), advance(s, 0.01, 5)


@pytest.mark.parametrize("function", CASES)
def test_a_first_attempt_is_accepted_and_right(function, device):
    np.testing.assert_allclose(*function(np.random.default_rng(0)), rtol=1e-5, atol=1e-5)
