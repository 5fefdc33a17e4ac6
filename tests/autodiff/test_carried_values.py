"""Branches, and each kind of carried value."""

import math

import numpy as np
import pytest
from support.gradients import check_gradient, out, randoms

import tiledsl as tile
from tiledsl import Const, Out, Tensor, block_id, f64
from tiledsl.autodiff.reverse import tapes

torch = pytest.importorskip("torch")


@tile.entry
def over_rows(y: Out, x: Tensor, w: Tensor, body: Const):
    rows = x.partition((1, y.shape[1]))
    y.store(body(lambda n: rows.load((n, 0))[0], w[: y.shape[1]].load(), x.shape[0], tile))


def summed(row, w, count, xp):
    total = w * w
    for n in range(count):
        total = total - xp.sin(row(n) * w)
    return total


def stepped(row, w, count, xp):
    total, scale = w * 0, 1.0
    for n in range(count - 1, 0, -2):
        total, scale = total + row(n) * w * scale, scale * 0.5
    return total


def sometimes(row, w, count, xp):
    total = w * 0
    for n in range(count):
        if row(n).sum() < 0:
            continue
        for m in range(n):
            total = total + row(m) * row(n) * w
    return total


def affine(row, w, count, xp):
    state = w
    for n in range(count):
        state = state * xp.tanh(row(n)) + row(n) * w
    return state


def recurrent(row, w, count, xp):
    a, b = w, w * w
    for n in range(count):
        a, b = xp.tanh(a * row(n) + b.sum()), a / (a * a).sum()
    return a + b


def last_and_greatest(row, w, count, xp):
    last = top = w
    for n in range(count):
        last, top = row(n) * w, xp.maximum(top, row(n))
    return last * top


def nested(row, w, count, xp):
    state = w
    for n in range(count):
        for m in range(n):
            state = xp.sin(state + row(m)) * row(n)
    return state


def until_small(row, w, count, xp):
    state = w * 9
    while (state * state).sum() > 0.01:
        state = state * 0.8 * xp.cos(row(0) * state)
    return state * 50


def leaves_early(row, w, count, xp):
    state = w
    for n in range(count):
        if (state * row(n)).sum() > 1:
            return state * state
        state = xp.sin(state) + row(n)
    return state


def sums_until(row, w, count, xp):
    total = w * 0
    for n in range(count):
        total = total + row(n) * w
        if abs(total).sum() > 6:
            break
    return total


def online(row, w, count, xp):
    m, l, acc = w, w * 0 + 1, w * 0  # `w` is a sink.
    for n in range(count):
        top = xp.maximum(m, row(n) * w)
        p, alpha = xp.exp(row(n) * w - top), xp.exp(m - top)
        l, acc, m = l * alpha + p, acc * alpha + p * xp.sin(row(n)), top
    return acc / l + m + xp.log(l)


def online_in_base_two(row, w, count, xp):
    m, l = w * 0 - math.inf, w * 0
    for n in range(count):
        s = xp.where(row(n) > -0.5, row(n) * w, -math.inf) if n < 3 else row(n) * w
        top = xp.maximum(m, s)
        safe = xp.where(top == -math.inf, 0, top)
        l, m = xp.exp2((m - safe) * 3) * l + xp.exp2((s - safe) * 3), top
    return m * 3 + xp.log2(l)


def online_and_unnormalised(row, w, count, xp):
    m, l = w, w * 0
    for n in range(count):
        top = xp.maximum(m, row(n))
        l, m = l * xp.exp(m - top) + xp.exp(row(n) - top), top
    return l


def not_quite_online(row, w, count, xp):
    m, l = w, w * 0
    for n in range(count):
        top = xp.maximum(m, row(n))
        l, m = l * xp.exp(m - top) + xp.exp(row(n) - top) ** 2, top
    return m + xp.log(l)


def online_with_a_threshold(row, w, count, xp):
    m, l = w, w * 0
    for n in range(count):
        top = xp.maximum(m, row(n))
        p = xp.exp(row(n) - top)
        l, m = l * xp.exp(m - top) + xp.where(p > 0.4, p, 0), top
    return l * xp.exp(m)


def online_with_a_reset(row, w, count, xp):
    m, l = w, w * 0
    for n in range(count):
        top, is_new = xp.maximum(m, row(n)), xp.where(row(n) > 0.5, math.inf, 0 * w) == math.inf
        l, m = l * xp.where(is_new, 0, xp.exp(m - top)) + xp.exp(row(n) - top), top
    return m + xp.log(l)


def with_a_temperature_for_each_trip(row, w, count, xp):
    top, l, acc = (w * w).max(), w * 0, w * 0
    for n in range(count):
        p = xp.exp((row(n) - top) * (1 + n * 0.1))
        l, acc = l + p, acc + p * row(n)
    return acc / l


def with_a_maximum_for_each_trip(row, w, count, xp):
    l, acc = w[:1] * 0, w * 0
    for n in range(count):
        p = xp.exp(row(n).max())
        l, acc = l + p, acc + p * w * n
    return acc / l


def through_an_inner_loops_other_value(row, w, count, xp):
    a = w
    for n in range(count):
        b = w * 0
        for m in range(n):
            a, b = xp.where(row(m) > 0, a, b) + row(n), a
    return a


def online_from_a_start_that_is_not_rescaled(row, w, count, xp):
    m, l = w * 0 - math.inf, w * w
    for n in range(count):
        top = xp.maximum(m, row(n))
        alpha = xp.where(m == -math.inf, 1, xp.exp(m - top))
        l, m = l * alpha + xp.exp(row(n) - top), top
    return m + xp.log(l)


RULES = {
    online_from_a_start_that_is_not_rescaled: ("neither a sum nor affine", True),
    through_an_inner_loops_other_value: ("undone from the last", False),
    with_a_maximum_for_each_trip: ("are sums,", False),
    online_with_a_reset: ("neither a sum nor affine", True),
    with_a_temperature_for_each_trip: ("are sums,", False),
    summed: ("is a sum,", False),
    stepped: ("is a sum,", False),
    sometimes: ("is a sum,", False),
    sums_until: ("is a sum,", False),
    affine: ("is affine", True),
    recurrent: ("neither a sum nor affine", True),
    last_and_greatest: ("neither a sum nor affine", True),
    nested: ("neither a sum nor affine", True),
    until_small: ("only some trips", True),
    leaves_early: ("only some trips", True),
    online: ("sums rescaled by `m`", False),
    online_in_base_two: ("rescaled by `m`", False),
    online_and_unnormalised: ("rescaled by `m`", True),
    not_quite_online: ("neither a sum nor affine", True),
    online_with_a_threshold: ("neither a sum nor affine", True),
}


def check_loop(body, count):
    def formula(x, w):
        return body(x.__getitem__, w, count, torch)[None]

    given = [out((1, 6), (1, 8))], randoms((count, 6), (6,))
    if body is online_in_base_two:  # PyTorch's own gradient of this loop has NaN.

        def formula(x, w):
            is_hidden = (x <= -0.5) & (torch.arange(count)[:, None] < 3)
            return (x * w * 3 * math.log(2)).masked_fill(is_hidden, -math.inf).logsumexp(
                0, True
            ) / math.log(2)

    check_gradient(over_rows, formula, *given, body)
    return tile.vjp(over_rows, ["x", "w"]), (*given[0], *given[1], body)


@pytest.mark.parametrize("body", RULES, ids=lambda body: body.__name__)
def test_a_loop(device, body):
    check_loop(body, 7)


@pytest.mark.parametrize("body", RULES, ids=lambda body: body.__name__)
def test_explain_gives_the_rule(cpu, body):
    (rule, has_tape), (gradient, arguments) = RULES[body], check_loop(body, 5)
    report = gradient.compile(*arguments).explain()
    assert rule in report
    assert ("is kept on a tape" in report) == has_tape


@pytest.mark.parametrize("body", [summed, affine, recurrent, nested, online, leaves_early])
@pytest.mark.parametrize("count", [0, 1])
def test_no_trip_or_one(cpu, body, count):
    check_loop(body, count)


@pytest.mark.parametrize("count", [3, 4, 5, 13])
def test_a_tape_that_would_be_too_long_keeps_some_trips(device, monkeypatch, count):
    monkeypatch.setattr(tapes, "WHOLE_TAPE_BYTES", 0)
    monkeypatch.setattr(tapes, "SPARSE_TAPE_BYTES", 0)
    gradient, arguments = check_loop(lambda *given: recurrent(*given), count)
    assert "only some trips" in gradient.compile(*arguments).explain()


def test_a_rescaled_sum_of_no_trips_is_what_it_starts_from(cpu):
    def body(row, w, count, xp):
        m, l = tile.full(6, -math.inf, f64), w
        for n in range(count):
            top = xp.maximum(m, row(n))
            l, m = l * xp.exp(m - top) + xp.exp(row(n) - top), top
        return l

    _, pullback = tile.vjp(over_rows, "w")(out((1, 6), (1, 6)), *randoms((0, 6), 6), body)
    assert (pullback(np.ones((1, 6)))[0] == 1).all()


@tile.entry
def cell(y: Out, x: Tensor, w: Tensor, steps: int):
    h, weights = x.load_like(y), w[:8, :8].load()
    for _ in range(steps):
        h = h @ weights
        h = h / tile.sqrt((h * h).sum(1, keepdims=True))
    y.store(h)


def test_missing_rows_of_nan_reach_no_weight(device):
    def formula(x, w):
        for _ in range(3):
            x = torch.nn.functional.normalize(x @ w)
        return x

    check_gradient(cell, formula, [out((5, 6), (4, 8))], randoms((5, 6), (6, 6)), 3)


@tile.entry
def branches(y: Out, x: Tensor):
    t = x.load_like(y)
    root = tile.sqrt(t)
    if block_id(0) == 2:
        y.store(tile.zeros((), f64))
        return
    y.store(root if t.min() > 0 else t * t)


def test_a_branch_that_is_not_taken_gives_zero(device):
    x = np.array([4.0, 1, -1, 3, -5, 5])
    _, pullback = tile.vjp(branches, "x")(out((6,), (2,)), x)
    assert pullback(np.ones(6))[0].tolist() == [0.25, 0.5, -2, 6, 0, 0]
