"""Epilogues that update a tile in place, and those that store several results."""

import numpy as np
import pytest
from support import assert_equal, whole, wide

import tiledsl as tile
from tiledsl.codegen.schedule.pipeline import prefetch
from tiledsl.kernels import products


def product(z, x, y):
    (BM, BN), acc = z.shape, tile.zeros(z.shape)
    xs, ys = x.partition((BM, 64)), y.partition((64, BN))
    for k in range(xs.count[1]):
        acc = tile.mma(xs.load((tile.block_id(0), k)), ys.load((k, tile.block_id(1))), acc)
    return acc


@tile.entry
def update(z: tile.Out, x: tile.Tensor, y: tile.Tensor, change: tile.Const[object]):
    z.store(product(z, x, y) + change(z.load()))


def operands(rows):
    shapes = (rows, 128), (rows, 128), (128, 128)
    return [whole(shape, tile.f16, seed) for seed, shape in enumerate(shapes)]


@pytest.mark.parametrize("rows", [192, 136])
def test_a_residual_that_is_the_output_goes_by_tma(device, rows):
    z, x, y = operands(rows)
    expected, arguments = wide(x) @ wide(y) + z, (tile.partition(z, (64, 64)), x, y, None, z)
    assert_equal(products.fused_gemm(*arguments), expected)
    scheduled = products.fused_gemm.compile(*arguments, target="sm_90a").scheduled_ir
    assert "tma_load(%bias" in scheduled and "tma_store(%z" in scheduled


@pytest.mark.parametrize(("change", "by_tma"), [(np.abs, True), (np.transpose, False)])
def test_only_an_element_made_from_itself_is_an_update(device, change, by_tma):
    z, x, y = operands(64)
    expected = wide(x) @ wide(y) + np.hstack([change(each) for each in np.hsplit(z, 2)])
    arguments = tile.partition(z, (64, 64)), x, y, change
    assert_equal(update(*arguments), expected)
    assert ("tma_store" in update.compile(*arguments, target="sm_90a").scheduled_ir) == by_tma


@pytest.mark.devices("sim-sm_90a", "cuda")
def test_a_tile_that_is_not_fetched_is_read_before_tma_writes_it(device, monkeypatch):
    monkeypatch.setattr(prefetch, "SMALLEST_BYTES", 1 << 20)
    z, x, y = operands(136)
    expected, arguments = wide(x) @ wide(y) - z, (tile.partition(z, (64, 64)), x, y, np.negative)
    assert_equal(update(*arguments), expected)
    assert "fence.proxy.async.global" in update.compile(*arguments, target="sm_90a").ptx


def test_two_results_share_what_they_are_made_from():
    @tile.entry
    def both(a: tile.Out, b: tile.Out, x: tile.Tensor, y: tile.Tensor):
        gate = tile.exp(x.load_like(a).astype(tile.f32))
        a.store(product(a, x, y) * gate)
        b.store(gate)

    x = tile.spec((1024, 1024), tile.f16)
    out = x.partition((128, 128))
    assert both.compile(out, out, x, x, target="sm_90a").scheduled_ir.count("exp(") == 1
