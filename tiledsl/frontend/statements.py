"""Calls, which are inlined, and the simple statements."""

from __future__ import annotations

import ast
import enum
import functools
import inspect
import types
from collections.abc import Sequence
from dataclasses import dataclass, is_dataclass, replace
from typing import Any

import numpy as np

from ..errors import CompileError
from ..ir.core import Constant, Region, Value
from ..ir.dtypes import DType, boolean
from . import (
    advice,
    arithmetic,
    cells,
    debugging,
    limits,
    numpy_calls,
    operators,
    standard_library,
    surprises,
    text,
)
from . import promotion as rules
from .context import FUNCTIONS, builder, trace
from .fingerprints import can_change
from .flow import Flow
from .host_values import as_constant, as_tile, is_traced, leaves, observe
from .iterators import drained, items_of
from .lists import Change, current
from .merging import quoted
from .python_builtins import Partial, call_host
from .scopes import Frame
from .source import Definition, find_source
from .tiles import Tile, describe
from .views import Partition, Tensor, as_operand

_LANGUAGE = ["tiledsl", "frontend"], ["tiledsl", "array_api"]


@dataclass(frozen=True, eq=False)
class Closure:
    """A function or lambda defined inside a kernel."""

    definition: Definition
    frame: Frame
    signature: inspect.Signature

    stands_for = types.FunctionType

    def __repr__(self) -> str:
        return "a function"


def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    watch = trace().dependencies.watch
    if isinstance(function, functools.partial):
        if not isinstance(function, Partial):
            _watch_partial(function)
        keywords = {name: as_constant(value, name) for name, value in function.keywords.items()}
        args = (*as_constant(function.args, "partial"), *args)
        return call(function.func, *current(args), **current(keywords) | kwargs)
    if id(function) in standard_library.BY_ID:
        return standard_library.BY_ID[id(function)](*args, **kwargs)
    if function is breakpoint:
        return debugging.open_debugger(*args, **kwargs)
    if getattr(function, "__name__", None) == "set_trace":
        raise CompileError(
            "a debugger would stop in the compiler; stop the kernel with breakpoint()"
        )
    if isinstance(function, Change):
        return function.apply(*map(items_of, args) if function.name == "extend" else args, **kwargs)
    if isinstance(function, enum.EnumType):
        if text.is_run_time(args):
            raise CompileError(f"a member of {function.__name__} is a constant; compare its .value")
        return observe(function, *args, **kwargs)
    if isinstance(function, type) and is_dataclass(function):
        raise CompileError(
            f"a kernel cannot make a dataclass; declare {function.__name__} as a typing.NamedTuple"
        )
    if isinstance(function, types.MethodType):
        if function.__module__ == "collections" and function.__name__ in ("_replace", "_asdict"):
            return function(*args, **kwargs)  # It reads nothing of a record's members.
        return call(function.__func__, function.__self__, *args, **kwargs)
    if isinstance(function, Closure):
        outer = function.frame
        source = replace(outer.source, definition=function.definition)
        frame = Frame(outer.function, source, builder().location, outer)
        return _inline(frame, _bound(frame, function.signature, args, kwargs))
    if isinstance(function, DType) or (
        isinstance(function, type) and issubclass(function, np.generic)
    ):
        if len(args) != 1 or kwargs:
            raise CompileError(f"{describe(function)} converts one value")
        return arithmetic.astype(args[0], rules.as_dtype(function))
    package = (getattr(function, "__module__", None) or "").split(".")
    if numpy_calls.is_numpys(function):
        return _call_numpy(function, args, kwargs)
    if package[:2] in _LANGUAGE and isinstance(function, types.FunctionType):
        return _call_language(function, args, kwargs)
    if package[:2] == ["tiledsl", "runtime"]:
        raise CompileError(f"{describe(function)} is for the host; a kernel cannot call it")
    if isinstance(function, types.FunctionType):
        return _call_python(function, args, kwargs)
    if not callable(function):
        raise CompileError(f"{describe(function)} is not a function")
    if isinstance(type(function).__call__, types.FunctionType):
        return call(watch("@.__call__", type(function)), function, *args, **kwargs)
    return call_host(function, list(args), kwargs)


def _watch_partial(function: functools.partial[Any]) -> None:
    watch = trace().dependencies.watch
    if can_change(function.args):
        watch("@.args", function)
    watch("@.__len__()", function.keywords)
    for name in function.keywords:
        watch(f"@[{name!r}]", function.keywords)


def _call_numpy(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Of constants, NumPy works out the result itself, and an array becomes a tile."""
    name, given = numpy_calls.name_of(function), (*args, *kwargs.values())
    is_ours = any(map(is_traced, leaves(given))) or any(type(each) is DType for each in given)
    if numpy_calls.is_random(function):
        raise CompileError(advice.RANDOM)
    if name is None:
        if is_ours:
            raise CompileError(numpy_calls.refusal(function))
        return call_host(function, list(args), kwargs)
    if is_ours and isinstance(function, np.ufunc):
        dtype, asarray = kwargs.pop("dtype", None), numpy_calls.counterpart("asarray")
        args = [asarray(a, dtype) if isinstance(a, tuple) or dtype is not None else a for a in args]
    if is_ours or name in numpy_calls.MAKERS:
        return _call_language(numpy_calls.counterpart(name), args, kwargs)
    limits.spend_on_items(limits.size_of(given))
    return _from_numpy(observe(function, *args, **kwargs), name)


def _from_numpy(result: Any, name: str) -> Any:
    if type(result) in (tuple, list):
        return tuple(_from_numpy(each, name) for each in result)
    if not isinstance(result, np.ndarray):
        return as_constant(result, name)
    limits.spend(result.size)
    return as_tile(result)


def _call_language(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    kwargs = numpy_calls.our_keywords(function.__name__, kwargs)
    args, kwargs = list(map(drained, args)), {name: drained(v) for name, v in kwargs.items()}
    if (first := _first_operand(function, args)) is not None:
        args = [*args[:first], *map(as_operand, args[first:])]
        kwargs = {name: as_operand(value) for name, value in kwargs.items()}
    with cells.undone() as written:
        result = function(*args, **kwargs)
    if written:
        raise CompileError(f"a combining function cannot change {quoted(next(iter(written)))}")
    return result


def _first_operand(function: Any, args: Sequence[Any]) -> int | None:
    """From which argument on a function takes tiles. One such as `list.append` takes anything."""
    name = function.__name__
    if args and getattr(type(args[0]), name, None) is function:
        is_ours = isinstance(args[0], Tile | Tensor | Partition)
        if is_ours and name not in ("view_like", "load_like"):
            return 1
    is_numeric = FUNCTIONS.get(name) is function or ".array_api." in function.__module__
    return 0 if is_numeric else None


def _call_python(function: types.FunctionType, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    state = trace()
    if function not in state.inlined:
        state.dependencies.watch("@.__code__", function)
        signature = inspect.signature(function, follow_wrapped=False)
        state.inlined[function] = find_source(function), signature
    source, signature = state.inlined[function]
    frame = Frame(function, source, builder().location)
    bound = _bound(frame, signature, args, kwargs)
    for name, parameter in signature.parameters.items():
        if name not in bound.arguments and parameter.default is not parameter.empty:
            is_named = parameter.kind is parameter.KEYWORD_ONLY
            read = f"@.__kwdefaults__[{name!r}]" if is_named else "@.__defaults__"
            state.dependencies.watch(read, function)
    return _inline(frame, bound)


def _bound(
    frame: Frame, signature: inspect.Signature, args: Sequence[Any], kwargs: dict[str, Any]
) -> inspect.BoundArguments:
    try:
        return signature.bind(*args, **kwargs)
    except TypeError as error:
        raise CompileError(f"in the call of `{frame.source.name}`: {error}") from None


def _inline(frame: Frame, bound: inspect.BoundArguments) -> Any:
    bound.apply_defaults()
    arguments = {name: as_constant(value, name) for name, value in bound.arguments.items()}
    state = trace()
    if state.call_depth >= limits.MAX_CALL_DEPTH:
        raise CompileError(
            f"calls nest more than {limits.MAX_CALL_DEPTH} deep. Every call is inlined, so"
            " recursion must end on a constant condition"
        )
    state.call_depth += 1
    try:
        return Walker(frame).function_body(arguments)
    finally:
        state.call_depth -= 1


class Walker(Flow):
    """The statements that do not steer control."""

    def _Pass(self, node: ast.Pass) -> None:
        pass

    def _Expr(self, node: ast.Expr) -> None:
        with surprises.discarding(node.value) as results:
            results.append(self.evaluate(node.value))

    def _Nonlocal(self, node: ast.Nonlocal) -> None:
        pass  # `names_of` has seen it.

    def _Assign(self, node: ast.Assign) -> None:
        value = self.evaluate(node.value)
        for target in node.targets:
            self.assign(target, value)

    def _AnnAssign(self, node: ast.AnnAssign) -> None:
        if node.value is not None:
            self.assign(node.target, self.evaluate(node.value))

    def _AugAssign(self, node: ast.AugAssign) -> None:
        target, function = node.target, operators.ARITHMETIC[type(node.op)]
        if not isinstance(target, ast.Subscript):
            old = self.evaluate(target)
            operand = self.evaluate(node.value)
            self.assign(target, operators.update(function, current(old), operand))
            return
        container, key = self.parts(target)
        with self.at(target):
            old = self.subscript(target, container, key)
        new = operators.update(function, old, self.evaluate(node.value))
        if not isinstance(old, Tensor):  # A view has been updated in place.
            with self.at(target):
                self.store(container, key, new)

    def _Assert(self, node: ast.Assert) -> None:
        test, operands = node.test, []
        if isinstance(test, ast.Compare) and len(test.ops) == 1:
            operands = [self.evaluate(test.left), self.evaluate(test.comparators[0])]
            with self.at(test):
                outcome = operators.COMPARISONS[type(test.ops[0])](*operands)
        else:
            outcome = self.evaluate(test)
        if (condition := operators.truth(outcome)) is True:
            trace().usage.skips += 1
            return
        parts: list[str | text.Field] = [f"`assert {ast.unparse(test)}` failed"]
        build, making = builder(), Region()
        if node.msg is not None:
            # Python evaluates it only on failure, so whatever it does is dropped.
            with build.region() as making, cells.undone():
                parts += [": ", *text.parts_of(self.evaluate(node.msg))]
        elif operands:
            left, right = map(text.parts_of, operands)
            parts += [": it compares ", *left, " with ", *right]

        def shown(value: Value) -> str | Value:
            return "?" if value.shape or build.depth(value) >= len(build.scopes) else value

        message = [part if isinstance(part, str) else shown(part.tile._value) for part in parts]
        holds = Constant(False, boolean) if condition is False else condition
        if (check := trace().check(holds, message, always=False)) and check.kind == "assert":
            debugging.explain_failure(self.frame, test, parts, making)

    def _FunctionDef(self, node: ast.FunctionDef) -> None:
        if node.decorator_list:
            raise CompileError("a function defined inside a kernel cannot have decorators")
        self.bind(node.name, self._Lambda(node))

    def _Lambda(self, node: Definition) -> Closure:
        spec, new = node.args, inspect.Parameter
        positional = [new(a.arg, new.POSITIONAL_ONLY) for a in spec.posonlyargs]
        positional += [new(a.arg, new.POSITIONAL_OR_KEYWORD) for a in spec.args]
        named = [new(a.arg, new.KEYWORD_ONLY) for a in spec.kwonlyargs]
        defaults = (
            [None] * (len(positional) - len(spec.defaults)) + spec.defaults + spec.kw_defaults
        )
        parameters = [
            parameter.replace(default=self.evaluate(default)) if default else parameter
            for parameter, default in zip(positional + named, defaults)
        ]
        if spec.vararg:
            parameters.insert(len(positional), new(spec.vararg.arg, new.VAR_POSITIONAL))
        if spec.kwarg:
            parameters.append(new(spec.kwarg.arg, new.VAR_KEYWORD))
        return Closure(node, self.frame, inspect.Signature(parameters))
