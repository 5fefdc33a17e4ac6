"""What a gradient takes for granted about a launch's sizes. Other answers get another gradient."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..ir.builder import Builder
from ..ir.core import Constant, Region, Value
from ..ir.preamble import on_host
from ..ir.verifier import is_launch_constant
from .terms import Term

Arguments = Mapping[Value, Any]
"""For each parameter, a scalar, or something with a `shape` and `strides`."""


class Assumptions:
    def __init__(self, example: Arguments) -> None:
        self._example, self._parameters = example, Region(list(example))
        self._answers: dict[Value, bool] = {}
        self.builder = Builder(Region())
        """For conditions, which are in no kernel."""

    def term(self, value: Value | int) -> Term:
        return Term(self.builder, value)

    def knows(self, *values: Value) -> bool:
        """Whether the host can work them out before a launch."""
        return is_launch_constant(self._parameters, list(values))

    def grants(self, condition: Term) -> bool:
        """Whether the host can tell that it holds."""
        test = condition.value
        if isinstance(test, Constant):
            return bool(test.number)
        if not self.knows(test):
            return False
        (answer,) = on_host([test], self._example)
        return self._answers.setdefault(test, bool(answer))

    def hold(self, arguments: Arguments) -> bool:
        answers = on_host(list(self._answers), arguments)
        return all(bool(found) is wanted for found, wanted in zip(answers, self._answers.values()))
