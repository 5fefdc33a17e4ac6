"""A program, and the expressions in it that handle Python's objects or call C."""

from __future__ import annotations

import ctypes
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ...ir.analysis.guards import WORD, Bounds, Guard, Guards, Node
from ...ir.analysis.symbols import Symbol, Symbolic, is_symbolic, node_of
from ...ir.dtypes import DType, convert, f32, f64

DECLINED = object()
"""What a program gives if a guard fails. It has then done nothing."""


class Branch(NamedTuple):
    """Unless `condition` is 0, the program ends with these steps."""

    condition: Node
    steps: Sequence[Node]


class Program(NamedTuple):
    inputs: Sequence[Node]
    guards: Sequence[Guard]
    steps: Sequence[Node | Branch]
    """They are worked out in turn, and no node twice. The last is the result."""


def constant(value: Any) -> Node:
    return Node("object", value)


def item(sequence: Node, place: int) -> Node:
    """Of a tuple, whose type and length have guards."""
    return Node("item", sequence, place)


def is_same(value: Node, other: Any) -> Node:
    return Node("is", value, constant(other), bounds=(0, 1))


def has_entry(mapping: dict[Any, Any], key: Any, value: Any) -> Node:
    """Whether a dict has that very object for a key; or, if `value` is None, lacks the key."""
    return Node("has_entry", *map(constant, (mapping, key, value)), bounds=(0, 1))


def integer(value: Node) -> Node:
    """The number in an `int`."""
    return Node("integer", value)


def call(function: Callable[..., Any], *arguments: Any) -> Node:
    return Node("call", constant(function), *map(as_object, arguments))


def late(node: Node) -> Node:
    """The guards that need it come after all others, since it takes a while."""
    node.is_late = True
    return node


def as_object(value: Any) -> Node:
    """Builds a value in which there may be nodes and symbols, also inside tuples."""
    if isinstance(value, Node):
        return value
    if isinstance(value, Symbol):
        return Node("box", value.node)
    if not _varies(value):
        return constant(value)
    items = Node("tuple", *map(as_object, value))
    return items if type(value) is tuple else call(tuple.__new__, type(value), items)


def _varies(value: Any) -> bool:
    if isinstance(value, tuple):
        return any(map(_varies, value))
    return isinstance(value, Node) or is_symbolic(value)


def call_c(function: Any, *words: Any, unless: Node | None = None) -> Node:
    """Of a ctypes function. It gives a whole register; or 0, if it is skipped."""
    address = ctypes.cast(function, ctypes.c_void_p).value
    target = address if unless is None else Node("mul", Node("eq", unless, 0), address)
    return Node("call_c", target, *map(node_of, words))


def status_of(call: Node) -> Node:
    """Of a C function that gives an `int`."""
    return Node("mod", call, 1 << 32, bounds=(0, (1 << 32) - 1))


def block(*words: Any) -> Node:
    """The address of memory that holds these, aligned to 64 bytes."""
    return Node("block", *map(node_of, words))


def load(address: Node, place: int = 0, bounds: Bounds = WORD) -> Node:
    return Node("load", address, 8 * place, bounds=bounds)


def word_of(scalar: Any) -> int:
    """The bits of a NumPy scalar, as a signed word. An integer keeps its sign."""
    if scalar.dtype.kind == "i":
        return int(scalar)
    return int.from_bytes(scalar.tobytes().ljust(8, b"\0"), "little", signed=True)


def _converted(dtype: DType, number: float) -> int:
    return word_of(convert(number, dtype))


def _has_bits(bits: str, number: float) -> bool:
    return number.hex() == bits


def _comparison(test: Callable[[Any, Any], bool]) -> Callable[[Real, Any], bool]:
    def compare(self: Real, other: Any) -> bool:
        value, node = (other.value, other.node) if isinstance(other, Real) else (other, other)
        outcome = test(self.value, value)
        self.guards.require(is_same(call(test, self.node, node), outcome), 1, 1)
        return outcome

    return compare


class Real(Symbolic):
    """A `float` among a call's arguments. It can be compared, and passed to a kernel."""

    def __init__(self, guards: Guards, node: Node, value: float) -> None:
        self.guards, self.node, self.value = guards, node, value

    @staticmethod
    def of(number: Real | Symbol) -> Real:
        if isinstance(number, Real):
            return number
        return Real(number.guards, call(float, number), float(number.value))

    def pinned(self) -> float:
        self.guards.require(is_same(call(_has_bits, self.value.hex(), self.node), True), 1, 1)
        return self.value

    def word(self, dtype: DType) -> Symbol:
        if dtype is f32 or dtype is f64:
            node = Node(f"{dtype}_bits", self.node)
        else:
            node = integer(call(functools.partial(_converted, dtype), self.node))
        return Symbol(self.guards, {node: 1}, 0, _converted(dtype, self.value))

    def __bool__(self) -> bool:
        return bool(self.pinned())

    def __neg__(self) -> Real:
        return Real(self.guards, call(operator.neg, self.node), -self.value)

    __lt__, __le__, __gt__, __ge__, __eq__ = map(
        _comparison, (operator.lt, operator.le, operator.gt, operator.ge, operator.eq)
    )
    __hash__ = Symbolic.__hash__
