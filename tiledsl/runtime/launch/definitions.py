"""What lies behind a `Kernel` and its copies: the signature, the traces and the plans."""

from __future__ import annotations

import abc
import ast
import functools
import inspect
import threading
import types
from collections.abc import Hashable, Sequence
from typing import Any

from ...errors import CompileError, LaunchError
from ...frontend.entry import CallForm
from ...frontend.parameters import Parameter, annotation_scope, read_parameters
from ...frontend.source import Source, find_source, read_lines
from ...frontend.tracing import trace_kernel
from ..compile.interface import Interface
from ..compile.sums import variants_of
from ..compile.variants import Variants


class Binder:
    """Matches the arguments of a call to a signature."""

    def __init__(self, name: str, signature: inspect.Signature) -> None:
        self.name, self.signature = name, signature
        kinds = [each.kind for each in signature.parameters.values()]
        self.arity = -1 if inspect.Parameter.KEYWORD_ONLY in kinds else len(kinds)
        """A call with this many arguments, all positional, needs no binding."""
        self._bindings: dict[Hashable, list[tuple[str, Any]]] = {}

    def bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """The value of each parameter. Python's own binding is slow, so its outcome is kept."""
        pattern = len(args), *kwargs
        if (rest := self._bindings.get(pattern)) is None:
            try:
                self.signature.bind(*args, **kwargs)
            except TypeError as error:
                raise LaunchError(f"{self.name}(): {error}") from None
            declared = list(self.signature.parameters.values())[len(args) :]
            rest = self._bindings[pattern] = [(each.name, each.default) for each in declared]
        return (*args, *[kwargs.get(*each) for each in rest]) if rest else tuple(args)

    def unbind(self, values: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments of a call that gives each parameter its value."""
        bound = self.signature.bind_partial()
        bound.arguments.update(zip(self.signature.parameters, values))
        return bound.args, bound.kwargs


class Definition(Binder, abc.ABC):
    """What all the copies of a kernel with other options or grids share."""

    def __init__(self, name: str, signature: inspect.Signature) -> None:
        super().__init__(name, signature)
        self.plans: dict[Hashable, Any] = {}
        """For each choice of options."""

    @property
    @abc.abstractmethod
    def parameters(self) -> list[Parameter]: ...

    @abc.abstractmethod
    def variants(self, key: Hashable, form: CallForm, arguments: Sequence[Any]) -> Variants:
        """`key` is equal for calls whose forms compile alike. `arguments` give static values."""


class Function(Definition):
    """A kernel that is written in Python."""

    def __init__(self, function: types.FunctionType) -> None:
        super().__init__(function.__name__, inspect.signature(function))
        self.function, self.declared = function, inspect.unwrap(function)
        self.lines = read_lines(self.declared)  # Now, before an edit can change the file.
        self.code, self.scope = self.declared.__code__, annotation_scope(self.declared)
        self.traces: dict[Hashable, list[Variants]] = {}
        """For each key, one for each choice of static values."""
        self.lock = threading.RLock()

    @functools.cached_property
    def source(self) -> Source:
        return find_source(self.declared, self.lines)

    @functools.cached_property
    def parameters(self) -> list[Parameter]:
        return read_parameters(self.declared, self.source, self.scope)

    def variants(self, key: Hashable, form: CallForm, arguments: Sequence[Any]) -> Variants:
        def find() -> Variants | None:
            return next(
                (each for each in self.traces.get(key, ()) if each.preamble.fits(arguments)), None
            )

        known = find()
        if known is not None and known.traced.dependencies.hold():
            return known
        with self.lock:
            if (newest := find()) is not None and newest is not known:
                return newest
            self._follow_code()
            traced = trace_kernel(self.function, self.source, self.parameters, form, arguments)
            interface = Interface(self.signature, self.parameters, form, traced.pieces_read)
            variants = variants_of(self.source.text, traced, interface)
            self.traces[key] = [variants, *(v for v in self.traces.get(key, ()) if v is not known)]
            if known is not None:
                for plans in list(self.plans.values()):
                    plans.clear()  # They would keep the old code loaded.
            return variants

    def _follow_code(self) -> None:
        """A function can be given new code in place, as by IPython's %autoreload."""
        if self.declared.__code__ is self.code:
            return
        source = find_source(self.declared)
        if ast.dump(source.definition.args) != ast.dump(self.source.definition.args):
            raise CompileError(
                f"the parameters of `{self.name}` have changed; apply @tile.entry to it again",
                source.locate(source.definition, None),
            )
        self.source, self.code = source, self.declared.__code__
