"""Ops that work on each position alone. Any operand may be a scalar."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from ..core import Op
from ..dtypes import boolean, convert, f4e2m1, f8e8m0, f64
from .kinds import Machine, declare, expect_tiles
from .signatures import expect

FLOAT = ("float",)
INTEGER = ("signed", "unsigned")
NUMBER = FLOAT + INTEGER
BITS = (*INTEGER, "bool")
ANY = (*NUMBER, "bool")


class Row(NamedTuple):
    arity: int
    kinds: tuple[str, ...]
    function: Callable[..., Any]
    compares: bool = False


def _fma_rounded_to_odd(a: Any, b: Any, c: Any) -> Any:
    """For narrower floats held in f64: a value that rounds to them as `a * b + c` would."""
    product = a * b
    total = np.asarray(product + c)
    added = total - product
    error = (product - (total - added)) + (c - added)
    nudges = (np.abs(error) > 0) & (total.view(np.int64) & 1 == 0)
    return np.where(nudges, np.nextafter(total, np.copysign(np.inf, error)), total)


def _fma_f64(a: float, b: float, c: float) -> float:
    if not (a and b and math.isfinite(a) and math.isfinite(b)):
        return a * b + c
    if not math.isfinite(c):
        return c
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    try:
        return float(exact)
    except OverflowError:
        return math.inf if exact > 0 else -math.inf


ARITHMETIC = {
    "add": Row(2, NUMBER, np.add),
    "sub": Row(2, NUMBER, np.subtract),
    "mul": Row(2, NUMBER, np.multiply),
    "div": Row(2, FLOAT, np.divide),
    "floordiv": Row(2, INTEGER, np.floor_divide),
    "mod": Row(2, INTEGER, np.mod),
    "fmod": Row(2, NUMBER, np.fmod),
    "neg": Row(1, NUMBER, np.negative),
    "abs": Row(1, NUMBER, np.abs),
    "minimum": Row(2, ANY, np.minimum),
    "maximum": Row(2, ANY, np.maximum),
    "fma": Row(3, FLOAT, _fma_rounded_to_odd),
    "copysign": Row(2, FLOAT, np.copysign),
    "and": Row(2, BITS, np.bitwise_and),
    "or": Row(2, BITS, np.bitwise_or),
    "xor": Row(2, BITS, np.bitwise_xor),
    "not": Row(1, BITS, np.invert),
    "shl": Row(2, INTEGER, np.left_shift),
    "shr": Row(2, INTEGER, np.right_shift),
    "eq": Row(2, ANY, np.equal, compares=True),
    "ne": Row(2, ANY, np.not_equal, compares=True),
    "lt": Row(2, ANY, np.less, compares=True),
    "le": Row(2, ANY, np.less_equal, compares=True),
    "floor": Row(1, FLOAT, np.floor),
    "ceil": Row(1, FLOAT, np.ceil),
    "round": Row(1, FLOAT, np.rint),
    "sqrt": Row(1, FLOAT, np.sqrt),
    "rcp": Row(1, FLOAT, np.reciprocal),
    "rsqrt": Row(1, FLOAT, lambda x: 1 / np.sqrt(x)),
    "exp": Row(1, FLOAT, np.exp),
    "exp2": Row(1, FLOAT, np.exp2),
    "expm1": Row(1, FLOAT, np.expm1),
    "log": Row(1, FLOAT, np.log),
    "log2": Row(1, FLOAT, np.log2),
    "log1p": Row(1, FLOAT, np.log1p),
    "pow": Row(2, FLOAT, np.float_power),  # `np.power(-inf, 0.5)` may be NaN.
    "sin": Row(1, FLOAT, np.sin),
    "cos": Row(1, FLOAT, np.cos),
    "tan": Row(1, FLOAT, np.tan),
    "atan2": Row(2, FLOAT, np.arctan2),
    "sinh": Row(1, FLOAT, np.sinh),
    "cosh": Row(1, FLOAT, np.cosh),
    "tanh": Row(1, FLOAT, np.tanh),
    "erf": Row(1, FLOAT, np.vectorize(math.erf, otypes=[np.float64])),
}
ELEMENTWISE = frozenset([*ARITHMETIC, "cast", "bitcast", "select", "inline_ptx"])


def _expect_aligned(op: Op) -> None:
    expect_tiles([op.result])
    forms = {(v.shape, getattr(v.type, "layout", None)) for v in op.operands if v.shape}
    form = op.result.shape, getattr(op.result.type, "layout", None)
    expect(forms == {form} if form[0] else not forms, "needs operands shaped like its result")


def _arithmetic_rule(op: Op) -> None:
    row = ARITHMETIC[op.kind]
    _expect_aligned(op)
    dtype = op.operands[0].dtype
    expect(all(v.dtype is dtype for v in op.operands), "needs operands of one dtype")
    expect(dtype.kind in row.kinds and not dtype.is_storage, f"does not take {dtype}")
    expect(op.result.dtype is (boolean if row.compares else dtype), "has the wrong result dtype")


def _arithmetic(_: object, op: Op, *operands: Any) -> Any:
    """Arithmetic at each position, rounded once."""
    row = ARITHMETIC[op.kind]
    if not op.operands[0].dtype.is_float:
        return row.function(*operands)
    if op.kind == "fma" and op.result.dtype is f64:
        return np.vectorize(_fma_f64, otypes=[np.float64])(*operands)
    # Working in f64 and rounding once is exact for + - * / and sqrt, and the best for the rest.
    wide = row.function(*(np.asarray(operand, np.float64) for operand in operands))
    return wide if row.compares else convert(np.asarray(wide, np.float64), op.result.dtype)


for _name, _row in ARITHMETIC.items():
    _operands = ", ".join(f"{name}: tile" for name in "xyz"[: _row.arity])
    declare(_name, _operands, _arithmetic_rule)(_arithmetic)


def _cast_rule(op: Op) -> None:
    _expect_aligned(op)
    for value in (*op.operands, op.result):
        expect(value.dtype not in (f8e8m0, f4e2m1), f"does not take {value.dtype}")


@declare("cast", "x: tile", _cast_rule)
def _cast(_: object, op: Op, values: Any) -> Any:
    """Converts to the result's dtype."""
    return convert(values, op.result.dtype)


def _bitcast_rule(op: Op) -> None:
    _expect_aligned(op)
    expect(op.operands[0].dtype.bits == op.result.dtype.bits, "cannot change the width")


@declare("bitcast", "x: tile", _bitcast_rule)
def _bitcast(_: object, op: Op, values: Any) -> Any:
    """The same bits, as another dtype."""
    return np.array(values).view(op.result.dtype.numpy)


def _select_rule(op: Op) -> None:
    _expect_aligned(op)
    condition, chosen, otherwise = op.operands
    expect(condition.dtype is boolean, "needs a bool condition")
    expect(chosen.dtype is otherwise.dtype is op.result.dtype, "needs arms of its result's dtype")


@declare("select", "condition: tile, chosen: tile, otherwise: tile", _select_rule)
def _select(_: object, op: Op, condition: Any, chosen: Any, otherwise: Any) -> Any:
    """NumPy's `where`."""
    return np.where(condition, chosen, otherwise)


def _inline_ptx_rule(op: Op) -> None:
    _expect_aligned(op)
    named = [int(number) for number in re.findall(r"\$(\d{1,9})", op["text"])]
    expect(max(named, default=0) <= len(op.operands), "names an operand that it does not have")
    expect(op["text"].isascii() and "\0" not in op["text"], "takes only ASCII text")


@declare("inline_ptx", "inputs: tile*", _inline_ptx_rule, text=str)
def _inline_ptx(machine: Machine, op: Op, *operands: Any) -> Any:
    """`$0` is the result, and `$1`... are the operands. Only a PTX machine knows the meaning."""
    return machine.run_ptx(op, operands)
