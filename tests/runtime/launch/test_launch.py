"""Arguments, grids and arrays. A refused launch names its argument and has written nothing."""

import collections
import threading

import numpy as np
import pytest
from support import assert_equal, normal, poison, run_python, whole
from support.host import copy
from tiledsl.kernels.elementwise import add
from tiledsl.kernels.products import gemm

import tiledsl as tile
from tiledsl.runtime.simulator import Buffer, Program

OFFSET = 123


@tile.entry
def scalars(out: tile.Out, half: tile.f16, big: int, small: tile.i8 = 1, *, flag: bool = False):
    out.store(tile.stack([tile.full((), v, tile.f64) for v in (half, big, small, flag)]))


@tile.entry
def constant(out: tile.Out, value: tile.Const[object]):
    out.store(value)


@tile.entry
def number_blocks(out: tile.Mut):
    i, j = tile.block_id(0), tile.block_id(1)
    out[i, j] = i * tile.num_blocks(1) + j + tile.block_id(5) + tile.num_blocks(5)


X, Z = normal((10, 12)), poison((10, 12))
OUT = tile.partition(Z, (4, 4))
READ_ONLY = np.broadcast_to(np.float32(0), (10, 12))
REFUSALS = {
    "`out` is a tile.Out, so pass tile.partition": lambda: copy(Z, X),
    "`x` is a tile.Tensor, so pass the array without": lambda: copy(OUT, tile.partition(X, (4, 4))),
    "`x` must be a NumPy array.* not list": lambda: copy(OUT, [1.0]),
    "`x` must be a NumPy array.* not NoneType": lambda: copy(OUT, None),
    "`x` has dtype complex64": lambda: copy(OUT, X.astype(np.complex64)),
    "`x` has dtype >f4": lambda: copy(OUT, X.astype(">f4")),
    "`x` is not aligned": lambda: copy(OUT, np.zeros(49, np.uint8)[1:].view(np.float32)),
    "`x` is a tile.spec": lambda: copy(OUT, tile.spec((10, 12), tile.f32)),
    "`x` does not broadcast to `out`: axis 0 has size 11, not 12": lambda: copy(OUT, normal(11)),
    r"`out` has shape \(10, 12\), so pieces": lambda: copy(tile.partition(Z, (4,)), X),
    "`out` is read-only": lambda: copy(tile.partition(READ_ONLY, (4, 4)), X),
    "`out` is written, but its strides repeat": lambda: copy(
        tile.partition(np.lib.stride_tricks.as_strided(Z, (10, 12), (4, 4)), (4, 4)), X
    ),
    "`out` is written, but shares memory with `x`": lambda: copy(OUT, Z[::-1]),
    "`z` is written, but shares memory with `x`": lambda: gemm(OUT, Z, normal((12, 12))),
    r"x.shape\[1\] == y.shape\[0\]` failed: it compares 12 with 10": lambda: gemm(OUT, X, X),
    "missing a required argument: 'x'": lambda: copy(OUT),
    "unexpected keyword argument 'y'": lambda: copy(OUT, X, y=X),
    "`small` is 300, which does not fit i8": lambda: scalars(OUT, 1.0, 1, 300),
    "`big` is 9223372036854775808": lambda: scalars(OUT, 1.0, 1 << 63),
    "`big` must be an integer, not float": lambda: scalars(OUT, 1.0, 1.5),
    "`half` must be a number, not str": lambda: scalars(OUT, "1", 1),
    "`value` is a tile.Const, so it cannot be an array": lambda: constant(OUT, X),
    r"launch as number_blocks\[grid\]": lambda: number_blocks(Z),
    r"`out` makes the grid \(3, 3\), but the launch asks for \(2,\)": lambda: copy[2](OUT, X),
    "a grid is a tuple of integers": lambda: number_blocks[-1](Z),
    "has over 2147418112 blocks": lambda: number_blocks[1 << 20, 1 << 20](Z),
    "tuple of positive integers or None": lambda: tile.partition(Z, (0, 4)),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(device, message):
    with pytest.raises(tile.LaunchError, match=message):
        REFUSALS[message]()
    assert np.isnan(Z).all()


def test_bad_options_and_settings(cpu, monkeypatch):
    for options in ({"warps": 4}, {"num_warps": 0}, {"stages": 1.5}, {"precise": 1}):
        with pytest.raises(tile.CompileError, match=next(iter(options))):
            copy.options(**options)
    with pytest.raises(tile.CompileError, match="unknown target 'sm_70'"):
        copy.compile(OUT, X, target="sm_70")
    monkeypatch.setenv("TILEDSL_DEVICE", "gpu")
    with pytest.raises(tile.DeviceError, match="choose from cuda, cpu, sim"):
        copy(OUT, X)


def test_scalars_arrive_whole(device):
    out = tile.device.empty(4, tile.f64).partition((4,))
    assert_equal(scalars(out, 42.0, 1 << 40, -128, flag=True).numpy(), [42, 1 << 40, -128, 1])
    assert_equal(scalars(out, 0.1, big=-np.int32(7)).numpy(), [np.float16(0.1), -7, 1, 0])
    assert_equal(scalars(out, 0.2, big=-np.int32(8)).numpy(), [np.float16(0.2), -8, 1, 0])
    with pytest.raises(tile.LaunchError, match="`big`"):
        scalars(out, 42.0, 1 << 70, -128, flag=True)


@pytest.mark.parametrize("shape", [(12,), (1, 12), (10, 1), (1, 1), ()])
def test_inputs_broadcast(device, shape):
    bias = normal(shape, seed=1)
    assert_equal(add(tile.partition(poison((10, 12)), (4, 4)), X, bias), X + bias)


VIEWS = {
    "pitch": lambda a: a[:, :1178],
    "odd pitch": lambda a: a.reshape(-1)[: 1185 * 7].reshape(7, 1185),
    "offset": lambda a: a[1:, 1:],
    "transposed": lambda a: a[:, :40].T,
    "reversed": lambda a: a[::-1, ::-1],
    "steps": lambda a: a[::2, ::3],
}


@pytest.mark.parametrize("view", VIEWS)
def test_strided_views_read_and_write_only_their_elements(device, view):
    x, expected = normal((8, 1184), tile.f16), poison((8, 1184), tile.f16)
    VIEWS[view](expected)[...] = VIEWS[view](x)
    out = tile.device.asarray(poison((8, 1184), tile.f16))
    copy(VIEWS[view](out).partition((4, 256)), VIEWS[view](tile.device.asarray(x)))
    assert_equal(out.numpy(), expected)


def test_zero_strides(device):
    x = np.broadcast_to(np.float32(3), (5, 40))
    assert_equal(copy(tile.partition(poison((5, 40)), (4, 32)), x), x)


def test_in_place_and_interleaved(device):
    x = normal((40, 2))
    a = tile.device.asarray(x)
    for _ in range(2):
        add(a.partition((16, 2)), a, a)
    copy(a[:, 0].partition((16,)), a[:, 1])
    assert_equal(a.numpy(), 4 * x[:, [1, 1]])


def test_a_repeated_launch_still_checks_for_overlap(device):
    a = tile.device.arange(64)
    copy(a[:16].partition((8,)), a[32:48])
    with pytest.raises(tile.LaunchError, match="shares memory"):
        copy(a[:16].partition((8,)), a[8:24])
    copy(a[16:32].partition((8,)), a[48:])
    assert_equal(a.numpy(), np.tile(np.arange(32, 64), 2))


def test_explicit_and_empty_grids(device):
    out = poison((3, 5), tile.i64)
    assert number_blocks[3, 0](out) is None and (out == 99).all()
    number_blocks[3, 5](out)
    assert_equal(out, np.arange(1, 16).reshape(3, 5))
    assert copy(tile.partition(poison((0, 4)), (4, 4)), normal((0, 4))).shape == (0, 4)


def test_rank_five_and_rank_zero(device):
    x = normal((3, 2, 3, 5, 7))
    assert_equal(copy(tile.partition(poison(x.shape), (2, 1, 2, 4, 4)), x), x)
    assert_equal(copy(tile.partition(poison(()), ()), np.array(2, np.float32)), 2)


@tile.entry
def mark_last_blocks(out: tile.Mut, axis: tile.Const[int]):
    if tile.block_id(axis) >= 65534:
        out[tile.block_id(axis) - 65534] = tile.num_blocks(axis)


def test_more_pieces_than_65535(device):
    mark_last_blocks[1, 65538](out := poison(5, tile.i64), 1)
    assert_equal(out, [65538] * 4 + [99])


@pytest.mark.parametrize("shape", [(2, 65538), (65538, 2), (65538, 1, 2)])
def test_a_grid_past_the_limit_of_any_hardware_axis(gpu, shape):
    x = normal(shape)
    assert_equal(copy(tile.partition(poison(shape), (1,) * len(shape)), x), x)


def test_a_wide_pitch(device):
    x = whole((3, 100288), tile.f16)[:, :100278]
    assert_equal(copy(tile.partition(poison(x.shape, tile.f16), (2, 8192)), x), x)


def test_rows_a_gigabyte_apart(cpu):
    """A launch would copy such a view densely to a GPU, so the simulator gets the rows by hand."""
    rows, out = whole((3, 16), tile.i8), poison((3, 16), tile.i8)
    x = np.ndarray((3, 16), np.int8, np.zeros((1 << 31) + 16, np.int8), strides=(1 << 30, 1))
    x[...] = rows
    assert_equal(copy(tile.partition(out.copy(), (4, 16)), x), rows)

    start, compiled = 1 << 40, copy.compile(tile.partition(out, (4, 16)), x)
    buffers = [Buffer("x", start + (i << 30), rows[i].view(np.uint8), False) for i in range(3)]
    buffers.append(Buffer("out", 4096, out.reshape(-1).view(np.uint8), True))
    words = 4096, 3, 16, 16, 1, start, 3, 16, 1 << 30, 1, 0
    parameters = [word.to_bytes(8, "little") for word in words]
    Program(compiled.ptx).launch(
        grid=(1, 1, 1), threads=32, shared_bytes=0, parameters=parameters, buffers=buffers
    )
    assert_equal(out, rows)


def test_several_outputs_optional_inputs_and_slabs(device):
    @tile.entry
    def rows(shifted: tile.Out, total: tile.Out, x: tile.Tensor, shift: tile.Tensor | None):
        source, target = x.view_like(shifted).partition((2, 64)), shifted.partition((2, 64))
        acc = tile.zeros((2, 64))
        for j in range(source.count[1]):
            t = source.load((0, j))
            target.store((0, j), t if shift is None else t + shift[0])
            acc += t.fill(0)
        total.store(tile.sum(acc, axis=1))

    x = whole((5, 150))
    for shift in (None, np.ones(1, np.float32)):
        outs = tile.partition(poison((5, 150)), (2, None)), tile.partition(poison(5), (2,))
        shifted, total = rows(*outs, x, shift)
        assert_equal(shifted, x + (shift is not None))
        assert_equal(total, x.sum(axis=1))
    with pytest.raises(tile.LaunchError, match="`total` makes the grid"):
        rows(outs[0], tile.partition(poison(5), (1,)), x, None)


def test_constants_that_python_calls_equal_stay_apart(device):
    out = tile.device.empty(1).partition((1,))
    for value in (0, 0.0, -0.0, 1, True, 1.0):
        assert constant(out, value).numpy().tobytes() == np.float32(value).tobytes()


def test_globals_and_closures_are_read_again(device, monkeypatch):
    scale, table, settings = 2, [10], collections.UserDict(more=0)

    @tile.entry
    def kernel(out: tile.Out):
        out.store(OFFSET * scale + table[0] + settings["more"])

    out = tile.device.empty(1).partition((1,))
    first = kernel.compile(out)
    assert kernel(out).numpy() == 256 and kernel.compile(out) is first
    monkeypatch.setitem(globals(), "OFFSET", 124)
    assert kernel(out).numpy() == 258
    scale = 3
    assert kernel(out).numpy() == 382
    table[0] = 20
    assert kernel(out).numpy() == 392
    settings["more"] = 8
    assert kernel(out).numpy() == 400


def test_threads_share_one_kernel(device):
    @tile.entry
    def fill(out: tile.Out, value: int):
        out.store(value)

    outs = [tile.device.zeros(100, tile.i64) for _ in range(4)]

    def work(number):
        for value in range(10):
            fill(outs[number].partition((64,)), 10 * number + value)

    threads = [threading.Thread(target=work, args=(number,)) for number in range(4)]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    assert [set(out.numpy()) for out in outs] == [{9}, {19}, {29}, {39}]


def test_arrays(device):
    a = tile.device.arange(24).reshape(2, 3, 4)
    expected = np.arange(24).reshape(2, 3, 4)
    assert (a.shape, a.ndim, a.dtype, len(a)) == ((2, 3, 4), 3, tile.i64, 2)
    assert a.T.strides == expected.T.strides
    assert a[1].ptr == a.ptr + 96 and a.copy().ptr != a.ptr
    for key in (np.s_[1, ::-1], np.s_[..., None, 1:3], np.s_[1, 2, 3], np.s_[:0]):
        assert_equal(a[key].numpy(), expected[key])
    assert_equal(a.permute((1, 0, 2)).numpy(), expected.swapaxes(0, 1))
    assert_equal(a.T.reshape(-1).numpy(), expected.T.reshape(-1))
    assert_equal(tile.device.full((2,), 0.1, tile.bf16).numpy(), [0.10009765625] * 2)
    assert tile.device.asarray([1.5]).dtype is tile.f32
    assert_equal(tile.device.randn(5, seed=3).numpy(), normal(5, seed=3))
    assert_equal(np.asarray(a), expected)
    with pytest.raises(IndexError):
        a[[0, 1]]


def test_with_no_gpu_the_cpu_device_is_announced_once():
    done = run_python("examples/08_mlp.py", TILEDSL_DEVICE="", CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 0 and done.stderr.count("\n") == 1 and "`cpu` device" in done.stderr


def test_importing_loads_neither_llvm_nor_lark_nor_the_driver():
    done = run_python("-c", "import sys, tiledsl; print(*sys.modules)")
    assert "tiledsl" in done.stdout.split()
    assert not {"llvmlite", "lark", "cuda.bindings", "torch"} & set(done.stdout.split())
