"""Layouts and exchange plans, against tables of what each register of each thread holds."""

import itertools
import math

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tiledsl.codegen import exchange, layouts, warp_layouts
from tiledsl.ir.core import Op, Value
from tiledsl.ir.dtypes import f16, f32, f64, i8
from tiledsl.ir.types import Digit, TileType

seeded = settings(max_examples=100, deadline=None, derandomize=True)

PADDING = -1
sizes = st.sampled_from([1, 2, 3, 4, 5, 8, 12, 16, 24, 32, 33, 64, 96, 100])
shapes = st.lists(sizes, min_size=1, max_size=4).map(tuple).filter(lambda s: math.prod(s) < 12000)
thread_counts = st.sampled_from([32 * warps for warps in (1, 2, 3, 4, 6, 7, 8, 16)])


def offsets(digits, rank):
    """Counts through the digits, least significant first."""
    rows = []
    for units in itertools.product(*(range(digit.size) for digit in reversed(digits))):
        row = [0] * rank
        for unit, digit in zip(reversed(units), digits):
            if digit.axis is not None:
                row[digit.axis] += unit * digit.stride
        rows.append(row)
    return np.array(rows, int).reshape(len(rows), rank)


def positions(layout, rank):
    return offsets(layout.threads, rank)[:, None] + offsets(layout.registers, rank)


def held(layout, tile):
    """The element of `tile` in each register of each thread."""
    places = positions(layout, tile.ndim)
    elements = tile[tuple(np.minimum(places, np.array(tile.shape) - 1).transpose(2, 0, 1))]
    return np.where((places < tile.shape).all(axis=2), elements, PADDING)


def numbered(shape, first=0):
    return np.arange(first, first + math.prod(shape)).reshape(shape)


@st.composite
def layouts_of(draw, shape, threads):
    kind = draw(st.sampled_from(["blocked", "fragment", "outer product", "reduced"]))
    if kind == "fragment" and len(shape) == 2 and 1 not in shape:
        down = draw(st.sampled_from(layouts.divisors(threads // 32)))
        across = draw(st.sampled_from(layouts.divisors(threads // 32 // down)))
        return layouts.fragment(shape, threads, (down, across))
    if kind == "outer product" and len(shape) == 2:
        return layouts.outer_product(shape, threads)
    if kind == "reduced" and 1 in shape:
        axis = shape.index(1)
        wider = (*shape[:axis], 8, *shape[axis + 1 :])
        return layouts.reduced(draw(layouts_of(wider, threads)), axis)
    fastest = draw(st.sampled_from([None, *(a for a, size in enumerate(shape) if size > 1)]))
    vector = 1 if fastest is None else math.gcd(shape[fastest], draw(st.sampled_from([1, 2, 4, 8])))
    return layouts.blocked(shape, threads, fastest, vector)


@st.composite
def laid_out_tiles(draw):
    shape, threads = draw(shapes), draw(thread_counts)
    return shape, threads, draw(layouts_of(shape, threads))


@st.composite
def reshapes_of(draw, shape):
    left, new = math.prod(shape), []
    for _ in range(draw(st.integers(0, 3))):
        new.append(draw(st.sampled_from(layouts.divisors(left))))
        left //= new[-1]
    return tuple(draw(st.permutations([*new, left])))


@seeded
@given(laid_out_tiles())
def test_a_layout_holds_every_element_once_in_each_replica(tile):
    shape, threads, layout = tile
    table = held(layout, numbered(shape))
    replicas = math.prod(digit.size for digit in layout.threads if digit.axis is None)
    assert table.shape == (threads, layout.register_count)
    assert np.bincount(table[table != PADDING]).tolist() == [replicas] * math.prod(shape)
    assert layouts.is_replicated(layout) == (replicas > 1)
    reach = positions(layout, len(shape)).max(axis=(0, 1)) + 1
    assert [layout.extent(axis) for axis in range(len(shape))] == reach.tolist()


@seeded
@given(laid_out_tiles())
def test_tables_and_runs_match_counting(tile):
    shape, _, layout = tile
    registers = offsets(layout.registers, len(shape))
    assert np.array_equal(layouts.table(layout.registers, len(shape)), registers)
    assert list(layouts.register_places(layout, len(shape))) == list(map(tuple, registers))
    for axis in range(len(shape)):
        run = next(n for n in itertools.count() if n not in registers[:, axis])
        assert layouts.run_length(layout, axis) == run


def assert_cuts_at_the_warp(layout, rank):
    placed = layouts.lanes_and_warps(layout.threads)
    cut = offsets([digit for _, digit in placed], rank)
    assert np.array_equal(cut, offsets(layout.threads, rank))
    assert not any(place < 32 < place * digit.size for place, digit in placed)


@seeded
@given(laid_out_tiles())
def test_cutting_at_the_warp_moves_no_thread(tile):
    shape, _, layout = tile
    assert_cuts_at_the_warp(layout, len(shape))


@seeded
@given(st.lists(st.builds(Digit, st.integers(1, 4), st.sampled_from([0, 1]), sizes), max_size=5))
def test_the_normal_form_moves_nothing(digits):
    normal = layouts.layout(digits, digits)
    assert np.array_equal(offsets(normal.threads, 2), offsets(digits, 2))
    assert np.array_equal(offsets(normal.registers, 2), offsets(digits, 2))
    assert layouts.layout(normal.threads, normal.registers) == normal


@seeded
@given(laid_out_tiles(), st.data())
def test_a_thread_keeps_its_own_rows_of_a_reduction_or_a_broadcast(tile, data):
    shape, _, layout = tile
    axis = data.draw(st.integers(0, len(shape) - 1))
    wanted = positions(layout, len(shape))
    wanted[:, :, axis] = 0
    narrow = tuple(1 if a == axis else layout.extent(a) for a in range(len(shape)))
    for result in (layouts.reduced(layout, axis), layouts.projected(layout, narrow)):
        for ours, theirs in zip(positions(result, len(shape))[::7], wanted[::7]):
            assert sorted(map(tuple, ours)) == sorted(set(map(tuple, theirs)))


@seeded
@given(laid_out_tiles(), st.data())
def test_a_free_reshape_leaves_every_element_in_its_register(tile, data):
    shape, _, layout = tile
    new = data.draw(reshapes_of(shape))
    if (result := layouts.reshaped(layout, shape, new)) is not None:
        assert np.array_equal(held(result, numbered(new)), held(layout, numbered(shape)))
        assert_cuts_at_the_warp(result, len(new))


@st.composite
def exchanges(draw):
    """An op, its thread count, and the numbered tiles that it takes and should give."""
    shape, threads, kind = (
        draw(shapes),
        draw(thread_counts),
        draw(st.sampled_from(exchange.EXCHANGES)),
    )
    axis, dtype = draw(st.integers(0, len(shape) - 1)), draw(st.sampled_from([i8, f16, f32, f64]))
    sources, attributes = [numbered(shape)], {}
    result = sources[0]
    if kind == "reshape":
        result = result.reshape(draw(reshapes_of(shape)))
    elif kind == "slice":
        start, step = draw(st.integers(0, shape[axis] - 1)), draw(st.sampled_from([1, 1, 2, 3, -1]))
        taken = range(shape[axis])[start::step][: draw(st.integers(1, shape[axis]))]
        result, attributes = result.take(taken, axis), {"axis": axis, "start": start, "step": step}
    elif kind == "cat":
        size = draw(st.integers(1, shape[axis]))
        sources.append(numbered((*shape[:axis], size, *shape[axis + 1 :]), result.size))
        result, attributes = np.concatenate(sources, axis), {"axis": axis}
    *operands, gives = (
        TileType(dtype, tile.shape, draw(layouts_of(tile.shape, threads)))
        for tile in (*sources, result)
    )
    return Op(kind, list(map(Value, operands)), [gives], attributes), threads, sources, result


def through_shared_memory(plan, registers):
    """Carries out a `ThroughShared` plan, and checks that vectors stay whole and aligned."""
    sides = [(side, *side.tables()) for side in (*plan.sources, plan.result)]
    result = np.full(sides[-1][1].shape, PADDING)
    for first in range(0, plan.size, plan.round_size):
        memory = np.full(plan.part_bytes, PADDING)
        for (side, indices, inside), table in zip(sides, [*registers, None]):
            now = inside & (indices >= first) & (indices < first + plan.round_size)
            addresses = plan.offset(indices[now] - first)
            within = indices[now] % side.vector(plan.itemsize)[1]
            starts = plan.offset(indices[now] - first - within)
            assert np.array_equal(addresses, starts + within * plan.itemsize)
            assert not (starts % (side.vector(plan.itemsize)[1] * plan.itemsize)).any()
            if table is None:
                result[now] = memory[addresses]
            else:
                memory[addresses] = table[now]
    return result


@settings(seeded, max_examples=200)
@given(exchanges())
def test_a_plan_brings_every_register_its_element(drawn):
    op, threads, sources, result = drawn
    registers = [held(value.layout, tile) for value, tile in zip(op.operands, sources)]
    plan, wanted = exchange.plan(op, threads), held(op.result.layout, result)
    if isinstance(plan, exchange.ThroughShared):
        actual = through_shared_memory(plan, registers)
    else:
        columns = [registers[at[0]][:, at[1]] if at else [PADDING] * threads for at in plan]
        actual = np.array(columns).T
    assert np.array_equal(actual[wanted != PADDING], wanted[wanted != PADDING])


@settings(seeded, max_examples=200)
@given(st.data())
def test_each_warp_alone_can_put_its_part_in_lines(data):
    shape = data.draw(st.sampled_from([16, 48, 100, 128])), data.draw(st.sampled_from([64, 192]))
    threads, tile = data.draw(thread_counts), numbered(shape)
    source = data.draw(layouts_of(shape, threads))
    lines = warp_layouts.in_lines(source, 1, 8)
    if lines is None or not warp_layouts.stays_in_warps(source, lines, 2):
        return
    start, end = (TileType(f16, shape, each) for each in (source, lines))
    plan = exchange.plan(Op("relayout", [Value(start)], [end], {"in_warps": True}), threads)
    for before, after in zip(*(np.split(held(x, tile), threads // 32) for x in (source, lines))):
        if isinstance(plan, exchange.ThroughShared):
            assert plan.nbytes <= exchange.ROUND_BYTES
            assert np.array_equal(through_shared_memory(plan, [before]), after)
        else:
            assert np.array_equal(before[:, [register for _, register in plan]], after)


@seeded
@given(laid_out_tiles())
def test_a_relayout_to_the_same_layout_needs_no_shared_memory(tile):
    shape, threads, layout = tile
    type = TileType(f32, shape, layout)
    plan = exchange.plan(Op("relayout", [Value(type)], [type]), threads)
    assert not isinstance(plan, exchange.ThroughShared)
