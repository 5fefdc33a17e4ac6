"""The derivative of each elementwise op. Ties and boundaries are as in PyTorch."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from ...ir.builder import Builder
from ...ir.core import Value
from ...ir.ops.sums import wide_dtype
from ..terms import Term
from .cotangents import Cotangent, Zeros, masks_of

Rule = Callable[..., Term]
"""Takes the cotangent `g`, the result `y` and the operands, and gives one operand's cotangent."""


def _same(g: Term, *_: Term) -> Term:
    return g


def _negated(g: Term, *_: Term) -> Term:
    return -g


def _sign(x: Term) -> Term:
    return x.like(1).where(x > 0, x.like(-1).where(x < 0, 0))


def _over(a: Term, b: Term) -> Term:
    """A divisor that is repeated is inverted once."""
    spread = b.value.made_by("broadcast")
    divisor = b.like(spread.operands[0]) if spread else b
    if divisor.value.shape == a.value.shape:
        return a / b
    return a * a.build.broadcast((1 / divisor).value, b.value.shape)


def _quotient(y: Term, a: Term, b: Term) -> Term:
    return _over(a, b) if y.value.made_by("div") else y


def _shared(g: Term, y: Term, a: Term, b: Term) -> Term:
    return (g * 0.5).where(a.equals(b), g)


RULES: dict[str, Sequence[Rule]] = {
    "add": [_same, _same],
    "sub": [_same, _negated],
    "neg": [_negated],
    "mul": [lambda g, y, a, b: g * b, lambda g, y, a, b: g * a],
    "div": [lambda g, y, a, b: _over(g, b), lambda g, y, a, b: -(_over(g, b) * _quotient(y, a, b))],
    "fma": [lambda g, y, a, b, c: g * b, lambda g, y, a, b, c: g * a, _same],
    "fmod": [_same, lambda g, y, a, b: g * ((y - a) / b).apply("round")],
    "abs": [lambda g, y, x: g * _sign(x)],
    "copysign": [lambda g, y, a, b: g * (_sign(a) * _sign(y))],
    "minimum": [_shared] * 2,
    "maximum": [_shared] * 2,
    "sqrt": [lambda g, y, x: g / (y * 2)],
    "rcp": [lambda g, y, x: -(g * y * y)],
    "rsqrt": [lambda g, y, x: g * y * -0.5 * y * y],
    "exp": [lambda g, y, x: g * y],
    "exp2": [lambda g, y, x: g * y * math.log(2)],
    "expm1": [lambda g, y, x: g * (y + 1)],
    "log": [lambda g, y, x: g / x],
    "log2": [lambda g, y, x: g / (x * math.log(2))],
    "log1p": [lambda g, y, x: g / (x + 1)],
    "pow": [
        lambda g, y, a, b: g * (b * a.apply("pow", b - 1)).where(~b.equals(0), 0),
        lambda g, y, a, b: g * (y * a.apply("log")).where(~(a.equals(0) & (b >= 0)), 0),
    ],
    "sin": [lambda g, y, x: g * x.apply("cos")],
    "cos": [lambda g, y, x: -(g * x.apply("sin"))],
    "tan": [lambda g, y, x: g * (y * y + 1)],
    "atan2": [
        lambda g, y, a, b: g * (b / (a * a + b * b)).where(~(a.equals(0) & b.equals(0)), 0),
        lambda g, y, a, b: g * (-a / (a * a + b * b)).where(~(a.equals(0) & b.equals(0)), 0),
    ],
    "sinh": [lambda g, y, x: g * x.apply("cosh")],
    "cosh": [lambda g, y, x: g * x.apply("sinh")],
    "tanh": [lambda g, y, x: g * (1 - y * y)],
    "erf": [lambda g, y, x: g * (-(x * x)).apply("exp") * (2 / math.sqrt(math.pi))],
}
BY_RESULT = "div", "sqrt", "rcp", "rsqrt", "exp", "exp2", "tanh"
"""The ops whose rules need their result, and not their first operand."""
_LINEAR = "add", "sub", "neg", "minimum", "maximum"


def _is_surely_finite(build: Builder, value: Value) -> bool:
    """Made of literals and the launch's own numbers, which no mask is meant to hide."""
    if op := value.made_by("cast", "mul", "div", "neg"):
        return all(_is_surely_finite(build, each) for each in op.operands)
    return value.is_scalar and value.op is None and not build.depth(value)


def operand_cotangent(
    kind: str, place: int, g: Cotangent, result: Value, operands: Sequence[Value]
) -> Cotangent:
    """It has the shape of the result."""
    build = g.build
    y, *xs = (Term(build, each).astype(wide_dtype(result.dtype)) for each in (result, *operands))
    found = RULES[kind][place](Term(build, g.tile), y, *xs)
    if kind in ("minimum", "maximum"):
        own, other = xs[place], xs[1 - place]
        loses = own < other if kind == "maximum" else other < own
        return g.moved(found.value).masked(masks_of(build, loses.value, wanted=False))
    is_scaling = kind in ("mul", "fma") and place < 2
    is_safe = is_scaling and _is_surely_finite(build, operands[1 - place])
    if kind in _LINEAR or found.value is g.tile or is_safe:
        return g.moved(found.value)
    if g.zeros is Zeros.MASKS or (g.zeros is Zeros.WEIGHTS and (is_scaling or kind == "div")):
        found = found.where(~Term(build, g.tile).equals(0), 0)
    zeros = max(g.zeros, Zeros.WEIGHTS) if kind in ("exp", "exp2") else g.zeros
    return replace(g.holding(found.value), zeros=zeros)
