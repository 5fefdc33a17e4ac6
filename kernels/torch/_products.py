"""Matrix products, which autocast affects."""

import functools
import math

import torch
from torch import Tensor

from .._host import products
from .._host.arguments import check, refuse
from ._elementwise import gelu, silu
from ._operators import Function, define, needs_gradient

_ACTIVATIONS: dict[str, Function] = {
    "relu": torch.relu,
    "gelu": gelu,
    "gelu_erf": functools.partial(gelu, erf=True),
    "silu": silu,
}


def _autocast(x: Tensor) -> Tensor:
    """Anything that is not a float tensor is left for the operator to refuse."""
    is_float = isinstance(x, Tensor) and x.dtype in (torch.float32, torch.float16, torch.bfloat16)
    if is_float and not x.is_meta and torch.is_autocast_enabled(x.device.type):
        return x.to(torch.get_autocast_dtype(x.device.type))
    return x


def _multiply(
    a: Tensor, b: Tensor, bias: Tensor | None, tf32: bool, activation: str | None = None
) -> Tensor:
    check("a", a)  # The host function takes more dtypes, whose results are not like `a`
    return products.matmul(a, b, bias=bias, activation=activation, tf32=tf32)


def _like_product(a: Tensor, b: Tensor, *_: object) -> Tensor:
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return a.new_empty((*batch, *a.shape[-2:-1], *(b.shape[-1:] if b.ndim > 1 else ())))


def _stacked(batch: Tensor) -> Tensor:
    return batch.reshape(math.prod(batch.shape[:-1]), batch.shape[-1])


def _matmul_gradient(
    dy: Tensor, a: Tensor, b: Tensor, tf32: bool, needed: tuple[bool, ...]
) -> tuple[Tensor | None, ...]:
    left, right, g = a, b, dy
    if b.ndim == 1:
        right, g = b[:, None], g[..., None]
    if a.ndim == 1:
        left, g = a[None], g[..., None, :]
    da = db = None
    if needed[0]:
        da = _matmul(g, right.mT, None, tf32)
    if needed[1]:
        if right.ndim == 2:  # One product then sums over the batch too
            left, g = _stacked(left), _stacked(g)
        db = _matmul(left.mT, g, None, tf32)
        db = db[..., 0] if b.ndim == 1 else db
    return da, db, dy


_matmul: Function = define(
    "matmul(Tensor a, Tensor b, Tensor? bias, bool tf32) -> Tensor",
    _multiply,
    _like_product,
    _matmul_gradient,
)
_activated_matmul = define(
    "activated_matmul(Tensor a, Tensor b, Tensor? bias, bool tf32, str activation) -> Tensor",
    _multiply,
    _like_product,
)


def matmul(
    a: Tensor,
    b: Tensor,
    *,
    bias: Tensor | None = None,
    activation: str | None = None,
    tf32: bool = False,
) -> Tensor:
    """`activation(a @ b + bias)`, for vectors, matrices and batches that broadcast."""
    a, b = _autocast(a), _autocast(b)
    if activation is None:
        return _matmul(a, b, bias, tf32)
    if not isinstance(activation, str) or activation not in _ACTIVATIONS:
        raise refuse("activation", f"is {activation!r}, not one of {', '.join(_ACTIVATIONS)}")
    if any(needs_gradient(a, b, bias)):
        # The activation's gradient needs its input, which the fused kernel never stores.
        return _ACTIVATIONS[activation](_matmul(a, b, bias, tf32))
    return _activated_matmul(a, b, bias, tf32, activation)
