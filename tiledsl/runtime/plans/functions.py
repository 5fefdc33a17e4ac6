"""Plans for whole host functions, so that checks and choices are made once for a kind of call."""

from __future__ import annotations

import functools
from collections.abc import Callable
from sys import modules
from typing import Any, ParamSpec, TypeVar

from ..interop.tracers import is_under_dynamo
from . import DECLINED, Plans

P = ParamSpec("P")
T = TypeVar("T")


def planned(function: Callable[P, T]) -> Callable[P, T]:
    """For one that depends only on its arguments, and only allocates arrays and launches kernels.

    It has to take `tile.Array`s, which stand in for any others while its plan is made.
    """
    plans = Plans()

    def ordinary(args: Any, kwargs: Any) -> T:
        return function(*args, **kwargs or {})

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if "torch._dynamo" in modules and is_under_dynamo():
            return function(*args, **kwargs)
        if (result := plans.first(None, args, kwargs or None)) is DECLINED:
            result = plans.run(ordinary, None, args, kwargs or None)
        return result  # type: ignore[no-any-return]

    return call
