"""Python inside a kernel: control flow, helpers, printing, names and where the source is."""

import functools
import sys
from typing import NamedTuple

import numpy as np
import pytest
from support import apply, assert_equal, poison, run_python

import tiledsl as tile


@tile.entry
def run(out: tile.Out, function: tile.Const[object], a: int, b: int):
    out.store(function(a, b))


def loops(a, b):
    total, last = 0, -1
    for i in range(a, b, 2):
        for j in range(i, 0, -3):
            total += i * j
        last = i
    for step in (1, 10):
        total += step
    for k in range(b, a, a - 4 or 1):
        total -= k
    return total * 100 + last


def branches(a, b):
    if a < 0:
        return -1
    if a < b < 9 and not b % 2:
        a, b = b, a
    elif a == 3 or b in (4, 5):
        if b > 4:
            return b
        a = 7
    return (a if a > b else b * 2) + min(a, b, 3) + abs(a - b)


class Pair(NamedTuple):
    low: int
    high: int


def scaled(x, /, *extra, by=2, **named):
    return x * by + sum(extra) + named.get("shift", 0)


def helpers(a, b):
    def twice(function, x=a):
        return function(function(x))

    pair, (first, *rest) = Pair(a, b), [i * b for i in range(4) if i != 1]
    for _ in range(b):
        pair = Pair(pair.high, pair.low + pair.high)
    thrice = functools.partial(scaled, by=3)
    return twice(lambda x: x + b) + thrice(pair.low, *rest, shift=first) + len(rest) + int(b / 2)


@pytest.mark.parametrize("function", [loops, branches, helpers])
def test_a_kernel_computes_what_python_does(device, function):
    for a, b in [(0, 0), (1, 8), (3, 4), (3, 11), (9, 5), (-2, 6), (7, 2)]:
        assert run(tile.partition(poison((), tile.i64), ()), function, a, b) == function(a, b)


def test_a_python_number_takes_the_form_that_a_loop_gives_it(device):
    def powers(t):
        total = 0
        for i in range(3):
            total = total * t + i
        return total + sum(i for i in tile.static_range(3))

    assert_equal(apply(powers, np.arange(5, dtype=np.float32)), np.arange(5) + 5)


def test_printing(device, capsys):
    @tile.entry
    def show(x: tile.Tensor, big: int, half: tile.f16):
        print(tile.iota(64))
        print(
            tile.full((), -1, tile.i32), big, half, f"{half / 3:.3f} %s \"'\\ é", big > 0, sep="|"
        )
        print(f"{x.shape} {x.dtype}", x.partition((2, 3)).load((0, 0)), end="!\n")

    show[1](np.array([[0.1, 2], [-np.inf, 1e20]], np.float32), 1 << 40, 0.5)
    assert capsys.readouterr().out.splitlines() == [
        str(list(range(64))),
        "-1|1099511627776|0.5|0.167 %s \"'\\ é|True",
        "(2, 2) f32 [[0.1, 2.0, _],",
        " [-inf, 1e+20, _]]!",
    ]


SCRIPT = """import numpy as np, tiledsl as tile
@tile.entry
def {name}(out: tile.Out, é: float):
\tfor _ in range(2):
\t\tout.store(tile.sin(é) * 0 + 7)
print({name}(tile.partition(np.zeros(1), (1,)), 1.0))
"""


@pytest.mark.parametrize("name", ["größe", "abs", "_", "add", "sin", "__nv_sin", "WARP_SZ", "ret"])
def test_any_name_and_any_line_ending(device, name, tmp_path, capsys):
    script = tmp_path / "größe.py"
    script.write_bytes(SCRIPT.format(name=name).replace("\n", "\r\n").encode("utf-8-sig"))
    names = {}
    exec(compile(script.read_bytes(), str(script), "exec"), names)
    assert capsys.readouterr().out == "[7.]\n" and names[name].name == name
    assert names[name].compile(tile.spec(1, tile.f64).partition((1,)), 1.0).cubin


def test_source_from_the_command_line_runs_or_says_what_to_do():
    done = run_python("-c", SCRIPT.format(name="kernel"), TILEDSL_DEVICE="cpu")
    if sys.version_info >= (3, 13):
        assert done.stdout == "[7.]\n", done.stderr
    else:
        assert "Define it with `def` in a file or a notebook cell" in done.stderr


def test_editing_the_file_does_not_change_a_defined_kernel(cpu, tmp_path):
    script, names = tmp_path / "edited.py", {}
    script.write_text(SCRIPT.format(name="kernel").rpartition("print")[0], encoding="utf-8")
    exec(compile(script.read_bytes(), str(script), "exec"), names)
    script.write_text(SCRIPT.format(name="kernel").replace("7", "888"), encoding="utf-8")
    assert names["kernel"](tile.partition(np.zeros(1), (1,)), 1.0) == 7


def test_language_functions_say_that_they_are_not_for_the_host():
    with pytest.raises(tile.TileError, match=r"tile\.exp works only inside a @tile\.entry kernel"):
        tile.exp(1.0)
    assert tile.cdiv(7, 2) == 4
