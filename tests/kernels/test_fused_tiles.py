"""Default tiles of the fused layers fit every GPU, and take Hopper's fast paths."""

import functools
import re

import pytest

import tiledsl as tile
from tiledsl import kernels as K
from tiledsl.codegen.toolchain import find_ptxas

FUSED = "linear_logits", "gated_gemm", "gate_backward", "summed_gemm"


@pytest.fixture
def fused(cpu, monkeypatch):
    """Gives the variants of `FUSED` for a target. Nothing is assembled until it is asked for."""
    monkeypatch.setattr(tile.Compiled, "_finish", lambda compiled: None)

    def variants(target, dtype):
        x, hidden, up, head = (
            tile.spec(shape, dtype)
            for shape in ((2048, 2048), (2048, 8192), (8192, 2048), (151936, 2048))
        )
        calls = {
            K.linear_cross_entropy_backward: (None, x, head, tile.spec(2048, tile.i64)),
            functools.partial(K.gated_linear, return_products=True): (x, up, up),
            lambda *given: K.gated_linear_backward(*given, down=given[-1]): (
                x,
                x,
                up,
                up,
                hidden,
                hidden,
            ),
        }
        found = [v for f, call in calls.items() for v in tile.precompile(f, [call], target=target)]
        return [next(each for each in found if each.name == name) for name in FUSED]

    return variants


@pytest.mark.parametrize(("target", "dtype"), [("sm_75", tile.f16), ("sm_89", tile.f32)], ids=str)
def test_they_fit_whole(fused, target, dtype):
    for each in fused(target, dtype):
        assert not [r for r in each._compilation.remarks if "whole tiles" in r.missed]


@pytest.mark.skipif(not find_ptxas(), reason="needs ptxas")
def test_they_miss_no_fast_path(fused):
    for each in fused("sm_90a", tile.bf16):
        report = each.explain()
        assert "wgmma" in report and re.search(r"Spills +none", report)
        assert re.search(r"Fast paths not taken\s+none", report)
        assert all("TMA" in line for line in re.findall("(?:load|store) bf16.*", report))
