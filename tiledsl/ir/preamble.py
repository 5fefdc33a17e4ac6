"""The part of a kernel that the host runs before a launch, on sizes or on symbols for them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from .analysis import symbols
from .analysis.ranges import is_integral
from .analysis.symbols import Symbol, Symbolic, concrete, is_symbolic, number_in
from .core import Kernel, Op, Value, slice_of
from .dtypes import convert
from .interpreter import Evaluator

_EXACT: dict[str, Callable[..., Any]] = {
    **{
        kind: getattr(operator, kind)
        for kind in ("add", "sub", "mul", "neg", "eq", "ne", "lt", "le")
    },
    "floordiv": lambda a, b: a // b if b > 0 else None,
    "mod": lambda a, b: a % b if b > 0 else None,
    "fmod": lambda a, b: a % b if a >= 0 and b > 0 else None,
    "abs": abs,
    "minimum": symbols.minimum,
    "maximum": symbols.maximum,
    "cast": lambda a: a,
    "select": lambda test, a, b: a if test else b,
}
"""What some ops give, unless it overflows their dtype. Any other op pins its symbols."""


class _HostEvaluator(Evaluator):
    def execute(self, ops: Iterable[Op]) -> None:
        for op in ops:
            operands = [self[operand] for operand in op.operands]
            if not is_symbolic(operands):
                super().execute([op])
            elif op.kind == "yield" or (op.kind == "require" and operands[0]):
                continue
            elif (result := _exactly(op, operands)) is not None:
                is_plain = type(result) is not Symbol
                self.values[op.result] = op.result.dtype.numpy.type(result) if is_plain else result
            else:
                self.values.update(zip(op.operands, map(_pinned, op.operands, operands)))
                super().execute([op])


def _exactly(op: Op, operands: Sequence[Any]) -> Any:
    if op.kind in ("dim", "stride"):
        return (operands[0].shape if op.kind == "dim" else operands[0].strides)[op["axis"]]
    values = op.operands + op.results
    if op.kind not in _EXACT or not all(is_integral(each) and each.is_scalar for each in values):
        return None
    result, (least, most) = _EXACT[op.kind](*map(number_in, operands)), op.result.dtype.limits
    return result if result is not None and least <= result <= most else None


def _pinned(value: Value, operand: Any) -> Any:
    if not isinstance(operand, Symbolic):
        return concrete(operand)
    number = operand.pinned()
    return convert(number, value.dtype) if value.dtype.is_float else value.dtype.numpy.type(number)


def ops_behind(values: Iterable[Value]) -> list[Op]:
    """Each comes after those that it reads."""
    found: dict[Op, None] = {}

    def visit(value: Value) -> None:
        if value.op is not None and value.op not in found:
            for operand in value.op.operands:
                visit(operand)
            found[value.op] = None

    for value in values:
        visit(value)
    return list(found)


def on_host(values: Sequence[Value], arguments: Mapping[Value, Any]) -> list[Any]:
    """Works out integers and bools that depend only on a launch's arguments."""
    machine = _HostEvaluator(dict(arguments))
    with np.errstate(all="ignore"):
        machine.execute(ops_behind(values))
    return [number_in(machine[value]) for value in values]


class Preamble:
    """A kernel's checks, and its grid."""

    def __init__(self, kernel: Kernel) -> None:
        self.body, checks = kernel.body, kernel.find("require")
        self.extents = kernel.find("blocks")[0].operands
        self.inputs = slice_of(self.extents + [value for op in checks for value in op.operands])
        self.ops = [op for op in self.body.ops if op.kind == "require" or _gives(op, self.inputs)]
        guards = [op for op in checks if "static" in op.attributes]
        self.statics = [op["static"] for op in guards]
        """The values that `tile.static` gave when the kernel was traced."""
        self.conditions = [op.operands[0] for op in guards]
        deciding = slice_of(self.conditions)
        self.guarding = [op for op in self.ops if _gives(op, deciding)]

    def _run(self, ops: Sequence[Op], arguments: Sequence[Any]) -> Evaluator:
        """Of an array, only its `shape` and `strides` are read."""
        machine = _HostEvaluator(dict(zip(self.body.arguments, arguments)))
        with np.errstate(all="ignore"):
            machine.execute(ops)
        return machine

    def fits(self, arguments: Sequence[Any]) -> bool:
        """Whether these give the same static values."""
        if not self.conditions:
            return True
        machine = self._run(self.guarding, arguments)
        return all(machine[condition] for condition in self.conditions)

    def grid(self, arguments: Sequence[Any]) -> tuple[int, ...]:
        """Raises `LaunchError` if a check fails."""
        machine = self._run(self.ops, arguments)
        return tuple(number_in(machine[extent]) for extent in self.extents)


def _gives(op: Op, values: set[Value]) -> bool:
    return not values.isdisjoint(op.results)
