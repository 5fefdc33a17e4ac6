"""The call of a kernel that has sums, as calls of ordinary kernels that share a workspace."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ...codegen.sums.planning import Arrangement, Part
from ...frontend.parameters import Parameter, Role
from ..compile.sums import SummingVariants, settings_of, view_of
from .arguments import ArrayArgument
from .calls import Call

_WORKSPACE = Parameter("workspace", Role.MUT)


def calls_in(call: Call, arrangement: Arrangement) -> Iterator[Call]:
    assert isinstance(call.variants, SummingVariants)

    def argument(each: Any) -> Any:
        if isinstance(each, Part):
            return ArrayArgument(_WORKSPACE, None, view_of(each), None, None, None, None, True)
        return call.arguments[each] if type(each) is int else each

    for step in arrangement.steps:
        variants = call.variants.named(step.kernel, arrangement.scheme)
        settings = settings_of(step, call.aliases, call.options)
        yield Call(variants, list(map(argument, step.arguments)), *settings, call.stream)
