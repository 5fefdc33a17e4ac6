"""Keeps a thread's part of an index tile as a few registers, plus a literal for each element.

LLVM would lift every element of a mask's positions out of a loop, and they would be spilled.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from .writer import Register, Writer, literal

_SMALL = 1 << 30
_NEAR = 1 << 20


class _Sum(NamedTuple):
    base: Register
    offset: int
    reach: int
    """Neither the base nor the sum is larger than this, unless it is `_SMALL` or more."""


class Offsets:
    def __init__(self, writer: Writer) -> None:
        self.writer = writer
        self.sums: dict[Register, _Sum] = {}
        self.widened: dict[Register, Register] = {}
        """For an i64 that is a cast i32: that i32."""

    def split(self, index: Register) -> tuple[Register, int]:
        """A register and a small literal that add up to `index`, if that is not negative."""
        index = self.widened.get(index, index)
        total = self.sums.get(index)
        # An i32 sum that wrapped upwards is negative. One that wrapped downwards need not be.
        is_exact = total and (total.offset >= 0 or index.type == "i64")
        return (
            (total.base, total.offset)
            if total and is_exact and abs(total.offset) < _NEAR
            else (index, 0)
        )

    def counting(self, base: Register, offsets: list[int], reach: int) -> list[Register]:
        return [self._made(_Sum(base, offset, reach)) for offset in offsets]

    def _made(self, total: _Sum) -> Register:
        register = self.writer.binary("add", total.base, total.offset)
        if abs(total.offset) < _SMALL:
            self.sums[register] = total
        return register

    def compute(self, kind: str, rows: list[tuple[Register, ...]]) -> list[Register] | None:
        """A signed op on each row of operands, or None if this way gains nothing."""
        if kind not in ("add", "sub", "lt", "le") or self.sums.keys().isdisjoint(rows[0]):
            return None
        writer, type = self.writer, rows[0][0].type
        binary, call = functools.cache(writer.binary), functools.cache(writer.call)

        def parts(register: Register) -> _Sum:
            return self.sums.get(register) or _Sum(register, 0, _SMALL)

        def result(left: Register, right: Register) -> Register:
            a, b = parts(left), parts(right)
            if kind in ("add", "sub"):
                offset = a.offset + (b.offset if kind == "add" else -b.offset)
                return self._made(_Sum(binary(kind, a.base, b.base), offset, a.reach + b.reach))
            if a.reach < _SMALL:
                b = b if b.reach < _SMALL else _Sum(right, 0, _SMALL)
            elif b.reach < _SMALL:
                a = _Sum(left, 0, _SMALL)
            else:
                return writer.binary(f"icmp s{kind}", left, right)
            # The literal is far from the type's limits, so saturating keeps the answer.
            remaining = call(type, f"llvm.ssub.sat.{type}", b.base, a.base)
            return writer.binary(f"icmp s{kind}", literal(a.offset - b.offset, type), remaining)

        results = {row: result(*row) for row in dict.fromkeys(rows)}
        return [results[row] for row in rows]
