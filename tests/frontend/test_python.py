"""Python inside a kernel: control flow, helpers, printing, names and where the source is."""

import functools
import linecache
import sys
from typing import NamedTuple

import numpy as np
import pytest
from support import apply, assert_equal, poison, run_python, whole, wide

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


def collatz(a, b):
    n, steps = abs(a) + b + 1, 0
    while n != 1:
        n, steps = n // 2 if n % 2 == 0 else 3 * n + 1, steps + 1
        if steps == 12:
            break
    return 100 * n + steps


def jumps(a, b):
    total = 0
    for i in range(b):
        if i == a:
            continue
        for j in range(i, -1, -1):
            if j % 4 == 1:
                if j > 4:
                    return -total
                break
            else:
                gain = j
            total += gain
        for k in (1, 2, 3):
            if k > a:
                break
            total += k
    return total


def search(a, b):
    size = 1
    while size < 5:  # Only constants, so `size` stays one.
        size *= 2
    while True:
        a += tile.sum(tile.ones(size, tile.i64)) if b > 99 else size
        if a % 3 == 0 or a > 3 * b:
            return a * b


@pytest.mark.parametrize("function", [loops, branches, helpers, collatz, jumps, search])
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


def test_early_return_from_a_kernel_and_break_from_a_pipeline(device):
    @tile.entry
    def partial_product(z: tile.Out, x: tile.Tensor, trips: int):
        if tile.block_id(0) == 1:
            return
        xs, acc = x.partition((64, 32)), tile.zeros((64, 64))
        for k in range(xs.count[1]):
            if k == trips:
                break
            acc = tile.mma(xs.load((tile.block_id(0), k)), xs.load((0, k)).T, acc)
        z.store(acc)

    x = whole((256, 192), tile.f16)
    for trips in (0, 2, 9):
        expected = wide(x[:, : 32 * trips]) @ wide(x[:64, : 32 * trips]).T
        expected[64:128] = np.nan
        assert_equal(
            partial_product(tile.partition(poison((256, 64)), (64, 64)), x, trips), expected
        )


ASSERTING = """import numpy as np, tiledsl as tile
@tile.entry
def kernel(x: tile.Tensor):
    assert x[tile.block_id(0)] > 0, "not 100% positive"
kernel[2](np.array([1, 2]))
tile.device.synchronize()
print("passed", flush=True)
kernel[2](np.array([1, -2]))
tile.device.synchronize()
"""


def test_an_assert_on_data_fails_on_the_device(device, tmp_path):
    # In a process of its own, since on a GPU it ruins the context.
    (tmp_path / "asserting.py").write_text(ASSERTING)
    done = run_python(tmp_path / "asserting.py")
    assert done.stdout == "passed\n" and done.returncode == 1
    assert "not 100% positive" in done.stderr and "asserting.py:4" in done.stderr.replace(
        '", line ', ":"
    )
    assert "SimulationError" in done.stderr or "DeviceError" in done.stderr


def test_an_assert_on_scalars_fails_at_launch(device):
    @tile.entry
    def kernel(out: tile.Out, scale: float):
        out.store(1)
        assert 0 < scale <= 1 and out.array_shape[0] > 1, f"scale is {scale}"

    out = tile.device.zeros(2)
    with pytest.raises(tile.LaunchError, match=r"scale is 1\.5"):
        kernel(out.partition((2,)), 1.5)
    assert not out.numpy().any() and kernel(out.partition((2,)), 0.5).numpy().all()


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


def test_source_from_the_prompt_says_what_to_do(cpu):
    with pytest.raises(tile.CompileError, match="Define it with `def` in a file or a notebook"):
        exec(compile(SCRIPT.format(name="kernel"), "<stdin>", "exec"), {})


def test_a_notebook_cell_that_is_run_again(device, monkeypatch, capsys):
    for value in "78":
        cell = SCRIPT.format(name="kernel").replace("7", value)
        monkeypatch.setitem(linecache.cache, "<cell>", (0, None, cell.splitlines(True), "<cell>"))
        exec(compile(cell, "<cell>", "exec"), {})
    assert capsys.readouterr().out == "[7.]\n[8.]\n"


def test_decorated_kernels_and_helpers(device):
    def doubling(function):
        @functools.wraps(function)
        def wrapper(*args, **kwargs):
            return function(*args, **kwargs) * 2

        return wrapper

    def twice(function):
        @functools.wraps(function)
        def wrapper(*args):
            function(*args)
            function(*args)

        return wrapper

    @doubling
    def successor(t):
        return t + 1

    @tile.entry
    @twice
    def kernel(out: tile.Out, step: int):
        out.store(successor(out.load() + step))

    assert kernel(tile.partition(np.zeros(1), (1,)), 1) == 12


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


def test_methods_and_partials_are_traced_once_and_read_again(cpu):
    class Scaler:
        factor = 2

        def scale(self, x):
            return x * self.factor

    @tile.entry
    def apply(z: tile.Out, function: tile.Const[object]):
        z.store(scaler.scale(function(1.0)))

    scaler, z = Scaler(), tile.partition(np.zeros(1, np.float32), (1,))
    for make in (lambda: scaler.scale, lambda: functools.partial(tile.maximum, scaler.factor)):
        for scaler.factor in (2, 3):
            assert apply(z, make()) == scaler.factor**2
            assert apply.compile(z, make()) is apply.compile(z, make())
