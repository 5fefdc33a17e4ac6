"""Stands in for `cuda.bindings.driver`, so that the `cuda` device is tested where there is no GPU.

Kernels run in the simulator. A stream does its work only when something waits for it, so a missing
wait gives a wrong answer every time.
"""

import collections
import ctypes
import functools
import itertools
import re
import struct
import threading

import numpy as np
from cuda.bindings import driver as real

from tiledsl.runtime import simulator

Result = real.CUresult
CAPACITY = 64 << 20
parsed = functools.cache(simulator.Program)
ELF = b"\x7fELF"
"""A cubin of this driver's is these bytes, and then the PTX."""
BOUND_VERSIONS = {"cuEventElapsedTime": 12080}
"""Of the functions here, those that cuda-python 13 binds in a version from after CUDA 12.0."""
PTX_VERSIONS = {12000: 80, 12020: 82, 12040: 84, 12060: 85, 12080: 87, 13000: 90}
_ADDRESS, _INT = ctypes.c_void_p, ctypes.c_int
_WIDE, _NARROW = ctypes.POINTER(ctypes.c_uint64), ctypes.POINTER(ctypes.c_uint32)
NATIVE = {
    "cuLaunchKernelEx": [_ADDRESS] * 4,
    "cuThreadExchangeStreamCaptureMode": [],
    "cuCtxGetCurrent": [_WIDE],
    "cuStreamIsCapturing": [_ADDRESS, _NARROW],
    "cuEventElapsedTime": [ctypes.POINTER(ctypes.c_float), _ADDRESS, _ADDRESS],
    "cuTensorMapEncodeTiled": [_ADDRESS, _INT, _INT, _ADDRESS, _WIDE, _WIDE, _NARROW, _NARROW]
    + [_INT] * 4,
}
"""The functions that are called through ctypes, with their parameters."""


class Failure(Exception):
    pass


def bytes_at(address, count):
    return np.ctypeslib.as_array((ctypes.c_uint8 * count).from_address(address))


def _given(value, pointer):
    """A caller in C passes a place for the result."""
    if pointer:
        pointer[0] = value
    return value


class FakeDriver:
    """`name(...)` below is the driver's `cuName(...)`, without the status."""

    def __init__(self):
        self.version, self.refuses_cubins, self.loaded = 13000, False, []
        self.become(9, 0, 227)
        self.numbers = itertools.count(4096)
        self.queues, self.finished = collections.defaultdict(list), collections.Counter()
        self.buffers, self.sizes, self.modules, self.events, self.graphs = {}, {}, {}, {}, {}
        self.captures, self.calls, self.fault = {}, collections.Counter(), None
        self.in_graphs = set()
        self.thread, self.lock = threading.local(), threading.RLock()
        self.callbacks = {
            name.encode(): ctypes.CFUNCTYPE(ctypes.c_int, *parameters)(
                lambda *arguments, name=name: int(self.calling(name)(*arguments)[0])
            )
            for name, parameters in NATIVE.items()
        }

    def become(self, major, minor, shared_kib, *, is_tegra=False):
        """Another card. Call it before the first launch."""
        self.capability, self.is_tegra = (major, minor), is_tegra
        self.attributes = {"MAJOR": major, "MINOR": minor, "COUNT": 2, "SUPPORTED": 1}
        self.attributes["OPTIN"] = shared_kib << 10

    def __getattr__(self, name):
        if not re.match("cu[A-Z]", name):
            return getattr(real, name)
        if self.version < BOUND_VERSIONS.get(name, 12000):
            raise RuntimeError(f"function {name} is not found")
        return self.calling(name)

    def calling(self, name):
        method = object.__getattribute__(self, name[2:])

        def call(*arguments):
            with self.lock:
                self.calls[name] += 1
                try:
                    if self.fault and name != "cuCtxGetCurrent":
                        raise Failure(self.fault)
                    results = method(*arguments)
                except Failure as failure:
                    return failure.args[0], None
            results = () if results is None else results
            return Result.CUDA_SUCCESS, *(results if isinstance(results, tuple) else [results])

        return call

    def cuGetErrorString(self, status):
        return Result.CUDA_SUCCESS, b"the fake driver failed"

    def enqueue(self, stream, action):
        self.captures.get(stream or 0, self.queues[stream or 0]).append(action)

    def advance(self, stream, position=None):
        queue = self.queues[stream]
        while self.finished[stream] < (len(queue) if position is None else position):
            action, queue[self.finished[stream]] = queue[self.finished[stream]], None
            self.finished[stream] += 1
            try:
                action()
            except simulator.SimulationError as error:
                self.fault = Result.CUDA_ERROR_ILLEGAL_ADDRESS
                raise Failure(self.fault) from error

    def memory(self, address, count):
        start = address >> 32 << 32
        return self.buffers[start][address - start :][:count]

    def refuse_in_capture(self, *streams):
        if any(stream in self.captures for stream in streams):
            raise Failure(Result.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED)

    def nothing(self, *arguments):
        pass

    Init = ThreadExchangeStreamCaptureMode = MemPoolSetAttribute = StreamDestroy = nothing

    def new_handle(self, *arguments):
        return next(self.numbers)

    DevicePrimaryCtxRetain = StreamCreate = EventCreate = MemPoolCreate = new_handle

    def GetProcAddress(self, name, version, flags):
        assert version <= self.version
        return ctypes.cast(self.callbacks[name], ctypes.c_void_p).value

    def DeviceGetCount(self):
        return 2

    def DeviceGet(self, ordinal):
        return ordinal

    def DeviceGetName(self, length, device):
        return b"Fake H100\0"

    def DeviceGetAttribute(self, attribute, device):
        return self.attributes[attribute.name.rpartition("_")[2]]

    def CtxGetCurrent(self, result=None):
        return _given(getattr(self.thread, "context", 0), result)

    def CtxSetCurrent(self, context):
        self.thread.context = context

    def CtxSynchronize(self):
        self.refuse_in_capture(*self.captures)
        for stream in sorted(self.queues):
            self.advance(stream)

    def StreamSynchronize(self, stream):
        self.refuse_in_capture(stream)
        self.advance(stream)

    def StreamWaitEvent(self, stream, event, flags):
        self.refuse_in_capture(stream)
        self.enqueue(stream, functools.partial(self.advance, *self.events[event]))

    def StreamIsCapturing(self, stream, result=None):
        return _given(int(stream in self.captures), result)

    def StreamBeginCapture(self, stream, mode):
        self.captures[stream] = []

    def StreamEndCapture(self, stream):
        self.graphs[graph := self.new_handle()] = self.captures.pop(stream)
        return graph

    def GraphInstantiate(self, graph, flags):
        self.graphs[executable := self.new_handle()] = self.graphs[graph]
        return executable

    def GraphLaunch(self, graph, stream):
        self.refuse_in_capture(stream)
        self.queues[stream] += self.graphs[graph]

    def GraphDestroy(self, graph):
        del self.graphs[graph]

    GraphExecDestroy = GraphDestroy

    def EventRecord(self, event, stream):
        self.refuse_in_capture(stream)
        self.events[event] = stream, len(self.queues[stream])

    def EventQuery(self, event):
        stream, position = self.events[event]
        if self.finished[stream] < position:
            raise Failure(Result.CUDA_ERROR_NOT_READY)

    def EventSynchronize(self, event):
        self.advance(*self.events[event])

    def EventElapsedTime(self, result, start, end):
        """Each piece of work takes a millisecond."""
        result[0] = self.events[end][1] - self.events[start][1]

    def EventDestroy(self, event):
        del self.events[event]

    def MemGetInfo(self):
        return CAPACITY - sum(self.sizes.values()), CAPACITY

    def MemAlloc(self, count, *_):
        if count > self.MemGetInfo()[0]:
            raise Failure(Result.CUDA_ERROR_OUT_OF_MEMORY)
        address = self.new_handle() << 32
        self.buffers[address], self.sizes[address] = np.full(count, 0xAB, np.uint8), count
        return address

    def MemAllocFromPoolAsync(self, count, pool, stream):
        """A graph's own memory stays allocated here, and loses its contents where it is freed."""
        address = self.MemAlloc(count)
        if stream in self.captures:
            self.in_graphs.add(address)
        return address

    def MemFree(self, address):
        del self.buffers[address], self.sizes[address]

    def MemFreeAsync(self, address, stream):
        if address in self.in_graphs:
            return self.enqueue(stream, functools.partial(self.buffers[address].fill, 0xAB))
        self.refuse_in_capture(stream)
        self.enqueue(stream, functools.partial(self.MemFree, address))

    def PointerGetAttribute(self, attribute, address):
        if address >> 32 << 32 not in self.buffers:
            raise Failure(Result.CUDA_ERROR_INVALID_VALUE)
        return 0

    def MemcpyHtoDAsync(self, target, source, count, stream):
        data = bytes_at(source, count).copy()
        self.enqueue(stream, lambda: np.copyto(self.memory(target, count), data))

    def MemcpyDtoHAsync(self, target, source, count, stream):
        self.enqueue(stream, lambda: np.copyto(bytes_at(target, count), self.memory(source, count)))

    def MemcpyDtoDAsync(self, target, source, count, stream):
        self.enqueue(stream, lambda: np.copyto(*(self.memory(a, count) for a in (target, source))))

    def set(self, size, address, value, count, stream, step=1):
        def elements():
            return self.memory(address, size * (step * (count - 1) + 1)).view(f"u{size}")[::step]

        self.enqueue(stream, lambda: elements().fill(value))

    MemsetD8Async = functools.partialmethod(set, 1)
    MemsetD16Async = functools.partialmethod(set, 2)
    MemsetD32Async = functools.partialmethod(set, 4)

    def MemsetD2D32Async(self, address, pitch, value, width, height, stream):
        assert width == 1
        self.set(4, address, value, height, stream, pitch // 4)

    def ModuleLoadData(self, image):
        is_cubin, text = image.startswith(ELF), image.removeprefix(ELF)[:-1].decode("latin-1")
        if not (head := re.match(r"\.version (\d)\.(\d)\s+\.target sm_(\d+)(\d)", text)):
            raise Failure(Result.CUDA_ERROR_INVALID_IMAGE)
        target = int(head[3]), int(head[4])
        if is_cubin and self.refuses_cubins:
            raise Failure(Result.CUDA_ERROR_INVALID_IMAGE)
        is_compatible = target[0] == self.capability[0] and not self.is_tegra
        if target > self.capability or (
            is_cubin and target < self.capability and not is_compatible
        ):
            raise Failure(Result.CUDA_ERROR_NO_BINARY_FOR_GPU)
        if not is_cubin and int(head[1] + head[2]) > PTX_VERSIONS[self.version]:
            raise Failure(Result.CUDA_ERROR_UNSUPPORTED_PTX_VERSION)
        self.loaded.append("cubin" if is_cubin else "ptx")
        self.modules[module := self.new_handle()] = text, self.CtxGetCurrent()
        return module

    def FuncSetAttribute(self, function, attribute, shared_bytes):
        if shared_bytes > self.attributes["OPTIN"]:
            raise Failure(Result.CUDA_ERROR_INVALID_VALUE)

    def ModuleGetFunction(self, module, name):
        return module

    def ModuleUnload(self, module):
        del self.modules[module]

    def OccupancyMaxActiveBlocksPerMultiprocessor(self, *arguments):
        return 1

    def TensorMapEncodeTiled(self, result, kind, rank, address, extents, strides, box, *rest):
        steps, _, swizzle, _, _ = rest
        if result % 64 or steps[:rank] != [1] * rank:
            raise Failure(Result.CUDA_ERROR_INVALID_VALUE)
        names = real.CUtensorMapDataType(kind).name, real.CUtensorMapSwizzle(swizzle).name
        bits, swizzle = (int(re.sub(r"\D", "", name) or 0) for name in names)
        sizes = extents[:rank], strides[: rank - 1], box[:rank]
        element = next(iter(re.findall(r"T?FLOAT32", names[0])), None)
        encoded = simulator.encode_tensor_map(address, bits // 8, *sizes, swizzle, element)
        ctypes.memmove(result, encoded, 128)

    def LaunchKernelEx(self, configuration, function, pointers, extra):
        ptx, context = self.modules[function]
        if context != self.CtxGetCurrent():
            raise Failure(Result.CUDA_ERROR_INVALID_HANDLE)
        *shape, stream, _, attributes = struct.unpack("7IPPI", ctypes.string_at(configuration, 52))
        sizes = [each.size for each in parsed(ptx)._linked.parameters]
        addresses = (ctypes.c_void_p * len(sizes)).from_address(pointers or 0)
        parameters = [ctypes.string_at(*each) for each in zip(addresses, sizes)]

        def run():
            parsed(self.modules[function][0]).launch(
                grid=tuple(shape[:3]),
                threads=shape[3],
                shared_bytes=shape[6],
                parameters=parameters,
                buffers=[simulator.Buffer("memory", *each, True) for each in self.buffers.items()],
                is_dependent=bool(attributes),
            )

        self.enqueue(stream, run)
