"""A stencil's loads are merged, and give what they gave apart."""

import itertools

import numpy as np
import pytest
from support import assert_equal, poison, whole, wide

import tiledsl as tile

BOX = tuple(itertools.product((-1, 0, 1), repeat=2))
TAPS = {
    "box": BOX,
    "ahead": ((0, 0), (2, 1), (1, 2), (0, 2)),
    "behind": ((-3, -5), (-1, -2), (-2, -5)),
    "rows": ((0, 0), (1, 0), (2, 0)),
    "far": ((0, -7), (0, 0), (0, 9), (1, 4), (0, 8), (0, 4000)),
}


@tile.entry
def stencil(z: tile.Out, x: tile.Tensor, taps: tile.Const[tuple], pad: tile.Const[int] = 0):
    (i, j), (H, W), total = z.origin, z.shape, 0.0
    for weight, (a, b) in enumerate(taps, 1):
        total += weight * x[i + a : i + a + H, j + b : j + b + W].load(pad=pad).astype(tile.f32)
    z.store(total)


def shifted(x, shape, at, pad=0):
    padded = np.pad(wide(x), ((16, 64), (16, 4200)), constant_values=pad)
    return padded[16 + at[0] :, 16 + at[1] :][: shape[0], : shape[1]]


def check(x, shape, piece, taps, pad=0):
    expected = sum(weight * shifted(x, shape, at, pad) for weight, at in enumerate(taps, 1))
    assert_equal(stencil(tile.partition(poison(shape), piece), x, taps, pad), expected)


def loads(compiled):
    return [op for op in tile.ir.parse(compiled.scheduled_ir).find("load") if op.result.is_tile]


@pytest.mark.parametrize("name", TAPS)
@pytest.mark.parametrize(
    ("shape", "extra"), [((32, 128), 0), ((29, 72), 4), ((32, 64), 2)], ids=str
)
def test_at_every_edge(device, name, shape, extra):
    check(whole((shape[0] + extra, shape[1] + extra)), shape, (16, 64), TAPS[name])


@pytest.mark.devices("sim-sm_90a", "cuda")
@pytest.mark.parametrize(
    ("dtype", "piece", "width"),
    [
        (tile.i8, (8, 128), 144),
        (tile.bf16, (24, 48), 72),
        (tile.f64, (5, 12), 26),
        (tile.f32, (1, 1024), 1028),
        (tile.f32, (16, 32), 37),
    ],
    ids=str,
)
def test_other_dtypes_and_pieces(device, dtype, piece, width):
    shape = 2 * piece[0] + 1, width
    check(whole(shape, dtype), shape, piece, BOX, pad=3)


def test_a_thread_loads_each_element_once():
    x = tile.spec((4096, 4096), tile.f32)
    compiled = stencil.compile(x.partition((32, 128)), x, BOX, target="sm_90a")
    assert len(loads(compiled)) == 1
    assert compiled.ptx.count("ld.global") == (8 + 2) * 3 and "st.shared" not in compiled.ptx


@tile.entry
def beside_a_row(z: tile.Out, x: tile.Tensor):
    (i, j), (H, W) = z.origin, z.shape
    z.store(x.load_like(z) + x[i + 1 : i + 1 + H, j : j + W].load(pad=0))


def test_a_broadcast_row_is_no_window(device):
    x = whole((1, 64))
    assert_equal(beside_a_row(tile.partition(poison((32, 64)), (16, 64)), x), x.repeat(32, 0))


@tile.entry
def in_place(x: tile.Mut):
    first = x[:16, :64].load()
    x[1:17, :64] = first + 1
    x[32:48, :64] = x[1:17, :64].load()


def test_a_load_after_a_store_is_not_merged(device):
    x = whole((48, 64))
    expected = x[:16] + 1
    in_place[1](x)
    assert_equal(x[32:], expected)
