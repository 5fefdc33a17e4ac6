"""Work that comes in uneven parts: the tokens of experts, and the parameters of a model."""

import functools
import itertools
from typing import NamedTuple

import numpy as np
import torch

import tiledsl as tile

from .case import Case, named, normal


@tile.entry
def experts_kernel(y: tile.Out, x: tile.Tensor, w: tile.Tensor):
    (BM, BN), (i, j) = y.shape, y.origin
    acc = tile.zeros((BM, BN))
    for k in range(0, x.shape[1], 64):
        left, right = x[i : i + BM, k : k + 64], w[y.segment, k : k + 64, j : j + BN]
        acc = tile.mma(left.load(), right.load(), acc)
    y.store(acc)


def experts(groups, m, n, k):
    """The groups' sizes have a deviation of half their mean."""
    generator = np.random.default_rng(0)
    cuts = [0, *generator.multinomial(m, generator.dirichlet([4] * groups)).cumsum().tolist()]
    offsets = torch.tensor(cuts, dtype=torch.int32, device="cuda")
    out, x, w = normal(m, n), normal(m, k), normal(groups, n, k).mT
    parts = [x[a:b].float() @ w[g].float() for g, (a, b) in enumerate(itertools.pairwise(cuts))]
    pieces = [
        tile.partition(out, piece, offsets=offsets)
        for piece in [(128, 256), (192, 192), (256, 128)]
    ]
    contenders = {
        "tiledsl": [functools.partial(experts_kernel, y, x, w) for y in pieces],
        "PyTorch": [functools.partial(torch._grouped_mm, x, w, offsets[1:].clone())],
    }
    return Case(out, torch.cat(parts), 2 * m * n * k / 1e12, "TFLOP/s", contenders)


class Settings(NamedTuple):
    lr: float = 0.1
    beta1: float = 0.9
    beta2: float = 0.99
    eps: float = 1e-8
    weight_decay: float = 0.01


@tile.entry
def adamw_kernel(
    params: list[tile.Mut],
    grads: list[tile.Tensor],
    means: list[tile.Mut],
    squares: list[tile.Mut],
    step: float,
    s: Settings,
    size: tile.Const[int],
):
    p, g, m, v = (xs[tile.block_id(0)].partition((size,)) for xs in (params, grads, means, squares))
    for j in range(tile.block_id(1), p.count[0], tile.num_blocks(1)):
        param, grad = p.load(j), g.load(j)
        mean = s.beta1 * m.load(j) + (1 - s.beta1) * grad
        square = s.beta2 * v.load(j) + (1 - s.beta2) * grad * grad
        scale = tile.sqrt(square / (1 - s.beta2**step)) + s.eps
        p.store(j, param * (1 - s.lr * s.weight_decay) - s.lr / (1 - s.beta1**step) * mean / scale)
        m.store(j, mean)
        v.store(j, square)


def adamw(tensors, width):
    """The weights and biases of a transformer's layers. Both read the step on the device."""
    layer = [n * width for n in (1, 1, 3 * width, 3, width, 1, 1, 1, 4 * width, 4, 4 * width, 1)]
    sizes, s = layer * (tensors // len(layer)), Settings()
    first, grad = (
        normal(3, sum(sizes), dtype=torch.float32),
        normal(sum(sizes), dtype=torch.float32),
    )
    first[2].square_()
    state, step = first.clone(), torch.tensor(3.0, device="cuda")
    (params, means, squares), grads = (row.split(sizes) for row in state), grad.split(sizes)

    mean, square = first[1].lerp(grad, 1 - s.beta1), first[2].lerp(grad * grad, 1 - s.beta2)
    change = mean / (1 - s.beta1**3) / ((square / (1 - s.beta2**3)).sqrt() + s.eps)
    expected = torch.stack([first[0] * (1 - s.lr * s.weight_decay) - s.lr * change, mean, square])

    lists = params, grads, means, squares
    options = s._asdict() | {"amsgrad": False, "maximize": False}
    contenders = {
        "tiledsl": [
            functools.partial(adamw_kernel[len(sizes), blocks], *lists, step, s, size)
            for blocks, size in [(128, 1024), (512, 1024), (128, 2048)]
        ],
        "PyTorch": [
            functools.partial(torch._fused_adamw_, *lists, [], [step] * len(sizes), **options)
        ],
    }
    work = 7 * grad.nbytes / 1e9
    return Case(state, expected, work, "GB/s", contenders, reset=lambda: state.copy_(first))


MEMORY_CASES = named(adamw, "f32", (300, 1024))
PRODUCT_CASES = named(experts, "bf16", (8, 16384, 4096, 4096), (256, 65536, 2048, 2048))
