"""The short way to launch: repeat an earlier launch with new addresses and scalars.

A launch on arrays that are already on a GPU leaves a replay. A later call whose arguments have
the same metadata has passed the same checks, so it only fills in a buffer and calls the driver.
Whatever looks unusual goes the long way, which also words the errors.

A loop over the parameters would cost more than the driver does, so both the lookup and the replay
are written out as Python for the kernel's own parameters. Parameter `n` has a value `vn`; a word
`wn`, which is an address or a scalar; an array `an`; and a part of the key `kn`.
"""

from __future__ import annotations

import builtins
import functools
import itertools
import os
import struct
import sys
import types
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from ..frontend.dependencies import fingerprint
from ..frontend.parameters import Parameter, Role
from ..ir.access_facts import VECTOR_BYTES
from ..ir.dtypes import DType
from . import driver, work
from .arguments import ArrayArgument
from .arrays import Array, Partitioned
from .calls import Call
from .cuda import Gpu
from .devices import Device
from .interop.libraries import autograd_notifier, is_cupy, is_torch
from .launching import MAX_PLANS
from .modules import Launch
from .streams import Stream

Replay = Callable[..., bool]
"""Takes the chosen stream, each word and each array. False if it has to go the long way."""

MOST_ALIASINGS = 4
"""Launches with one key may still differ in how their arrays overlap."""

# `struct` rounds as a cast does, and refuses what does not fit. Other scalars are part of the key.
_FORMATS = {"i8": "b7x", "i16": "h6x", "i32": "i4x", "i64": "q", "f16": "e6x", "f32": "f4x"}
_FORMATS |= {"u8": "B7x", "u16": "H6x", "u32": "I4x", "u64": "Q", "f64": "d"}
_TENSOR_TYPES: set[type] = set()

_LOOKUP = """\
def launch(kernel, values):
    [{values}] = values
    try:
        {read}
        key = (kernel._settings, setting(DEVICE), setting(TARGET), {key})
    except RuntimeError:  # A tensor is sparse or nested.
        return kernel._launch(values)
    for replay in replays.get(key, ()):
        if replay(kernel._stream, {arguments}):
            return {outs}
    return kernel._launch(values, launcher, key)
"""
_READ_OUT = "a{n}, piece{n} = v{n} if type(v{n}) is Partitioned else (v{n}, None)"
_READ_ARRAY = """\
kind = type(a{n})
if kind in TENSOR_TYPES:
    w{n} = a{n}.data_ptr()
    k{n} = a{n}.dtype, a{n}.shape, a{n}.stride(), a{n}.get_device(), a{n}.is_neg(), w{n} % ALIGNMENT
elif kind is Array:
    w{n}, k{n} = a{n}._glance
else:
    w{n}, k{n} = glance(a{n})"""

_REPLAY = """\
def replay(chosen, {arguments}):
    if {overlaps} or not dependencies_hold():
        return False
    buffer, configuration, arguments = launch.parts
    try:
        pack(buffer, 0, {packed})
    except (struct_error, OverflowError):
        return False
    stream = {current_stream} if chosen is None else chosen._handle_on(context)
    if scope() is not None or {must_wait}:
        return submit(chosen, [{arrays}])
    if stream and is_capturing(stream) != NOT_CAPTURING:
        captured[id(module)] = module
    configuration.stream = stream
    if start(*arguments):  # It has failed, or another context is current.
        launch.start(stream)
    else:
        note(name)
    {tell_autograd}
    return True
"""


@functools.lru_cache(maxsize=1024)
def _compiled(source: str) -> types.CodeType:
    module = compile(source, "<tiledsl launch>", "exec")
    return next(each for each in module.co_consts if isinstance(each, types.CodeType))


def _function(source: str, names: dict[str, Any]) -> Callable[..., Any]:
    # The interpreter tunes a code object to one dictionary of globals, so each gets a copy.
    return types.FunctionType(_compiled(source).replace(), names | {"__builtins__": builtins})


def _listed(items: Any) -> str:
    return "".join(f"{item}, " for item in items)


def _is_array(parameter: Parameter) -> bool:
    return parameter.role is not Role.CONST and parameter.dtype is None


def _argument_names(parameters: Sequence[Parameter]) -> str:
    words = [f"w{n}" for n, each in enumerate(parameters) if each.role is not Role.CONST]
    return _listed(words + [f"a{n}" for n, each in enumerate(parameters) if _is_array(each)])


def _glance(value: Any) -> tuple[int, Any]:
    """The address and the key of an array that the lookup has no code of its own for."""
    if is_cupy(value):
        address = value.data.ptr
        layout = value.dtype, value.shape, value.strides
        return address, (type(value), *layout, value.device.id, address % VECTOR_BYTES)
    return 0, type(value)


def _is_glanced(array: ArrayArgument) -> bool:
    source = array.source
    if is_torch(source):  # A subclass may have no memory, or give its own meaning to anything.
        torch = sys.modules["torch"]
        _TENSOR_TYPES.update((torch.Tensor, torch.nn.Parameter))
    is_known = type(source) in _TENSOR_TYPES or type(source) is Array or is_cupy(source)
    return is_known and array.gpu is not None


class Launcher:
    """Finds the replay for a call. `deciding` numbers the scalars that choose among plans."""

    def __init__(self, parameters: Sequence[Parameter], deciding: frozenset[int]) -> None:
        self.deciding = deciding
        self._replays: dict[Hashable, tuple[Replay, ...]] = {}
        read, key = ["pass"], []
        for n, parameter in enumerate(parameters):
            if _is_array(parameter):
                is_out = parameter.role is Role.OUT
                read.append((_READ_OUT if is_out else "a{n} = v{n}").format(n=n))
                read += _READ_ARRAY.format(n=n).splitlines()
                key += [f"k{n}", f"piece{n}"] if is_out else [f"k{n}"]
                continue
            key.append(f"type(v{n})")
            if parameter.dtype is not None:
                read.append(f"w{n} = v{n}")
            if parameter.dtype is None or parameter.dtype.name not in _FORMATS or n in deciding:
                key.append(f"v{n} if type(v{n}) in PLAIN_TYPES else fingerprint(v{n})")
        outs = [f"a{n}" for n, each in enumerate(parameters) if each.role is Role.OUT]
        may_lack_outs = any(each.optional and each.role is Role.OUT for each in parameters)
        source = _LOOKUP.format(
            values=_listed(f"v{n}" for n in range(len(parameters))),
            read="\n        ".join(read),
            key=_listed(key),
            arguments=_argument_names(parameters),
            outs=f"as_result([{_listed(outs)}])" if may_lack_outs else ", ".join(outs),
        )
        # os.environ.get takes as long as reading three tensors.
        environment: Any = os.environ
        names = {
            "setting": environment._data.get,
            "DEVICE": environment.encodekey("TILEDSL_DEVICE"),
            "TARGET": environment.encodekey("TILEDSL_TARGET"),
            "ALIGNMENT": VECTOR_BYTES,
            "PLAIN_TYPES": {int, bool, str, DType, types.NoneType},
            "TENSOR_TYPES": _TENSOR_TYPES,
            "Array": Array,
            "Partitioned": Partitioned,
            "glance": _glance,
            "fingerprint": fingerprint,
            "as_result": as_result,
            "replays": self._replays,
            "launcher": self,
        }
        self.launch = _function(source, names)

    def remember(self, key: Hashable, replay: Replay) -> None:
        if len(self._replays) >= MAX_PLANS:
            self._replays.clear()
        self._replays[key] = (replay, *self._replays.get(key, ()))[:MOST_ALIASINGS]


def as_result(outs: Sequence[Any]) -> Any:
    """What a launch returns, from the arrays behind its `Out`s."""
    outs = [out for out in outs if out is not None]
    return tuple(outs) if len(outs) > 1 else outs[0] if outs else None


def _parameter_numbers(parameters: Sequence[Parameter], call: Call) -> list[int]:
    """Of each of the call's arguments but the grid. Constants and absent arrays are not there."""
    given = [array.parameter for array in call.arrays]
    return [n for n, each in enumerate(parameters) if each.dtype is not None or each in given]


def deciding_parameters(parameters: Sequence[Parameter], call: Call) -> frozenset[int]:
    numbers = enumerate(_parameter_numbers(parameters, call))
    return frozenset(n for place, n in numbers if place in call.variants.deciding_scalars)


def replay_arguments(parameters: Sequence[Parameter], values: Sequence[Any], call: Call) -> Any:
    """What a replay takes after the stream, to repeat this very call."""
    given = {array.parameter: array for array in call.arrays}
    words = [
        given[each].view.address if each in given else value
        for each, value in zip(parameters, values)
        if each.role is not Role.CONST
    ]
    arrays = [given[each].source if each in given else None for each in parameters]
    return *words, *itertools.compress(arrays, map(_is_array, parameters))


def _overlap_tests(call: Call, numbers: list[int]) -> Iterator[tuple[str, dict[str, int]]]:
    """Arrays whose spans meet must lie as they did, which is known to be allowed."""
    arrays = [(p, a) for p, a in enumerate(call.arguments) if isinstance(a, ArrayArgument)]
    for (first, a), (second, b) in itertools.combinations(arrays, 2):
        if not (a.is_written or b.is_written) or (a.parameter.pointee and b.parameter.pointee):
            continue
        m, n = numbers[first], numbers[second]
        distance, pair = f"w{n} - w{m}", f"{m}_{n}"
        if (first, second) in call.aliases or (second, first) in call.aliases:
            yield distance, {}
            continue
        (a_first, a_end), (b_first, b_end) = a.view.reach, b.view.reach
        bounds = {f"low{pair}": a_first - b_end, f"high{pair}": a_end - b_first}
        test = f"low{pair} < {distance} < high{pair} and {distance} != known{pair}"
        yield test, bounds | {f"known{pair}": b.view.address - a.view.address}


def make_replay(parameters: Sequence[Parameter], call: Call, device: Device) -> Replay | None:
    """None for a launch that cannot be repeated. A replay holds no array, so keeps none alive."""
    if not isinstance(device, Gpu) or not call.arrays or not all(map(_is_glanced, call.arrays)):
        return None
    libraries = call.libraries
    if len(libraries) > 1 or (plan := device.plan(call)) is None or plan.program.prints:
        return None
    context, module = device.context, plan.executable
    numbers = _parameter_numbers(parameters, call)
    arrays = {n: a for n, a in zip(numbers, call.arguments) if isinstance(a, ArrayArgument)}
    own = {n: a.is_written for n, a in arrays.items() if a.memory is not None}
    tensors = [n for n, a in arrays.items() if a.is_written and is_torch(a.source)]

    # The buffer starts with the tensor maps and the words that may change.
    leading, formats, packed = [], "", []
    for position, (kind, number, _) in enumerate(plan.program.slots):
        if kind == "map":
            n = numbers[plan.program.tensor_maps[number].parameter]
            code, word = "128s", f"encode{number}(w{n})"
        elif kind in ("address", "scalar") and number < len(numbers):
            dtype = parameters[numbers[number]].dtype
            code, word = _FORMATS.get(dtype.name, "") if dtype else "Q", f"w{numbers[number]}"
        else:
            continue
        if code:
            leading.append(position)
            formats += code
            packed.append(word)
    launch = Launch(module, plan.shape, plan.parameters(call), leading)

    def submit(chosen: Stream | None, given: list[Any]) -> bool:
        if work.is_recording():  # The buffer will have changed by the time that it runs.
            return False
        memories = [(array._memory, writes) for array, writes in zip(given, own.values())]
        written = given[len(own) :]
        work.submit(work.Work(context, launch.start, memories, module, libraries, written), chosen)
        return True

    overlaps = list(_overlap_tests(call, numbers))
    free = [f"a{n}._memory.{'writes' if writes else 'reads'}_freely" for n, writes in own.items()]
    source = _REPLAY.format(
        arguments=_argument_names(parameters),
        overlaps=" or ".join(test for test, _ in overlaps) or "False",
        packed=_listed(packed),
        current_stream="current_stream(ordinal)" if libraries else driver.DEFAULT_STREAM,
        must_wait=f"stream or not ({' and '.join(free)})" if free else "False",
        arrays=_listed(f"a{n}" for n in [*own, *tensors]),
        tell_autograd=f"tell_autograd(({_listed(f'a{n}' for n in tensors)}))" if tensors else "",
    )
    names = {
        "dependencies_hold": call.variants.traced.dependencies.hold,
        "launch": launch,
        "pack": struct.Struct(f"<{formats}").pack_into,
        "struct_error": struct.error,
        "current_stream": libraries and libraries[0],
        "context": context,
        "ordinal": context.ordinal,
        "scope": work.SCOPE.get,
        "submit": submit,
        "is_capturing": driver.api().cuStreamIsCapturing,
        "NOT_CAPTURING": (0, 0),
        "captured": work.captured,
        "module": module,
        "start": driver.native("cuLaunchKernelEx"),
        "note": driver.launched.append,
        "name": module.name,
        "tell_autograd": tensors and autograd_notifier(),
    }
    names |= {f"encode{i}": encode for i, encode in enumerate(plan.encoders)}
    for _, bounds in overlaps:
        names |= bounds
    return _function(source, names)
