"""`reversed`, `enumerate` and `zip` of ranges with run-time bounds."""

import itertools

import numpy as np
import pytest

import tiledsl as tile

ITERATORS = {
    "reversed": lambda a, b, step: reversed(range(a, b, step)),
    "reversed by a constant step": lambda a, b, _: reversed(range(a, b, 3)),
    "reversed and falling": lambda a, b, _: reversed(range(a, b, -2)),
    "sliced backwards": lambda a, b, _: range(a, b)[::-1],
    "enumerate": lambda a, b, step: enumerate(range(a, b, step)),
    "enumerate from a start": lambda a, b, step: enumerate(reversed(range(a, b, 2)), step),
    "zip": lambda a, b, step: zip(range(a, b, step), reversed(range(b)), range(9, 0, -2)),
    "nested": lambda a, b, _: zip(enumerate(range(a, b)), reversed(range(4))),
}


def mix(total, item):
    if isinstance(item, tuple):
        return mix(mix(total, item[0]), item[1:]) if item else total
    return (total * 31 + item) % 1000003


def digest(make, a, b, step):
    total = 1
    for item in make(a, b, step):
        total = mix(total, item)
    return total


@tile.entry
def run(out: tile.Mut, make: tile.Const[object], a: int, b: int, step: int):
    out[0] = digest(make, a, b, step)


@pytest.mark.parametrize("name", ITERATORS)
def test_the_items_are_pythons(cpu, name):
    out = np.zeros(1, np.int64)
    for bounds in itertools.product((-4, 0, 7), (-5, 0, 6, 7), (1, 3, -2)):
        run[1](out, ITERATORS[name], *bounds)
        assert out[0] == digest(ITERATORS[name], *bounds)


def twice(a, b, step):
    items = enumerate(range(b))
    for _ in items:
        pass
    return items


def again_on_each_trip(a, b, step):
    items = reversed(range(b))
    for _ in range(a):
        for item in items:
            print(item)
    return ()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (twice, "how much is left"),
        (again_on_each_trip, "how much is left"),
        (lambda a, b, _: tuple(reversed(range(b))), "only a `for` statement"),
        (lambda a, b, _: reversed(enumerate(range(b))), "only a `for` statement"),
        (lambda a, b, _: range(b)[1:], "only a `for` statement"),
        (lambda a, b, _: zip(range(b), (1, 2)), "zips only with ranges"),
        (lambda a, b, _: zip(range(a), range(b), strict=True), "constant lengths"),
        (lambda a, b, _: reversed(range(a, b, 0)), "step cannot be zero"),
    ],
)
def test_what_is_refused(make, message):
    with pytest.raises(tile.CompileError, match=message):
        run[1].compile(tile.spec(1, tile.i64), make, 1, 2, 3)
