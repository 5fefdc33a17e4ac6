"""Operations that treat each position alone, or each pair of positions."""

from typing import Any

import torch
from torch import Tensor

import tiledsl as tile

from .. import transformer as kernels
from .._host import elementwise as host
from .._host import gradients, selection, transformer
from .._host.arrays import Array, dense_like, is_array
from .._host.launch import over_positions
from .._host.promotion import Rule, as_python, common_dtype, countable, fractional, promoted
from .._private import backward_of, planned
from ..elementwise import fmod as fmod_kernel
from ._numbers import Operand, as_tensors
from ._operators import Function, as_torch, check_constant, define, like, like_second


def _broadcast(rule: Rule = promoted) -> Function:
    """Allocates the result of operands that broadcast. `rule` gives its dtype from their own."""

    def allocate(*arguments: Any) -> Tensor:
        tensors = [each for each in arguments if isinstance(each, Tensor)]
        dtype = rule(common_dtype(dict(zip("ab", tensors[-2:]))))  # A condition comes first.
        shape = torch.broadcast_shapes(*(each.shape for each in tensors))
        return tensors[0].new_empty(shape, dtype=as_torch(dtype))

    return allocate


def _two_like(dy: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return like(dy), like(dy)


def _derived(kernel: tile.Kernel, *wrt: int) -> Function:
    """A host function for the gradients by those inputs, which are like `dy`."""

    @planned
    def run(dy: Array, *arguments: Any) -> Any:
        outs = tuple(dense_like(dy) for _ in wrt)
        tensors = list(filter(is_array, arguments))
        over_positions(backward_of(kernel, *wrt), outs, [dy, *tensors], *arguments[len(tensors) :])
        return outs if len(outs) > 1 else outs[0]

    return lambda dy, *arguments: run(dy, *(_spread(each, dy) for each in arguments))


def _spread(argument: Any, dy: Tensor) -> Any:
    """A derived gradient has the shape and dtype of its input."""
    if not isinstance(argument, Tensor) or (argument.dtype, argument.shape) == (dy.dtype, dy.shape):
        return argument
    return argument.to(dy.dtype).expand_as(dy)


def _binary(name: str, gradient: Function | None = None, rule: Rule = promoted) -> Function:
    """With no `gradient`, it is the library's `NAME_backward(dy, a, b)`."""
    gradient = gradient or _from_operands(f"{name}_backward")
    return define(
        f"{name}(Tensor a, Tensor b) -> Tensor", getattr(host, name), _broadcast(rule), gradient
    )


def _from_operands(name: str) -> Function:
    backward = define(
        f"{name}(Tensor dy, Tensor a, Tensor b) -> (Tensor, Tensor)",
        getattr(gradients, name),
        lambda dy, a, b: (like(a), like(b)),
    )
    return lambda dy, a, b: backward(dy, _as_float(a, dy), _as_float(b, dy))


def _as_float(x: Tensor, dy: Tensor) -> Tensor:
    return x if x.is_floating_point() else x.to(dy)


_add = _binary("add", lambda dy: (dy, dy))
_sum2 = _binary("sum2", lambda dy: (dy, dy))
_sub = _binary("sub", lambda dy, needed: (dy, scale(dy, -1.0) if needed[1] else None))
_mean2 = _binary("mean2", lambda dy: (scale(dy, 0.5),) * 2, fractional)
_mul, _minimum, _maximum = map(_binary, ["mul", "minimum", "maximum"])
_div, _pow = _binary("div", rule=fractional), _binary("pow", rule=countable)

_fmod_backward = define(
    "fmod_backward(Tensor dy, Tensor a, Tensor b) -> Tensor",
    _derived(fmod_kernel, 1),
    like,
)
_fmod = _binary("fmod", lambda dy, a, b: (dy, _fmod_backward(dy, a, b)), countable)

_where_backward = define(
    "where_backward(Tensor dy, Tensor condition) -> (Tensor, Tensor)",
    gradients.where_backward,
    _two_like,
)
_where = define(
    "where(Tensor condition, Tensor a, Tensor b) -> Tensor",
    host.where,
    _broadcast(),
    lambda dy, condition: (None, *_where_backward(dy, condition)),
)

_clip_backward = define(
    "clip_backward(Tensor dy, Tensor x, float? low, float? high) -> Tensor",
    gradients.clip_backward,
    like_second,
)
_clip = define(
    "clip(Tensor x, float? low, float? high) -> Tensor",
    host.clip,
    like,
    lambda dy, x, low, high: _clip_backward(dy, x, low, high),
)

_scale = define(
    "scale(Tensor x, float factor) -> Tensor",
    transformer.scale,
    _broadcast(fractional),
    lambda dy, factor: scale(dy, factor),
)

_silu_backward = define(
    "silu_backward(Tensor dy, Tensor x) -> Tensor", _derived(kernels.silu, 0), like
)
_silu = define(
    "silu(Tensor x) -> Tensor",
    transformer.silu,
    _broadcast(fractional),
    lambda dy, x: _silu_backward(dy, x),
)

_gelu_backward = define(
    "gelu_backward(Tensor dy, Tensor x, bool erf) -> Tensor",
    _derived(kernels.gelu, 0),
    like,
)
_gelu = define(
    "gelu(Tensor x, bool erf) -> Tensor",
    transformer.gelu,
    _broadcast(fractional),
    lambda dy, x, erf: _gelu_backward(dy, x, erf),
)

_swiglu_backward = define(
    "swiglu_backward(Tensor dy, Tensor gate, Tensor up) -> (Tensor, Tensor)",
    _derived(kernels.fused_swiglu, 0, 1),
    _two_like,
)
_swiglu = define(
    "swiglu(Tensor gate, Tensor up) -> Tensor",
    transformer.swiglu,
    _broadcast(fractional),
    lambda dy, gate, up: _swiglu_backward(dy, gate, up),
)

_rope_backward = define(
    "rope_backward(Tensor dy, SymInt start, float theta, bool interleaved) -> Tensor",
    transformer.rope_backward,
    like,
)
_rope = define(
    "rope(Tensor x, SymInt start, float theta, bool interleaved) -> Tensor",
    transformer.rope,
    like,
    lambda dy, start, theta, interleaved: _rope_backward(dy, start, theta, interleaved),
)

_rope_qk: Function = define(
    "rope_qk(Tensor q, Tensor k, Tensor cos, Tensor sin, bool interleaved, bool inverse)"
    " -> (Tensor y, Tensor z)",
    lambda *arguments: transformer.rope_qk(*arguments[:-1], inverse=arguments[-1]),
    lambda q, k, *_: (like(q), like(k)),
    lambda dy, dz, cos, sin, interleaved, inverse: _rope_qk(
        dy, dz, cos, sin, interleaved, not inverse
    ),
)

_dropout = define(
    "dropout(Tensor x, float p, SymInt seed) -> Tensor",
    selection.dropout,
    like,
    lambda dy, p, seed: dropout(dy, p, seed),
)


def add(a: Operand, b: Operand) -> Tensor:
    """`a + b`."""
    return _add(*as_tensors(a, b))


def sub(a: Operand, b: Operand) -> Tensor:
    """`a - b`."""
    return _sub(*as_tensors(a, b))


def mul(a: Operand, b: Operand) -> Tensor:
    """`a * b`."""
    return _mul(*as_tensors(a, b))


def div(a: Operand, b: Operand) -> Tensor:
    """`a / b`."""
    return _div(*as_tensors(a, b, is_fractional=True))


def pow(a: Operand, b: Operand) -> Tensor:
    """`a ** b`."""
    return _pow(*as_tensors(a, b))


def fmod(a: Operand, b: Operand) -> Tensor:
    """The remainder of `a / b`, with the sign of `a`."""
    return _fmod(*as_tensors(a, b))


def minimum(a: Operand, b: Operand) -> Tensor:
    """The lesser of `a` and `b`. A tie splits the gradient."""
    return _minimum(*as_tensors(a, b))


def maximum(a: Operand, b: Operand) -> Tensor:
    """The greater of `a` and `b`. A tie splits the gradient."""
    return _maximum(*as_tensors(a, b))


def sum2(a: Operand, b: Operand) -> Tensor:
    """`a + b`."""
    return _sum2(*as_tensors(a, b))


def mean2(a: Operand, b: Operand) -> Tensor:
    """`(a + b) / 2`."""
    return _mean2(*as_tensors(a, b, is_fractional=True))


def where(condition: Tensor, a: Operand, b: Operand) -> Tensor:
    """`a` where `condition` is true or not zero, and `b` elsewhere."""
    return _where(condition, *as_tensors(a, b, condition))


def clip(x: Tensor, low: float | None = None, high: float | None = None) -> Tensor:
    """`x` raised to `low` and then lowered to `high`."""
    if not isinstance(x, Tensor) or x.is_floating_point():
        return _clip(x, low, high)
    low, high = as_python(low), as_python(high)
    if isinstance(low, float) or isinstance(high, float):
        return _clip(x.double(), low, high)
    if x.dtype is not torch.bool:  # A bound that can never apply need not fit.
        low = None if isinstance(low, int) and low < torch.iinfo(x.dtype).min else low
        high = None if isinstance(high, int) and high > torch.iinfo(x.dtype).max else high
    raised = maximum(x, x if low is None else low)  # The operator's bounds are floats.
    return raised if high is None else minimum(raised, high)


def scale(x: Tensor, factor: float) -> Tensor:
    """`x` times a number."""
    return _scale(x, factor)


def silu(x: Tensor) -> Tensor:
    """`x / (1 + exp(-x))`."""
    return _silu(x)


def gelu(x: Tensor, erf: bool = False) -> Tensor:
    """GELU in its tanh form, or with `erf` in its exact form, which is PyTorch's default."""
    return _gelu(x, erf)


def swiglu(gate: Operand, up: Operand) -> Tensor:
    """`silu(gate) * up`."""
    return _swiglu(*as_tensors(gate, up, is_fractional=True))


def rope(x: Tensor, start: int = 0, theta: float = 10000.0, interleaved: bool = False) -> Tensor:
    """The rotary embedding of `x`, of shape (..., sequence, depth), from position `start`."""
    return _rope(x, start, theta, interleaved)


def rope_qk(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False
) -> tuple[Tensor, Tensor]:
    """Turns `q` and `k`, of shape (batch, length, heads, depth), by tables of (length, pairs)."""
    check_constant(cos=cos, sin=sin)
    q, k = _rope_qk(q, k, cos, sin, interleaved, False)
    return q, k


def dropout(x: Tensor, p: float, seed: int) -> Tensor:
    """`x / (1 - p)`, or 0 with probability `p`. One seed always drops the same elements."""
    return _dropout(x, p, seed)
