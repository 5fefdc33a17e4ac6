"""What the tests of host functions share."""

import numpy as np
import pytest

import tiledsl as tile
from support import wide

NARROW = [tile.f16, tile.bf16]


def with_dtypes(names):
    """Each name in f32 and in one narrow dtype, which keeps the number of variants down."""
    return [(name, dtype) for i, name in enumerate(names) for dtype in (tile.f32, NARROW[i % 2])]


def autograd(function, dy, *inputs):
    """PyTorch's gradients of `function` in float64."""
    torch = pytest.importorskip("torch")
    leaves = [torch.tensor(wide(array), requires_grad=True) for array in inputs]
    return [
        g.numpy() for g in torch.autograd.grad(function(*leaves), leaves, torch.tensor(wide(dy)))
    ]


def scattered(array):
    """The same values in a view that no reshape can flatten."""
    room = np.zeros([extent + 1 for extent in array.shape], array.dtype)
    view = room[tuple(slice(extent) for extent in array.shape)]
    view[...] = array
    return view
