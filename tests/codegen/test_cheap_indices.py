"""Indices are checked, added and divided in fewer bits where possible, with the same values."""

import numpy as np
import pytest
from support import apply, assert_equal, poison, whole

import tiledsl as tile

FAR = [-(2**63), -(2**32) + 3, -(2**31), -1, 2**31 - 1, 2**31, 2**32 + 3, 2**63 - 1]


def padded(x, at, pad):
    is_inside = (at >= 0) & (at < len(x))
    return np.where(is_inside, x[np.where(is_inside, at, 0)], pad), is_inside


@tile.entry
def runs(z: tile.Out, x: tile.Tensor, starts: tile.Tensor, stop: tile.Tensor):
    at = starts.partition((8,)).load((0,))[:, None] + tile.iota(32)
    z.store(x.gather((at,), at < stop[0]).fill(7))


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.uint32])
@pytest.mark.parametrize("stop", [-(2**31), 20, 2**31 - 1])
def test_an_index_whose_low_bits_are_inside_is_still_outside(device, dtype, stop):
    x, starts = whole(40), np.array([*FAR[1:-1], 15, -20]).astype(dtype)
    at = starts.astype(np.int64)[:, None] + np.arange(32)
    found = runs(tile.partition(poison((8, 32)), (8, 32)), x, starts, np.array([stop], np.int32))
    assert_equal(found, np.where(at < stop, padded(x, at, 7)[0], 7))


@tile.entry
def follows(z: tile.Out, links: tile.Tensor, x: tile.Tensor, pads: tile.Const[tuple]):
    at, seen = tile.iota(64) - 4, 0
    for pad in pads:
        at = links.gather((at,), tile.iota(64) % 7 != 3, pad=pad)
        seen += at.fill(5)
    z.store(tile.stack([x.gather((at,)).fill(9), seen.astype(tile.f32)]))


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.parametrize("pads", [(None,), (None,) * 3, (0, None), (None, 0, None), (2,)], ids=str)
def test_a_chain_of_gathers_keeps_each_gap(device, dtype, pads):
    links, x = np.random.default_rng(0).integers(-3, 56, 50).astype(dtype), whole(45, limit=3)
    at, is_there, seen = np.arange(64) - 4, np.ones(64, bool), 0
    for pad in pads:
        at, is_inside = padded(links, at, 0)
        is_there = is_there & is_inside & (np.arange(64) % 7 != 3)
        if pad is not None:
            at, is_there = np.where(is_there, at, pad), np.ones(64, bool)
        seen += np.where(is_there, at, 5)
    found = follows(tile.partition(poison((2, 64)), (2, 64)), links, x, pads)
    assert_equal(found, np.stack([np.where(is_there, padded(x, at, 9)[0], 9), seen]))


@tile.entry
def picks(z: tile.Out, x: tile.Tensor, rows: tile.Tensor):
    z.store(x.gather((rows.partition((32,)).load((0,))[:, None], tile.iota(4)), pad=7))


@pytest.mark.parametrize("step", [1, -1, 0])
def test_offsets_may_be_negative_or_stand_still(device, step):
    x = whole((50, 4))[::step] if step else np.broadcast_to(whole(4), (50, 4))
    rows = np.array([*FAR, *range(2, 50, 2)])
    expected = np.stack([padded(column, rows, 7)[0] for column in x.T], axis=1)
    assert_equal(picks(tile.partition(poison((32, 4)), (32, 4)), x, rows), expected)


@pytest.mark.parametrize(("rows", "is_small"), [(2**28, True), (2**29, False)])
def test_only_a_small_array_gets_offsets_of_32_bits(rows, is_small):
    z, x = tile.spec((32, 4), tile.f32), tile.spec((rows, 4), tile.f32)
    text = picks.compile(z.partition((32, 4)), x, tile.spec((32,), tile.i64)).scheduled_ir
    (gather,) = tile.ir.parse(text).find("gather")
    assert gather.operands[2].dtype is (tile.i32 if is_small else tile.i64)


@pytest.mark.devices("cuda")
@pytest.mark.parametrize("count", [2**29 - 2**20, 2**30 + 8])
def test_the_last_rows_of_a_huge_array(device, count):
    x, rows = tile.device.empty((count, 4), tile.i8), np.arange(count - 16, count + 16)
    x[:-16], x[-16:] = 1, 2
    z = picks(tile.device.empty((32, 4), tile.i8).partition((32, 4)), x, tile.device.asarray(rows))
    assert_equal(z.numpy(), np.repeat([2, 7], 64).reshape(32, 4))


@tile.entry
def divides(z: tile.Out, first: int, divisor: int):
    z.store(tile.stack(divmod(first + tile.iota(32), divisor)))


@pytest.mark.parametrize("first", [0, -5, 2**31 - 9, 2**62])
@pytest.mark.parametrize("divisor", [7, -7, 0, 2**33])
def test_a_division_floors_whatever_its_signs(device, first, divisor):
    with np.errstate(divide="ignore"):
        expected = np.stack(np.divmod(first + np.arange(32), divisor))
    z = tile.partition(poison((2, 32), tile.i64), (2, 32))
    assert (divides(z, first, divisor) == expected).all()


@tile.entry
def wraps_rows(z: tile.Out, x: tile.Tensor, shift: int):
    z.store(x.gather(((tile.iota(32) + shift) % x.shape[0],)))


def test_a_division_is_unsigned_only_in_launches_where_nothing_is_negative(device):
    z, x = tile.device.empty(32).partition((32,)), tile.device.asarray(whole(20))
    for shift, dtype in (3, tile.u32), (-3, tile.i32), (0, tile.u32):
        expected = x.numpy()[(np.arange(32) + shift) % 20]
        assert_equal(wraps_rows(z, x, shift).numpy(), expected)
        (remainder,) = tile.ir.parse(wraps_rows.compile(z, x, shift).scheduled_ir).find("mod")
        assert remainder.result.dtype is dtype


@tile.entry
def twice_indexed(z: tile.Out, x: tile.Tensor, at: tile.Tensor, marks: tile.Mut):
    one, other = (x.gather((at[:64].load() // 4,)) for _ in range(2))
    before = marks[0]
    marks[0] = before + 5
    z.store(one + other + (marks[0] - before))


def test_indices_are_read_once_unless_the_kernel_writes_them(device):
    x, at, marks = whole(32), np.arange(64, dtype=np.int32)[::-1] * 2, np.ones(1, np.int32)
    arguments = tile.partition(poison(64), (64,)), x, at, marks
    assert_equal(twice_indexed(*arguments), 2 * x[at // 4] + 5)
    text = twice_indexed.compile(*arguments).scheduled_ir
    assert (text.count("load(%at"), text.count("load(%marks")) == (1, 2)


@pytest.mark.parametrize("dtype", [tile.i8, tile.u8, tile.i32, tile.u32, tile.i64], ids=str)
@pytest.mark.parametrize("divisor", [2, 64])
def test_a_power_of_two_divides_as_in_numpy(device, dtype, divisor):
    least, most = dtype.limits
    x = np.array([least, least + 1, least // 3, 0, 1, 63, 64, most], dtype.numpy)
    both = apply(lambda t: tile.stack((t // divisor, t % divisor)), x, shape=(2, 8))
    assert_equal(both, np.divmod(x, dtype.numpy.type(divisor)))
