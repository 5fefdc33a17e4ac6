"""Integers that stand for a call's sizes, and note each thing that Python asks of them.

The code that decides a launch is written for plain integers. Run on symbols, it takes the same
path, and each comparison leaves a guard. Any call that meets those guards would take that path too.
A symbol is no `int`, so nothing can read its value without leaving a guard that pins it.
"""

from __future__ import annotations

import abc
import functools
import math
import operator
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import numpy as np

from ..dtypes import DType
from .guards import ARITHMETIC, Guards, Node

P = ParamSpec("P")
T = TypeVar("T")
Terms = dict[Node, int]
_LONGEST_SHIFT = 256


class Symbolic(abc.ABC):
    """A value that may be another in a later call."""

    __slots__ = ()
    __array_ufunc__ = None  # NumPy then leaves arithmetic to this class.

    @abc.abstractmethod
    def pinned(self) -> Any:
        """The value, under a guard that it is the same."""

    def __hash__(self) -> int:
        raise TypeError("a cache must not keep a symbol")

    def __float__(self) -> float:
        return float(self.pinned())

    def __repr__(self) -> str:
        return repr(self.pinned())

    def __format__(self, spec: str) -> str:
        return format(self.pinned(), spec)


def _on_integers(plain: Callable[[Any, Any], Any]) -> Callable[..., Callable[[Symbol, Any], Any]]:
    """A method for two integers. With a float, the symbol is pinned and `plain` does the work."""

    def decorate(method: Callable[[Symbol, Any], Any]) -> Callable[[Symbol, Any], Any]:
        def checked(self: Symbol, other: Any) -> Any:
            if type(other) is int or type(other) is Symbol:
                return method(self, other)
            if isinstance(other, int | np.integer):
                return method(self, int(other))
            is_number = isinstance(other, float | np.floating)
            return plain(self.pinned(), other) if is_number else NotImplemented

        return checked

    return decorate


def _pinning(plain: Callable[[Any, Any], Any]) -> Callable[[Symbol, Any], Any]:
    return lambda self, other: plain(self.pinned(), concrete(other))


def _swapped(plain: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda a, b: plain(b, a)


class Symbol(Symbolic):
    """A sum of nodes, each times a constant, and an offset. `value` is what it is in this call."""

    __slots__ = ("guards", "offset", "terms", "value")
    __hash__ = Symbolic.__hash__

    def __init__(self, guards: Guards, terms: Terms, offset: int, value: int) -> None:
        self.guards, self.terms, self.offset, self.value = guards, terms, offset, value

    @staticmethod
    def of(guards: Guards, node: Node, value: int) -> Any:
        return Symbol(guards, {}, 0, 0)._made({node: 1}, 0, value)

    def _made(self, terms: Terms, offset: int, value: int) -> Any:
        """A plain integer, if the guards leave it no choice."""
        free = {}
        for node, factor in terms.items():
            if node.bounds[0] == node.bounds[1]:
                offset += factor * node.bounds[0]
            elif factor:
                free[node] = factor
        return Symbol(self.guards, free, offset, value) if free else offset

    def _scaled(self) -> tuple[Node, int]:
        """A node and a factor that make the terms. All multiples of one sum share the node."""
        (total, first), *others = sorted(self.terms.items(), key=lambda term: term[0].number)
        if not others:
            return total, first
        common, calculate = math.gcd(*self.terms.values()) * _sign(first), self.guards.calculate
        total = total if first == common else calculate("mul", total, first // common)
        for node, factor in others:
            times = factor // common
            term = node if abs(times) == 1 else calculate("mul", node, abs(times))
            total = calculate("add" if times > 0 else "sub", total, term)
        return total, common

    @property
    def node(self) -> Node:
        node, factor = self._scaled()
        node = node if factor == 1 else self.guards.calculate("mul", node, factor)
        return self.guards.calculate("add", node, self.offset) if self.offset else node

    def _require(self, low: int | None, high: int | None) -> None:
        node, factor = self._scaled()
        ends = [end if end is None else (end - self.offset) * _sign(factor) for end in (low, high)]
        (low, high), size = ends[:: _sign(factor)], abs(factor)
        low = node.bounds[0] if low is None else max(-(-low // size), node.bounds[0])
        high = node.bounds[1] if high is None else min(high // size, node.bounds[1])
        if (low, high) == node.bounds:
            return
        if dividend := self.guards.dividends.get(node):
            divisor, node.bounds = node.operands[1], (low, high)
            Symbol(self.guards, *dividend)._require(low * divisor, (high + 1) * divisor - 1)
        else:
            self.guards.require(node, low, high)

    def pinned(self) -> int:
        self._require(self.value, self.value)
        return self.value

    __index__ = __int__ = pinned

    @_on_integers(operator.add)
    def __add__(self, other: Any) -> Any:
        if type(other) is int:
            return self._made(self.terms, self.offset + other, self.value + other)
        terms = self.terms | {n: self.terms.get(n, 0) + f for n, f in other.terms.items()}
        return self._made(terms, self.offset + other.offset, self.value + other.value)

    @_on_integers(operator.mul)
    def __mul__(self, other: Any) -> Any:
        own, other = self + 0, other + 0
        if type(own) is int:
            return own * other
        if type(other) is int:
            terms = {node: factor * other for node, factor in self.terms.items()}
            return self._made(terms, self.offset * other, self.value * other)
        # Offsets and factors stay outside, where a comparison can move them to its bound.
        (a, a_factor), (b, b_factor) = own._scaled(), other._scaled()
        node = self.guards.calculate("mul", *sorted((a, b), key=lambda each: each.number))
        value = (own.value - own.offset) * (other.value - other.offset)
        product = self._made({node: a_factor * b_factor}, 0, value)
        return product + (own - own.offset) * other.offset + other * own.offset

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    @_on_integers(operator.sub)
    def __sub__(self, other: Any) -> Any:
        return self + -other

    @_on_integers(_swapped(operator.sub))
    def __rsub__(self, other: Any) -> Any:
        return -self + other

    @_on_integers(operator.floordiv)
    def __floordiv__(self, divisor: Any) -> Any:
        if type(divisor := divisor + 0) is not int or divisor <= 0:
            return _divided("floordiv", self, divisor)
        if all(factor % divisor == 0 for factor in self.terms.values()):
            terms = {node: factor // divisor for node, factor in self.terms.items()}
            return self._made(terms, self.offset // divisor, self.value // divisor)
        if self._scaled()[1] < 0:  # Both spellings of a ceiling then give one node.
            return -((divisor - 1 - self) // divisor)
        whole, offset = divmod(self.offset, divisor)
        dividend = self.terms, offset, self.value - whole * divisor
        node = self.guards.calculate("floordiv", Symbol(self.guards, *dividend).node, divisor)
        self.guards.dividends[node] = dividend
        return self._made({node: 1}, whole, self.value // divisor)

    @_on_integers(operator.mod)
    def __mod__(self, divisor: Any) -> Any:
        if type(divisor := divisor + 0) is not int or divisor <= 0:
            return _divided("mod", self, divisor)
        kept = {node: factor for node, factor in self.terms.items() if factor % divisor}
        if not kept:
            return self.offset % divisor
        dividend = Symbol(self.guards, kept, self.offset % divisor, 0).node
        node = self.guards.calculate("mod", dividend, divisor)
        return self._made({node: 1}, 0, self.value % divisor)

    @_on_integers(_swapped(operator.floordiv))
    def __rfloordiv__(self, other: Any) -> Any:
        return _divided("floordiv", other, self)

    @_on_integers(_swapped(operator.mod))
    def __rmod__(self, other: Any) -> Any:
        return _divided("mod", other, self)

    def __divmod__(self, divisor: Any) -> tuple[Any, Any]:
        return self // divisor, self % divisor

    def __lshift__(self, amount: Any) -> Any:
        return self * (1 << amount)

    def __rshift__(self, amount: Any) -> Any:
        return self // (1 << amount)

    def __rlshift__(self, other: Any) -> Any:
        if not 0 <= self <= _LONGEST_SHIFT or type(amount := self + 0) is int:
            return other << self.pinned()
        amount.guards.require(amount.node, 0, _LONGEST_SHIFT)
        return other * _calculated("shl", 1, amount)

    def __rrshift__(self, other: Any) -> Any:
        return other // (1 << self)

    def bit_length(self) -> Any:
        return _calculated("bit_length", abs(self))

    @_on_integers(operator.lt)
    def __lt__(self, other: Any) -> bool:
        return _is_negative(self - other)

    @_on_integers(operator.gt)
    def __gt__(self, other: Any) -> bool:
        return _is_negative(other - self)

    @_on_integers(operator.le)
    def __le__(self, other: Any) -> bool:
        return not _is_negative(other - self)

    @_on_integers(operator.ge)
    def __ge__(self, other: Any) -> bool:
        return not _is_negative(self - other)

    @_on_integers(operator.eq)
    def __eq__(self, other: Any) -> bool:
        return not self - other

    def __bool__(self) -> bool:
        if not self.value:
            return bool(self.pinned())
        node, factor = self._scaled()
        root, remainder = divmod(-self.offset, factor)
        if not remainder and root in node.bounds:
            _is_negative(self if self.value < 0 else -self)
        elif not remainder:
            self.guards.require(self.guards.calculate("eq", node, root), 0, 0)
        return True

    __truediv__, __pow__ = _pinning(operator.truediv), _pinning(operator.pow)
    __rtruediv__, __rpow__ = _pinning(_swapped(operator.truediv)), _pinning(_swapped(operator.pow))


def _sign(number: int) -> int:
    return 1 if number > 0 else -1


def _is_negative(number: Any) -> bool:
    if type(number) is Symbol:
        number._require(*((None, -1) if number.value < 0 else (0, None)))
    return bool(value_of(number) < 0)


def _divided(op: str, dividend: Any, divisor: Any) -> Any:
    if divisor > 0:
        return _calculated(op, dividend, divisor)
    return ARITHMETIC[op](concrete(dividend), concrete(divisor))


def _calculated(op: str, *operands: Any) -> Any:
    value = ARITHMETIC[op](*map(value_of, operands))
    for each in operands:
        if type(each) is Symbol:
            return Symbol.of(each.guards, each.guards.calculate(op, *map(node_of, operands)), value)
    return value


def value_of(number: Any) -> Any:
    """In this call, with no guard."""
    return number.value if type(number) is Symbol else number


def node_of(number: Any) -> Any:
    return number.node if type(number) is Symbol else number


def maximum(a: int, b: int) -> int:
    """Unlike `max`, it leaves no guard on which is the greater."""
    return _calculated("maximum", a, b)  # type: ignore[no-any-return]


def minimum(a: int, b: int) -> int:
    return -maximum(-a, -b)


def gcd(*numbers: Any) -> int:
    """`math.gcd`, which would pin a symbol."""
    if Symbol not in map(type, numbers):
        return math.gcd(*numbers)
    numbers = tuple(each + 0 for each in numbers)
    common: Any = math.gcd(*(each for each in numbers if type(each) is int))
    for symbol in (each for each in numbers if type(each) is Symbol):
        if type(common) is int and not common:
            common = abs(symbol)
        elif type(common) is not int or math.gcd(symbol.offset, *symbol.terms.values()) % common:
            common = _calculated("gcd", symbol, common)
    return common  # type: ignore[no-any-return]


def index(value: Any) -> Any:
    """`operator.index`, which would pin a symbol."""
    return value if type(value) is Symbol else operator.index(value)


def as_scalar(number: Any, dtype: DType) -> Any:
    """An integer as a NumPy array of no axes; or a symbol, as it is."""
    return number if type(number) is Symbol else np.array(number, dtype.numpy)


def number_in(scalar: Any) -> Any:
    """The integer in a NumPy scalar; or a symbol, as it is."""
    return scalar if type(scalar) is Symbol else int(scalar)


def concrete(value: Any) -> Any:
    """Pins each symbol in a value, through its tuples, lists and dicts."""
    if isinstance(value, Symbolic):
        return value.pinned()
    if not is_symbolic(value):
        return value
    if type(value) is dict:
        return {name: concrete(item) for name, item in value.items()}
    items = [concrete(item) for item in value]
    return items if type(value) is list else tuple.__new__(type(value), items)


def is_symbolic(value: Any, depth: int = 16) -> bool:
    if depth and isinstance(value, tuple | list | dict):  # A list may hold itself.
        items = value.values() if isinstance(value, dict) else value
        return any(is_symbolic(item, depth - 1) for item in items)
    return isinstance(value, Symbolic)


def remembered(function: Callable[P, T]) -> Callable[P, T]:
    """A cache of recent results. Symbols go past it, since they have to leave their guards."""
    cached: Any = functools.lru_cache(maxsize=4096)(function)

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return cached(*args, **kwargs)  # type: ignore[no-any-return]
        except TypeError:
            pass
        return function(*args, **kwargs)

    return call
