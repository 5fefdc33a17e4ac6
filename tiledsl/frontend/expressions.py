"""Evaluates Python expressions. Constants fold in Python; tiles build IR by their operators."""

from __future__ import annotations

import ast
import functools
import operator
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ..errors import CompileError
from ..ir.core import Constant, Value
from ..ir.dtypes import DType, boolean
from . import merging, text
from . import promotion as rules
from .context import builder, trace
from .dependencies import MISSING, fingerprint
from .lists import FrozenList
from .pointers import Pointer
from .python_builtins import items_of
from .scopes import Frame, Unusable, as_constant, did_you_mean
from .tiles import Tile, describe, number
from .views import Partition, Tensor

OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.MatMult: operator.matmul,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Invert: operator.invert,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
}
# What a mistake in a kernel makes Python raise, as in `1 // 0` or a call with too few arguments.
_USER_ERRORS = (TypeError, ValueError, ArithmeticError, LookupError, AttributeError)
# What other array libraries and kernel languages call things.
_ELSEWHERE = {
    "arange": "tile.iota",
    "concatenate": "tile.cat",
    "dot": "tile.mma or @",
    "load": "x.load_like(out) or x.partition(shape).load(index)",
    "program_id": "tile.block_id",
    "to": ".astype",
    "transpose": ".T or .permute",
}
_FIXED_MODULES = ("tiledsl", "math", "numpy", "operator")


def truth(value: Any) -> bool | Value:
    """A condition: decided now, or a bool scalar."""
    if not isinstance(value, Tile):
        return bool(value)
    if value.shape:
        raise CompileError(
            f"a condition must be a scalar, not {value}; choose by position with tile.where,"
            " combine masks with & and |, or reduce with tile.any or tile.all"
        )
    condition = rules.coerce(rules.as_scalar(value, "a condition"), boolean)
    return bool(condition.number) if isinstance(condition, Constant) else condition


def negation(value: Any) -> Any:
    condition = truth(value)
    if isinstance(condition, bool):
        return not condition
    return number(builder().elementwise("not", condition))


def _equal(a: Any, b: Any) -> Any:
    if isinstance(a, tuple) and isinstance(b, tuple) and len(a) == len(b):
        return functools.reduce(operator.and_, map(_equal, a, b), True)
    return a == b


def _compare(comparison: ast.cmpop, a: Any, b: Any) -> Any:
    if isinstance(comparison, ast.In | ast.NotIn):
        if text.is_run_time((a, b)):
            found = functools.reduce(operator.or_, (_equal(a, item) for item in items_of(b)), False)
        else:
            found = a in b
        return found if isinstance(comparison, ast.In) else negation(found)
    if isinstance(comparison, ast.Eq):
        return _equal(a, b)
    if isinstance(comparison, ast.NotEq):
        return negation(_equal(a, b)) if isinstance(a, tuple) else a != b
    return operate(comparison, a, b)


def _item_or_missing(container: Any, key: Any) -> Any:
    try:
        return container[key]
    except LookupError:
        return MISSING


def operate(symbol: ast.AST, *operands: Any) -> Any:
    if not isinstance(symbol, ast.Is | ast.IsNot):
        for operand in operands:
            if isinstance(operand, Tensor | Partition):
                rules.dtype_of(operand)  # Its error says how to load a tile.
    return OPERATORS[type(symbol)](*operands)


class Expressions:
    def __init__(self, frame: Frame) -> None:
        self.frame = frame

    @contextmanager
    def at(self, node: ast.stmt | ast.expr) -> Iterator[None]:
        """New ops and errors belong to `node`."""
        build = builder()
        outer, build.location = build.location, self.frame.source.locate(node, self.frame.caller)
        here = build.location
        try:
            yield
        except CompileError as error:
            error.location = error.location or here
            raise
        except _USER_ERRORS as error:
            raise CompileError(f"{type(error).__name__}: {error}", here) from None
        finally:
            build.location = outer

    def evaluate(self, node: ast.expr) -> Any:
        with self.at(node):
            return getattr(self, f"_{type(node).__name__}", self.unsupported)(node)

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
                container = self.evaluate(target.value)
                if not isinstance(container, Tensor | Tile):
                    raise CompileError("only an element of a view can be assigned to")
                container[self.evaluate(target.slice)] = value
            else:
                raise CompileError("a kernel cannot assign to an attribute")

    def bind(self, name: str, value: Any) -> None:
        self.frame.variables[name] = value
        self.frame.assigned_at[name] = builder().location
        if isinstance(value, Tile) and not isinstance(value._value, Constant):
            value._value.name = value._value.name or name.strip("_")

    def _unpack(self, targets: list[ast.expr], items: tuple[Any, ...]) -> None:
        for place, target in enumerate(targets):
            if isinstance(target, ast.Starred) and len(items) >= len(targets) - 1:
                end = place + len(items) - len(targets) + 1
                items = (*items[:place], items[place:end], *items[end:])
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

    def choose(self, test: Any, chosen: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        condition = truth(test)
        if isinstance(condition, bool):
            return chosen() if condition else otherwise()
        arms = [lambda: {"the value": chosen()}, lambda: {"the value": otherwise()}]
        result = merging.branch(condition, arms)["the value"]
        if isinstance(result, Unusable):
            raise CompileError(result.reason)
        return result

    def _Constant(self, node: ast.Constant) -> Any:
        return node.value

    def _Name(self, node: ast.Name) -> Any:
        return self.frame.lookup(node.id)

    def _Tuple(self, node: ast.Tuple) -> Any:
        return tuple(self.items(node.elts))

    def _List(self, node: ast.List) -> Any:
        return FrozenList(self.items(node.elts))

    def _Slice(self, node: ast.Slice) -> Any:
        parts = node.lower, node.upper, node.step
        return slice(*(part and self.evaluate(part) for part in parts))

    def _Subscript(self, node: ast.Subscript) -> Any:
        container, key = self.evaluate(node.value), self.evaluate(node.slice)
        if isinstance(container, Partition):
            raise CompileError(f"{container} has no subscripts; use .load(index)")
        # A list or a dict is watched as a whole, where its name is read.
        if not isinstance(container, Tile | Tensor | tuple | range | str | dict):
            read = functools.partial(_item_or_missing, container, key)
            trace().dependencies.watch((id(container), "[]", fingerprint(key)), read)
        return as_constant(container[key], ast.unparse(node))

    def _Attribute(self, node: ast.Attribute) -> Any:
        owner, name = self.evaluate(node.value), node.attr
        read = functools.partial(getattr, owner, name, MISSING)
        is_module = isinstance(owner, types.ModuleType)
        if isinstance(owner, Tile | Tensor | Partition | Pointer | DType | tuple | str | dict) or (
            is_module and owner.__name__ in _FIXED_MODULES
        ):
            value = read()
        else:
            value = trace().dependencies.watch((id(owner), ".", name), read)
        if value is not MISSING:
            return as_constant(value, ast.unparse(node))
        known = _ELSEWHERE.get(name, "")
        advice = f"; use {known}" if known else did_you_mean(name, dir(owner))
        if isinstance(owner, tuple) and hasattr(list, name):
            raise CompileError("a list cannot change inside a kernel; build a new one with +")
        if isinstance(owner, Tile) and name in ("sum", "max", "min", "mean", "exp", "sqrt"):
            advice = f"; use tile.{name}(t)"
        raise CompileError(f"{describe(owner)} has no `{name}`{advice}")

    def _BinOp(self, node: ast.BinOp) -> Any:
        return operate(node.op, self.evaluate(node.left), self.evaluate(node.right))

    def _UnaryOp(self, node: ast.UnaryOp) -> Any:
        operand = self.evaluate(node.operand)
        return negation(operand) if isinstance(node.op, ast.Not) else operate(node.op, operand)

    def _Compare(self, node: ast.Compare) -> Any:
        def chain(left: Any, place: int) -> Any:
            right = self.evaluate(node.comparators[place])
            outcome = _compare(node.ops[place], left, right)
            if place + 1 == len(node.ops):
                return outcome
            return self.choose(outcome, lambda: chain(right, place + 1), lambda: outcome)

        return chain(self.evaluate(node.left), 0)

    def _BoolOp(self, node: ast.BoolOp) -> Any:
        def chain(place: int) -> Any:
            value = self.evaluate(node.values[place])
            if place + 1 == len(node.values):
                return value
            arms = [lambda: chain(place + 1), lambda: value]
            return self.choose(value, *(arms if isinstance(node.op, ast.And) else arms[::-1]))

        return chain(0)

    def _IfExp(self, node: ast.IfExp) -> Any:
        arms = (functools.partial(self.evaluate, arm) for arm in (node.body, node.orelse))
        return self.choose(self.evaluate(node.test), *arms)

    def _Call(self, node: ast.Call) -> Any:
        function, args = self.evaluate(node.func), self.items(node.args)
        kwargs: dict[str, Any] = {}
        for keyword in node.keywords:
            value = self.evaluate(keyword.value)
            kwargs.update(value if keyword.arg is None else {keyword.arg: value})
        return trace().call(function, *args, **kwargs)

    def _JoinedStr(self, node: ast.JoinedStr) -> Any:
        parts: list[str | text.Field] = []
        for piece in node.values:
            if not isinstance(piece, ast.FormattedValue):
                parts.append(self.evaluate(piece))
                continue
            value = self.evaluate(piece.value)
            if piece.conversion != -1 and not text.is_run_time(value):
                value = {"s": str, "r": repr, "a": ascii}[chr(piece.conversion)](value)
            spec = self.evaluate(piece.format_spec) if piece.format_spec else ""
            parts += text.parts_of(value, spec)
        return text.join(parts)

    def _ListComp(self, node: ast.ListComp | ast.GeneratorExp) -> Any:
        def expand(clauses: list[ast.comprehension]) -> Iterator[Any]:
            if not clauses:
                yield self.evaluate(node.elt)
                return
            for item in items_of(self.evaluate(clauses[0].iter)):
                self.assign(clauses[0].target, item)
                if all(self.evaluate(test) for test in clauses[0].ifs):
                    yield from expand(clauses[1:])

        outside = self.frame.variables
        self.frame.variables = dict(outside)
        try:
            return FrozenList(expand(node.generators))
        finally:
            self.frame.variables = outside

    _GeneratorExp = _ListComp
