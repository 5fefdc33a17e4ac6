"""However a loop is written, it gets the engine, transport, stages and vectors of the plain one."""

import functools
import math
import re

import numpy as np
import pytest
from support import assert_close, assert_equal, poison, softmax, whole, wide

import tiledsl as tile


def over(offsets):
    def loop(step, n, state):
        for k in offsets(n):
            state = step(state, k)
        return state

    return loop


def by_trips(trips, offset=lambda trip: 64 * trip):
    return lambda step, n, state: over(trips)(lambda s, trip: step(s, offset(trip)), n, state)


def while_less(step, n, state):
    k = 0
    while k < n:
        state, k = step(state, k), k + 64
    return state


def while_some_are_left(step, n, state):
    k, left = 0, tile.cdiv(n, 64)
    while left:
        state, k, left = step(state, k), k + 64, left - 1
    return state


def while_true(step, n, state):
    trip = 0
    while True:
        if trip * 64 >= n:
            break
        state, trip = step(state, trip * 64), trip + 1
    return state


def guarded(step, n, state):
    for k in range(0, n + 100, 64):
        if k < n:
            state = step(state, k)
    return state


def carried(step, n, state):
    k = 0
    for _ in range(tile.cdiv(n, 64)):
        state, k = step(state, k), k + 64
    return state


def in_halves(step, n, state):
    middle = n // 128 * 64
    state = over(lambda _: range(0, middle, 64))(step, n, state)
    return over(lambda _: range(middle, n, 64))(step, n, state)


PLAIN = over(lambda n: range(0, n, 64))
LOOPS = {
    "while less": while_less,
    "while some are left": while_some_are_left,
    "while true": while_true,
    "guarded": guarded,
    "carried": carried,
    "in halves": in_halves,
    "reversed": over(lambda n: reversed(range(0, n, 64))),
    "enumerated": by_trips(lambda n: enumerate(range(0, n, 64)), lambda pair: pair[0] * 64),
    "zipped": by_trips(lambda n: zip(range(0, n, 64), range(n)), lambda pair: pair[0]),
    "shifted": by_trips(lambda n: range((n + 63) >> 6), lambda trip: trip << 6),
    "masked": by_trips(lambda n: range(0, (n + 63) & ~63, 64), lambda k: k & ~63),
    "NumPy's ceil": by_trips(lambda n: range(int(np.ceil(n / 64)))),
    "truncated": by_trips(lambda n: range(int((n + 63) / 64))),
}


@tile.entry
def gemm(z: tile.Out, x: tile.Tensor, y: tile.Tensor, loop: tile.Const[object]):
    (i, j), (M, N) = z.origin, z.shape

    def step(acc, k):
        return acc + x[i : i + M, k : k + 64] @ y[k : k + 64, j : j + N]

    z.store(loop(step, x.shape[1], tile.zeros(z.shape)))


@tile.entry
def attention(z: tile.Out, x: tile.Tensor, y: tile.Tensor, loop: tile.Const[object]):
    (M, D), q = z.shape, x.load_like(z)

    def step(state, k):
        top, total, acc = state
        is_seen = z.origin[0] + tile.arange(M)[:, None] >= k + tile.arange(64)
        scores = tile.where(is_seen, q @ y[k : k + 64, :D].load().T, -1e4)
        new_top = tile.maximum(top, scores.max(axis=1, keepdims=True))
        e, fading = tile.exp(scores - new_top), tile.exp(top - new_top)
        acc = tile.mma(e.astype(y.dtype), y[k : k + 64, :D].load(), acc * fading)
        return new_top, total * fading + e.sum(axis=1, keepdims=True), acc

    first = tile.full((M, 1), -math.inf), tile.zeros((M, 1)), tile.zeros(z.shape)
    _, total, acc = loop(step, y.shape[0], first)
    z.store(acc / total)


@tile.entry
def row_sums(z: tile.Out, x: tile.Tensor, y: tile.Tensor, loop: tile.Const[object]):
    i, M = z.origin[0], z.shape[0]
    sums = loop(lambda s, k: s + x[i : i + M, k : k + 64].load(pad=0), x.shape[1], 0.0)
    z.store(sums.sum(axis=1, keepdims=True))


@tile.entry
def written_out(z: tile.Out, x: tile.Tensor, y: tile.Tensor, body: tile.Const[object]):
    z.store(body(x, y, *z.origin, *z.shape))


def panels(x, y, i, j, M, N):
    left, right, acc = x[i : i + M].partition((M, 64)), y[:, j : j + N].partition((64, N)), 0.0
    for k in range(left.count[1]):
        acc += left.load((0, k)) @ right.load((k, 0))
    return acc


def clipped_slices(x, y, i, j, M, N):
    acc = 0.0
    for k in range(0, x.shape[1], 64):
        end = min(k + 64, x.shape[1])
        left, right = x[i:, k:end].partition((M, 64)), y[k:end, j:].partition((64, N))
        acc += left.load((0, 0)) @ right.load((0, 0))
    return acc


def split_views(x, y, i, j, M, N):
    acc, size = 0.0, tile.cdiv(x.shape[1], 128) * 64
    for part in range(2):
        share = slice(part * size, (part + 1) * size)
        left, right = x[:, share], y[share]
        for k in range(0, left.shape[1], 64):
            acc += left[i : i + M, k : k + 64] @ right[k : k + 64, j : j + N]
    return acc


def held_ends(x, y, i, j, M, N):
    acc = 0.0
    for k in range(0, x.shape[1], 64):
        end = min(k + 64, x.shape[1])
        acc += x[i : i + M, k:end] @ y[k:end, j : j + N]
    return acc


def masked_factors(x, y, i, j, M, N):
    acc = 0.0
    for k in range(0, x.shape[1], 64):
        is_inside = k + tile.arange(64) < x.shape[1]
        left = tile.where(is_inside, x[i : i + M, k : k + 64], 0)
        acc += left @ tile.where(is_inside[:, None], y[k : k + 64, j : j + N], 0)
    return acc


def indexed(x, y, i, j, M, N):
    rows, columns, depths, acc = i + tile.arange(M), j + tile.arange(N), tile.arange(64), 0.0
    for _ in range(0, x.shape[1], 64):
        acc += x[rows[:, None], depths] @ y[depths[:, None], columns]
        depths += 64
    return acc


BODIES = panels, clipped_slices, split_views, held_ends, masked_factors


@functools.cache
def means(kernel, spelling):
    """What the schedule says of engines, transports, stages, vectors, edges and overlap."""
    n, width = 4096, 128 if kernel is attention else 4096
    piece = {attention: (128, 128), row_sums: (32, 1)}.get(kernel, (128, 256))
    z = tile.spec((n, 1 if kernel is row_sums else width), tile.bf16).partition(piece)
    x = tile.spec((n, width), tile.bf16)
    text = kernel.compile(z, x, x, spelling, target="sm_90a").scheduled_ir
    ops = r"(?:\w*(?:load|store|copy)\w*|relayout|fill_edge|overlap|overhang)\("
    return set(
        re.findall(rf"{ops}|ring<\d+>|(?:engine|vector|pending|overlaps|edge)=[\w\"]+", text)
    )


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_keeps_the_fast_path(name):
    assert means(gemm, LOOPS[name]) == means(gemm, PLAIN) >= {"tma_load(", "ring<4>"}
    assert means(row_sums, LOOPS[name]) == means(row_sums, PLAIN) >= {"vector=8"}


@pytest.mark.parametrize("name", ["while less", "while true", "carried", "in halves", "reversed"])
def test_attention_is_rotated_and_peeled(name):
    assert means(attention, LOOPS[name]) == means(attention, PLAIN) >= {"pending=1", "edge=true"}


@pytest.mark.parametrize("body", BODIES)
def test_a_body_keeps_the_fast_path(body):
    assert means(written_out, body) == means(gemm, PLAIN)


def test_indexed_factors_come_from_the_producer_at_any_depth():
    x = tile.spec((4000, 4000), tile.bf16)
    compiled = written_out.compile(x.partition((128, 256)), x, x, indexed, target="sm_90a")
    assert compiled.scheduled_ir.count("produce_gathered") == 2


def check_product(kernel, spelling, k):
    x, y = whole((128, k), tile.f16), whole((k, 64), tile.f16, 1)
    z = tile.partition(poison((128, 64)), (64, 64))
    assert_equal(kernel(z, x, y, spelling), wide(x) @ wide(y))


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_gives_the_product(cpu, name):
    check_product(gemm, LOOPS[name], 200)


@pytest.mark.devices("sim-sm_90a", "cuda")
@pytest.mark.parametrize("body", [*BODIES, indexed])
def test_a_body_gives_the_product(device, body):
    check_product(written_out, body, 200 if body in (held_ends, indexed) else 256)


@pytest.mark.devices("sim-sm_90a", "cuda")
@pytest.mark.parametrize("name", ["in halves", "reversed"])
def test_a_loop_gives_attention(device, name):
    x, y = whole((192, 64), tile.f16, limit=1), whole((200, 64), tile.f16, 1, 1)
    scores = np.where(np.tri(192, 200), wide(x) @ wide(y).T, -np.inf)
    z = tile.partition(poison((192, 64)), (64, 64))
    assert_close(attention(z, x, y, LOOPS[name]), softmax(scores) @ wide(y), 2e-3)
