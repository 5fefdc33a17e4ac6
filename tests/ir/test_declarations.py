"""The verifier holds each op to its declaration."""

import pytest

import tiledsl as tile
from tiledsl.ir.ops.kinds import KINDS

TEXT = """\
tile_ir 1
kernel "k"(%x: array<f32, 1>, %n: i64, warps=4) {
  blocks()
  %t = load(%x, %n, i32 4, axes=(0), vector=4) : f32[4]
  %m = reshape(%t) : f32[2, 2]
  %p = mma(%m, %m, %m, engine="fma") : f32[2, 2]
}
"""


def test_the_text_is_valid():
    assert str(tile.ir.parse(TEXT)) == TEXT


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"fma"', '"banana"', "needs `engine` to be one of tcgen05, wgmma, mma_sync, mma_f64, fma"),
        (
            "vector=4",
            "vectors=4",
            "`load` has no attribute `vectors`; it has axes, skipping, contiguous",
        ),
        ("vector=4", "vector=true", "needs `vector` to be int"),
        ("axes=(0), ", "", "needs `axes` to be tuple"),
        ("reshape(%t)", "reshape(%t, axis=0)", "has no attribute `axis`"),
        ("warps=4", "wraps=4", "a kernel has no attribute `wraps`"),
        ("load(%x,", "load(%n,", "needs an array as `array`"),
        ("i32 4,", "i64 4,", "needs an i32 scalar for each of `counts`"),
        ("i32 4,", "i32 4, i32 4,", "has too many operands"),
        ("%m, %m, %m", "%m, %m", "needs a tile, a scalar or a tensor as `accumulator`"),
    ],
)
def test_what_is_not_declared_is_refused(old, new, message):
    with pytest.raises(tile.CompileError, match=message):
        tile.ir.parse(TEXT.replace(old, new))


@pytest.mark.parametrize("name", [name for name, kind in KINDS.items() if kind.memory])
def test_effects_name_declared_operands_and_waits(name):
    operands = {each.name: each.type for each in KINDS[name].signature.operands}
    for effect in KINDS[name].memory:
        assert operands[effect.operand] in ("array", "buffer", "factor")
        assert effect.until in (None, *KINDS)
