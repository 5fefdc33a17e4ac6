"""A target's features decide how a product runs, in any combination."""

import dataclasses

import numpy as np
import pytest
from support import assert_close, assert_equal, normal, poison, whole, wide

import tiledsl as tile
from tiledsl.codegen.targets import TARGETS
from tiledsl.kernels import products


@pytest.fixture
def target_with(monkeypatch):
    def use(name, **features):
        # A name of its own, since devices are kept by name.
        monkeypatch.setitem(TARGETS, name, dataclasses.replace(TARGETS["sm_90a"], **features))
        monkeypatch.setenv("TILEDSL_TARGET", name)

    return use


@pytest.mark.devices("sim-sm_90a", "cuda")
@pytest.mark.parametrize(("piece", "k"), [((64, 64), 256), ((128, 128), 200)])
def test_tma_can_feed_mma_sync(device, target_with, piece, k):
    target_with("tma_and_mma_sync", engines=("mma_sync", "fma"), tma_engines=("mma_sync",))
    x, y = whole((384, k), tile.f16, limit=2), whole((k, 256), tile.f16, 1, limit=2)
    arguments = tile.partition(poison((384, 256), tile.f16), piece), x, y
    kernel = products.gemm.options(stages=2)
    assert_equal(kernel(*arguments), wide(x) @ wide(y))
    ptx = kernel.compile(*arguments).ptx
    assert "cp.async.bulk.tensor" in ptx and "mma.sync" in ptx and "wgmma" not in ptx


@pytest.mark.devices("sim-sm_90a", "cuda")
def test_wgmma_can_do_without_tma(device, target_with):
    target_with("wgmma_alone", tma_engines=())
    x, y = whole((128, 256), tile.f16), whole((256, 128), tile.f16, 1)
    arguments = tile.partition(poison((128, 128)), (64, 64)), x, y
    assert_equal(products.gemm(*arguments), wide(x) @ wide(y))
    ptx = products.gemm.compile(*arguments).ptx
    assert "wgmma" in ptx and "cp.async.bulk" not in ptx


@pytest.mark.parametrize(
    ("piece", "depth", "order"), [((32, 32), 16, "CC"), ((48, 16), 8, "FF"), ((16, 40), 20, "CF")]
)
def test_f64_products_use_tensor_cores(device, piece, depth, order):
    x, y = (
        np.asarray(normal(shape, tile.f64), order=o)
        for shape, o in zip([(50, 44), (44, 42)], order)
    )

    @tile.entry
    def gemm(z: tile.Out, x: tile.Tensor, y: tile.Tensor):
        xs, ys, acc = (
            x.partition((piece[0], depth)),
            y.partition((depth, piece[1])),
            tile.zeros(piece, tile.f64),
        )
        for k in range(xs.count[1]):
            acc += xs.load((tile.block_id(0), k)) @ ys.load((k, tile.block_id(1)))
        z.store(acc)

    arguments = tile.partition(poison((50, 42), tile.f64), piece), x, y
    assert_close(gemm(*arguments), x @ y, slack=1e-15)
    for target, shape in ("sm_90a", "m16n8k4"), ("sm_80", "m8n8k4"):
        assert shape in gemm.compile(*arguments, target=target).ptx
