"""Guards: bounds on expressions over a call's arguments, under which a decision stays the same.

There is one kind, `low <= expression <= high`. `symbols` makes them, from ordinary Python.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

Bounds = tuple[int, int]
WORD: Bounds = -(1 << 63), (1 << 63) - 1
"""What is read from an argument fits this."""

ARITHMETIC: dict[str, Callable[..., int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "shl": operator.lshift,
    "maximum": max,
    "gcd": math.gcd,
    "eq": operator.eq,
    "bit_length": int.bit_length,
}
"""A divisor is positive. An amount to shift by, and what `bit_length` takes, is not negative."""


class Node:
    """An expression. Its operands are nodes or integers. Other ops read the arguments."""

    __slots__ = ("bounds", "is_late", "number", "op", "operands")
    _numbers = itertools.count()

    def __init__(self, op: str, *operands: Any, bounds: Bounds = WORD) -> None:
        self.op, self.operands, self.bounds = op, operands, bounds
        self.number = next(self._numbers)
        self.is_late: bool = any(type(each) is Node and each.is_late for each in operands)
        """Whether it depends on something that is dear to work out, as an allocation is."""


class Guard(NamedTuple):
    node: Node
    low: int
    high: int


def bounds_of(operand: Node | int) -> Bounds:
    return operand.bounds if isinstance(operand, Node) else (operand, operand)


def _implied(op: str, operands: tuple[Node | int, ...]) -> Bounds:
    a, b = bounds_of(operands[0]), bounds_of(operands[-1])
    if op == "eq":
        return 0, int(a[0] <= b[1] and b[0] <= a[1])
    if op == "mod":
        return 0, b[1] - 1
    if op == "gcd":
        return (1, b[1]) if b[0] > 0 else (0, max(map(abs, a + b)))
    if op == "bit_length":
        return max(a[0], 0).bit_length(), a[1].bit_length()
    least = {"floordiv": 1, "shl": 0}.get(op, b[0])
    corners = [ARITHMETIC[op](x, y) for x in a for y in (max(b[0], least), b[1])]
    return min(corners), max(corners)


def _both(a: Bounds, b: Bounds) -> Bounds:
    return max(a[0], b[0]), min(a[1], b[1])


class Guards:
    """Those that one run of some Python has needed so far."""

    def __init__(self) -> None:
        self._nodes: dict[tuple[Any, ...], Node] = {}
        self._wanted: dict[Node, Bounds] = {}
        self.dividends: dict[Node, Any] = {}
        """For each quotient by a constant. A bound on it is one on its dividend."""

    def calculate(self, op: str, *operands: Node | int) -> Node:
        if (node := self._nodes.get(key := (op, *operands))) is None:
            node = self._nodes[key] = Node(op, *operands, bounds=_implied(op, operands))
        return node

    def require(self, node: Node, low: int, high: int) -> None:
        if (bounds := _both(node.bounds, (low, high))) != node.bounds:
            node.bounds, self._wanted[node] = bounds, bounds

    def finish(self) -> list[Guard]:
        """In the order in which they can be checked, without those that the others imply."""
        for node in self._nodes.values():
            implied = _implied(node.op, node.operands)
            node.bounds = _both(implied, self._wanted.get(node, implied))
            if node.bounds == implied:
                self._wanted.pop(node, None)
        guards = [Guard(node, *bounds) for node, bounds in self._wanted.items()]
        return sorted(guards, key=lambda guard: (guard.node.is_late, guard.node.number))
