"""Equal spellings of a kernel give equal values, by the same engine, transport and vector width."""

import math
import re

import numpy as np
import pytest
from support import assert_equal, poison, whole, wide

import tiledsl as tile


def plain(x, i, k):
    return x.partition((64, 64)).load((i, k))


def reshaped(x, i, k):
    return x.partition((4, 16, 64)).load((i, 0, k)).reshape(64, 64)


def gathered(x, i, k):
    return x.gather(((i * 64 + tile.iota(64))[:, None], k * 64 + tile.iota(64)), pad=0)


LEFT_FACTORS = {
    "padded": lambda x, i, k: x.partition((64, 64)).load((i, k), pad=0),
    "window": lambda x, i, k: x[i * 64 : i * 64 + 64, k * 64 : k * 64 + 64].load(),
    "transposed": lambda x, i, k: x.T.partition((64, 64)).load((k, i)).T,
    "joined": lambda x, i, k: tile.cat(
        [x.partition((16, 64)).load((4 * i + n, k), pad=0) for n in range(4)]
    ),
    "reshaped": reshaped,
    "gathered": gathered,
    "chosen rows": lambda x, i, k: x[i * 64 + tile.iota(64)].partition((64, 64)).load((0, k)),
}
SUMS = {
    "added": lambda acc, a, b: acc + a @ b,
    "added to": lambda acc, a, b: a @ b + acc,
}


def product(left=plain, add=lambda acc, a, b: tile.mma(a, b, acc)):
    @tile.entry
    def spelled(z: tile.Out, x: tile.Tensor, y: tile.Tensor):
        acc, ys = tile.zeros(z.shape), y.partition((64, 64))
        for k in range(ys.count[0]):
            acc = add(acc, left(x, tile.block_id(0), k), ys.load((k, tile.block_id(1))))
        z.store(acc)

    return spelled


def arguments(name, k=192):
    x, y = whole((128, k), tile.f16), whole((k, 64), tile.f16, 1)
    z = tile.partition(poison((128, 64)), (64, 64))
    return z, x.reshape(8, 16, k) if name == "reshaped" else x, y


def means(kernel, name, target):
    """The instructions that move and multiply, without the ranks of TMA's boxes."""
    ptx = kernel.compile(*arguments(name), target=target).ptx
    found = re.findall(
        r"\b(?:wgmma\.\S+ \d;|(?:wgmma|mma|cp\.async|ld\.global|st\.shared)\S*)", ptx
    )
    return {re.sub(r"\.\dd\.", ".", each) for each in found}


@pytest.mark.parametrize("k", [192, 200])
@pytest.mark.parametrize("name", LEFT_FACTORS)
def test_a_factor_however_it_is_reached(device, name, k):
    z, x, y = arguments(name, k)
    assert_equal(product(LEFT_FACTORS[name])(z, x, y), wide(x).reshape(128, k) @ wide(y))


@pytest.mark.parametrize("target", ["sm_90a", "sm_80"])
@pytest.mark.parametrize("name", LEFT_FACTORS)
def test_a_factor_keeps_its_fast_path(name, target):
    found, usual = means(product(LEFT_FACTORS[name]), name, target), means(product(), "", target)
    if name in ("gathered", "chosen rows"):  # Hopper's TMA cannot gather.
        producer = {"cp.async.mbarrier.arrive.noinc.shared::cta.b64", "cp.async.wait_all;"}
        usual |= {"cp.async.cg.shared.global", *(producer if target == "sm_90a" else ())}
        usual = {each for each in usual if "cache_hint" not in each}  # Only TMA gives that hint.
    assert found == usual


@pytest.mark.parametrize("name", SUMS)
def test_adding_a_product_is_an_mma(name):
    ours, usual = (k.compile(*arguments("")) for k in (product(add=SUMS[name]), product()))
    assert ours.ptx.count("add.f32") == usual.ptx.count("add.f32") == 0
    precise = product(add=SUMS[name]).options(precise=True).compile(*arguments(""))
    assert "add.rn.f32" in precise.ptx


TRIPS = {
    "cdiv": lambda n: tile.cdiv(n, 64),
    "rounded up": lambda n: (n + 63) // 64,
    "negated": lambda n: -(-n // 64),
    "one more for a rest": lambda n: n // 64 + (n % 64 > 0),
    "ceil": lambda n: math.ceil(n / 64),
}


@tile.entry
def counted(z: tile.Out, x: tile.Tensor, y: tile.Tensor, trips: tile.Const[object]):
    acc = tile.zeros(z.shape)
    for k in range(trips(x.shape[1])):
        acc = tile.mma(plain(x, tile.block_id(0), k), plain(y, k, tile.block_id(1)), acc)
    z.store(acc)


@pytest.mark.parametrize("k", [192, 200])
@pytest.mark.parametrize("name", TRIPS)
def test_a_count_of_trips_however_it_is_worked_out(cpu, name, k):
    z, x, y = arguments("", k)
    assert_equal(counted(z, x, y, TRIPS[name]), wide(x) @ wide(y))
    scheduled = counted.compile(z, x, y, TRIPS[name], target="sm_90a").scheduled_ir
    assert scheduled.count("tma_load") == 2
    assert k % 64 or "fill_edge" not in scheduled


def test_a_rounded_quotient_is_pythons_at_any_size(cpu):
    @tile.entry
    def rounded(out: tile.Out, n: int):
        out[0], out[1] = math.floor(n / 3), math.ceil(n / 3)

    for n in -7, 0, 6, 7, 2**53 - 1, 2**60, -(2**60):
        found = rounded(tile.partition(poison(2, tile.i64), (2,)), n)
        assert found.tolist() == [math.floor(n / 3), math.ceil(n / 3)]


@tile.entry
def batch_of_one(z: tile.Out, x: tile.Tensor, y: tile.Tensor):
    acc = tile.zeros(z.shape)
    for k in range(0, x.shape[2], 64):
        acc += x[:1, :64, k : k + 64].load() @ y[:1, k : k + 64, :64].load()
    z.store(acc)


def test_adding_a_batch_of_one_product(device):
    x, y = whole((1, 64, 192), tile.f16), whole((1, 192, 64), tile.f16, 1)
    z = tile.partition(poison((1, 64, 64)), (1, 64, 64))
    assert_equal(batch_of_one(z, x, y), wide(x) @ wide(y))
    assert "add.f32" not in batch_of_one.compile(z, x, y).ptx


@tile.entry
def store_in_a_box(z: tile.Out, x: tile.Tensor, y: tile.Tensor):
    z.store((plain(x, tile.block_id(0), 0) @ plain(y, 0, 0)).reshape(z.shape))


def test_a_reshaped_product_leaves_by_tma(device):
    x, y = whole((128, 64), tile.f16), whole((64, 64), tile.f16, 1)
    z = tile.partition(poison((4, 32, 64), tile.f16), (2, 32, 64))
    assert_equal(store_in_a_box(z, x, y), (wide(x) @ wide(y)).reshape(4, 32, 64))
    assert "tma_store" in store_in_a_box.compile(z, x, y, target="sm_90a").scheduled_ir


@tile.entry
def rounds_a_box(z: tile.Out, x: tile.Tensor, y: tile.Tensor, box: tile.Const[tuple]):
    left = x.partition(box).load((0, 0, 0)).reshape(-1, box[2])
    z.store(left.astype(tile.tf32) @ y[: box[2], :16].load().astype(tile.tf32))


@pytest.mark.parametrize("box", [(2, 32, 288), (2, 320, 32)], ids=["wide", "tall"])
def test_a_large_box_is_rounded_to_tf32(device, box):
    x, y = np.full(box, 1 + 3 / 4096, np.float32), np.eye(box[2], 16, dtype=np.float32)
    z = poison((box[0] * box[1], 16))
    assert_equal(
        rounds_a_box(tile.partition(z, z.shape), x, y, box), np.full(z.shape, 1 + 1 / 1024)
    )


@tile.entry
def joins_a_part_that_follows_the_sum(z: tile.Out, x: tile.Tensor, y: tile.Tensor):
    acc, rows, chosen = tile.zeros(z.shape), x[::2].partition((32, 64)), 0
    for k in range(rows.count[1]):
        acc += tile.cat([rows.load((1, chosen), pad=0), rows.load((0, k), pad=0)]) @ plain(y, k, 0)
        chosen = (acc.sum() > 0).astype(tile.i64)
    z.store(acc)


def test_parts_of_which_only_one_can_be_loaded_ahead(device):
    x, y, expected = whole((128, 192), tile.f16), whole((192, 64), tile.f16, 1), np.zeros((64, 64))
    for k in range(3):
        parts = np.hsplit(x[64::2], 3)[int(expected.sum() > 0)], np.hsplit(x[:64:2], 3)[k]
        expected += wide(np.vstack(parts)) @ wide(np.vsplit(y, 3)[k])
    z = tile.partition(poison((64, 64)), (64, 64))
    assert_equal(joins_a_part_that_follows_the_sum(z, x, y), expected)


@tile.entry
def gathers_and_writes(out: tile.Out, x: tile.Mut, limit: tile.Tensor):
    t = x.gather((tile.iota(32),))
    x.partition((32,)).store((0,), 7)
    out.store((t + 0 * limit.partition((32,)).load((0,))).fill(0) + t.fill(0))


def test_a_gather_is_not_moved_past_a_store(device):
    x = np.arange(1, 31, dtype=np.int32)
    out = gathers_and_writes(tile.partition(poison(32, tile.i32), (32,)), x, x[:20].copy())
    assert_equal(out, [*range(2, 41, 2), *range(21, 31), 0, 0])


@pytest.mark.parametrize("dtype", [tile.f16, tile.bf16])
@pytest.mark.parametrize(
    ("mask", "shift"), [(15, -8), (127, 0), (255, -128), (1023, -3), (65535, 9)]
)
def test_small_integers_convert_exactly(device, dtype, mask, shift):
    @tile.entry
    def unpack(out: tile.Out, x: tile.Tensor):
        out.store(((x.load_like(out) & mask) + shift).astype(out.dtype))

    x = np.random.default_rng(0).integers(-(2**31), 2**31, 1024).astype(np.int32)
    with np.errstate(over="ignore"):
        expected = ((x & mask) + shift).astype(np.float32).astype(dtype.numpy)
    assert unpack(tile.partition(poison(1024, dtype), (512,)), x).tobytes() == expected.tobytes()


@tile.entry
def by_windows(z: tile.Out, x: tile.Tensor, y: tile.Tensor, start: int, stop: int):
    q, total = x.load_like(z), tile.zeros(z.shape)
    for i in range(start, stop, 64):
        keys, values = y[i : i + 64, :64].load(), y[i : i + 64, 64:128].load()
        total = tile.mma((q @ keys.T).astype(tile.f16), values, total)
    z.store(total)


@pytest.mark.parametrize(("start", "stop"), [(0, 200), (-70, 129), (8, 72), (5, 5), (9, -200)])
def test_a_loop_with_a_step(device, start, stop):
    x, y = whole((64, 64), tile.f16, limit=1), whole((200, 128), tile.f16, 1, 1)
    rows = wide(y)[max(start, 0) : start + 64 * len(range(start, stop, 64))]
    z = tile.partition(poison((64, 64)), (64, 64))
    assert_equal(by_windows(z, x, y, start, stop), wide(x) @ rows[:, :64].T @ rows[:, 64:])


def test_a_loop_with_a_step_is_rotated_and_peeled():
    x, y = tile.spec((64, 64), tile.f16), tile.spec((1000, 128), tile.f16)
    text = by_windows.compile(x.partition((64, 64)), x, y, 0, 1000, target="sm_90a").scheduled_ir
    assert "pending=1" in text and "edge=true" in text


def test_a_plane_before_the_first_is_zeros_and_still_comes_by_tma(device):
    @tile.entry
    def neighbours(z: tile.Out, x: tile.Tensor, y: tile.Tensor):
        acc = tile.zeros((64, 64))
        for step in range(-1, 2):
            acc += x[z.origin[0] + step, :64, :32].load(pad=0) @ y[:32, :64]
        z.store(acc)

    x, y = whole((3, 64, 32), tile.f16), whole((32, 64), tile.f16, 1)
    z, planes = (
        tile.partition(poison((3, 64, 64)), (1, 64, 64)),
        np.pad(wide(x), [(1, 1), (0, 0), (0, 0)]),
    )
    assert_equal(neighbours(z, x, y), (planes[:-2] + planes[1:-1] + planes[2:]) @ wide(y))
    kernel = tile.ir.parse(neighbours.compile(z, x, y, target="sm_90a").scheduled_ir)
    assert ["rows" in op.attributes for op in kernel.find("tma_load")] == [False, False]
