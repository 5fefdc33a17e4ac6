"""By whatever route a kernel passes a limit, it is refused after little work."""

import math

import pytest

import tiledsl as tile
from tiledsl.frontend import expressions, limits

HUGE = 10**13
ROWS = tuple(range(4000))


@tile.entry
def run(out: tile.Mut, function: tile.Const[object], n: int):
    out[0] = function(n)


def doubled(value, join):
    for _ in tile.static_range(200):
        value = join(value)
    return 0


def helper_in_a_loop(n):
    for _ in ROWS:
        n += len([0 for _ in ROWS])
    return n


def branching(depth):
    return 1 if depth == 0 else branching(depth - 1) + branching(depth - 1)


def counting(n):
    i = 0
    while i < HUGE:
        i, j = i + 1, 0
        while j < 4000:
            j += 1
    return i


def compile_counting_work(function, monkeypatch):
    evaluated, evaluate = [], expressions.Expressions.evaluate
    monkeypatch.setattr(
        expressions.Expressions, "evaluate", lambda *args: evaluated.append(0) or evaluate(*args)
    )
    with pytest.raises(tile.CompileError, match="past the limit") as caught:
        run.compile(tile.spec(1, tile.i64), function, 1)
    assert caught.value.location.file == __file__
    return len(evaluated)


@pytest.mark.parametrize(
    "function",
    [
        lambda n: sum([sum([i for i in ROWS]) for _ in ROWS]),  # noqa: C416
        lambda n: sum(i for i in ROWS for _ in ROWS),
        lambda n: max(sum(0 for _ in ROWS) for _ in ROWS),
        lambda n: sum(0 for i in ROWS for _ in ROWS if i),
        helper_in_a_loop,
        lambda n: sum(range(HUGE)),
        lambda n: all(range(1, HUGE**2)),
        lambda n: len(sorted(range(HUGE))),
        lambda n: max(range(HUGE), key=lambda i: i),
        lambda n: len(list(reversed(range(HUGE)))),
        lambda n: 0.5 in range(HUGE),
        lambda n: math.prod(range(1, 10**6)),
        lambda n: math.factorial(10**9),
        lambda n: math.comb(HUGE, 10**9),
        lambda n: 3**HUGE,
        lambda n: pow(3, HUGE),
        lambda n: 1 << HUGE,
        lambda n: len([0] * HUGE),
        lambda n: len("a".ljust(HUGE)),
        lambda n: len(f"{1:{HUGE}}"),
        lambda n: doubled("a", lambda text: text + text),
        lambda n: doubled(3, lambda k: k * k),
    ],
)
def test_a_refusal_comes_early(function, monkeypatch):
    monkeypatch.setattr(limits, "_SAMPLE", 250)
    assert compile_counting_work(function, monkeypatch) < 25_000


@pytest.mark.parametrize(
    "function",
    [
        lambda n: (lambda f: f(f, 25))(lambda f, k: k and f(f, k - 1) + f(f, k - 1)),
        lambda n: len([0 for _ in ROWS for _ in ROWS if False]),
        lambda n: any(False for _ in ROWS for _ in ROWS),
        lambda n: [n in ROWS[:400] for _ in ROWS],
        lambda n: doubled((n,), lambda nest: (nest, nest)),
        lambda n: branching(28),
        counting,
    ],
)
def test_every_route_counts_toward_the_limit(function, monkeypatch):
    monkeypatch.setattr(limits, "MAX_STATEMENTS", 1000)
    monkeypatch.setattr(limits, "MAX_STEPS", 250)
    assert compile_counting_work(function, monkeypatch) < 25_000


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda n: sum(range(10**6)), 499_999_500_000),
        (lambda n: len(range(HUGE)) + (5 in range(HUGE)) + 1**HUGE, HUGE + 2),
        (lambda n: sum([len([0 for _ in ROWS]) for j in ROWS if j < 3]), 12_000),
        (lambda n: branching(12), 4096),
    ],
)
def test_what_is_large_but_cheap_compiles(function, expected):
    assert f" {expected}, axes" in run.compile(tile.spec(1, tile.i64), function, 1).ir


def heavy_at_first(n):
    total = 0
    for i in tile.static_range(1000):
        if i < 4:
            total += len([0 for _ in range(200)])
    return total


def lopsided(depth):
    return depth == 0 or lopsided(depth - 1) + (lopsided(depth - 1) if depth < 9 else 0)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (heavy_at_first, 800),
        (lambda n: sum([len([0 for _ in range(2000 >> i)]) for i in range(1000)]), 3994),
        (lambda n: sum([sum([i * j for i in range(100)]) for j in range(100)]), 4950**2),
        (lambda n: lopsided(28), 256),
    ],
)
def test_a_costly_start_or_a_table_of_constants_is_no_reason_to_refuse(
    function, expected, monkeypatch
):
    for name, value in (("MAX_STATEMENTS", 2500), ("MAX_STEPS", 2500), ("_SAMPLE", 50)):
        monkeypatch.setattr(limits, name, value)
    assert f" {expected}, axes" in run.compile(tile.spec(1, tile.i64), function, 1).ir
