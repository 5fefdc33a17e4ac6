"""Arrays of other libraries pass in and out without a copy, by their own rules for streams."""

import gc
import os
import weakref

import numpy as np
import pytest
from support import assert_close, assert_equal, softmax, whole
from support.host import PIECE, add, copy_slowly, counting_long_launches, increment

import tiledsl as tile
import tiledsl.kernels as K
from tiledsl.device import arange, asarray, empty, full, zeros
from tiledsl.ir.dtypes import BY_LONG_NAME
from tiledsl.runtime import driver
from tiledsl.runtime.arrays import dlpack


class DLPack:
    """Offers nothing but the protocol."""

    def __init__(self, array):
        self.array = array

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)


class OldDLPack(DLPack):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)


class Copying(DLPack):
    """Copies unless it is told not to."""

    def __dlpack__(self, copy=True, **options):
        return self.array.__dlpack__(copy=copy, **options)


class AlwaysCopying(DLPack):
    def __dlpack__(self, stream, max_version):
        return self.array.__dlpack__(stream=stream, max_version=max_version, copy=True)


class Interface:
    def __init__(self, array, **changes):
        self.array = array
        self.__cuda_array_interface__ = array.__cuda_array_interface__ | changes


@pytest.fixture
def cupy(gpu):
    return pytest.importorskip("cupy")


@pytest.fixture
def jnp(gpu):
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    return pytest.importorskip("jax.numpy")


@pytest.mark.parametrize("wrapped", [DLPack, OldDLPack])
def test_dlpack_arguments_are_used_in_place(anywhere, wrapped):
    x, z = arange(24, tile.f32).reshape(4, 6), zeros((6, 8))
    out = wrapped(z[:, ::2])
    assert add(tile.partition(out, (8, 8)), wrapped(x.T), wrapped(x[0, 1])) is out
    assert_equal(z.numpy()[:, ::2], x.numpy().T + 1)
    assert not z.numpy()[:, 1::2].any()


def test_every_dtype_crosses_dlpack(any_gpu):
    for dtype in BY_LONG_NAME.values():
        array = asarray(whole((2, 3), dtype))
        back = asarray(DLPack(array))
        assert (back.dtype, back.ptr, back.strides) == (dtype, array.ptr, array.strides)
    assert asarray(DLPack(empty((0, 3)))).shape == (0, 3)


def test_numpy_borrows_host_arrays_and_copies_others(anywhere):
    array = arange(5)
    borrowed = np.from_dlpack(array[1:], device="cpu")
    array[...] = 7
    del array
    assert borrowed.tolist() == ([7] * 4 if anywhere in ("cpu", "sim") else [1, 2, 3, 4])


def test_a_capsule_says_whether_it_is_a_copy(anywhere):
    def flags(array, **options):
        capsule = array.__dlpack__(max_version=(1, 0), **options)
        return dlpack._opened(capsule)[1].flags

    array, is_on_gpu = arange(5), anywhere in ("fake", "gpu")
    assert flags(array) == flags(array, copy=False) == 0
    assert flags(array, copy=True) == flags(array[::-1]) == 2
    assert flags(array, dl_device=(1, 0)) == 2 * is_on_gpu
    assert asarray(DLPack(array[::-1])).numpy().tolist() == [4, 3, 2, 1, 0]
    for options in ({"max_version": (1, 0), "copy": False}, {}):
        with pytest.raises(BufferError, match="only be shared as a copy"):
            array[::-1].__dlpack__(**options)


def test_a_kernel_reads_a_producers_copy_but_never_writes_one(anywhere):
    x, z = arange(8, tile.f32), zeros(8)
    add(tile.partition(Copying(z), PIECE), Copying(x), AlwaysCopying(x))
    with pytest.raises(tile.LaunchError, match="`z` cannot be shared: its library gave a copy"):
        increment(tile.partition(AlwaysCopying(z), PIECE))
    own = increment(asarray(AlwaysCopying(z)).partition(PIECE))
    assert_equal(z.numpy(), 2 * np.arange(8))
    assert_equal(own.numpy(), 2 * np.arange(8) + 1)


def test_a_dlpack_producer_is_told_the_stream(any_gpu):
    x, producer, consumer = zeros(100), tile.Stream(), tile.Stream()
    copy_slowly(x, full(100, 2), producer)
    z = add.options(stream=consumer)(empty(100).partition(PIECE), DLPack(x), DLPack(x))
    with consumer:
        assert (z.numpy() == 4).all()


def test_the_stream_of_an_array_interface_is_kept_in_step(any_gpu):
    x, seen = zeros(100), zeros(100)
    home = int(driver.context(0).call("cuStreamCreate", 1))
    unordered = Interface(x, stream=None)
    tile.device.synchronize()
    copy_slowly(unordered, full(100, 2), home)
    increment(tile.partition(Interface(x, stream=home), PIECE))
    tile.Stream(home).synchronize()
    assert (copy_slowly(seen, unordered, tile.Stream()).numpy() == 3).all()


def test_a_borrowed_array_lives_until_its_kernel_ends(any_gpu):
    borrowed = Interface(full(100, 3))
    watcher, out = weakref.ref(borrowed), copy_slowly(empty(100), borrowed, tile.Stream())
    del borrowed
    gc.collect(0)
    assert watcher() is not None
    tile.device.synchronize()
    assert watcher() is None and (out.numpy() == 3).all()


def test_memory_in_a_cycle_is_released_after_its_events(fake):
    """The event is older than the memory's last use, so Python would finalise it first."""
    stream, source = tile.Stream(1 << 20), full(100, 3)
    with stream:
        event = driver.Event(driver.context(0), stream.handle)
    cycle = [asarray(Interface(source))]
    cycle[0]._memory.used(stream.handle, event, False)
    cycle.append(cycle)
    del cycle, event
    gc.collect()
    tile.device.synchronize()
    assert (source.numpy() == 3).all() and not fake.events


def test_a_launch_keeps_no_array_until_the_next_collection(fake):
    def launches(size):
        z, x = empty(size), full(size, 3)
        add(z.partition(PIECE), x, x)
        add.bind(z.partition(PIECE), x, x)()

    launches(40)
    gc.collect()
    gc.disable()
    try:
        launches(56)
        tile.device.synchronize()
        assert not fake.buffers
    finally:
        gc.enable()


def test_what_cannot_be_shared_is_refused(any_gpu):
    z, constant = zeros(8), np.broadcast_to(np.float32(1), 8)
    read_only = Interface(z, data=(z.ptr, True))
    for array, message in [
        (read_only, "is read-only"),
        (asarray(read_only), "is read-only"),
        (DLPack(constant), "is read-only"),
        (DLPack(np.zeros(8, np.complex64)), "cannot be shared: kernels do not take its dtype"),
        (DLPack(z[::-1]), "cannot be shared: an array with negative strides"),
        (Interface(z, typestr=">f4"), "has dtype >f4"),
        (Interface(z, mask=z), "has a mask"),
        (Interface(z, strides=(2,)), "is not aligned"),
        (Interface(z, data=(constant.ctypes.data, False)), "is at 0x.*not in the memory of a GPU"),
    ]:
        with pytest.raises(tile.LaunchError, match=f"`z` {message}"):
            increment(tile.partition(array, PIECE))
    with pytest.raises(tile.LaunchError, match="read-only"):
        asarray(read_only)[...] = 1
    assert not z.numpy().any() and not hasattr(zeros(1, tile.bf16), "__cuda_array_interface__")


@pytest.mark.parametrize("place", ["cpu", "gpu"])
def test_pytorch_borrows_an_array_and_outlives_it(request, place):
    torch, place = pytest.importorskip("torch"), request.getfixturevalue(place)
    for dtype in (tile.f32, tile.bf16, tile.f8e4m3, tile.bool):
        values = whole((3, 4), dtype)
        array = asarray(values)[:, 1:]
        tensor = torch.from_dlpack(array)
        assert (tensor.data_ptr(), tensor.device.type) == (array.ptr, place)
        del array
        tile.device.synchronize()
        zeros((3, 4), dtype)
        assert_equal(tensor.float().cpu().numpy(), values[:, 1:])


def test_pytorch_and_arrays_wait_for_each_other(torch):
    with torch.cuda.stream(torch.cuda.Stream()):
        x = copy_slowly(zeros(100), full(100, 2), tile.Stream())
        assert (torch.from_dlpack(x) == 2).all()
        for value in (3, 4, 5):
            tensor = torch.zeros(100, device="cuda")
            torch.cuda._sleep(50_000_000)
            shared = asarray(tensor.fill_(value))
            assert shared.ptr == tensor.data_ptr() and (shared.copy().numpy() == value).all()
            copy_slowly(x, shared)
            assert (add(tile.partition(tensor, PIECE), x, x) == 2 * value).all()


def test_pytorch_captures_first_launches_and_keeps_what_they_use(torch):
    def captured(inner):
        @tile.entry
        def plus(z: tile.Out, x: tile.Tensor, y: tile.Tensor):
            z.store(x.load_like(z) + y.load_like(z))

        dropped = [zeros(10)]
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            dropped.clear()
            plus(tile.partition(z, PIECE), x, full(100, 2))
            with pytest.raises(tile.LaunchError, match="an array on the host"):
                plus(tile.partition(z, PIECE), x, np.zeros(100, np.float32))
            inner.launch()
        return graph

    x, z = torch.zeros(100, device="cuda"), torch.zeros(100, device="cuda")
    graph = captured(increment.lazy(tile.partition(z, PIECE)).graph())
    gc.collect()
    tile.device.synchronize()
    full(100, -1)
    x.fill_(5)
    graph.replay()
    assert (z == 8).all()


def test_a_bound_launch_follows_a_tensor_to_new_memory(torch):
    z = torch.zeros(100, device="cuda")
    launch, version = increment.bind(tile.partition(z, PIECE)), z._version
    with counting_long_launches() as long:
        assert (launch() == 1).all() and z._version > version and not long.called
    z.data = torch.full((200,), 5.0, device="cuda")
    assert (launch() == 6).all()
    with torch.inference_mode():
        z = torch.zeros(100, device="cuda")
        assert increment(tile.partition(increment(tile.partition(z, PIECE)), PIECE)).sum() == 200


def test_arrays_and_graphs_keep_memory_that_a_tensor_gives_up(torch):
    shared, recorded = torch.ones(100, device="cuda"), torch.ones(100, device="cuda")
    array, z = asarray(shared), empty(100)
    graph = add.lazy(z.partition(PIECE), recorded, recorded).graph()
    addresses = {shared.data_ptr(), recorded.data_ptr()}
    shared.data = recorded.data = torch.zeros(1, device="cuda")
    later = [torch.full((100,), 7.0, device="cuda") for _ in range(64)]
    assert addresses.isdisjoint(tensor.data_ptr() for tensor in later)
    assert (array.numpy() == 1).all() and (graph.launch().numpy() == 2).all()


def test_pytorch_captures_a_launch_on_arrays_alone_through_its_stream(torch):
    array, graph = zeros(100), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph), tile.Stream(torch.cuda.current_stream()):
        increment(array.partition(PIECE))
    assert (array.numpy() == 0).all()
    graph.replay()
    assert (array.numpy() == 1).all()


def test_tensors_made_for_inference_are_shared_and_recorded(torch):
    with torch.inference_mode():
        tensor = torch.ones(100, device="cuda")
    graph = increment.lazy(tile.partition(tensor, PIECE)).graph()
    increment(asarray(tensor).partition(PIECE))
    assert (graph.launch() == 3).all()


def test_cupy_arrays_pass_on_their_current_stream(cupy):
    x, z = cupy.zeros(200, cupy.float32), cupy.zeros(100, cupy.float32)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True), counting_long_launches() as long:
        for value in (1, 2, 3):
            copy_slowly(x, cupy.full(200, value, cupy.float32))
            assert add(tile.partition(z, PIECE), x[::-2], x[:100]) is z
            assert (z == 2 * value).all()
    assert long.call_count <= 4


def test_cupy_and_pytorch_meet_in_one_launch(cupy, torch):
    with cupy.cuda.Stream(non_blocking=True) as stream, torch.cuda.stream(torch.cuda.Stream()):
        x, z = cupy.zeros(100, cupy.float32), torch.zeros(100, device="cuda")
        for value in (1, 2, 3):
            copy_slowly(x, cupy.full(100, value, cupy.float32), stream)
            assert (add(tile.partition(z, PIECE), x, x) == 2 * value).all()
            assert (copy_slowly(z, x).sum() == 100 * value).item()


def test_the_library_returns_cupy_arrays_for_cupy_arrays(cupy):
    x = cupy.asarray(whole((5, 12)))
    total, weights = K.add(x.T, x[:, 0]), K.softmax(x)
    assert isinstance(total, cupy.ndarray) and (total == x.T + x[:, 0]).all()
    assert_close(weights.get(), softmax(x.get()))


def test_cupy_borrows_arrays(cupy):
    for borrow in (cupy.asarray, cupy.from_dlpack):
        x = copy_slowly(zeros(100), full(100, 2), tile.Stream())
        borrowed = borrow(x[::2])
        assert borrowed.data.ptr == x.ptr and (borrowed == 2).all()
    assert asarray(borrowed).ptr == x.ptr


def test_jax_arrays_are_inputs_and_borrow_arrays(jnp):
    x = jnp.arange(100, dtype=jnp.bfloat16) * 2
    z = add(empty(100, tile.bf16).partition(PIECE), x, x)
    assert asarray(x).ptr == x.unsafe_buffer_pointer()
    borrowed = jnp.from_dlpack(z)
    assert borrowed.unsafe_buffer_pointer() == z.ptr and (borrowed == 2 * x).all()
    with pytest.raises(tile.LaunchError, match="`z` is read-only"):
        increment(tile.partition(x, PIECE))
