"""Calls, which are inlined, and the simple statements."""

from __future__ import annotations

import ast
import functools
import inspect
import types
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..errors import CompileError
from ..ir.core import Constant
from ..ir.dtypes import DType, boolean
from . import text
from .context import builder, trace
from .expressions import operate, truth
from .flow import Flow
from .python_builtins import call_host
from .scopes import Frame, as_constant
from .source import Definition, find_source
from .tiles import describe

MAX_CALL_DEPTH = 32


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


class Walker(Flow):
    """The statements that do not steer control."""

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
