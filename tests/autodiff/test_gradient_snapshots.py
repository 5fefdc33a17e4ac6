"""The IR of derived gradients, in snapshots/gradients/."""

import tiledsl as tile
from benchmarks.cases import forward_kernels
from tiledsl import bf16
from tiledsl.kernels import products


def test_the_ir_of_a_norms_gradient(stored):
    x, w = tile.spec((4096, 1024), bf16), tile.spec(1024, bf16)
    compiled = tile.vjp(forward_kernels.rms_norm, ["x", "w"]).compile(x.partition((1, 1024)), x, w)
    assert "\n".join(each.ir for each in compiled) == stored("gradients/rms_norm", "ir")


def test_the_ir_of_attentions_gradient(stored):
    x, gradient = (
        tile.spec((2, 8, 1024, 128), bf16),
        tile.vjp(products.flash_attention, list("qkv")),
    )
    compiled = gradient.compile(x.partition((1, 1, 128, 128)), x, x, x, 0.1)
    assert "\n".join(each.ir for each in compiled) == stored("gradients/attention", "ir")
