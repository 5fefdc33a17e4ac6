"""The short way to launch: repeat an earlier launch with new addresses and scalars.

A launch on arrays that are already on a GPU leaves a `Replay`. A later call whose arguments have
the same metadata has passed the same checks, so it only fills in a buffer and calls the driver.
Whatever looks unusual goes the long way, which also words the errors.
"""

from __future__ import annotations

import ctypes
import itertools
import os
import struct
import sys
import threading
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from ..frontend.dependencies import fingerprint
from ..frontend.parameters import Parameter, Role
from ..ir.access_facts import VECTOR_BYTES
from .arguments import ArrayArgument, is_torch
from .arrays import Array, Partitioned
from .calls import Call
from .launching import MAX_PLANS, Plan

if TYPE_CHECKING:
    from .cuda import Gpu

# `struct` refuses what does not fit these. Scalars of other dtypes have to repeat exactly.
_FORMATS = {"i64": "q", "f64": "d", "i32": "i4x", "u32": "I4x", "u64": "Q"}


class Glance(NamedTuple):
    key: Hashable
    words: list[Any]
    """The address of each array and the value of each scalar."""
    sources: list[Any]


def glance(
    parameters: Sequence[Parameter], values: Sequence[Any], settings: Hashable
) -> Glance | None:
    """None unless every array is of a kind that can be on a GPU."""
    environment = os.environ
    key: list[Any] = [
        settings,
        environment.get("TILEDSL_DEVICE"),
        environment.get("TILEDSL_TARGET"),
    ]
    words, sources = [], []
    for parameter, value in zip(parameters, values):
        if value is None or parameter.role is Role.CONST:
            key.append(fingerprint(value))
            continue
        word, piece = value, None
        if type(value) is Partitioned:
            value, piece = value
        if parameter.dtype is not None:
            key.append(type(word))
        elif type(value) is Array:
            word = value._view.address
            key += value._view[1:], value._context, word % VECTOR_BYTES, piece
        elif is_torch(value) and value.is_cuda and not value.is_neg():
            try:
                word = value.data_ptr()
                key += (
                    value.dtype,
                    value.shape,
                    value.stride(),
                    value.get_device(),
                    word % VECTOR_BYTES,
                    piece,
                )
            except RuntimeError:  # It is sparse or nested.
                return None
        else:
            return None
        words.append(word)
        sources.append(value)
    return Glance(tuple(key), words, sources)


class Replay(threading.local):
    """Driver calls release the GIL, so each thread has a parameter buffer of its own."""

    def __init__(self, gpu: Gpu, plan: Plan, parameters: list[bytes], call: _Outline) -> None:
        self.gpu, self.plan, self.call = gpu, plan, call
        maps = len(plan.tensor_maps)
        # The buffer holds the tensor maps, then the words that change, then the rest.
        starts = list(itertools.accumulate((1 + len(sizes) for sizes in plan.sizes), initial=maps))
        changing = [starts[place] for place in call.changing]
        order = list(dict.fromkeys([*range(maps), *changing, *range(len(parameters))]))
        self.buffer = ctypes.create_string_buffer(b"".join(parameters[number] for number in order))
        sizes = (len(parameters[number]) for number in order)
        addresses = dict(
            zip(order, itertools.accumulate(sizes, initial=ctypes.addressof(self.buffer)))
        )
        self.pointers = (ctypes.c_void_p * len(order))(*map(addresses.__getitem__, sorted(order)))
        self.pack = struct.Struct(f"<{'128s' * maps}{call.formats}").pack_into

    def run(self, words: list[Any], stream: int | None) -> bool:
        """False if this launch has to go the long way after all."""
        call, plan, gpu = self.call, self.plan, self.gpu
        for written, other, lowest, highest, is_alias in call.pairs:
            distance = words[other] - words[written]
            if distance != 0 if is_alias else lowest < distance < highest:
                return False
        if not call.dependencies.hold():
            return False
        maps = [plan.encoded.get((each, words[each.parameter])) for each in plan.tensor_maps]
        try:
            self.pack(self.buffer, 0, *maps, *[words[place] for place in call.changing])
        except (struct.error, OverflowError):  # A map is not encoded yet, or a scalar is too large.
            return False
        if stream is None:
            stream = gpu.torch_stream() if call.uses_torch else 0
        gpu.context.launch(plan.executable, plan.shape, stream, ctypes.addressof(self.pointers))
        return True


class _Outline:
    """What a `Replay` keeps of a call. It holds no array, so it keeps none alive."""

    def __init__(self, call: Call, count: int) -> None:
        self.dependencies = call.variants.traced.dependencies
        arrays = {p: a for p, a in enumerate(call.arguments) if isinstance(a, ArrayArgument)}
        formats = {
            place: "Q" if place in arrays else _FORMATS.get(parameter.dtype.name)
            for place, parameter in enumerate(call.variants.traced.kernel.body.arguments[:count])
            if place not in call.variants.deciding_scalars
        }
        self.changing = [place for place, code in formats.items() if code]
        self.fixed = [place for place in range(count) if place not in self.changing]
        self.formats = "".join(filter(None, formats.values()))
        self.uses_torch = any(is_torch(array.source) for array in arrays.values())
        self.outs = [place for place, array in arrays.items() if array.piece is not None]
        self.written = [p for p, a in arrays.items() if a.is_written and is_torch(a.source)]
        self.pairs = [
            (
                place,
                other,
                a.view.reach[0] - b.view.reach[1],
                a.view.reach[1] - b.view.reach[0],
                (other, place) in call.aliases,
            )
            for place, a in arrays.items()
            for other, b in arrays.items()
            if a.is_written and other != place and not (a.parameter.pointee and b.parameter.pointee)
        ]
        """Two arrays' spans meet if the distance between their addresses lies between these."""


class Replays:
    def __init__(self) -> None:
        self._known: dict[Hashable, tuple[_Outline, dict[Hashable, Replay]]] = {}

    def run(self, seen: Glance, stream: int | None) -> list[Any] | None:
        """The arrays behind the `Out`s, if the launch could be replayed."""
        call, replays = self._known.get(seen.key, (None, None))
        if call is None or replays is None:
            return None
        replay = replays.get(tuple([fingerprint(seen.words[place]) for place in call.fixed]))
        if replay is None or not replay.run(seen.words, stream):
            return None
        if call.written:
            tell_autograd([seen.sources[place] for place in call.written])
        return [seen.sources[place] for place in call.outs]

    def remember(
        self, seen: Glance, call: Call, gpu: Gpu, plan: Plan, parameters: list[bytes]
    ) -> None:
        outline = _Outline(call, len(seen.words))
        known = self._known.get(seen.key)
        if (
            known is None
            or known[0].dependencies is not outline.dependencies
            or len(known[1]) >= MAX_PLANS
        ):
            if len(self._known) >= MAX_PLANS:
                self._known.clear()
            known = self._known[seen.key] = outline, {}
        fixed = tuple(fingerprint(seen.words[place]) for place in outline.fixed)
        known[1][fixed] = Replay(gpu, plan, parameters, outline)


def tell_autograd(tensors: list[Any]) -> None:
    """A tensor saved for a backward pass must not change unnoticed."""
    increment_version = sys.modules["torch"].autograd.graph.increment_version
    for tensor in tensors:
        if not tensor.is_inference():
            increment_version(tensor)
