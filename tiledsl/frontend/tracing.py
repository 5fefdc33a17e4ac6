"""Turns a kernel's function into tile IR, for one choice of dtypes, ranks and constants."""

from __future__ import annotations

import functools
import inspect
import types
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..errors import CompileError, Location, warn
from ..ir.builder import Builder
from ..ir.core import Kernel, Region
from ..ir.masking import mask_gathers
from ..ir.verifier import verify
from . import surprises
from .context import ACTIVE, NeedsTuples, Trace
from .dependencies import Dependencies
from .entry import CallForm, Entry
from .parameters import Parameter
from .probes import NeedsSteps, Probes
from .scopes import Frame
from .source import Source
from .statements import Walker, call
from .unrolling import Place, Unrolling


class Traced(NamedTuple):
    kernel: Kernel
    """Its parameters are the arrays and run-time scalars in order, then an explicit grid."""
    dependencies: Dependencies
    pieces_read: dict[str, set[str | None]]
    probed: Callable[[], Kernel] | None = None
    """Gives what the `cpu` device runs, if that is more than `kernel`."""


def trace_kernel(
    function: types.FunctionType,
    source: Source,
    parameters: Sequence[Parameter],
    form: CallForm,
    arguments: Sequence[Any],
    *,
    keeps_rules: bool = False,
) -> Traced:
    """`arguments` has one for each parameter of the IR. Only `tile.static` looks at them."""
    tuples: dict[Location | None, bool] = {}
    has_steps, unrolled = False, set[Place]()
    while True:
        probes, unrolling = Probes(has_steps), Unrolling(unrolled)
        builder = Builder(body := Region())
        state = Trace(builder, call, tuples, probes, unrolling, arguments, keeps_rules)
        entry = Entry(state, parameters, form)
        try:
            _walk(state, function, source, entry.variables)
            break
        except NeedsTuples as needed:
            assert needed.places.keys() - tuples
            tuples |= needed.places
        except NeedsSteps:
            has_steps = True
        except CompileError as error:
            if not unrolling.may_cure(error.message):
                raise
    kernel = mask_gathers(entry.finish(raw := Kernel(function.__name__, body)))
    verify(kernel)
    for (message, _, _), location in () if keeps_rules else state.warnings.items():
        warn(message, location)
    probed = functools.cache(lambda: entry.finish(probes.put_into(raw)))
    return Traced(kernel, state.dependencies, state.pieces_read, probed if probes else None)


def _walk(
    state: Trace,
    function: types.FunctionType,
    source: Source,
    make_arguments: Callable[[], dict[str, Any]],
) -> None:
    frame = Frame(inspect.unwrap(function), source, None)
    here = state.builder.location = source.locate(source.definition, None)
    token = ACTIVE.set(state)
    try:
        values = make_arguments()
        if frame.function is function:
            state.dependencies.watch("@.__code__", function)
            result = Walker(frame).function_body(values)
        else:  # Another decorator lies under @tile.entry, and its wrapper is part of the kernel.
            signature = inspect.signature(function)
            ordered = OrderedDict((name, values[name]) for name in signature.parameters)
            bound = inspect.BoundArguments(signature, ordered)
            result = call(function, *bound.args, **bound.kwargs)
        if result is not None:
            raise CompileError("a kernel returns nothing; store results to a tile.Out")
        surprises.warn_of_lost_writes(frame, values)
    except RecursionError:
        raise CompileError("this kernel's calls and expressions nest too deeply", here) from None
    except CompileError as error:
        error.location = error.location or here
        raise
    finally:
        ACTIVE.reset(token)
