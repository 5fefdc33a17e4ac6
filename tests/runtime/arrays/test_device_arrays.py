"""`tile.Array`: filling and copying on the device, and its memory."""

import copy
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices
from support import assert_equal, whole
from support.host import PIECE, increment

import tiledsl as tile
from tiledsl.device import arange, asarray, empty, full, zeros
from tiledsl.ir.dtypes import convert
from tiledsl.runtime.arrays import memory


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        (tile.bool, True),
        (tile.i8, -3),
        (tile.bf16, 0.1),
        (tile.f32, -0.0),
        (tile.f8e4m3, 1e9),
        (tile.f64, 0.1),
        (tile.i64, -1),
        (tile.i64, 1 << 40),
        (tile.u64, (1 << 64) - 2),
    ],
    ids=str,
)
def test_full(anywhere, dtype, value):
    assert full((3, 5), value, dtype).numpy().tobytes() == convert(value, dtype).tobytes() * 15
    assert full((0, 5), value, dtype).numpy().shape == (0, 5)


def test_a_fill_of_many_wide_elements(gpu):
    assert (full(1 << 24, 0.1, tile.f64).numpy() == 0.1).all()


def test_dense_fills_and_copies_use_neither_the_host_nor_a_kernel(fake):
    twos = full((4, 5), 2).copy()
    assert not fake.calls.keys() & {"cuMemcpyHtoDAsync", "cuMemcpyDtoHAsync", "cuModuleLoadData"}
    assert (twos.numpy() == 2).all()


def test_assignment_broadcasts_casts_and_may_overlap(anywhere):
    expected = whole((6, 5))
    a = asarray(expected)
    for key, source in [
        (np.s_[1], lambda _: 7),
        (np.s_[:, ::2], lambda _: 0.5),
        (np.s_[2:4], lambda _: [1, 2, 3, 4, 5]),
        (np.s_[1:], lambda array: array[:-1]),
        (np.s_[:5], lambda array: array[:5].T),
        (np.s_[:0], lambda array: array[0]),
    ]:
        a[key], expected[key] = source(a), np.copy(source(expected))
        assert_equal(a.numpy(), expected)
    assert_equal(asarray(a[::-1], tile.i8).numpy(), expected[::-1].astype(np.int8))
    with pytest.raises(tile.LaunchError, match=r"shape \(6,\) does not broadcast to \(6, 5\)"):
        a[...] = zeros(6)
    assert_equal(a.numpy(), expected)


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(st.data())
def test_views_are_those_of_numpy(data):
    expected = np.arange(24).reshape(2, 1, 3, 4)
    array = tile.Array._holding(None, expected)
    for _ in range(2):
        key = data.draw(basic_indices(expected.shape, allow_newaxis=True))
        expected = np.asarray(expected[key])
        axes = data.draw(st.permutations(range(expected.ndim)))
        array, expected = array[key].permute(axes), expected.transpose(axes)
        assert_equal(array.numpy(), expected)
    assert_equal(array.reshape(1, -1).numpy(), expected.reshape(1, -1))


def test_views_that_do_not_exist_are_refused(cpu):
    array = zeros((2, 3))
    for key in (2, (0, -4), (0, 0, 0), (..., ...), True, 0.0, [0], array):
        with pytest.raises(IndexError):
            array[key]
    for mistake in (lambda: array.permute((0, 0)), lambda: array.reshape(4), lambda: array[::0]):
        with pytest.raises(ValueError):
            mistake()


def test_a_long_range_is_made_on_the_device(any_gpu, monkeypatch):
    monkeypatch.setattr(tile.device, "_MOST_UPLOADED", 100)
    assert_equal(arange(2100, tile.f16).numpy(), np.arange(2100).astype(np.float16))


def test_copies_and_pickles_have_their_own_memory(anywhere):
    a = arange(4, tile.f64)
    others = copy.deepcopy(a), pickle.loads(pickle.dumps(a))
    a[...] = 9
    for other in others:
        assert other.dtype is tile.f64 and other.numpy().tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("count", [1 << 44, 1 << 70])
def test_running_out_of_memory_loses_nothing(anywhere, count):
    kept = zeros(10)
    with pytest.raises(tile.OutOfMemoryError, match=r"has no room for [\d,.]+ GiB"):
        empty(count, tile.f64)
    assert (increment(kept.partition(PIECE)).numpy() == 1).all()


@pytest.mark.parametrize("has_pools", [True, False])
def test_freed_memory_is_found_again_before_giving_up(fake, monkeypatch, has_pools):
    fake.attributes["SUPPORTED"] = has_pools
    for _ in range(3):
        assert empty(40 << 20, tile.u8).ptr


def test_memory_whose_address_is_out_waits_for_the_whole_gpu(fake, monkeypatch):
    @tile.entry
    def first(out: tile.Out, pointer: tile.Pointer[tile.f32]):
        out.store(tile.view(pointer, (1,))[0])

    x, stream = full(1, 5), tile.Stream()
    tile.device.synchronize()
    out = first.options(stream=stream)(empty(1).partition((1,)), x.ptr)
    del x
    monkeypatch.setattr(memory, "MOST_RETIRED", 1)
    assert zeros(1).numpy() == 0 and out.numpy() == 5
    assert fake.calls["cuMemFree"] == 1


def test_the_target(anywhere, monkeypatch):
    monkeypatch.setenv("TILEDSL_TARGET", "sm_80")
    assert tile.device.target() == "sm_80"


def test_an_array_does_not_pass_for_its_values(cpu):
    flag = zeros(1)
    for test in (bool, lambda a: a == 0, lambda a: a[0] != np.float32(0)):
        with pytest.raises(TypeError, match=r"with \.numpy\(\)"):
            test(flag)
    assert flag in {flag} and flag in [None, zeros(1), flag]
    with pytest.raises(TypeError, match="no length"):
        len(flag[0])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: full(3, 300, tile.i8), "300 does not fit i8"),
        (lambda: asarray([[1, -1]], tile.u8), "-1 does not fit u8"),
        (lambda: asarray([[1], [2, 3]]), "make no array"),
        (lambda: zeros(3, None), "None is not one of"),
        (lambda: arange(2.5), "takes an integer"),
    ],
)
def test_values_that_make_no_array_are_refused(cpu, make, message):
    with pytest.raises(tile.LaunchError, match=message):
        make()
