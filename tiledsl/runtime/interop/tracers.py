"""PyTorch's tracers record only its own operators, so they would leave a launch out."""

from __future__ import annotations

import functools
import inspect
import traceback
from collections.abc import Callable
from sys import modules
from typing import Any, ParamSpec, TypeVar

from ...errors import LaunchError

P = ParamSpec("P")
T = TypeVar("T")


@functools.cache
def _probes() -> tuple[Callable[[], Any], ...]:
    """Every launch asks these, so they are looked up once. Older releases lack some."""
    import torch

    fx = torch.fx._symbolic_trace
    return (
        torch._C._is_tracing,
        getattr(fx, "is_fx_symbolic_tracing", fx.is_fx_tracing),
        getattr(getattr(torch, "compiler", None), "is_compiling", bool),
    )


def tracer() -> str | None:
    """The one that is recording this thread. Inside an operator that it has recorded, none is."""
    if modules.get("torch") is None:
        return None
    is_jit, is_fx, is_compiling = _probes()
    if is_jit():
        return "torch.jit.trace"
    return _fx_tracer() if is_fx() or is_compiling() else None


def quick_probes() -> tuple[Callable[[], bool], dict[str, Any], str]:
    """For a plan. Nothing is tracing while that function, and that entry of the dict, are False."""
    return _probes()[0], vars(modules["torch"].fx._symbolic_trace), "_is_fx_tracing_flag"


def _fx_tracer() -> str | None:
    """The flags that lead here may have been set by another thread."""
    from torch.fx import Tracer
    from torch.fx.experimental.proxy_tensor import PythonKeyTracer, get_proxy_mode

    if get_proxy_mode() is not None:
        return "make_fx or torch.export"
    trace = inspect.unwrap(Tracer.trace).__code__  # torch.compile wraps it.
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code is trace:
            is_make_fx = isinstance(frame.f_locals["self"], PythonKeyTracer)
            return None if is_make_fx else "torch.fx.symbolic_trace"
    return None


def refuse_if_traced(what: str) -> None:
    if name := tracer():
        raise LaunchError(
            f"{name} is tracing, and would leave out {what}; call kernels through tile.torch_op,"
            " and the library through tiledsl.kernels.torch"
        )


_dynamo_probes: list[Callable[[], Any]] = []
"""Every launch asks these. A cached function would cost as much again."""


def is_under_dynamo() -> bool:
    """Whether torch.compile is tracing the caller, or may trace the functions that it calls."""
    if _dynamo_probes:
        return _dynamo_probes[0]() or _dynamo_probes[1]() is not None
    if "torch._dynamo" not in modules:
        return False
    torch = modules["torch"]
    if torch.compiler.is_dynamo_compiling():
        return True
    hook = getattr(torch._C._dynamo.eval_frame, "get_eval_frame_callback", lambda: None)
    _dynamo_probes[:] = torch.compiler.is_dynamo_compiling, hook
    return hook() is not None


def outside_dynamo(function: Callable[P, T]) -> Callable[P, T]:
    """torch.compile breaks its graph at `function`. It would turn its NumPy into PyTorch."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        run = function
        if is_under_dynamo():
            run = modules["torch"].compiler.disable(function)
        return run(*args, **kwargs)

    return call
