"""Replays, the fast path: an earlier launch is repeated with new addresses and scalars.

A launch on arrays that are already on a GPU leaves a replay. A later call whose arguments have
the same metadata has passed the same checks, so it only fills in a buffer and calls the driver.
Whatever looks unusual gets a full launch, which also words the errors.

A loop over the parameters would cost more than the driver does, so a replay is Python that is
written out for them. Parameter `n` has a word `wn`, an address or a scalar; and perhaps an array
`an`.
"""

from __future__ import annotations

import builtins
import functools
import itertools
import struct
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from ...frontend.parameters import Parameter, Role
from .. import driver
from ..arrays import Array
from ..interop import tracers
from ..interop.libraries import autograd_notifier, is_cupy, is_torch
from ..queues import commands
from ..queues.streams import Stream
from .arguments import ArrayArgument
from .array_lists import Spans
from .calls import Call
from .plans import Plan
from .sums import launch_of

Replay = Callable[..., bool]
"""Takes the chosen stream, each word and each array. False if a full launch is needed."""

# `struct` rounds as a cast does, and refuses what does not fit. Other scalars must repeat exactly.
FORMATS = {"i8": "b7x", "i16": "h6x", "i32": "i4x", "i64": "q", "f16": "e6x", "f32": "f4x"}
FORMATS |= {"u8": "B7x", "u16": "H6x", "u32": "I4x", "u64": "Q", "f64": "d"}
TENSOR_TYPES: set[type] = set()
"""Without subclasses, which may have no memory, or give their own meaning to anything."""

_REPLAY = """\
def replay({arguments}):
    if {is_traced}:
        return {decline}
    try:
        is_current = {is_current}
    except Exception:
        is_current = False
    if {is_unlike} or not (is_current or dependencies_hold()):
        return {decline}
    buffer, arguments = launch.quick
    {pack}
    stream = {current_stream} if chosen is None else chosen._handle_on(context)
    if scope() is not None or {must_wait}:
        return {accept} if submit(chosen, [{own}], [{written}]) else {decline}
    if stream:
        if is_capturing(stream) != (0, 0):
            captured[id(module)] = module
        launch.configuration.stream, arguments = stream, launch.arguments
    if start(*arguments):  # It has failed, or another context is current.
        launch.start(stream)
    else:
        note(name)
    {tell_autograd}
    return {accept}
"""
_CAPTURED_STREAM = f"(captured_stream(context) if 'torch' in modules else {driver.DEFAULT_STREAM})"
_PACK = """\
try:
        pack(buffer, 0, {})
    except (struct.error, OverflowError):
        return False"""


@functools.lru_cache(maxsize=1024)
def _compiled(source: str) -> types.CodeType:
    module = compile(source, "<tiledsl launch>", "exec")
    return next(each for each in module.co_consts if isinstance(each, types.CodeType))


def function_of(source: str, names: dict[str, Any]) -> Callable[..., Any]:
    # The interpreter tunes a code object to one dictionary of globals, so each gets a copy.
    return types.FunctionType(_compiled(source).replace(), names | {"__builtins__": builtins})


def listed(items: Iterable[str]) -> str:
    return "".join(f"{item}, " for item in items)


def is_array(parameter: Parameter) -> bool:
    return parameter.role is not Role.CONST and parameter.dtype is None


def argument_names(parameters: Sequence[Parameter]) -> str:
    words = [f"w{n}" for n, each in enumerate(parameters) if each.role is not Role.CONST]
    return listed(words + [f"a{n}" for n, each in enumerate(parameters) if is_array(each)])


def _can_repeat(array: ArrayArgument) -> bool:
    source = array.source
    if is_torch(source):
        TENSOR_TYPES.update((sys.modules["torch"].Tensor, sys.modules["torch"].nn.Parameter))
    is_known = type(source) in TENSOR_TYPES or type(source) is Array or is_cupy(source)
    return is_known and array.gpu is not None


def can_replay(call: Call) -> bool:
    arrays = call.arrays
    if not arrays or not all(map(_can_repeat, arrays)) or len(call.libraries) > 1:
        return False
    return all(len({m.memory is None for m in each.members}) == 1 for each in call.lists)


class ReplayWriter:
    """Writes the functions that repeat one call."""

    def __init__(self, call: Call, context: driver.Context, plan: Plan) -> None:
        assert call.variants.interface is not None
        parameters = call.variants.interface.call.leaves
        self.parameters, self.call, self.context, self.plan = parameters, call, context, plan
        given = {a.parameter: a for a in call.arguments if isinstance(a, ArrayArgument)}
        self.arrays = {n: given[p] for n, p in enumerate(parameters) if p in given}
        self.tensors = {n: array for n, array in self.arrays.items() if is_torch(array.source)}
        self.lists = {parameters.index(each.parameter): each for each in call.lists}
        """The key has all their addresses, so their tables never change."""
        self.tensor_lists = {n: e for n, e in self.lists.items() if is_torch(e.members[0].source)}
        self.numbers = [
            n for n, p in enumerate(parameters) if p.dtype or n in self.arrays or n in self.lists
        ]
        """The parameter of each of the call's arguments, but for an explicit grid's."""

    @property
    def deciding(self) -> frozenset[int]:
        """The parameters whose values have chosen the plan."""
        return frozenset(n for place, n in enumerate(self.numbers) if place in self.plan.deciding)

    def replay(self) -> Replay:
        """It holds no array, so it keeps none alive."""
        changing = list(self._changing())
        names: dict[str, Any] = {f"encode{i}": each for i, each in enumerate(self.plan.encoders)}
        names["struct"] = struct
        names["pack"] = struct.Struct("<" + "".join(code for _, code, _ in changing)).pack_into
        return self._function(
            names,
            [position for position, _, _ in changing],
            is_bound=False,
            arguments=f"chosen, {argument_names(self.parameters)}",
            is_unlike=" or ".join([*self._overlap_tests(names), *self._tensor_tests()]) or "False",
            pack=_PACK.format(listed(word for _, _, word in changing)),
            accept="True",
            decline="False",
        )

    def bound(self, in_full: Callable[[], Any]) -> Callable[[], Any]:
        """It launches on these very arrays, unless PyTorch has given a tensor other memory."""
        names: dict[str, Any] = {
            "chosen": self.call.stream,
            "in_full": in_full,
            "result": self.call.result,
        }
        names |= {f"a{n}": array.source for n, array in self.arrays.items()}
        names |= {f"w{n}": array.view.address for n, array in self.tensors.items()}
        moved = [f"a{n}.data_ptr() != w{n}" for n in self.tensors]
        for n, each in self.lists.items():
            names[f"a{n}"] = [member.source for member in each.members]
            names[f"w{n}"] = [view.address for view in each.views]
        moved += [f"[each.data_ptr() for each in a{n}] != w{n}" for n in self.tensor_lists]
        return self._function(
            names,
            [],
            is_bound=True,
            arguments="",
            is_unlike=" or ".join(moved) or "False",
            pack="",
            accept="result",
            decline="in_full()",
        )

    def _changing(self) -> Iterator[tuple[int, str, str]]:
        """For each of the entry's parameters that may change: its position, format and value."""
        info = self.plan.info
        for position, (kind, number, _) in enumerate(info.slots):
            if kind == "map":
                n = self.numbers[info.tensor_maps[number].parameter]
                yield position, "128s", f"encode{number}(w{n})"
            elif kind in ("address", "scalar") and number < len(self.numbers):
                dtype = self.parameters[n := self.numbers[number]].dtype
                code = FORMATS.get(dtype.name) if dtype else "Q"
                if code and n not in self.lists:
                    yield position, code, f"w{n}"

    def _overlap_tests(self, names: dict[str, Any]) -> Iterator[str]:
        """Arrays whose spans meet must lie as they did, which is known to be allowed."""
        aliases = [{self.numbers[place] for place in pair} for pair in self.call.aliases]
        for (m, a), (n, b) in itertools.combinations(self.arrays.items(), 2):
            distance, pair = f"w{n} - w{m}", f"{m}_{n}"
            if {m, n} in aliases:
                yield distance
            elif (a.is_written or b.is_written) and not (
                a.parameter.pointee and b.parameter.pointee
            ):
                (a_first, a_end), (b_first, b_end) = a.view.reach, b.view.reach
                names[f"low{pair}"], names[f"high{pair}"] = a_first - b_end, a_end - b_first
                names[f"known{pair}"] = b.view.address - a.view.address
                yield f"low{pair} < {distance} < high{pair} and {distance} != known{pair}"
        members = [member for each in self.lists.values() for member in each.members]
        for n, array in self.arrays.items() if members else ():
            names[f"spans{n}"] = Spans(m.view for m in members if m.is_written or array.is_written)
            yield f"spans{n}.meet(w{n} + {array.view.reach[0]}, w{n} + {array.view.reach[1]})"

    def _tensor_tests(self) -> Iterator[str]:
        for n, tensor in self.tensors.items():
            if 0 not in tensor.view.shape:
                yield f"not w{n}"  # Its storage has been freed.
            # Only the imaginary part of a conjugate is negated lazily, and it has no unit stride.
            if 1 not in tensor.view.strides or tensor.parameter.pointee:
                yield f"a{n}.is_neg()"
        for n, each in self.tensor_lists.items():
            if any(1 not in view.strides for view in each.views):
                yield f"any([each.is_neg() for each in a{n}])"

    def _function(
        self, names: dict[str, Any], leading: list[int], *, is_bound: bool, **text: str
    ) -> Callable[..., Any]:
        context, module, libraries = self.context, self.plan.executable, self.call.libraries
        launch = launch_of(self.plan, self.plan.parameters(self.call), leading)
        own = {n: array.is_written for n, array in self.arrays.items() if array.memory}
        own_lists = {n: each.members for n, each in self.lists.items() if each.members[0].memory}
        are_written = [*own.values(), *(m.is_written for each in own_lists.values() for m in each)]
        written = listed(f"a{n}" for n, tensor in self.tensors.items() if tensor.is_written)
        written += listed(f"*a{n}" for n in self.tensor_lists if self.parameters[n].is_written)
        tables = [(each.table, False) for each in self.lists.values()]

        def submit(chosen: Stream | None, arrays: list[Any], tensors: list[Any]) -> bool:
            if commands.is_recording():  # The buffer will have changed by the time that it runs.
                return False
            uses = [(array._memory, writes) for array, writes in zip(arrays, are_written)] + tables
            commands.submit(
                commands.Command(context, launch.start, uses, module, libraries, tensors), chosen
            )
            return True

        free = [f"a{n}._memory.{'writes' if w else 'reads'}_freely" for n, w in own.items()]
        must_wait = f"stream or not ({' and '.join(free)})" if free else "False"
        dependencies = self.call.variants.traced.dependencies
        is_current, watched = dependencies.quick_test()
        # `Kernel.__call__` has already left torch.compile, but a bound launch has not.
        is_traced, probes = tracers.quick_test(with_dynamo=is_bound)
        source = _REPLAY.format(
            is_traced=is_traced,
            is_current=is_current,
            current_stream="current_stream(ordinal)" if libraries else _CAPTURED_STREAM,
            must_wait="True" if tables else must_wait,
            own=listed([*(f"a{n}" for n in own), *(f"*a{n}" for n in own_lists)]),
            written=written,
            tell_autograd=written and f"tell_autograd(({written}))",
            **text,
        )
        names |= {
            "dependencies_hold": dependencies.hold,
            "captured_stream": commands.captured_stream,
            "launch": launch,
            "current_stream": libraries and libraries[0],
            "context": context,
            "ordinal": context.ordinal,
            "scope": commands.SCOPE.get,
            "submit": submit,
            "is_capturing": driver.api().cuStreamIsCapturing,
            "captured": commands.captured,
            "module": module,
            "start": launch.driver_call(),
            "note": driver.launched.append,
            "name": module.name,
            "tell_autograd": written and autograd_notifier(),
        }
        return function_of(source, names | watched | probes)
