"""Python's operators and tests. Constants fold in Python; tiles build IR by their own operators."""

from __future__ import annotations

import ast
import functools
import operator
from collections.abc import Callable
from typing import Any

from ..errors import CompileError
from ..ir.core import Constant, Value, slice_of
from ..ir.dtypes import boolean
from . import limits, merging, text
from . import promotion as rules
from .context import FUNCTIONS, builder, trace
from .host_values import is_stand_in, leaves, observe
from .iterators import DONE, Iterator, Lookahead, LoopRange, as_sequence, items_of, iterate
from .lists import FrozenList, ListOrTuple
from .sums import SumElements
from .tiles import Tile, describe, number
from .views import Partition, Tensor, as_operand


def truth(value: Any) -> bool | Value:
    """A condition: decided now, or a bool scalar."""
    if type(value) in (bool, int, tuple, FrozenList):
        return bool(value)
    if not isinstance(value, Tile):
        return bool(observe(bool, value))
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


def choose(test: Any, chosen: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    condition = truth(test)
    if isinstance(condition, bool):
        trace().usage.skips += 1
        return chosen() if condition else otherwise()
    return merging.either(condition, chosen, otherwise)


def any_of(iterator: Iterator, test: Callable[[Any], Any]) -> Any:
    """Whether `test` holds for an item. No later item of a generator is made."""
    found: Any = False
    ahead = Lookahead(iterator)
    while found is not True:
        if found is not False and not ahead.is_harmless():
            found = choose(found, lambda: True, lambda: any_of(iterator, test))
            break
        if (item := iterator.advance()) is DONE:
            break
        if not isinstance(condition := truth(test(item)), bool):
            limits.spend(1)
            found = found | number(condition)
        elif condition:
            found = True
    ahead.finish()
    return found


def operate(function: Callable[..., Any], *operands: Any) -> Any:
    """Apply an arithmetic operator or an ordering."""
    if any(isinstance(each, Tensor) for each in operands):
        operands = tuple(map(as_operand, operands))
    if any(map(rules.shape_of, operands)):
        operands = tuple(FUNCTIONS["asarray"](o) if isinstance(o, tuple) else o for o in operands)
    if all(isinstance(each, Tile | int | float) for each in operands):
        limits.before_call(function, operands)
        if function is operator.pos and python_types(operands[0]) == {bool}:
            return operands[0] + 0
        return function(*operands)
    if function is operator.mod and isinstance(operands[0], str):
        template, values = operands
        is_one_list = isinstance(values, FrozenList) and len(values) == 1
        return text.formatted(function, template, (values,) if is_one_list else values)
    operands = tuple(map(as_sequence, operands))
    for operand in operands:
        if isinstance(operand, Tensor | Partition):
            rules.dtype_of(operand)  # Its error says how to load a tile.
    limits.before_call(function, operands)
    result = observe(function, *operands)
    is_list = type(result) is tuple and any(isinstance(each, FrozenList) for each in operands)
    return FrozenList(result) if is_list else result


def update(function: Callable[..., Any], old: Any, operand: Any) -> Any:
    """`old += operand` and its like."""
    if isinstance(old, dict | set):
        kind = type(old).__name__
        trace().warn(f"this makes a new {kind}, and its other names keep the old; write a = a | b")
    if isinstance(old, Tensor | SumElements):
        old._update(function, operand)
        return old
    if not isinstance(old, FrozenList):
        return operate(function, old, operand)
    if function is operator.add and not isinstance(operand, tuple):
        operand = items_of(operand)
    return old.become(operate(function, old, operand))


def equal(a: Any, b: Any) -> Any:
    if isinstance(a, tuple) and isinstance(b, tuple):
        if len(a) == len(b) and a is not b and ListOrTuple in (type(a), type(b)):
            raise CompileError(
                "whether this is a list or a tuple depends on a run-time branch or loop;"
                " convert it with tuple(...)"
            )
        if isinstance(a, FrozenList) != isinstance(b, FrozenList):
            trace().warn("a list never equals a tuple; convert it with tuple(...)")
            return False
        if len(a) != len(b):
            return False
        if text.is_run_time((a, b)) or limits.size_of(a) > len(a):
            limits.spend(len(a) * limits.CONSTANT_STEP)
            return functools.reduce(operator.and_, map(_same_or_equal, a, b), True)
    return _compared(operator.eq, a, b)


def _same_or_equal(a: Any, b: Any) -> Any:
    """How the items of containers compare: a NaN is found by its identity."""
    return True if a is b and not rules.shape_of(a) else equal(a, b)


def unequal(a: Any, b: Any) -> Any:
    if isinstance(a, tuple) and isinstance(b, tuple):
        return negation(equal(a, b))
    return _compared(operator.ne, a, b)


def _compared(function: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
    """A view is compared by its elements with numbers, and with those of another."""
    for view, other in ((a, b), (b, a)):
        if isinstance(view, Tensor | Partition) and isinstance(other, Tile | int | float):
            return operate(function, a, b)
        if rules.shape_of(view) and isinstance(other, tuple):
            return operate(function, a, b)
    if isinstance(a, Tensor) and isinstance(b, Tensor) and a._is_one_tile and b._is_one_tile:
        return operate(function, a, b)
    return observe(function, a, b)


def contains(container: Any, item: Any) -> Any:
    if isinstance(container, Tile):
        raise CompileError("`in` does not search a tile; write (t == value).any()")
    if isinstance(container, Iterator):
        return any_of(iterate(container), functools.partial(_same_or_equal, item))
    if isinstance(container, set | frozenset) and text.is_run_time(item):
        container = tuple(container)
    if text.is_run_time(item) or (isinstance(container, tuple) and text.is_run_time(container)):
        items = items_of(container)
        limits.spend(len(items))
        return functools.reduce(operator.or_, (_same_or_equal(item, x) for x in items), False)
    if isinstance(container, tuple) and isinstance(item, tuple):
        limits.spend(len(container) // 100)
        return any(_same_or_equal(item, each) for each in container)
    if not isinstance(container, dict | set | frozenset) and type(item) is not int:
        limits.spend_on_items(limits.size_of(container))
    return observe(operator.contains, container, item)


def identical(a: Any, b: Any) -> Any:
    if a is b or a is None or b is None:
        return a is b
    if isinstance(a, FrozenList) and isinstance(b, FrozenList) and a.identity is b.identity:
        return True
    if merging.is_numeric(a) and merging.is_numeric(b) and text.is_run_time((a, b)):
        if rules.is_number(a) and rules.is_number(b):
            return _identical_numbers(a, b)
        if isinstance(a, bool) or isinstance(b, bool):
            trace().warn("a tile is never `True` or `False` itself; test it without `is`")
            return False
    chosen = trace().chosen
    may_be_one = isinstance(a, Tile) == isinstance(b, Tile) and text.is_run_time((a, b))
    if may_be_one and any(isinstance(leaf, Tile) and id(leaf) in chosen for leaf in leaves((a, b))):
        raise CompileError("which object this is depends on a run-time branch or loop; use ==")
    return False


def _identical_numbers(a: Any, b: Any) -> Any:
    kinds = python_types(a) & python_types(b)
    if not kinds:
        return False
    if python_types(a) == python_types(b) == {bool}:
        return a == b
    raise CompileError(f"`is` cannot compare {describe(a)} with {describe(b)}; use ==")


def python_types(value: Any) -> set[type]:
    """The types that a value may have when the same code runs in Python."""
    if isinstance(value, Tile) and value._is_number:
        kinds = (bool, int, float)
        widest = rules.level(value.dtype)
        narrower = trace().widened if trace().widened and _comes_from_a_choice(value) else ()
        return {kinds[level] for level in (*narrower, widest) if level <= widest}
    if isinstance(value, ListOrTuple):
        return {list, tuple}
    if is_stand_in(value):
        return {value.stands_for}
    stand_ins = {FrozenList: list, text.Text: str, LoopRange: range}
    return {stand_ins.get(type(value), type(value))}


def _comes_from_a_choice(value: Tile) -> bool:
    chosen = (leaf._value for leaf in trace().chosen.values() if isinstance(leaf, Tile))
    return not slice_of([value._value]).isdisjoint(chosen)


def is_instance(value: Any, classes: Any) -> bool:
    if not isinstance(value, FrozenList | ListOrTuple) and isinstance(value, classes):
        return True  # A run-time number is a `Tile` too.
    answers = {issubclass(kind, classes) for kind in python_types(value)}
    if len(answers) > 1:
        raise CompileError(
            "the type of this may depend on a run-time branch or loop;"
            " give it one type there, with int(), float() or tuple()"
        )
    return answers.pop()


ARITHMETIC: dict[type[ast.AST], Callable[..., Any]] = {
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
}
COMPARISONS: dict[type[ast.AST], Callable[[Any, Any], Any]] = {
    ast.Lt: functools.partial(operate, operator.lt),
    ast.LtE: functools.partial(operate, operator.le),
    ast.Gt: functools.partial(operate, operator.gt),
    ast.GtE: functools.partial(operate, operator.ge),
    ast.Eq: equal,
    ast.NotEq: unequal,
    ast.Is: identical,
    ast.IsNot: lambda a, b: negation(identical(a, b)),
    ast.In: lambda item, container: contains(container, item),
    ast.NotIn: lambda item, container: negation(contains(container, item)),
}
