"""Keeps tracing finite. Statements have one limit, and the work of expressions has another."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sized
from typing import Any

from ..errors import CompileError
from .context import trace
from .lists import nested_in

MAX_STATEMENTS = 100_000
MAX_STEPS = 100_000
MAX_UNROLLED_TRIPS = 4096
MAX_CALL_DEPTH = 32
MAX_LOOP_DEPTH = 8
"""A loop's body is traced two or three times, and so an inner loop's many more."""
MAX_ITEMS = 1 << 24
MAX_BITS = 1 << 20
_SAMPLE = 10_000
"""The statements and steps that a forecast has to rest on."""
CONSTANT_STEP = 1 / 8
_ITEMS_A_STEP, _BITS_A_STEP = 1000, 128
_ITEMS_A_TUPLE = 200
"""Nested tuples are gone through here, and not by Python's own loops."""


def count_statement() -> None:
    state = trace()
    state.statements += 1
    if state.statements > MAX_STATEMENTS:
        raise CompileError(
            f"unrolled and inlined, the kernel is past the limit of {MAX_STATEMENTS}"
            " statements; use `for` over range(...)"
        )


def spend(steps: float) -> None:
    state = trace()
    state.steps += steps
    if state.steps > MAX_STEPS:
        raise CompileError(
            f"unrolled and inlined, the kernel's expressions are past the limit of {MAX_STEPS}"
            " steps; use `for` over range(...), or work constants out on the host"
        )


def count_step() -> None:
    """A comprehension's trip or a lambda's call. It is cheap if no IR was built since the last."""
    state = trace()
    spend(CONSTANT_STEP if state.values_built == state.builder.size else 1)
    state.values_built = state.builder.size


def expect_unrollable(trips: int) -> None:
    if trips > MAX_UNROLLED_TRIPS:
        raise CompileError(
            f"unrolling {trips} trips is past the limit of {MAX_UNROLLED_TRIPS};"
            " use a `for` statement over range(...)"
        )


class Forecast:
    """Refuses a loop whose first trips show that it will go far past the limits.

    Later trips are taken to cost what the first did only while nothing suggests otherwise: no trip
    has been cheaper than the one before it, and no constant condition has left code out.
    """

    def __init__(self) -> None:
        self.start = self.last = self._work()
        self.skips = trace().usage.skips
        self.trips, self.cost, self.is_steady = 0, 0.0, True

    @staticmethod
    def _work() -> float:
        return trace().statements + trace().steps

    def after_trip(self, remaining: int, uncertain: int = 0) -> None:
        """`uncertain` more trips may be filtered out."""
        now, self.trips = self._work(), self.trips + 1
        cost, self.last = now - self.last, now
        is_cheaper, self.cost = cost < self.cost, cost
        # The first trip may build what the others reuse, and then a third has to decide.
        is_decided = self.trips > 1 + is_cheaper
        self.is_steady &= trace().usage.skips == self.skips and not (is_cheaper and is_decided)
        expected = now + remaining * (cost if self.is_steady else CONSTANT_STEP)
        expected += uncertain * CONSTANT_STEP
        if is_decided and now - self.start >= _SAMPLE and expected > 4 * MAX_STATEMENTS:
            raise CompileError(
                f"this unrolls to about {expected:.0f} statements, past the limit of"
                f" {MAX_STATEMENTS}; use `for` over range(...)"
            )


def spend_on_items(count: int) -> None:
    """For a constant that Python itself goes through, or is about to make."""
    if count > MAX_ITEMS:
        raise CompileError(
            f"this constant is past the limit of {MAX_ITEMS} items;"
            " work it out on the host, or loop with `for` over range(...)"
        )
    spend(count // _ITEMS_A_STEP)


def _spend_on_bits(bits: int) -> None:
    if bits > MAX_BITS:
        raise CompileError(f"this constant integer is past the limit of {MAX_BITS} bits")
    spend(bits // _BITS_A_STEP)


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
