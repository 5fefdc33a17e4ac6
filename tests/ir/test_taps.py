"""A short loop that slides a window is unrolled, and each of its loads keeps its vectors."""

import numpy as np
import pytest
from support import assert_equal, poison, whole

import tiledsl as tile


@tile.entry
def filtered(z: tile.Out, x: tile.Tensor, w: tile.Tensor, taps: tile.Const[tuple]):
    (i,), acc = z.origin, 0.0
    for n in range(*taps):
        acc += x[i + n - 3 : i + n - 3 + 512].load(pad=0) * w[n]
    z.store(acc)


@pytest.mark.parametrize(
    ("taps", "loops"), [((4,), 0), ((5, 0, -1), 0), ((0, 6, 2), 1), ((12,), 0), ((40,), 1)], ids=str
)
def test_a_filter(device, taps, loops):
    x, w, z = whole(1000), whole(40, seed=1), tile.partition(poison(1000), (512,))
    expected = sum(np.pad(x, (3, 40))[n : n + 1000] * w[n] for n in range(*taps))
    assert_equal(filtered(z, x, w, taps), expected)
    compiled = filtered.compile(z, x, w, taps)
    assert len(tile.ir.parse(compiled.ir).find("for")) == loops
    loads = tile.ir.parse(compiled.scheduled_ir).find("load")
    assert loops or [op["vector"] for op in loads if op.result.is_tile] == [4]
