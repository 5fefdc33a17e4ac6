"""Correctly rounded division of many f32s by a few, as when rows are divided by their sums.

With `r` the rounded reciprocal of `d`, one correction of `q = a * r` by its remainder gives the
nearest float to `a / d` (Markstein's method), provided that nothing overflows or underflows.
A thread checks all its values at once, and otherwise divides in the ordinary way.
"""

from __future__ import annotations

import functools

import numpy as np

from ...ir.core import Constant
from ...ir.dtypes import f32
from .state import Registers, constant
from .writer import Index, Register, Writer

LEAST_SHARING = 8
_DIVISOR_LIMIT, _DIVIDEND_LIMIT = 2.0**24, 2.0**100


def shares_divisors(rows: list[tuple[Register, ...]]) -> bool:
    return len(set(rows)) >= LEAST_SHARING * len({divisor for _, divisor in rows})


def _magnitude(number: float) -> int:
    """The bits of a float, shifted up over its sign. They order as magnitudes do."""
    return int(np.float32(number).view(np.int32)) * 2


def _is_safe(writer: Writer, dividends: Registers, divisors: Registers) -> Register:
    def extreme(name: str, values: list[Index]) -> Index:
        pick = functools.partial(writer.call, "i32", f"llvm.{name}.i32")
        return Index(writer, functools.reduce(pick, (value.register for value in values)))

    sizes = [Index(writer, writer.convert("bitcast", each, "i32")) * 2 for each in dividends]
    # Zero is safe too, and wraps round to the top.
    least, greatest = extreme("umin", [size - 1 for size in sizes]), extreme("umax", sizes)
    tests = [
        least.compare("uge", _magnitude(1 / _DIVIDEND_LIMIT)),
        greatest.compare("ule", _magnitude(_DIVIDEND_LIMIT)),
    ]
    for divisor in divisors:  # A negative one would lose the sign of a zero.
        for relation, limit in ("oge", 1 / _DIVISOR_LIMIT), ("ole", _DIVISOR_LIMIT):
            tests.append(writer.binary(f"fcmp {relation}", divisor, constant(Constant(limit, f32))))
    return writer.both(*tests)


def divide(writer: Writer, rows: list[tuple[Register, ...]]) -> Registers:
    distinct = list(dict.fromkeys(rows))
    dividends, divisors = (list(dict.fromkeys(column)) for column in zip(*distinct))
    fma = functools.partial(writer.call, "float", "llvm.fma.f32")

    def by_reciprocals() -> Registers:
        one, quotients = constant(Constant(1, f32)), []
        reciprocals = {divisor: writer.binary("fdiv", one, divisor) for divisor in divisors}
        for dividend, divisor in distinct:
            guess = writer.binary("fmul", dividend, reciprocals[divisor])
            excess = fma(guess, divisor, writer.value("float", f"fneg {dividend}"))
            correction = writer.value("float", f"fneg {excess}")
            quotients.append(fma(correction, reciprocals[divisor], guess))
        return quotients

    arms = [by_reciprocals, lambda: [writer.binary("fdiv", *row) for row in distinct]]
    quotients = dict(zip(distinct, writer.branch(_is_safe(writer, dividends, divisors), arms)))
    return [quotients[row] for row in rows]
