"""Makes the fake driver note each launch and run none, so that no PTX has to be made."""

import contextlib
import ctypes
import json
import os
import struct
import zlib
from unittest import mock

import tiledsl as tile
from tiledsl.runtime.arrays import foreign
from tiledsl.runtime.compile.compiled import Compiled
from tiledsl.runtime.interop import libraries
from tiledsl.runtime.plans import Plans, reading


class LaunchLog:
    """PyTorch's tensors on the CPU count as being on its first GPU."""

    def __init__(self, fake, monkeypatch):
        self.fake, self.launches, self.kinds, self.torch_stream = fake, [], {}, 0
        fake.ModuleLoadData, fake.LaunchKernelEx = self.load, self.launch
        fake.TensorMapEncodeTiled, fake.MemFreeAsync = self.encode, fake.nothing
        fake.MemcpyHtoDAsync = fake.nothing
        fake.MemAllocFromPoolAsync = lambda *_: fake.new_handle() << 32
        monkeypatch.setattr(reading, "_LEAST_ADDRESS", 1 << 20)  # Some Pythons' heaps lie low.
        locate = foreign._torch_tensor
        monkeypatch.setattr(
            foreign, "_torch_tensor", lambda t: foreign.Placement(locate(t).view, 0)
        )
        monkeypatch.setattr(libraries, "_torch_stream", lambda: self.current_stream)
        monkeypatch.setattr(Compiled, "_image", lambda compiled, _: self.image(compiled))

    def current_stream(self, ordinal):
        return self.torch_stream

    def image(self, compiled):
        return json.dumps([slot.kind for slot in compiled._launch_info.slots]).encode()

    def load(self, image):
        self.kinds[module := self.fake.new_handle()] = json.loads(image[:-1])
        self.fake.modules[module] = None
        return module

    def encode(self, result, kind, rank, address, extents, strides, box, steps, *manner):
        rest = zlib.crc32(repr((kind, box[:rank], steps[:rank], manner)).encode())
        words = [address, rest, *extents[:rank], *strides[: rank - 1]]
        ctypes.memmove(result, struct.pack(f"{len(words)}q", *words).ljust(128, b"\0"), 128)

    def launch(self, configuration, function, pointers, extra):
        *shape, stream, _, overlaps = struct.unpack("7IPPI", ctypes.string_at(configuration, 52))
        sizes = [128 if kind == "map" else 8 for kind in self.kinds[function]]
        addresses = (ctypes.c_void_p * len(sizes)).from_address(pointers)
        data = b"".join(map(ctypes.string_at, addresses, sizes))
        words = struct.unpack(f"{len(data) // 8}q", data)
        self.launches.append(((function, *shape, stream, overlaps), words))

    def outcome(self, function, *args, **kwargs):
        """What a call gives and launches, or raises. A new array's address is left out."""
        self.launches.clear()
        try:
            result = function(*args, **kwargs)
        except tile.TileError as error:
            return type(error), str(error), list(self.launches)
        results = [] if result is None else result if type(result) is tuple else [result]
        given = [_span(each) for each in _arrays_in([args, list(kwargs.values())])]
        spans = [*given, *map(_span, results)]

        def named(word):
            homes = ((n, word - low) for n, (low, end) in enumerate(spans) if low <= word < end)
            return next(homes, "new" if word else 0)

        def with_names(head, words):
            kinds = (
                k for kind in self.kinds[head[0]] for k in [kind, *[None] * 15 * (kind == "map")]
            )
            return head, [named(w) if k in ("map", "address") else w for k, w in zip(kinds, words)]

        launches = [with_names(*each) for each in self.launches]
        forms = [(type(x), tuple(x.shape), x.dtype, _span(x) in given) for x in results]
        return type(result), forms, launches


def _arrays_in(value):
    if isinstance(value, tuple | list):
        return [array for item in value for array in _arrays_in(item)]
    return [value] if hasattr(value, "__dlpack__") else []


def _span(array):
    if isinstance(array, tile.Array):
        return array._memory.address, array._memory.address + array._memory.nbytes
    storage = array.untyped_storage()
    return storage.data_ptr(), storage.data_ptr() + storage.nbytes()


@contextlib.contextmanager
def without_plans():
    """A plan is only for the settings that it was made under."""
    with mock.patch.dict(os.environ, TILEDSL_JIT="yes"), mock.patch.object(Plans, "learn"):
        yield
