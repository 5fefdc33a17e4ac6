"""What is known of integers that come out of branches and loops."""

import pytest

import tiledsl as tile
from tiledsl.codegen.access_facts import Geometry
from tiledsl.codegen.facts import FactAnalysis
from tiledsl.ir import parse


def counts_up(x):
    k = 0
    while x[k] > 0:
        k += 48
    return k


def settles_late(x):
    a, b, c = 32, 32, 32
    for _ in range(x[0]):
        a, b, c = b, c, c + 4
    return a


def stays(x):
    a = b = x.shape[0]
    for _ in range(x[0]):
        a, b = b, a
    return a


def one_of_two(x):
    return x[1] % 4 * 8 if x[0] else 4


def decided(x):
    return 24 if x.shape[0] > 50 and x.shape[0] != 7 else x.shape[0] + 1


def undecided(x):
    return 24 if x.shape[0] > x[0] else 6


FAR = tile.i64.limits


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (counts_up, (*FAR, 16)),  # It may wrap, which keeps only a power of two.
        (settles_late, (*FAR, 4)),
        (stays, (100, 100, 100)),
        (one_of_two, (0, 24, 4)),
        (decided, (24, 24, 24)),
        (undecided, (6, 24, 6)),
    ],
)
def test_bounds_and_divisor(function, expected):
    @tile.entry
    def kernel(x: tile.Tensor):
        print(function(x))

    ir = parse(kernel[()].compile(tile.spec(100, tile.i64)).ir)
    ranges = FactAnalysis(ir).ranges([Geometry((100,), (1,), 0)])
    assert ranges[ir.find("print")[0].operands[0]] == expected
