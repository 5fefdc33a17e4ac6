"""A kernel that loses a result gets a warning at the line, which says what to write."""

import linecache
import warnings

import pytest

import tiledsl as tile

HELPERS = """import tiledsl as tile
def put(view, t, enabled=True):
    if enabled:
        view.store(t)
    return t
def forget(view, t):
    view = t  # In a helper
def checked(t):
    assert t.ndim == 1
    return t
def twice(t):
    return t * 2
"""
HEAD = """@tile.entry
def kernel(out: tile.Out, x: tile.Tensor, counts: tile.Mut, SAVE: tile.Const[bool] = False):
    t = x.load_like(out)
"""
WRITES = "out.store(t); counts[0] = 1\n"


def warnings_of(body):
    source = HELPERS + HEAD + "".join(f"    {line}\n" for line in body.splitlines())
    names, file, array = {}, f"<{body}>", tile.spec(8, tile.f32)
    linecache.cache[file] = (0, None, source.splitlines(True), file)
    exec(compile(source, file, "exec"), names)
    with warnings.catch_warnings(record=True, action="always") as caught:
        names["kernel"].compile(array.partition((4,)), array, array)
    assert all(each.category is tile.CompileWarning for each in caught)
    return [(source.splitlines()[each.lineno - 1], str(each.message)) for each in caught]


@pytest.mark.parametrize(
    ("body", "line", "advice"),
    [
        ("counts[0] = 1\nout = t * 2", "out = t * 2", "use out.store(...)"),
        (WRITES + "out = t * 2", "out = t * 2", "use out.store(...)"),
        ("out.store(t)\ncounts = 0\ncounts += 1", "counts = 0", "use counts[index] = ..."),
        ("counts[0] = 1\nforget(out, t)", "In a helper", "use view.store(...)"),
        ("counts[0] = 1", "def kernel", "`out` is a tile.Out, but is never written"),
        ("out.store(t + counts[0])", "def kernel", "or annotate it tile.Tensor"),
        (WRITES + "t.astype(tile.f16)", "astype", "assign it, or store it"),
        (WRITES + "for i in range(4):\n    t.fill(0)", "fill", "assign it, or store it"),
        (WRITES + "twice(t)", "twice(t)", "assign it, or store it"),
        (WRITES + "x.partition((4,))", "partition", "assign it, or store it"),
        (WRITES + "counts[1] == 2", "==", "assign with ="),
        (WRITES + "out.store", "out.store", "write out.store(...)"),
        (WRITES + "(out.store(u) for u in (t, -t))", "for u", "write a `for` statement"),
        (WRITES + "z = zip('a', 'b'); list(z)\nlen(list(z))", "len", "with tuple(...)"),
        (WRITES + "assert t.shape != [4]", "assert", "a list never equals a tuple"),
        (WRITES + "d = {}\nd |= {1: 2}", "|=", "its other names keep the old"),
        (WRITES + "k = (x[0] > 0) is True", "is True", "test it without `is`"),
    ],
)
def test_a_lost_result_is_announced_once(body, line, advice):
    ((found_line, message),) = warnings_of(body)
    assert line in found_line and advice in message


@pytest.mark.parametrize(
    "body",
    [
        "out.store(t)\ncounts.atomic_add((0,), 1)",
        "put(out, t)\ncounts[1:].partition((4,)).store((0,), t)",
        "counts[0] = 1\nif SAVE:\n    out.store(t)",
        "counts[0] = 1\nput(out, t, SAVE)",
        "counts[0] = 1\nif not SAVE:\n    return\nout.store(t)",
        "out.store(t)\nrow = counts[1:]\nSAVE and row.scatter((0,), 1)",
        "counts[0] = tile.sum(out.load())",
        "out = out.load()\ncounts[0] = tile.sum(out)",
        "counts = counts[1:]\n" + WRITES,
        WRITES + "checked(t)",
        WRITES + "[out.store(u) for u in (t, -t)]\n'A docstring.'\n...",
    ],
)
def test_what_may_be_meant_is_not(body):
    assert warnings_of(body) == []
