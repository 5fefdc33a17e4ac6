"""Runs the statements of a function, and inlines the functions that it calls."""

from __future__ import annotations

import ast
import functools
import inspect
import types
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ..errors import CompileError
from ..ir.core import Constant, Value
from ..ir.dtypes import DType, boolean
from . import merging, text
from . import promotion as rules
from .context import builder, trace
from .expressions import Expressions, operate, truth
from .python_builtins import LoopRange, call_host, items_of
from .scopes import Frame, Unusable, as_constant
from .source import Definition, find_source
from .tiles import Tile, describe

MAX_CALL_DEPTH = 32
MAX_STATEMENTS = 100_000


class Returned(NamedTuple):
    value: Any


@dataclass(frozen=True, eq=False)
class Closure:
    """A function or lambda defined inside a kernel."""

    definition: Definition
    frame: Frame
    signature: inspect.Signature

    def __repr__(self) -> str:
        return "a function"


def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if isinstance(function, functools.partial):
        args = (*as_constant(function.args, "partial"), *args)
        return call(function.func, *args, **function.keywords | kwargs)
    if isinstance(function, types.MethodType):
        return call(function.__func__, function.__self__, *args, **kwargs)
    if isinstance(function, Closure):
        outer = function.frame
        source = replace(outer.source, definition=function.definition)
        frame = Frame(outer.function, source, builder().location, outer)
        return _inline(frame, function.signature, args, kwargs)
    package = (getattr(function, "__module__", None) or "").split(".")
    if package[0] == "numpy" or isinstance(function, np.ufunc):
        if text.is_run_time(args):
            name = function.__name__
            raise CompileError(f"NumPy's {name} cannot take a tile; use tile.{name} or its like")
    elif package[:2] == ["tiledsl", "frontend"] and isinstance(function, types.FunctionType):
        return function(*args, **kwargs)
    elif package[:2] == ["tiledsl", "runtime"]:
        raise CompileError(f"{describe(function)} is for the host; a kernel cannot call it")
    elif isinstance(function, types.FunctionType):
        frame = Frame(function, find_source(function), builder().location)
        return _inline(frame, inspect.signature(function, follow_wrapped=False), args, kwargs)
    if isinstance(function, DType):
        raise CompileError(f"a dtype cannot be called; use t.astype(tile.{function})")
    if not callable(function):
        raise CompileError(f"{describe(function)} is not a function")
    if isinstance(type(function).__call__, types.FunctionType):
        return call(type(function).__call__, function, *args, **kwargs)
    return call_host(function, list(args), kwargs)


def _inline(
    frame: Frame, signature: inspect.Signature, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        raise CompileError(f"in the call of `{frame.source.name}`: {error}") from None
    bound.apply_defaults()
    frame.variables = {name: as_constant(value, name) for name, value in bound.arguments.items()}
    state = trace()
    if state.call_depth >= MAX_CALL_DEPTH:
        raise CompileError(
            f"calls nest more than {MAX_CALL_DEPTH} deep. Every call is inlined, so recursion"
            " must end on a constant condition"
        )
    state.call_depth += 1
    try:
        return Walker(frame).function_body()
    finally:
        state.call_depth -= 1


def _own_nodes(nodes: Sequence[ast.AST]) -> Iterator[ast.AST]:
    """Every node in order, except inside nested functions and comprehensions."""
    for node in nodes:
        yield node
        if not isinstance(node, Definition | ast.ListComp | ast.GeneratorExp):
            yield from _own_nodes(list(ast.iter_child_nodes(node)))


def _returns(statements: Sequence[ast.stmt]) -> bool:
    return any(isinstance(node, ast.Return) for node in _own_nodes(statements))


def _assigned_names(nodes: Sequence[ast.AST]) -> list[str]:
    names = [
        node.id if isinstance(node, ast.Name) else node.name
        for node in _own_nodes(nodes)
        if isinstance(node, ast.FunctionDef)
        or (isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))
    ]
    return list(dict.fromkeys(names))


class Walker(Expressions):
    def function_body(self) -> Any:
        body = self.frame.source.definition.body
        if isinstance(body, ast.expr):
            return self.evaluate(body)
        outcome = self.block(body, [])
        return outcome and outcome.value

    def block(self, body: Sequence[ast.stmt], rest: Sequence[ast.stmt] | None) -> Returned | None:
        """`rest` is what the function does after `body`; inside a loop it is None."""
        state = trace()
        for place, statement in enumerate(body):
            with self.at(statement):
                state.statements += 1
                if state.statements > MAX_STATEMENTS:
                    raise CompileError(f"unrolled, this is over {MAX_STATEMENTS} statements long")
                if isinstance(statement, ast.If):
                    outcome = self._if(
                        statement, None if rest is None else [*body[place + 1 :], *rest]
                    )
                else:
                    handler = getattr(self, f"_{type(statement).__name__}", self.unsupported)
                    outcome = handler(statement)
            if outcome is not None:
                return outcome
        return None

    def _if(self, node: ast.If, rest: Sequence[ast.stmt] | None) -> Returned | None:
        with self.at(node.test):
            condition = truth(self.evaluate(node.test))
        if isinstance(condition, bool):
            return self.block(node.body if condition else node.orelse, rest)
        leaves = _returns([node])
        if leaves and rest is None:
            raise CompileError("`return` under a run-time condition is not supported in a loop")
        before = self.frame.variables

        def arm(body: list[ast.stmt]) -> merging.Variables:
            self.frame.variables = dict(before)
            if not leaves:
                self.block(body, None)
                return self.frame.variables
            # An arm that does not return goes on with the rest of the function.
            outcome = self.block([*body, *(rest or ())], [])
            return {"return": outcome and outcome.value}

        merged = merging.branch(condition, [lambda: arm(node.body), lambda: arm(node.orelse)])
        if not leaves:
            self.frame.variables = merged
            return None
        if isinstance(merged["return"], Unusable):
            raise CompileError(merged["return"].reason.replace("`return`", "the result"))
        return Returned(merged["return"])

    def _For(self, node: ast.For) -> Returned | None:
        if node.orelse:
            raise CompileError("a loop cannot have an `else` inside a kernel")
        iterable = self.evaluate(node.iter)
        if isinstance(iterable, range):
            iterable = LoopRange((iterable.start, iterable.stop, iterable.step))
        with self.at(node.iter):
            if isinstance(iterable, LoopRange):
                bounds = [rules.as_index(bound, "a range's bound") for bound in iterable.bounds]
            else:
                items = items_of(iterable)
        if isinstance(iterable, LoopRange):
            self._loop(node, bounds)
            return None
        for item in items:
            self.assign(node.target, item)
            if (outcome := self.block(node.body, None)) is not None:
                return outcome
        return None

    def _loop(self, node: ast.For, bounds: list[Value]) -> None:
        if bounds[2] == Constant(0, bounds[2].dtype):
            raise CompileError("a range's step cannot be zero")

        def trip(index: Tile, variables: merging.Variables) -> merging.Variables:
            self.frame.variables = variables
            self.assign(node.target, index)
            if self.block(node.body, None) is not None:
                raise CompileError("`return` is not supported in a run-time loop")
            return self.frame.variables

        assigned = _assigned_names([node.target, *node.body])
        loop = merging.Loop(bounds, self.frame.variables, assigned)
        self.frame.variables = loop.run(trip, self.frame.assigned_at)

    def _Return(self, node: ast.Return) -> Returned:
        return Returned(node.value and self.evaluate(node.value))

    def _Pass(self, node: ast.Pass) -> None:
        pass

    def _Expr(self, node: ast.Expr) -> None:
        self.evaluate(node.value)

    def _Assign(self, node: ast.Assign) -> None:
        value = self.evaluate(node.value)
        for target in node.targets:
            self.assign(target, value)

    def _AnnAssign(self, node: ast.AnnAssign) -> None:
        if node.value is not None:
            self.assign(node.target, self.evaluate(node.value))

    def _AugAssign(self, node: ast.AugAssign) -> None:
        old = self.evaluate(node.target)
        self.assign(node.target, operate(node.op, old, self.evaluate(node.value)))

    def _Assert(self, node: ast.Assert) -> None:
        condition = truth(self.evaluate(node.test))
        if condition is True:
            return
        parts: list[str | text.Field] = [f"`assert {ast.unparse(node.test)}` failed"]
        if node.msg is not None:
            parts += [": ", *text.parts_of(self.evaluate(node.msg))]
        elif isinstance(node.test, ast.Compare) and len(node.test.ops) == 1:
            left, right = map(self.evaluate, (node.test.left, *node.test.comparators))
            parts += [": it compares ", *text.parts_of(left), " with ", *text.parts_of(right)]
        message = [
            part if isinstance(part, str) else "?" if part.tile.shape else part.tile._value
            for part in parts
        ]
        trace().check(
            Constant(False, boolean) if condition is False else condition, message, always=False
        )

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
