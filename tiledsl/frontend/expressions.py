"""Evaluates Python expressions, each part once and in Python's order."""

from __future__ import annotations

import ast
import functools
import inspect
import math
import operator
import re
import types
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..errors import CompileError, Location
from ..ir.core import Constant
from . import host_values, limits, numpy_calls, surprises, text
from . import promotion as rules
from .advice import ATOMICS
from .context import builder, trace
from .fingerprints import MISSING
from .host_values import as_constant
from .iterators import DONE, Iterator, as_made, as_sequence, items_of, iterate
from .lists import Change, FrozenList, current
from .operators import ARITHMETIC, COMPARISONS, choose, negation, operate, truth
from .scopes import Frame, did_you_mean
from .sums import SumPartition
from .syntax import Comprehension
from .tiles import Tile, describe, not_constant
from .views import Partition, Tensor, as_operand

# What a mistake in a kernel makes Python raise, as in `1 // 0` or a call with too few arguments.
_USER_ERRORS = (TypeError, ValueError, ArithmeticError, LookupError, AttributeError)
# What other array libraries and kernel languages call things.
_ELSEWHERE = {
    "flat": ".ravel()",
    "load": "x.load_like(out) or x.partition(shape).load(index)",
    "program_id": "tile.block_id",
    "to": ".astype",
    "transpose": ".T or .permute",
}
# NumPy's `fill` writes to an array, and ours does not.
_TILE_METHODS = {name for name in vars(Tile) if name[0] != "_"} - {"fill"}
_CONVERSIONS = {ord("s"): str, ord("r"): repr, ord("a"): ascii}


class _At:
    """New ops and errors belong to this place."""

    __slots__ = ("build", "here", "outer")

    def __init__(self, here: Location) -> None:
        self.build, self.here = builder(), here

    def __enter__(self) -> None:
        self.outer, self.build.location = self.build.location, self.here

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.build.location = self.outer
        if isinstance(error, CompileError):
            error.location = error.location or self.here
        elif isinstance(error, _USER_ERRORS):
            raise CompileError(f"{type(error).__name__}: {error}", self.here) from None


def _as_key(value: Any) -> Any:
    if text.is_run_time(value) or isinstance(value, FrozenList):
        fault = f"a dict's keys and a set's items are hashable constants, not {describe(value)}"
        raise not_constant(fault, *host_values.leaves(value))
    return value


class Generator(Iterator):
    """A comprehension as it runs. Its state is the iterator of each `for` that it has entered."""

    stands_for, runs_code = types.GeneratorType, True

    def __init__(self, node: Comprehension, outside: Expressions) -> None:
        first = node.generators[0].iter
        with outside.at(first):
            iterator = iterate(outside.evaluate(first))
        super().__init__((iterator,))
        frame = outside.frame
        self.node, self.lengths = node, [1] * len(node.generators)
        self.inside = type(outside)(Frame(frame.function, frame.source, frame.caller, frame, node))

    def advance(self) -> Any:
        inside, clauses, entered = self.inside, self.node.generators, list(self.state)
        while entered:
            clause = clauses[len(entered) - 1]
            if (item := entered[-1].advance()) is DONE:
                entered.pop()
                continue
            limits.count_step()
            inside.assign(clause.target, item)
            if not all(map(self._passes, clause.ifs)):
                continue
            if len(entered) == len(clauses):
                break
            with inside.at(source := clauses[len(entered)].iter):
                entered.append(iterate(inside.evaluate(source)))
            self.lengths[len(entered) - 1] = entered[-1].remaining()
        self.cell.set(tuple(entered))
        if entered and isinstance(self.node, ast.DictComp):
            return inside.evaluate(self.node.key), inside.evaluate(self.node.value)
        return inside.evaluate(self.node.elt) if entered else DONE  # type: ignore[union-attr]

    def _passes(self, test: ast.expr) -> bool:
        with self.inside.at(test):
            if isinstance(condition := truth(self.inside.evaluate(test)), bool):
                trace().usage.skips += 1
                return condition
            raise CompileError(
                "a comprehension's `if` must be constant, since it decides the length;"
                " choose each item with `a if condition else b`"
            )

    def remaining(self) -> int:
        return 0 if any(clause.ifs for clause in self.node.generators) else self.trips_left()

    def trips_left(self) -> int:
        clauses, total = self.node.generators, 0
        for level, iterator in enumerate(self.state):
            is_filtered = any(clause.ifs for clause in clauses[level:-1])
            inner = math.prod(self.lengths[level + 1 :])
            total += iterator.remaining() * (1 if is_filtered else inner)
        return total

    def is_used_up(self) -> bool:
        return not self.state


class Expressions:
    def __init__(self, frame: Frame) -> None:
        self.frame = frame

    def at(self, node: ast.stmt | ast.expr) -> _At:
        return _At(self.frame.source.locate(node, self.frame.caller))

    def evaluate(self, node: ast.expr) -> Any:
        with self.at(node):
            value = getattr(self, f"_{type(node).__name__}", self.unsupported)(node)
            return current(value) if isinstance(value, tuple | dict) else value

    def unsupported(self, node: ast.AST) -> None:
        first_line = ast.unparse(node).splitlines()[0]
        raise CompileError(f"`{first_line}` is not supported inside a kernel; do it on the host")

    def assign(self, target: ast.expr, value: Any) -> None:
        with self.at(target):
            if isinstance(target, ast.Name):
                self.bind(target.id, value)
            elif isinstance(target, ast.Tuple | ast.List):
                self._unpack(target.elts, items_of(value))
            elif isinstance(target, ast.Subscript):
                self.store(*self.parts(target), value)
            else:
                raise CompileError("a kernel cannot assign to an attribute")

    def store(self, container: Any, key: Any, value: Any) -> None:
        if isinstance(container, FrozenList):
            value = items_of(value) if isinstance(key, slice) else value
            Change(container, "__setitem__").apply(key, value)
        elif isinstance(container, Tensor | Tile):
            container[as_sequence(key)] = value
        elif isinstance(container, dict):
            raise CompileError("a kernel cannot change a dict; write d = {**d, key: value}")
        else:
            raise CompileError("only an element of a view or of a list can be assigned to")

    def bind(self, name: str, value: Any) -> None:
        if (owner := self.frame.owner(name)) is None:
            raise CompileError(f"`{name}` belongs to the host, so a kernel cannot assign to it")
        surprises.note_binding(owner, name, value)
        owner.store(name, value)
        trace().usage.shared_writes += name in owner.cells and owner.comprehension is None
        owner.assigned_at[owner.key(name)] = builder().location
        if isinstance(value, Tile) and not isinstance(value._value, Constant):
            value._value.name = value._value.name or name.strip("_")

    def _unpack(self, targets: list[ast.expr], items: tuple[Any, ...]) -> None:
        for place, target in enumerate(targets):
            if isinstance(target, ast.Starred) and len(items) >= len(targets) - 1:
                end = place + len(items) - len(targets) + 1
                items = (*items[:place], FrozenList(items[place:end]), *items[end:])
        if len(items) != len(targets):
            raise CompileError(f"cannot unpack {len(items)} values into {len(targets)} names")
        for target, item in zip(targets, items):
            self.assign(target.value if isinstance(target, ast.Starred) else target, item)

    def items(self, nodes: Sequence[ast.expr]) -> list[Any]:
        values: list[Any] = []
        for node in nodes:
            if isinstance(node, ast.Starred):
                values += items_of(self.evaluate(node.value))
            else:
                values.append(self.evaluate(node))
        return values

    def _nest(self, nodes: Sequence[ast.expr]) -> tuple[Any, ...]:
        items = tuple(self.items(nodes))
        limits.spend_on_items(limits.size_of(items))
        return items

    def _Constant(self, node: ast.Constant) -> Any:
        return node.value

    def _Name(self, node: ast.Name) -> Any:
        usage = trace().usage
        usage.read.add(node)
        if usage.unread:
            usage.unread.pop((self.frame.owner(node.id), node.id), None)
        return self.frame.lookup(node.id)

    def _NamedExpr(self, node: ast.NamedExpr) -> Any:
        self.assign(node.target, value := self.evaluate(node.value))
        return value

    def _Tuple(self, node: ast.Tuple) -> Any:
        return self._nest(node.elts)

    def _List(self, node: ast.List) -> Any:
        return FrozenList(self._nest(node.elts))

    def _Dict(self, node: ast.Dict) -> Any:
        made: dict[Any, Any] = {}
        for key, value in zip(node.keys, node.values):
            if key is None:
                made |= host_values.observe(operator.or_, {}, self.evaluate(value))
            else:
                name = _as_key(self.evaluate(key))
                made[name] = self.evaluate(value)
        return made

    def _Set(self, node: ast.Set) -> Any:
        return set(map(_as_key, self.items(node.elts)))

    def _Slice(self, node: ast.Slice) -> Any:
        parts = node.lower, node.upper, node.step
        return slice(*(part and self.evaluate(part) for part in parts))

    def _Subscript(self, node: ast.Subscript) -> Any:
        return self.subscript(node, *self.parts(node))

    def parts(self, node: ast.Subscript) -> tuple[Any, Any]:
        """The container and the key."""
        container, key = self.evaluate(node.value), self.evaluate(node.slice)
        return container, as_operand(key) if isinstance(container, Tile | Tensor) else key

    def subscript(self, node: ast.Subscript, container: Any, key: Any) -> Any:
        container, key = as_sequence(current(container)), as_sequence(key)
        if isinstance(container, Tile | Tensor):
            return container[key]
        if id(container) in numpy_calls.INDEXERS:
            return numpy_calls.INDEXERS[id(container)](key)
        if isinstance(container, Partition):
            method = ".add(index, t)" if isinstance(container, SumPartition) else ".load(index)"
            raise CompileError(f"{container} has no subscripts; use {method}")
        if isinstance(container, dict) and text.is_run_time(key):
            _as_key(key)
        if isinstance(container, FrozenList) and isinstance(key, slice):
            return FrozenList(container[key])
        return as_constant(host_values.item(container, key), lambda: ast.unparse(node))

    def _Attribute(self, node: ast.Attribute) -> Any:
        owner, name = self.evaluate(node.value), node.attr
        is_of_tiles = name in _TILE_METHODS and isinstance(owner, Tensor)
        if is_of_tiles and not hasattr(type(owner), name):
            rules.dtype_of(owner := as_operand(owner))  # Its error says how to load a tile.
        if (value := host_values.attribute(owner, name)) is not MISSING:
            return host_values.as_variable(value, lambda: ast.unparse(node))
        if isinstance(owner, FrozenList) and name in Change.NAMES:
            return Change(owner, name)
        advice = f"; use {_ELSEWHERE[name]}" if name in _ELSEWHERE else None
        if isinstance(owner, tuple) and hasattr(list, name):
            advice = "; build a new list, with list(...), sorted(...) or a comprehension"
        if isinstance(owner, Tile) and name.startswith("atomic_"):
            advice = ATOMICS
        if isinstance(owner, Tile) or (inspect.ismodule(owner) and owner.__name__ == "tiledsl"):
            advice = advice or numpy_calls.advice_for(name)
        if isinstance(owner, Tile | Tensor) and hasattr(np.ndarray, name):
            advice = advice or ""  # It is no misspelling.
        advice = did_you_mean(name, dir(owner)) if advice is None else advice
        raise CompileError(f"{describe(owner)} has no `{name}`{advice}")

    def _BinOp(self, node: ast.BinOp) -> Any:
        left, right = self.evaluate(node.left), self.evaluate(node.right)
        return operate(ARITHMETIC[type(node.op)], current(left), right)

    def _UnaryOp(self, node: ast.UnaryOp) -> Any:
        operand = self.evaluate(node.operand)
        if isinstance(node.op, ast.Not):
            return negation(operand)
        return operate(ARITHMETIC[type(node.op)], operand)

    def _Compare(self, node: ast.Compare) -> Any:
        def chain(left: Any, place: int) -> Any:
            right = self.evaluate(node.comparators[place])
            outcome = COMPARISONS[type(node.ops[place])](current(left), right)
            if place + 1 == len(node.ops):
                return outcome
            return choose(outcome, lambda: chain(right, place + 1), lambda: outcome)

        return chain(self.evaluate(node.left), 0)

    def _BoolOp(self, node: ast.BoolOp) -> Any:
        def chain(place: int) -> Any:
            value = self.evaluate(node.values[place])
            if place + 1 == len(node.values):
                return value
            arms = [lambda: chain(place + 1), lambda: value]
            return choose(value, *(arms if isinstance(node.op, ast.And) else arms[::-1]))

        return chain(0)

    def _IfExp(self, node: ast.IfExp) -> Any:
        arms = (functools.partial(self.evaluate, arm) for arm in (node.body, node.orelse))
        return choose(self.evaluate(node.test), *arms)

    def _Call(self, node: ast.Call) -> Any:
        function = self.evaluate(node.func)
        # CPython goes over a lone `*items` only once it has the keywords.
        lone = node.args[0] if len(node.args) == 1 else None
        if isinstance(lone, ast.Starred):
            spread, kwargs = self.evaluate(lone.value), self._keywords(node.keywords)
            args: Sequence[Any] = items_of(current(spread))
        else:
            args, kwargs = self.items(node.args), self._keywords(node.keywords)
        state = trace()
        state.calls.append((self.frame, state.builder.location))
        try:
            result = state.call(function, *map(current, args), **kwargs)
        finally:
            state.calls.pop()
        return as_made(result) if isinstance(result, Iterator) else result

    def _keywords(self, keywords: list[ast.keyword]) -> dict[str, Any]:
        kwargs: dict[str, Any] = {}
        for keyword in keywords:
            value = self.evaluate(keyword.value)
            given = {keyword.arg: value} if keyword.arg else host_values.observe(dict, value)
            if twice := kwargs.keys() & given:
                raise CompileError(f"the argument `{min(twice)}` is given twice")
            kwargs |= {name: as_constant(each, name) for name, each in given.items()}
        return kwargs

    def _JoinedStr(self, node: ast.JoinedStr) -> Any:
        return text.join(
            [part for each in node.values for part in text.parts_of(self.evaluate(each))]
        )

    def _FormattedValue(self, node: ast.FormattedValue) -> Any:
        value = self.evaluate(node.value)
        spec = self.evaluate(node.format_spec) if node.format_spec else ""
        if not isinstance(spec, str):
            raise CompileError("a format specification must be constant")
        limits.spend_on_items(max(map(int, re.findall(r"\d+", spec)), default=0))
        if node.conversion in _CONVERSIONS and (spec or not isinstance(value, Tile)):
            value = text.formatted(_CONVERSIONS[node.conversion], value)
        return text.formatted(format, value, spec)

    def _GeneratorExp(self, node: ast.GeneratorExp) -> Any:
        return as_made(Generator(node, self))

    def _ListComp(self, node: ast.ListComp) -> Any:
        items = items_of(Generator(node, self))
        limits.spend_on_items(limits.size_of(items))
        return FrozenList(items)

    def _SetComp(self, node: ast.SetComp) -> Any:
        return set(map(_as_key, items_of(Generator(node, self))))

    def _DictComp(self, node: ast.DictComp) -> Any:
        return {_as_key(key): value for key, value in items_of(Generator(node, self))}
