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
    sizes = [Index(writer, writer.convert("bitcast", each, "i32")) * 2 for each in dividends]
    # Zero is safe too, and wraps round to the top.
    lesser = functools.partial(writer.call, "i32", "llvm.umin.i32")
    least = functools.reduce(lesser, ((size - 1).register for size in sizes))
    # A sum bounds the greatest, and floats add at twice the rate at which they compare.
    magnitudes = (writer.call("float", "llvm.fabs.f32", each) for each in dividends)
    total = functools.reduce(functools.partial(writer.binary, "fadd"), magnitudes)
    tests = [
        writer.binary("icmp uge", least, _magnitude(1 / _DIVIDEND_LIMIT)),
        writer.binary("fcmp ole", total, constant(Constant(_DIVIDEND_LIMIT, f32))),
    ]
    for divisor in divisors:  # A negative one would lose the sign of a zero.
        for relation, limit in ("oge", 1 / _DIVISOR_LIMIT), ("ole", _DIVISOR_LIMIT):
            tests.append(writer.binary(f"fcmp {relation}", divisor, constant(Constant(limit, f32))))
    return writer.both(*tests)


def divide(writer: Writer, rows: list[tuple[Register, ...]]) -> Registers:
    distinct = list(dict.fromkeys(rows))
    dividends, divisors = (list(dict.fromkeys(column)) for column in zip(*distinct))
    fma = functools.partial(writer.call, "float", "llvm.fma.f32")
    is_safe, one = _is_safe(writer, dividends, divisors), constant(Constant(1, f32))

    # Each value is updated in place, one way or the other. With two arms that both made new
    # values, ptxas would need registers for two sets.
    values = writer.branch(
        is_safe,
        [
            lambda: [a for a, _ in distinct],
            lambda: [writer.binary("fdiv", *row) for row in distinct],
        ],
    )
    reciprocals = {divisor: writer.binary("fdiv", one, divisor) for divisor in divisors}
    quotients = {}
    for row, value in zip(distinct, values):
        divisor, reciprocal = row[1], reciprocals[row[1]]
        guess = writer.binary("fmul", value, reciprocal)
        excess = fma(guess, divisor, writer.value("float", f"fneg {value}"))
        operands = excess, writer.value("float", f"fneg {reciprocal}"), guess
        text = "fma.rn.f32 $0, #0, #1, #2;"
        (quotients[row],) = writer.asm(text, *operands, outputs=[value], when=is_safe, is_pure=True)
    return [quotients[row] for row in rows]
