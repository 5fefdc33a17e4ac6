"""`tile.view` of an integer address."""

import numpy as np
import pytest
from support import assert_equal, whole

import tiledsl as tile


@tile.entry
def scale_each(table: tile.Tensor, factor: float):
    address, size = table[tile.block_id(0), 0], table[tile.block_id(0), 1]
    tiles = tile.view(address, (size,), dtype=tile.f32).partition((64,))
    for i in range(tiles.count[0]):
        tiles.store((i,), tiles.load((i,)) * factor)


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_a_table_of_addresses(device, dtype):
    originals = [whole(n, seed=n) for n in (3, 130)]
    arrays = [tile.device.asarray(each) for each in originals]
    table = np.array([(a[1:].ptr, len(a) - 1) for a in arrays] + [(0, 0)], dtype)
    scale_each[3](table, 2.0)
    for array, original in zip(arrays, originals):
        assert_equal(array.numpy(), [original[0], *original[1:] * 2])


def test_two_addresses_of_one_array_keep_program_order(device):
    @tile.entry
    def transpose_twice(table: tile.Tensor, n: int):
        view = tile.view(table[0], (16, 16), dtype=tile.i32)
        for i in range(n):
            view.store(view.load() + 1)
            view = tile.view(table[1], (16, 16), (1, 16) if i else (16, 1), np.int32)
        tile.view(table[0], (16, 16), dtype=tile.i32).store(view.load())

    x = whole((16, 16), tile.i32)
    array = tile.device.asarray(x)
    transpose_twice[1](np.array([array.ptr] * 2), 2)
    assert_equal(array.numpy(), x.T + 2)


def test_a_rounded_address_loads_in_vectors():
    @tile.entry
    def load(out: tile.Out, table: tile.Tensor, grain: tile.Const[int]):
        out.store(tile.view(table[0] // grain * grain, (512,), dtype=tile.f32).load())

    out, table = tile.partition(tile.spec(512, tile.f32), (512,)), tile.spec(1, tile.i64)
    assert "of an address: vectors of 4" in load.compile(out, table, 16).explain()
    assert "of an address: vectors of 4" not in load.compile(out, table, 4).explain()


@pytest.mark.parametrize("name", ["cpu", "sim"])
@pytest.mark.parametrize(("shift", "size"), [(0, 9), (2, 1), (None, 1)])
def test_the_hosts_devices_check_an_address(monkeypatch, name, shift, size):
    monkeypatch.setenv("TILEDSL_DEVICE", name)
    array = tile.device.ones(8)
    with pytest.raises(tile.DeviceError):
        scale_each[1](np.array([(64 if shift is None else array.ptr + shift, size)]), 1.0)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda p, n: tile.view(n, (4,)), "add dtype=tile.f32"),
        (lambda p, n: tile.view(n, (4,), dtype=tile.tf32), "an array's dtype"),
        (lambda p, n: tile.view(tile.i32(n), (4,), dtype=tile.f32), "64-bit integer address"),
        (lambda p, n: tile.view(tile.arange(2), (4,), dtype=tile.f32), "must be a scalar"),
        (lambda p, n: tile.view(p, (4,), dtype=tile.i32), "is to f32, not i32"),
    ],
)
def test_mistakes(cpu, make, message):
    @tile.entry
    def kernel(p: tile.Pointer[tile.f32], n: int):
        make(p, n)

    with pytest.raises(tile.CompileError, match=message):
        kernel[1](whole(4), 0)
