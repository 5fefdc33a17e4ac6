"""Linear layers with their neighbours fused in. Weights are as `nn.Linear` stores them."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from .._device.activations import BY_NAME
from .._host import gated, products
from .._host.arguments import as_choice, check, refuse
from ._operators import Function, define, like_needed, named, needs_gradient, with_blanks
from ._products import _autocast, _stacked


def _like_linear(x: Tensor, weight: Tensor, residual: Tensor | None = None) -> Tensor:
    dtype = x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)
    return x.new_empty((*x.shape[:-1], weight.shape[0]), dtype=dtype)


def _project(x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None) -> Tensor:
    products.check_linear(x, "weight", weight)
    if bias is not None:
        check("bias", bias, shape=weight.shape[:1])
    if residual is not None:
        check("residual", residual, shape=(*x.shape[:-1], weight.shape[0]))
    out = _like_linear(x, weight, residual)
    return products.matmul(x, weight.T, bias=bias, residual=residual, out=out)


def _linear_gradient(
    dy: Tensor, x: Tensor, weight: Tensor, needed: Sequence[bool]
) -> tuple[Tensor | None, ...]:
    g, dx, dweight = dy.to(x.dtype), None, None
    if needed[0]:
        dx = _linear(g, weight.T, None, None)
    if needed[1]:
        dweight = _linear(_stacked(g).T, _stacked(x).T, None, None)
    return dx, dweight, dy, dy


_linear: Function = define(
    "linear(Tensor x, Tensor weight, Tensor? bias, Tensor? residual) -> Tensor",
    _project,
    lambda x, weight, bias, residual: _like_linear(x, weight, residual),
    _linear_gradient,
)

_LEARNED = "x", "gate", "up", "down"


def _run_gated_backward(
    dy: Tensor,
    x: Tensor,
    gate: Tensor,
    up: Tensor,
    down: Tensor | None,
    g: Tensor,
    u: Tensor,
    activation: str,
    needed: Sequence[bool],
) -> tuple[Tensor, ...]:
    wrt = named(_LEARNED, needed)
    found = gated.gated_linear_backward(dy, x, gate, up, g, u, activation, down=down, wrt=wrt)
    return with_blanks(found, needed, x)


_gated_backward = define(
    "gated_backward(Tensor dy, Tensor x, Tensor gate, Tensor up, Tensor? down, Tensor g, Tensor u,"
    " str activation, bool[] needed) -> (Tensor, Tensor, Tensor, Tensor)",
    _run_gated_backward,
    lambda dy, *arguments: like_needed(arguments[:4], arguments[-1]),
)


def _run_gated(
    x: Tensor,
    gate: Tensor,
    up: Tensor,
    down: Tensor | None,
    residual: Tensor | None,
    activation: str,
    keeps: bool = True,
) -> Tensor | tuple[Tensor, ...]:
    found = gated.gated_linear(x, gate, up, activation, return_products=keeps)
    y, *kept = found if keeps else (found,)
    if down is not None:
        products.check_linear(y, "down", down)
        y = _project(y, down, None, residual)
    return (y, *kept) if keeps else y


def _like_gated(
    x: Tensor, gate: Tensor, up: Tensor, down: Tensor | None, residual: Tensor | None, _: str
) -> tuple[Tensor, ...]:
    y = _like_linear(x, gate if down is None else down, residual)
    return y, _like_linear(x, gate), _like_linear(x, gate)


def _gated_gradient(
    dy: Tensor,
    x: Tensor,
    gate: Tensor,
    up: Tensor,
    down: Tensor | None,
    g: Tensor,
    u: Tensor,
    activation: str,
    needed: tuple[bool, ...],
) -> tuple[Tensor, ...]:
    return *_gated_backward(dy.to(x.dtype), x, gate, up, down, g, u, activation, needed[:4]), dy


_GATED = "Tensor x, Tensor gate, Tensor up, Tensor? down, Tensor? residual, str activation"
_gated = define(
    f"gated({_GATED}) -> (Tensor y, Tensor g, Tensor u)", _run_gated, _like_gated, _gated_gradient
)
_gated_inference = define(
    f"gated_inference({_GATED}) -> Tensor",
    functools.partial(_run_gated, keeps=False),
    lambda *arguments: _like_gated(*arguments)[0],
)


def _gated_layer(
    x: Tensor, gate: Tensor, up: Tensor, down: Tensor | None, residual: Tensor | None, name: str
) -> Tensor:
    as_choice("activation", name, BY_NAME)
    tensors = _autocast(x), _autocast(gate), _autocast(up), _autocast(down), residual
    if any(needs_gradient(*tensors)):
        return _gated(*tensors, name)[0]
    return _gated_inference(*tensors, name)


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, residual: Tensor | None = None
) -> Tensor:
    """`x @ weight.T + bias + residual`."""
    return _linear(_autocast(x), _autocast(weight), bias, residual)


def gated_linear(x: Tensor, gate: Tensor, up: Tensor, activation: str = "silu") -> Tensor:
    """`activation(x @ gate.T) * (x @ up.T)`."""
    return _gated_layer(x, gate, up, None, None, activation)


def gated_mlp(
    x: Tensor,
    gate: Tensor,
    up: Tensor,
    down: Tensor,
    activation: str = "silu",
    *,
    residual: Tensor | None = None,
) -> Tensor:
    """`gated_linear(x, gate, up, activation) @ down.T + residual`."""
    if down is None:
        raise refuse("down", "must be a tensor, not NoneType")
    return _gated_layer(x, gate, up, down, residual, activation)
