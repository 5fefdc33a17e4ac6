"""Gather, scatter, atomics and raw pointers."""

import re

import numpy as np
import pytest
from support import assert_equal, example, normal, poison, whole, wide

import tiledsl as tile


@tile.entry
def embedding(out: tile.Out, table: tile.Tensor, ids: tile.Tensor, pad: tile.Const[object] = None):
    rows = ids.partition(out.shape[:1]).load((tile.block_id(0),))
    out.store(table.gather((rows[:, None], out.origin[1] + tile.iota(out.shape[1])), pad=pad))


@pytest.mark.parametrize("width", [128, 72, 61])
@pytest.mark.parametrize("pad", [None, 7])
def test_gathered_rows(device, width, pad):
    table, ids = normal((50, width), tile.bf16), np.array([3, 49, -1, 0, 50, 3, 17], np.int32)
    expected = table[ids.clip(0, 49)]
    expected[[2, 4]] = np.nan if pad is None else pad
    out = tile.partition(poison((7, width), tile.bf16), (4, 64))
    assert_equal(embedding(out, table, ids, pad), expected)


def test_gathers_along_a_contiguous_axis_use_vectors():
    table, ids = tile.spec((50257, 768), tile.bf16), tile.spec(1000, tile.i32)
    ptx = embedding.compile(tile.spec((1000, 768), tile.bf16).partition((8, 256)), table, ids).ptx
    assert set(re.findall(r"st\.global\.(\S+)", ptx)) == {"v4.b32"}
    assert "ld.global.nc.v4.b32" in ptx and "ld.global.nc.b16" not in ptx


def test_gathers_feed_mma(device):
    @tile.entry
    def product(out: tile.Out, x: tile.Tensor, rows: tile.Tensor, w: tile.Tensor):
        chosen, acc = rows.partition((64,)).load((0,)), tile.zeros(out.shape)
        for k in range(tile.cdiv(x.shape[1], 32)):
            a = x.gather((chosen[:, None], k * 32 + tile.iota(32)))
            acc = tile.mma(a, w.partition((32, 32)).load((k, 0)), acc)
        out.store(acc)

    x, w, rows = whole((90, 72), tile.f16), whole((72, 32), tile.f16, 1), np.arange(89, 0, -2)
    out = product(tile.partition(poison((45, 32)), (64, 32)), x, rows, w)
    assert_equal(out, wide(x[rows]) @ wide(w))


def test_a_masked_gather_leaves_gaps_and_stays_inside_its_view(device):
    @tile.entry
    def odd_mean(out: tile.Out, x: tile.Tensor):
        i = tile.iota(16) - 3
        out.store(tile.mean(x[2:9].gather(i, mask=i % 2 == 1)))

    x = np.arange(20, dtype=np.float32) ** 2
    assert odd_mean(tile.partition(poison(()), ()), x) == x[2:9][1::2].mean()


def test_scatter_then_load_keeps_program_order(device):
    @tile.entry
    def shuffle(out: tile.Out, scratch: tile.Mut, order: tile.Tensor):
        scratch.scatter(order.load_like(out), tile.iota(1024), mask=order.load_like(out) != 5)
        out.store(scratch.load_like(out))

    order = np.random.default_rng(0).permutation(1000)
    expected = np.argsort(order)
    expected[5] = 99
    out = tile.partition(poison(1000, tile.i64), (1024,))
    assert_equal(shuffle(out, poison(1000, tile.i64), order), expected)


def test_of_duplicate_scatter_indices_one_wins(device):
    @tile.entry
    def crowd(out: tile.Mut):
        out.scatter(tile.iota(300) % 3, tile.iota(300) + 300 * tile.block_id(0))

    crowd[2](out := poison(4, tile.i64))
    assert list(out[:3] % 3) == [0, 1, 2] and out[3] == 99


@tile.entry
def update(m: tile.Mut, at: tile.Tensor, values: tile.Tensor, how: tile.Const[object]):
    where, what = (x.partition((96,)).load((tile.block_id(0),)) for x in (at, values))
    how(m, where, what)


UPDATES = {
    "add": (tile.Mut.atomic_add, np.add),
    "max": (tile.Mut.atomic_max, np.maximum),
    "min": (tile.Mut.atomic_min, np.minimum),
    "and": (tile.Mut.atomic_and, np.bitwise_and),
    "or": (tile.Mut.atomic_or, np.bitwise_or),
    "xor": (tile.Mut.atomic_xor, np.bitwise_xor),
}
ATOMIC_CASES = [
    pytest.param(name, dtype, id=f"{name}-{dtype}")
    for dtype in (tile.i16, tile.i32, tile.u32, tile.i64, tile.f16, tile.bf16, tile.f32, tile.f64)
    for name in list(UPDATES)[: 3 if dtype.is_float else 6]
]


@pytest.mark.parametrize(("name", "dtype"), ATOMIC_CASES)
def test_atomic_updates_from_several_blocks(device, name, dtype):
    at, values, m = whole(200, tile.i32, limit=12), whole(200, dtype, 1), whole(10, dtype, 2)
    expected, inside = m.copy(), (at >= 0) & (at < 10)
    UPDATES[name][1].at(expected, at[inside], values[inside])
    update[3](m, at, values, UPDATES[name][0])
    assert_equal(m, expected)


def test_atomic_max_keeps_nan(device):
    m = np.array([np.nan, 1], np.float32)
    update[1](m, np.array([0, 1, 1]), np.array([5, np.nan, 7], np.float32), tile.Mut.atomic_max)
    assert np.isnan(m).all()


@pytest.mark.parametrize("warps", [1, 4])
def test_old_values_are_tickets_even_for_small_tiles(device, warps):
    @tile.entry
    def take(tickets: tile.Out, counter: tile.Mut):
        single = counter.atomic_add(0, 1)
        tickets.store(tile.cat((single[None], counter.atomic_add(tile.zeros(4, tile.i32), 1))))

    counter = np.zeros(1, np.int32)
    tickets = take.options(num_warps=warps)(tile.partition(poison(15, tile.i32), (5,)), counter)
    assert sorted(tickets) == list(range(15)) and counter == 15


@pytest.mark.parametrize("dtype", [tile.i32, tile.f16, tile.f64], ids=str)
def test_exchange_and_compare_and_swap(device, dtype):
    @tile.entry
    def swap(old: tile.Out, m: tile.Mut):
        i = tile.iota(4)
        old.store(tile.stack((m.atomic_cas(i, 2, 9), m.atomic_exchange(i, 5, mask=i > 1))))

    m = np.array([1, 2, 2, 4], dtype.numpy)
    old, expected = swap(tile.partition(poison((2, 4), dtype), (2, 4)), m), poison((2, 4), dtype)
    expected[0], expected[1, 2:] = [1, 2, 2, 4], [9, 4]
    assert_equal(old, expected)
    assert_equal(m, [1, 9, 5, 5])


@pytest.mark.parametrize(("length", "size"), [(30, 4), (1001, 256)])
def test_pointers_take_addresses_and_arrays(device, length, size):
    add, x, y = example("09_pointer_addition").add, normal(length), normal(length, seed=1)
    z, on_device = tile.device.asarray(poison(length + 2)), tile.device.asarray(x)
    add[tile.cdiv(length, size)](z[1:].ptr, on_device.ptr, y, length, size)
    assert_equal(z.numpy(), np.r_[np.nan, x + y, np.nan])


def test_views_of_two_pointers_into_one_array_keep_program_order(device):
    @tile.entry
    def relay(first: tile.Pointer[tile.i32], second: tile.Pointer[tile.i32], n: int):
        tile.view(first, (n, 16), (1, n)).partition((16, 16)).store((0, 0), tile.iota(16))
        t = tile.view(second - 0, (16, n)).partition((16, 16)).load((0, 0))
        tile.view(first + 16 * n, (16, n)).partition((16, 16)).store((0, 0), t + 1)

    a = tile.device.zeros((2, 16, 12), tile.i32)
    relay[1](a.ptr, a, 12)
    assert_equal(a.numpy(), np.arange(16)[:, None] + np.zeros((2, 16, 12), int) + [[[0]], [[1]]])


def test_bad_pointers_are_refused(device):
    add, x = example("09_pointer_addition").add, normal(4)
    for bad, message in [
        (0, "not an address"),
        (4096, "in no array"),
        (x.astype(np.float16), "points to f32, but the array is of f16"),
        (x[::-1], "negative strides"),
    ]:
        with pytest.raises(tile.LaunchError, match=f"`y` .*{message}"):
            add[1](poison(4), x, bad, 4)


def test_the_cpu_device_checks_a_view_against_its_memory(cpu):
    with pytest.raises(tile.DeviceError, match="reaches elements 0 to 7, but `z` points to 4"):
        example("09_pointer_addition").add[2](poison(4), normal(8), normal(8), 8)
