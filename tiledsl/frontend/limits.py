"""Keeps tracing finite. All work counts toward one limit, in units of a statement."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sized
from typing import Any, NoReturn

from ..errors import CompileError
from .context import trace
from .lists import nested_in

MAX_STATEMENTS = 100_000
MAX_UNROLLED_TRIPS = 4096
MAX_CALL_DEPTH = 32
MAX_LOOP_DEPTH = 8
"""A loop's body is traced two or three times, and so an inner loop's many more."""
MAX_ITEMS = 1 << 24
MAX_BITS = 1 << 20
_SAMPLE = 5000
"""The statements that a forecast has to rest on."""
_ITEMS_A_STATEMENT, _BITS_A_STATEMENT = 1000, 128
_ITEMS_A_TUPLE = 200
"""Nested tuples are gone through here, and not by Python's own loops."""


def spend(statements: int = 1) -> None:
    state = trace()
    state.statements += statements
    if state.statements > MAX_STATEMENTS:
        raise CompileError(
            f"unrolled and inlined, the kernel is past the limit of {MAX_STATEMENTS}"
            " statements; use `for` over range(...)"
        )


def expect_unrollable(trips: int) -> None:
    if trips > MAX_UNROLLED_TRIPS:
        raise CompileError(
            f"unrolling {trips} trips is past the limit of {MAX_UNROLLED_TRIPS};"
            " use a `for` statement over range(...)"
        )


def _refuse_forecast(statements: float) -> NoReturn:
    raise CompileError(
        f"this unrolls to about {statements:.0f} statements, past the limit of"
        f" {MAX_STATEMENTS}; use `for` over range(...)"
    )


class Forecast:
    """Refuses a loop whose first trips show that it will go far past the limit."""

    def __init__(self) -> None:
        self.start = self.last = trace().statements
        self.trips, self.cheapest = 0, MAX_STATEMENTS

    def after_trip(self, remaining: int, uncertain: int = 0) -> None:
        """`uncertain` more trips may be filtered out, and then cost one statement each."""
        now = trace().statements
        self.trips, self.cheapest = self.trips + 1, min(self.cheapest, now - self.last)
        self.last, expected = now, now + remaining * self.cheapest + uncertain
        if self.trips > 1 and now - self.start >= _SAMPLE and expected > 4 * MAX_STATEMENTS:
            _refuse_forecast(expected)


class Call:
    """Around an inlined call. Refuses a recursion whose work multiplies with each level."""

    def __init__(self, definition: object) -> None:
        self.definition, self.start = definition, trace().statements
        self.inner = 0, math.inf
        """The work of the costliest call of itself, and how that had grown from the level below."""

    def __enter__(self) -> None:
        if len(trace().calls) >= MAX_CALL_DEPTH:
            raise CompileError(
                f"calls nest more than {MAX_CALL_DEPTH} deep. Every call is inlined, so recursion"
                " must end on a constant condition"
            )
        trace().calls.append(self)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        state = trace()
        state.calls.pop()
        outer = [call for call in state.calls if call.definition is self.definition]
        if error is None and outer:
            work, (inner_work, inner_growth) = state.statements - self.start, self.inner
            growth = work / inner_work if inner_work else 1
            outer[-1].inner = max(outer[-1].inner, (work, growth))
            expected = work * min(growth, inner_growth) ** len(outer)
            # The upper levels may not branch as the lower ones do, so the margin is wide.
            if work >= _SAMPLE and expected > 100 * MAX_STATEMENTS:
                _refuse_forecast(expected)


def spend_on_items(count: int) -> None:
    """For a constant that Python itself goes through, or is about to make."""
    if count > MAX_ITEMS:
        raise CompileError(
            f"this constant is past the limit of {MAX_ITEMS} items;"
            " work it out on the host, or loop with `for` over range(...)"
        )
    spend(count // _ITEMS_A_STATEMENT)


def _spend_on_bits(bits: int) -> None:
    if bits > MAX_BITS:
        raise CompileError(f"this constant integer is past the limit of {MAX_BITS} bits")
    spend(bits // _BITS_A_STATEMENT)


def size_of(value: Any) -> int:
    """The work of going through `value`, in items. A tuple that recurs in it counts each time."""
    if isinstance(value, range):
        return value.index(value[-1]) + 1 if value else 0  # `len` overflows.
    if not isinstance(value, tuple):
        return len(value) if isinstance(value, str | bytes | dict | set | frozenset) else 0
    sizes: dict[int, int] = {}

    def size(nest: tuple[Any, ...]) -> int:
        if id(nest) not in sizes:
            sizes[id(nest)] = len(nest) + sum(
                _ITEMS_A_TUPLE + size(each) for each in nested_in(nest)
            )
        return sizes[id(nest)]

    return size(value)


def before_call(function: Callable[..., Any], args: tuple[Any, ...]) -> None:
    """Count the work of a built-in function or operator whose result can dwarf its arguments."""
    if args and all(isinstance(each, int) for each in args):
        if (bits := _BITS.get((function, len(args)))) is not None:
            _spend_on_bits(bits(*args))
    elif len(args) == 2 and function in (operator.mul, operator.imul):
        for items, times in (args, args[::-1]):
            if isinstance(items, tuple | str | bytes) and isinstance(times, int):
                spend_on_items(size_of(items) * max(times, 0))
    elif function in (operator.add, operator.iadd, operator.concat):
        sized: list[Sized] = [each for each in args if isinstance(each, tuple | str | bytes)]
        spend_on_items(sum(map(len, sized)))


def _power_bits(base: int, exponent: int) -> int:
    return max(abs(base).bit_length() - 1, 0) * max(exponent, 0)


def _product_bits(greatest: int, factors: int) -> int:
    return greatest.bit_length() * max(factors, 0) if factors <= greatest else 0


_BITS: dict[tuple[Any, int], Callable[..., int]] = {
    (operator.mul, 2): lambda a, b: a.bit_length() + b.bit_length(),
    (operator.lshift, 2): lambda a, b: a.bit_length() + max(b, 0) if a else 0,
    (operator.pow, 2): _power_bits,
    (pow, 2): _power_bits,
    (math.factorial, 1): lambda n: _product_bits(n, n),
    (math.perm, 1): lambda n: _product_bits(n, n),
    (math.perm, 2): _product_bits,
    (math.comb, 2): lambda n, k: _product_bits(n, min(k, n - k)),
}


def before_product(factors: Any) -> None:
    spend_on_items(size_of(factors))
    if isinstance(factors, tuple | range):
        _spend_on_bits(sum((abs(n) - 1).bit_length() for n in factors if isinstance(n, int)))
