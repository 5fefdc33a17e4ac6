"""Python in a kernel gives CPython's result."""

import enum
import functools
import importlib
import itertools
import math
import numbers
import operator
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import pytest
from support.python_programs import SCALE, SHAPE, Point, run

import tiledsl as tile

AGREEING = []


def agrees(function):
    AGREEING.append(function)
    return function


def tick(mem):
    mem[0] += 1
    return mem[0]


@agrees
def comprehension_hides_nothing_from_a_closure(mem, n, flag):
    def scaled(k):
        return n * k

    return sum([scaled(n) for n in range(4)]) + n


@agrees
def closures_bind_late_and_defaults_early(mem, n, flag):
    late, early = [lambda: i for i in range(3)], [lambda i=i: i for i in range(3)]  # noqa: B023
    return 100 * sum([f() for f in late]) + sum([f() for f in early])


@agrees
def comprehension_variable_named_like_a_global(mem, n, flag):
    return sum([SCALE for SCALE in range(SCALE)]) + SCALE  # noqa: C416


@agrees
def generator_is_lazy(mem, n, flag):
    scaled = (n * i for i in range(4))
    n = 7
    return sum(scaled) + any(tick(mem) > 1 for _ in range(5)) + (4 in (tick(mem) for _ in "abcd"))


@agrees
def generator_stops_at_a_break(mem, n, flag):
    for count in (tick(mem) for _ in range(5)):
        if count > n:
            break
    return 0


@agrees
def iterator_is_shared(mem, n, flag):
    items = reversed((1, 2, n, 4))
    return sum(a * b for a, b in zip(items, items))


@agrees
def either_branch_uses_an_iterator(mem, n, flag):
    pairs = zip((1, 2), (n, 5))
    return sum(a * b for a, b in pairs) if flag else max(a + b for a, b in pairs)


@agrees
def long_loop_with_a_break(mem, n, flag):
    total = 0
    for place, (a, b) in enumerate(zip(range(200), range(200))):
        if place > n:
            break
        total += a * b
    return total


@agrees
def operands_of_an_assert_run_once(mem, n, flag):
    assert tick(mem) < tick(mem)
    assert tick(mem) > 0, f"this is never made: {tick(mem)}"
    return 0


@agrees
def index_of_an_update_runs_once(mem, n, flag):
    mem[tick(mem)] += tick(mem)
    return 0


@agrees
def nonlocal_under_branches_and_loops(mem, n, flag):
    total = 0

    def add(amount):
        nonlocal total
        if amount == 2:
            return
        total += amount

    for i in range(n):
        flag and add(i) is None
    return total


@agrees
def walrus(mem, n, flag):
    steps = 0
    while (n := n - 1) > 0:
        steps += 1
    doubled = [last := i * 2 for i in (n, steps)]
    return sum(doubled) + last + (flag and (steps := 50)) + steps


@agrees
def closure_outlives_an_early_return(mem, n, flag):
    def make():
        def get():
            return k

        k = 1
        if flag:
            k = 2
            return get
        k = 3
        return get

    return make()()


@agrees
def identity_of_bools(mem, n, flag):
    return (flag is True) + 2 * ((n > 1) is not False) + 4 * (n is True) + 8 * (flag is (n > 1))


@agrees
def identity_by_function(mem, n, flag):
    return operator.is_(flag, True) + 2 * operator.eq((n, 1), (3, 1)) + 4 * operator.not_(n)


@agrees
def identity_of_containers(mem, n, flag):
    pair = same = (n, [1])
    if flag:
        mem[0] = 1
    return (pair is same) + 2 * (SHAPE is SHAPE)


@agrees
def types_of_run_time_values(mem, n, flag):
    kinds = [(n, int), (n, bool), (flag, int), (n / 2, float), (n, numbers.Real), (n, float | str)]
    kinds += [(range(n), range), (f"{n}", str), ([n], list), ([n], tuple), ([1, 2][1:], list)]
    return sum([isinstance(*pair) << place for place, pair in enumerate(kinds)])


@agrees
def types_of_other_things(mem, n, flag):
    kinds = [(+flag, bool), (zip(), zip), ((i for i in ()), Iterable), (lambda: 0, Callable)]
    return sum([isinstance(*pair) << place for place, pair in enumerate(kinds)]) + 16 * bool(zip())


@agrees
def lists_stay_lists(mem, n, flag):
    joined = sum([[1], [2]], [])  # noqa: RUF017
    return (
        (joined == [1, 2]) + 2 * ((1, 2),).count(joined) + 4 * (2 * [n] == [n, 3]) + 8 * bool([n])
    )


@agrees
def membership(mem, n, flag):
    return (n in FROZEN) + 2 * ([1] in ([1], 2)) + 4 * all((n, flag)) + 8 * any([n > 3, flag])


FROZEN = frozenset((3, 5))


@agrees
def list_grows(mem, n, flag):
    items = [n]
    if flag:
        items += [1]
    else:
        items += (i for i in (2,))
    return items[1] + len(items)


@agrees
def keys_are_inlined(mem, n, flag):
    order = sorted((1, 2, 3), key=lambda k: k % 3, reverse=True)
    return 10 * order[0] + min((4, n), (2, 7), key=lambda pair: -pair[0])[1]


@agrees
def list_changes_under_every_name(mem, n, flag):
    def extend(items):
        items += [1]
        return items

    rows = [[n], [2]]
    first, alias = rows[0], rows
    for row in rows:
        row *= 2
    joined = first + extend(first)
    return sum(joined) + 100 * len(rows[1]) + 1000 * (first is rows[0] and alias is rows)


@agrees
def list_grows_while_a_loop_goes_over_it(mem, n, flag):
    pending = [4]
    for size in pending:
        if size > 1:
            pending += [size // 2]
    return len(pending)


@agrees
def list_grows_alike_on_both_branches(mem, n, flag):
    items = alias = [n]
    if flag:
        items += [1]
        items += [2]
    else:
        items += [3, n]
    return 100 * len(alias) + 10 * alias[1] + alias[2]


@agrees
def sliding_window(mem, n, flag):
    window = [n, 1]
    for i in range(n):
        window += [window[0] + i]
        window = window[1:]
    if flag:
        window += [7]
        window = window[1:]
    window += [2]
    return 10 * window[0] + sum(window)


@agrees
def long_generators_stop_at_run_time(mem, n, flag):
    total = 0
    for i in (2 * k for k in range(200) if k != 1):
        if i > n:
            break
        total += i + 1
    return total + 100 * (n in (3 * k for k in range(200))) + all(n != k for k in range(2, 200))


@agrees
def types_that_no_branch_decides(mem, n, flag):
    mem[0] = int(max(n, 2.5))
    return isinstance(n * 0.5, int) + 2 * (range(n) == SCALE) + 4 * len("%s" % [1])


def expect_agreement(function):
    for n, flag in [(0, False), (3, True), (5, False), (1, True)]:
        found, expected = np.zeros(4, np.int64), [0] * 4
        run[1](found, function, n, flag)
        run.__wrapped__(expected, function, n, flag)
        assert found.tolist() == expected


@pytest.mark.parametrize("function", AGREEING)
def test_a_kernel_agrees_with_cpython(cpu, function):
    expect_agreement(function)


def test_only_the_loop_that_has_to_be_is_unrolled():
    def nested(mem, n, flag):
        for _ in range(2):
            for i in range(2):
                for _ in range(2):
                    mem[0] += (3, 5)[i]
        return 0

    assert run.compile(np.zeros(4, np.int64), nested, 1, True).ir.count("for(") == 3


def test_a_negative_exponent_of_an_int_fails_the_launch(cpu):
    with pytest.raises(tile.LaunchError, match="exponent must be 0 or more"):
        run[1](np.zeros(4, np.int64), lambda mem, n, flag: 2**n, -1, True)


def chosen_iterator(mem, n, flag):
    a, b = reversed((1, n)) if flag else (1, n)
    return 10 * a + b


def returned_generator(mem, n, flag):
    def make():
        if flag:
            return (i * n for i in range(3))
        return (i + n for i in range(3))

    return sum(make())


def carried_generator(mem, n, flag):
    pair = 1, 2
    for _ in range(n):
        pair = (2 * item for item in pair)
    return sum(pair)


@pytest.mark.parametrize("function", [chosen_iterator, returned_generator, carried_generator])
def test_an_iterator_that_leaves_a_branch_or_loop_becomes_a_tuple(cpu, function):
    with pytest.warns(tile.CompileWarning, match="made a tuple here"):
        expect_agreement(function)


Mode = enum.Enum("Mode", "A B")


@agrees
def list_methods_reach_every_name(mem, n, flag):
    items = other = [n]
    add = items.append
    items.extend(n * k for k in (2, 3))
    add(4)
    other.insert(0, items.pop())
    items.reverse()
    items[1:2] = (tick(mem) for _ in "ab")
    other[-1] += 1
    return functools.reduce(lambda a, b: 7 * a + b, items) + len(other)


@agrees
def list_items_change_at_run_time(mem, n, flag):
    sums = [0, 1]
    for i in range(n):
        for place in (0, 1):
            sums[place] += i * sums[1 - place]
        if flag:
            sums[0], sums[1] = sums[1], sums[0]
    if n > 1:
        sums.reverse()
    return 100 * sums[0] + sums[1]


@agrees
def dicts_and_sets(mem, n, flag):
    more = {"a": n, (1, 2): tick(mem)}
    table = {"a": tick(mem), **more, Mode(2): 5}
    return table["a"] + 10 * table[1, 2] + table[Mode.B] * (n in {0, 3}) + len({*"aab"})


@agrees
def dict_and_set_comprehensions(mem, n, flag):
    powers = {k % 3: n**k + tick(mem) for k in range(5) if k != 1}
    return sum(k * v for k, v in powers.items()) + len({k // 2 for k in range(5)})


@agrees
def a_change_reaches_whatever_holds_the_list(mem, n, flag):
    items = [1, 2]
    table, total, backwards = {"a": items}, functools.partial(sum, items), reversed(items)
    items[0] = 3
    items.append(4)
    mem[0], mem[1] = total(), (table == {"a": [3, 2, 4]})
    return functools.reduce(lambda a, b: 10 * a + b, backwards)


@agrees
def map_is_lazy(mem, n, flag):
    def scaled(a, b):
        return a * b + tick(mem)

    items = map(scaled, (1, 2, 3), (n, 5, 6, 7))
    mem[0] = 4
    return any(item > 6 for item in items) + functools.reduce(max, map(abs, (n, -2)), 1)


@agrees
def products_and_selections(mem, n, flag):
    total = 0
    for items in (
        np.ndindex(2, 3),
        itertools.product((n, 2), repeat=2),
        itertools.permutations((1, n, 3), 2),
        itertools.combinations((1, n, 3), r=2),
    ):
        for a, b in items:
            total = (3 * total + a - b) % 1001
    return total


@agrees
def attributes_by_name(mem, n, flag):
    return getattr(operator, "add".lower())(n, getattr(Mode.A, "size", 4)) + hasattr(Mode, "B")


@agrees
def while_changes_shapes(mem, n, flag):
    t, sums = np.arange(16) * n, []
    while len(t) > 1:
        t = t[::2] + 2 * t[1::2] + tick(mem)
        if flag:
            continue
        t += 1
    while len(sums) < 3:
        sums.append(t[0] + len(sums))
    return sums[2]


@agrees
def tiles_unpack_along_their_first_axis(mem, n, flag):
    (a, b), *rest = np.arange(6).reshape(3, 2) + n
    for place, row in enumerate(rest):
        a = 3 * a + place * row[1]
    return a - b


@agrees
def rounding_and_math(mem, n, flag):
    mem[0] = 10 * round(n + 0.5) + math.trunc(-n / 2)
    mem[1] = round(1e6 * (math.hypot(n, 2) + math.atan(n) + math.log(abs(n) + 1, 3)))
    return int(math.copysign(math.fabs(n), flag - 0.5)) + math.isfinite(n)


@agrees
def short_loops_are_unrolled_where_they_must_be(mem, n, flag):
    t, parts, pair, weights = np.arange(16) * n, [], (), (3, 5, 7)
    for stage in range(1, 3):
        t = t.reshape(-1, 2**stage).sum(1)
    for i in range(3):
        for j in range(i):
            parts.append(weights[j] * t[j] + tick(mem))
            if flag:
                continue
            mem[1] += 1
    for _ in range(2):
        pair += (tick(mem),)
    return sum(parts) + 100 * sum(pair)


@agrees
def a_loop_may_halve_a_tile_and_count_for_a_shape(mem, n, flag):
    t, size = np.arange(8) + n, 1
    for _ in range(3):
        t = t[::2] * 2 + t[1::2]
    for _ in range(2):
        size *= 2
    return t.item() + np.arange(n, n + 3 * size, 3).sum()


class State(NamedTuple):
    total: int
    scale: int


@agrees
def a_named_tuple_is_replaced_in_a_loop(mem, n, flag):
    state = State(1, 2)
    for i in range(n):
        state = state._replace(total=state.total + i)
    return 10 * state.total + state._asdict()["scale"]


@agrees
def run_time_exponents(mem, n, flag):
    mem[0], mem[1] = 2**n, n**flag
    return 3**n + (-1) ** n + n**n + 0**n


def test_an_atomic_in_an_assert_happens_once(device):
    @tile.entry
    def count(counter: tile.Mut, capacity: int):
        assert counter.atomic_add((0,), 1).fill(0) < capacity

    count[5](counter := np.zeros(1, np.int32), 100)
    assert counter[0] == 5


def test_a_literal_keeps_its_bits_through_a_run_time_branch(device):
    @tile.entry
    def choose(out: tile.Out, flag: bool):
        out.store(tile.full(2, 0.1) if flag else 0.3)

    for flag, expected in ((True, 0.1), (False, 0.3)):
        assert choose(tile.partition(np.zeros(2), (2,)), flag).tolist() == [expected] * 2


def test_zip_and_its_like_also_serve_as_tuples(cpu):
    def use(mem, n, flag):
        pairs = reversed(enumerate(zip((1, 2), (n, 4))))
        return len(pairs) + 10 * pairs[1][1][1] + 100 * sum(reversed((1, 2)) + (n,))  # noqa: RUF005

    run[1](mem := np.zeros(4, np.int64), use, 3, True)
    assert mem[3] == 632


def test_a_generator_that_serves_as_a_tuple_runs_once_where_it_is_made(cpu):
    def use(mem, n, flag):
        ticks = (tick(mem) * n for _ in range(3))
        n = 0
        return len(ticks) + 10 * ticks[1] + 100 * sum(ticks)

    run[1](mem := np.zeros(4, np.int64), use, 3, True)
    assert mem.tolist() == [3, 0, 0, 1863]


def test_strings_with_run_time_values(cpu, capsys):
    def show(mem, n, flag):
        print(str(n), "%s and %r" % (n, "a"), "{:3}|".format(n) + f"{flag}")  # noqa: UP031, UP032
        print([n, "b"], Point(n, 1), dict(k=n), ", ".join(f"{i}" for i in (n, 2)))  # noqa: C408
        return 0

    run[1](np.zeros(4, np.int64), show, 3, True)
    found = capsys.readouterr().out
    show(None, 3, True)
    assert found == capsys.readouterr().out


def test_a_dtype_equals_its_other_spellings():
    assert all(tile.i32 == other for other in (np.int32, np.dtype("i4"), "int32", "i32"))
    assert np.dtype("f4") == tile.f32 != np.float64 and tile.f64 == float  # noqa: E721
    assert tile.tf32 not in (np.float32, tile.f32) and tile.i64 not in ("i8", None, 8)


POSTPONED = """from __future__ import annotations
import tiledsl as tile

def plain(dtype):
    def scale(out: tile.Mut, gain: dtype):
        out[0] = gain
    return scale

def make(dtype):
    def inner():
        @tile.entry
        def scale(out: "tile.Mut", gain: dtype):
            out[0] = gain
        return scale
    return inner()

kernels = []
for dtype in (tile.f16, tile.f64):
    @tile.entry
    def scale(out: tile.Mut, gain: dtype):
        out[0] = gain
    kernels.append(scale)
"""


def test_postponed_annotations_mean_what_they_did_at_the_definition(cpu, tmp_path, monkeypatch):
    (tmp_path / "postponing.py").write_text(POSTPONED)
    monkeypatch.syspath_prepend(tmp_path)
    module, out = importlib.import_module("postponing"), np.zeros(1)
    made = [*module.kernels, module.make(tile.f32)]
    for kernel, dtype in zip(made, (np.float16, np.float64, np.float32)):
        kernel[1](out, 0.1)
        assert out[0] == float(dtype(0.1))
    with pytest.raises(tile.CompileError, match="`dtype` belongs to a function that has returned"):
        tile.entry(module.plain(tile.f32))[1](out, 0.1)
