"""A loop's loads run ahead of the trip that needs them, and never for a trip that it lacks."""

import numpy as np
import pytest
from support import assert_equal, poison, whole, wide

import tiledsl as tile
from tiledsl.codegen.schedule.pipeline import loads


@pytest.fixture(autouse=True)
def light_loops_too(monkeypatch):
    monkeypatch.setattr(loads, "LEAST_WORK", 0)


@tile.entry
def follows(
    out: tile.Out, x: tile.Tensor, order: tile.Tensor, start: int, stop: int, step: tile.Const[int]
):
    """Three loads, each of which needs the one before."""
    total, offset = tile.zeros(out.shape, tile.i32), 0
    for i in range(start, stop, step):
        places = order.partition((1, 64)).load((order[i, 0].fill(0) % 8, 0), pad=0)[0]
        total = 3 * total + x.gather((places + offset,), pad=0)
        offset += 2
    out.store(total)


@pytest.mark.parametrize(
    "trips", [range(0), range(3, 4), range(2), range(8), range(1, 8, 3), range(7, -1, -2)], ids=str
)
def test_a_chain_of_loads(device, trips):
    x, order = whole(80, tile.i32), np.random.default_rng(0).integers(0, 60, (8, 64))
    expected = np.zeros(64, np.int32)
    for number, i in enumerate(trips):
        expected = 3 * expected + x[order[order[i, 0] % 8] + 2 * number]
    out = tile.partition(poison(64, tile.i32), (64,))
    assert_equal(follows(out, x, order, trips.start, trips.stop, trips.step), expected)


def test_every_link_of_a_chain_is_in_flight():
    x, order = tile.spec(80, tile.i32), tile.spec((8, 64), tile.i32)
    text = follows.compile(x.partition((64,)), x, order, 0, 8, 1).scheduled_ir
    before = text[: text.index("for(")]
    assert (before.count(" load("), before.count(" gather(")) == (3 + 2, 1)


@tile.entry
def strides(out: tile.Out, x: tile.Tensor, start: int, stop: int, step: int):
    total = tile.zeros(out.shape, tile.i32)
    for i in range(start, stop, step):
        row = x.partition((1, 64)).load((i, 0))[0]
        total = 3 * total + row - row.sum()
    out.store(total)


@pytest.mark.parametrize(
    "trips", [range(0, 8, 3), range(7, 0, -2), range(5, 2), range(2, 3, 2**40)]
)
def test_rows_at_a_step_that_is_known_only_at_run_time(device, trips):
    x, expected = whole((8, 64), tile.i32), np.zeros(64, np.int32)
    for i in trips:
        expected = 3 * expected + x[i] - x[i].sum()
    arguments = tile.partition(poison(64, tile.i32), (64,)), x, trips.start, trips.stop, trips.step
    assert_equal(strides(*arguments), expected)
    text = strides.compile(*arguments).scheduled_ir
    assert not trips or " load(" in text[: text.index("for(")]


@tile.entry
def sums_rows(out: tile.Out, p: tile.Pointer[tile.f32], rows: int):
    total = tile.zeros(out.shape)
    for i in range(rows):
        total += tile.view(p + i * 64, (64,)).partition((64,)).load((0,))
    out.store(total)


@pytest.mark.devices("sim")
def test_nothing_is_read_past_the_last_trip(device):
    x = whole((3, 64))
    assert_equal(sums_rows(tile.partition(poison(64), (64,)), x, 3), x.sum(axis=0))


@tile.entry
def sums_scalars(out: tile.Out, p: tile.Pointer[tile.f32], count: int):
    total = tile.zeros(out.shape)
    for i in range(count):
        total += tile.view(p + i, ()).load()
    out.store(total)


@pytest.mark.devices("sim")
def test_a_view_of_no_axes_is_not_read_past_the_last_trip(device):
    x = np.float32([1, 2, 4, 8])
    assert_equal(sums_scalars(tile.partition(poison(64), (64,)), x, 4), np.full(64, 15))


@tile.entry
def checks_then_loads(z: tile.Out, x: tile.Tensor, p: tile.Pointer[tile.f32], at: tile.Tensor):
    t, offset = x[:64, :64].load(), at[0].fill(0)
    bias = tile.view(p + offset, (1,))
    product = t @ t
    assert offset < 64, "too far"
    z.store(product + bias[0])


@pytest.mark.devices("sim-sm_90a")
def test_a_load_does_not_pass_the_assert_that_guards_it(device):
    z, x = tile.partition(poison((64, 64)), (64, 64)), whole((64, 64), tile.f16)
    with pytest.raises(tile.DeviceError, match="too far"):
        checks_then_loads(z, x, whole(64), np.array([64]))


@tile.entry
def accumulates_in_place(x: tile.Mut):
    rows = x.partition((1, 64))
    for i in range(1, x.shape[0]):
        rows.store((i, 0), rows.load((i, 0)) + rows.load((i - 1, 0)))


def test_what_the_loop_writes_is_not_loaded_ahead(device):
    expected = (x := whole((6, 64))).cumsum(axis=0)
    accumulates_in_place[1](x)
    assert_equal(x, expected)


@pytest.mark.parametrize(("work", "loads_ahead"), [(tile.abs, 0), (tile.max, 1)])
def test_a_light_loop_is_left_to_be_unrolled(monkeypatch, work, loads_ahead):
    @tile.entry
    def kernel(out: tile.Out, x: tile.Tensor):
        total = tile.zeros(out.shape)
        for i in range(x.shape[0]):
            total += work(x[i].load_like(out))
        out.store(total)

    monkeypatch.undo()
    out, x = tile.spec(64, tile.f32).partition((64,)), tile.spec((9, 64), tile.f32)
    assert kernel.compile(out, x).scheduled_ir.partition("for(")[0].count(" load(") == loads_ahead


@tile.entry
def rescaled(z: tile.Out, x: tile.Tensor, y: tile.Tensor, rows: tile.Tensor, depths: tile.Tensor):
    acc, i = tile.zeros(z.shape), tile.block_id(0)
    xs, ys = x.partition((64, 32)), y.partition((32, 64))
    for k in range(xs.count[1]):
        left = xs.load((i, k)) * depths.partition((32,)).load((k,))
        acc += (left @ ys.load((k, 0))) * rows.partition((64, 1)).load((i, k))
    z.store(acc)


@pytest.mark.parametrize(
    ("m", "k", "order", "ahead"), [(192, 160, "F", 2), (180, 136, "F", 2), (180, 136, "C", 1)]
)
def test_a_trips_vectors_travel_with_its_factors(device, m, k, order, ahead):
    x, y, depths = whole((m, k), tile.f16), whole((k, 64), tile.f16, 1), whole(k, tile.f16, 2)
    rows = np.asarray(whole((m, 5), seed=3), order=order)
    arguments = tile.partition(poison((m, 64)), (64, 64)), x, y, rows, depths
    assert_equal(rescaled(*arguments), (wide(x) * depths * rows.repeat(32, 1)[:, :k]) @ wide(y))
    kernel = tile.ir.parse(rescaled.compile(*arguments, target="sm_90a").scheduled_ir)
    assert sum(len(op["axes"]) == 1 for op in kernel.find("tma_load")) == ahead
    assert len(kernel.find("ring")) == 2
    kernel = tile.ir.parse(rescaled.compile(*arguments, target="sm_80").scheduled_ir)
    assert bool(kernel.find("load")) == (ahead < 2)


@tile.entry
def chosen_rows(z: tile.Out, x: tile.Tensor, y: tile.Tensor, rows: tile.Tensor):
    acc = tile.zeros(z.shape)
    for k in range(0, x.shape[1], 32):
        acc += x[:64, k : k + 32] @ y[rows[k : k + 32], :64].load(pad=0)
    z.store(acc)


def test_a_trips_indices_reach_the_producer_that_gathers_by_them(device):
    x, y, rows = whole((64, 128), tile.f16), whole((9, 64), tile.f16), abs(whole(128, tile.i32))
    z = chosen_rows(tile.partition(poison((64, 64)), (64, 64)), x, y, rows)
    assert_equal(z, wide(x) @ wide(y)[rows])


@tile.entry
def by_column_scales(z: tile.Out, x: tile.Tensor, y: tile.Tensor, scales: tile.Tensor):
    acc, i = tile.zeros(z.shape), z.origin[0]
    for k in range(0, x.shape[1], 32):
        acc += (x[i : i + 64, k : k + 32] @ y[k : k + 32, :64]) * scales[:64, k // 32].load(pad=0)
    z.store(acc)


@pytest.mark.parametrize("columns", [64, 56])
def test_strided_scales_are_copied_by_the_producer(device, columns):
    x, y = whole((192, 160), tile.f16), whole((160, columns), tile.f16, 1)
    scales = whole((columns, 5), seed=2)
    arguments = tile.partition(poison((192, columns)), (64, 64)), x, y, scales
    assert_equal(by_column_scales(*arguments), wide(x) @ (wide(y) * scales.T.repeat(32, 0)))
    assert (
        "produce_copy(%scales" in by_column_scales.compile(*arguments, target="sm_90a").scheduled_ir
    )


@tile.entry
def two_layers(z: tile.Out, x: tile.Tensor, w: tile.Tensor, bias: tile.Tensor, v: tile.Tensor):
    (xs, ws, vs), acc = (each.partition((64, 64)) for each in (x, w, v)), tile.zeros(z.shape)
    for j in range(ws.count[1]):
        hidden = tile.zeros((64, 64)) + bias.partition((64,)).load((j,))
        for k in range(xs.count[1]):
            hidden += xs.load((0, k)) @ ws.load((k, j))
        acc += tile.sign(hidden).astype(v.dtype) @ vs.load((j, 0))
    z.store(acc)


def test_a_vector_that_is_needed_before_an_inner_loop(device):
    x, w = whole((64, 1024), tile.f16), whole((1024, 128), tile.f16, 1)
    bias, v = whole(128, seed=2), whole((128, 64), tile.f16, 3)
    z = two_layers(tile.partition(poison((64, 64)), (64, 64)), x, w, bias, v)
    assert_equal(z, np.sign(wide(x) @ wide(w) + bias) @ wide(v))


@tile.entry
def scaled_twice(z: tile.Out, x: tile.Tensor, y: tile.Tensor, s: tile.Tensor, t: tile.Tensor):
    total = tile.zeros(z.shape)
    for i in range(x.shape[0]):
        left, outer, acc = x[i, :64, :64].load(), s[i, :64].load(), tile.zeros(z.shape)
        for j in range(y.shape[0]):
            acc += (left @ y[j, :64, :64]) * t[j, :64]
        total += acc * outer
    z.store(total)


def test_vectors_of_an_outer_and_an_inner_loop(device):
    x, y = whole((3, 64, 64), tile.f16), whole((12, 64, 64), tile.f16, 1)
    s, t = whole((3, 64), seed=2), whole((12, 64), seed=3)
    z = scaled_twice(tile.partition(poison((64, 64)), (64, 64)), x, y, s, t)
    assert_equal(z, np.einsum("imk,jkn,in,jn->mn", wide(x), wide(y), s, t, optimize=True))
