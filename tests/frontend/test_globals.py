"""A launch runs the imported code with today's globals, and traces only after a change."""

import collections
import dataclasses
import enum
import functools
import importlib.util
import os
import types
from typing import NamedTuple

import numpy as np
import pytest

import tiledsl as tile

HOST = types.SimpleNamespace()


@tile.entry
def run(out: tile.Mut, function: tile.Const[object], n: int):
    out[0] = function(n)


def launched(function):
    run[1](out := np.zeros(1, np.int64), function, 5)
    return out[0]


def compiled(function):
    return run.compile(tile.spec(1, tile.i64), function, 5)


class Settings(dict):
    gain = 1


class Box:
    """Its operators read its state."""

    def __init__(self, gain=1):
        self.gain = gain

    def __bool__(self):
        return self.gain > 1

    def __eq__(self, other):
        return self.gain == other

    def __mul__(self, other):
        return self.gain * other + HOST.offset

    def __index__(self):
        return self.gain

    def __format__(self, spec):
        return "x" * self.gain

    def __call__(self, n):
        return n

    @property
    def copy(self):
        return Box(self.gain)


class Dual(NamedTuple):
    value: int
    slope: int

    def __add__(self, other):
        return Dual(self.value + other.value + HOST.offset, 0)

    @property
    def moved(self):
        return self.value + HOST.offset


def of_a_box(make):
    def case(patch):
        box = Box()
        return make(box), lambda: patch.setattr(box, "gain", 3)

    return case


def of_the_offset(function):
    return lambda patch: (function, lambda: patch.setattr(HOST, "offset", 3))


def environment(patch):
    patch.delenv("FAST_PATH", raising=False)
    return lambda n: "FAST_PATH" in os.environ, lambda: patch.setenv("FAST_PATH", "1")


def attribute_of_a_dict(patch):
    settings = Settings()
    return lambda n: settings.gain, lambda: patch.setattr(Settings, "gain", 7)


def default_list(patch):
    def first(n, gains=[1]):  # noqa: B006
        return gains[0]

    return lambda n: first(n), lambda: first.__defaults__[0].insert(0, 4)


def keyword_default(patch):
    def scaled(n, *, gain=2):
        return n * gain

    HOST.function = scaled
    return lambda n: HOST.function(n), lambda: scaled.__kwdefaults__.update(gain=3)


def partial_list(patch):
    HOST.function = functools.partial(lambda gains, n: gains[0], gains := [1])
    return lambda n: HOST.function(n), lambda: gains.insert(0, 9)


def partial_keyword(patch):
    HOST.function = functools.partial(lambda n, gain=1: gain)
    return lambda n: HOST.function(n), lambda: HOST.function.keywords.update(gain=4)


def bound_method(patch):
    HOST.function = (settings := {"gain": 1}).get
    return lambda n: HOST.function("gain"), lambda: settings.update(gain=7)


def of_a_deque(reduce):
    def case(patch):
        queue = collections.deque([1])
        return lambda n: reduce(queue), lambda: queue.append(2)

    return case


def deep_list(patch):
    HOST.nest = [[[[[[[[[[inner := [1]]]]]]]]]]]
    return lambda n: HOST.nest[0][0][0][0][0][0][0][0][0][0][0], lambda: inner.insert(0, 2)


def new_code(patch):
    HOST.function = lambda n: n * 2
    code = (lambda n: n * 3).__code__
    return lambda n: HOST.function(n), lambda: setattr(HOST.function, "__code__", code)


def new_call_method(patch):
    box = Box()
    return lambda n: box(n), lambda: patch.setattr(Box, "__call__", lambda self, n: -n)


def builtin_is_hidden(patch):
    return lambda n: abs(n), lambda: patch.setitem(globals(), "abs", lambda n: 0)


def by_offset(k):
    return k * (1 - HOST.offset)


CHANGES = {
    **{each.__name__: each for each in (environment, attribute_of_a_dict, default_list, deep_list)},
    **{each.__name__: each for each in (keyword_default, partial_list, partial_keyword, new_code)},
    **{each.__name__: each for each in (bound_method, new_call_method, builtin_is_hidden)},
    "len": of_a_deque(len),
    "sum": of_a_deque(sum),
    "truth": of_a_box(lambda box: lambda n: 1 if box else 2),
    "equality": of_a_box(lambda box: lambda n: box == 1),
    "product": of_a_box(lambda box: lambda n: box * 2),
    "run_time_product": of_a_box(lambda box: lambda n: box * n),
    "index": of_a_box(lambda box: lambda n: (4, 5, 6, 7)[box] + len(range(box))),
    "format": of_a_box(lambda box: lambda n: len(f"{box}")),
    "fresh_property": of_a_box(lambda box: lambda n: box.copy.copy.gain),
    "key": of_the_offset(lambda n: max((1, 2), key=by_offset)),
    "record_operator": of_the_offset(lambda n: (Dual(n, 1) + Dual(2, n)).value),
    "record_property": of_the_offset(lambda n: Dual(n, 1).moved),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_noticed_and_nothing_else_is(cpu, name, monkeypatch):
    HOST.offset = 0
    function, change = CHANGES[name](monkeypatch)
    before = function(5)
    assert launched(function) == before and compiled(function) is compiled(function)
    change()
    assert launched(function) == function(5) != before
    assert compiled(function) is compiled(function)


@dataclasses.dataclass(frozen=True)
class Frozen:
    gain: int


class Mode(enum.IntEnum):
    FAST = 1


@pytest.mark.parametrize(
    "make",
    [
        lambda: lambda n: (64).bit_length() + (2.0).is_integer(),
        lambda: lambda n: np.iinfo(np.int8).max + Mode.FAST + len(vars_of_host()),
        lambda: functools.partial(lambda config, n: config.gain, Frozen(3)),
        lambda: functools.partial(lambda part, n: len("abc"[part]), slice(1, None)),
        lambda: functools.partial(lambda get, n: get("a"), {"a": 1}.get),
        lambda: functools.partial(lambda a, n: 1, functools.reduce(lambda a, _: (a,), range(20))),
    ],
)
def test_what_is_made_anew_but_equal_is_traced_once(make):
    assert compiled(make()) is compiled(make())


def vars_of_host():
    return HOST.__dict__.keys()


MODULE = """import tiledsl as tile
relu = lambda n: max(n, 0)
negate = lambda n: -n
def double(n):
    return n * 2
"""
KERNEL = """@tile.entry
def kernel(out: tile.Mut):
    out[0] = 1
"""


def imported(file, text):
    file.write_text(text)
    spec = importlib.util.spec_from_file_location(file.stem, file)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def test_helpers_that_an_edit_has_only_moved_still_run(cpu, tmp_path):
    module = imported(file := tmp_path / "moved.py", MODULE)
    file.write_text("# A comment.\n" + MODULE.replace("    return", "    # More.\n    return"))
    assert (launched(module.negate), launched(module.double)) == (-5, 10)


@pytest.mark.parametrize("edit", ["n * 300", "n + 2", "n * 2.0", "n *"])
def test_an_edited_helper_runs_as_it_was_imported_or_is_refused(cpu, tmp_path, edit):
    seen = imported(tmp_path / "seen.py", MODULE + KERNEL)
    unseen = imported(tmp_path / "unseen.py", MODULE)
    for name in ("seen.py", "unseen.py"):
        (tmp_path / name).write_text(MODULE.replace("n * 2", edit))
    assert launched(seen.double) == 10
    with pytest.raises(tile.CompileError, match="does not have the `double` that was imported"):
        launched(unseen.double)


@pytest.mark.parametrize("level", [1, 2])
def test_bytecode_that_was_optimised_finds_its_text(cpu, tmp_path, level):
    text = MODULE.replace("    return", '    "Twice."\n    assert n > 0\n    return')
    (file := tmp_path / "optimised.py").write_text(text)
    exec(compile(text, file, "exec", optimize=level), names := {})
    assert launched(names["double"]) == 10


def test_a_kernel_that_is_given_new_code(cpu, tmp_path):
    old, out = imported(tmp_path / "old.py", MODULE + KERNEL).kernel, np.zeros(1)
    old[1](out)
    new = imported(tmp_path / "new.py", MODULE + KERNEL.replace("= 1", "= 22")).kernel
    old.__wrapped__.__code__ = new.__wrapped__.__code__
    old[1](out)
    assert out[0] == 22


def test_a_small_array_is_a_constant_tile(cpu):
    taps = np.arange(6, dtype=np.int32)

    def function(n):
        return (taps[1:] * n).sum() + len(taps)

    assert launched(function) == 81 and compiled(function) is compiled(function)
    taps[2] = 0
    assert launched(function) == 71
    taps.shape = 2, 3
    assert launched(function) == 62
