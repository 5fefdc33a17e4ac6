"""Each mistake gets its line, a caret, the chain of calls and advice, and never our traceback."""

import re
import traceback

import pytest
from support import ROOT, run_python
from support.mistakes import MISTAKES

import tiledsl as tile

MATRIX = tile.spec((10, 20), tile.f32)


@tile.entry
def kernel(out: tile.Out, x: tile.Tensor, ids: tile.Mut, n: int, body: tile.Const[object]):
    return body(out, x, ids, x.load_like(out), n)


def portable(error):
    """Without the checkout's path, or line numbers that any new mistake would shift."""
    text = str(error).replace(f"{ROOT}/", "")
    return re.sub(r"(?<=\.py:)\d+|(?<=line )\d+", "N", text) + "\n"


@pytest.mark.parametrize("name", MISTAKES)
def test_report(name, stored):
    with pytest.raises(tile.CompileError) as caught:
        kernel.compile(MATRIX.partition((4, 8)), MATRIX, tile.spec(4, tile.i32), 3, MISTAKES[name])
    assert portable(caught.value) == stored(f"errors/{name}", "txt")
    assert "^" in str(caught.value) and len(traceback.extract_tb(caught.tb)) == 2


def test_every_stored_report_belongs_to_a_mistake():
    assert {path.stem for path in (ROOT / "snapshots" / "errors").iterdir()} == set(MISTAKES)


def test_parameters_need_annotations():
    @tile.entry
    def bare(out: tile.Out, x):
        out.store(x)

    with pytest.raises(tile.CompileError, match=r"(?s)annotate `x` as tile\.Tensor.*def bare"):
        bare.compile(MATRIX.partition((4, 8)), 1.0)


def test_a_tile_too_large_for_its_warps():
    @tile.entry(num_warps=1)
    def huge(out: tile.Out):
        out.store(out.load() + 1)

    with pytest.raises(tile.CompileError, match=r"test_diagnostics.*too large for 1 warps"):
        huge.compile(tile.spec(1 << 20, tile.f32).partition((1 << 20,)))


TYPED = """import math
import tiledsl as tile

def scaled(t: tile.Tile, by: tile.Tile | float) -> tile.Tile:
    return t * by

@tile.entry(num_warps=4)
def kernel(
    out: tile.Out, x: tile.Tensor, bias: tile.Tensor | None, counts: tile.Mut,
    raw: tile.Pointer[tile.f32], half: tile.f16, scale: float, BK: tile.Const[int] = 64,
) -> None:
    BM, BN = out.shape
    xs, acc = x.partition((BM, BK)), tile.full((BM, BN), -math.inf, tile.f32)
    for k in range(xs.count[1]):
        t = xs.load((tile.block_id(0), k)).astype(tile.bf16)
        acc = tile.mma(t, t.T, scaled(acc, half))
    if bias is not None and x[0, 0] > 0:
        acc += bias.load_like(out)[None, :]
    values, where = tile.topk(acc, 2)
    counts.atomic_add(where, 1, mask=values > scale)
    sums = tile.reduce(acc, 1, 0, lambda a, b: a + b)
    tile.view(raw + 4, (BM,)).partition((BM,)).store((0,), sums)
    out.store(tile.where(acc == 0, 1.0, 2 - acc / tile.sum(acc, axis=1, keepdims=True)))
    out.store("text")
"""


def test_kernels_pass_a_type_checker_and_a_wrong_type_does_not(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "typed.py").write_text(TYPED)
    done = run_python("-m", "mypy", "--strict", tmp_path / "typed.py", MYPYPATH=str(ROOT))
    assert re.findall(r"typed\.py:(\d+): error", done.stdout) == [str(TYPED.count("\n"))], (
        done.stdout
    )


def test_every_public_name_has_a_docstring():
    objects = {name: getattr(tile, name) for name in tile.__all__ if name != "newaxis"}
    assert [name for name, thing in objects.items() if not thing.__doc__] == []
