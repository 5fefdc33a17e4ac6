"""On Hopper a kernel starts under the one before it, and waits before it touches global memory."""

import re

import numpy as np
import pytest
from support import catalogue
from support.host import PIECE, copy, copy_slowly

import tiledsl as tile
from tiledsl import kernels as K
from tiledsl.codegen.targets import TARGETS
from tiledsl.device import arange, asarray, full, zeros
from tiledsl.runtime.simulator import Program, SimulationError

GLOBAL = re.compile(r"\b(ld|st|red|atom)\.[\w.]*global|cp\.async|cp\.reduce")


@tile.entry
def idle():
    pass


@pytest.mark.parametrize("name", catalogue.CASES)
def test_the_wait_comes_first_and_no_load_may_move_above_it(name):
    before, _, after = catalogue.compiled(name).ptx.partition("griddepcontrol.wait")
    assert after and not GLOBAL.search(before) and ".nc" not in after


def test_barriers_are_made_ready_before_the_wait():
    assert "mbarrier.init" in catalogue.compiled("gemm").ptx.partition("griddepcontrol.wait")[0]


@pytest.mark.parametrize("target", sorted(TARGETS.keys() - {"sm_90a"}))
def test_no_other_target_waits(target):
    compiled = catalogue.compiled("add", target)
    assert "griddepcontrol" not in compiled.ptx and not compiled._launch_info.waits


def test_the_simulator_reports_a_kernel_that_ends_without_waiting():
    ptx = idle[1].compile().ptx
    launch = {"grid": (1, 1, 1), "threads": 32, "shared_bytes": 0, "buffers": []}
    launch["parameters"] = [(1).to_bytes(8, "little")] * 2
    Program(ptx).launch(**launch, is_dependent=True)
    careless = Program(ptx.replace("griddepcontrol.wait;", ""))
    careless.launch(**launch)
    with pytest.raises(SimulationError, match="ends without waiting") as error:
        careless.launch(**launch, is_dependent=True)
    assert error.value.kind == "race-between-kernels"


def run(steps, in_graph):
    if in_graph:
        tile.lazy(steps).graph().launch()
    else:
        steps()


@pytest.mark.parametrize("in_graph", [False, True])
def test_a_slow_kernel_is_not_overtaken(gpu, in_graph):
    """The reader comes after a kernel that touches nothing, and the writer after the reader."""
    x, y, z, ones = arange(64, tile.f32), zeros(64), zeros(64), full(64, 1)

    def steps():
        copy_slowly(y, x)
        idle[1]()
        copy(z.partition(PIECE), y)
        copy_slowly(y, z)
        copy(z.partition(PIECE), ones)

    for _ in range(3):
        y[...] = z[...] = 0
        run(steps, in_graph)
        assert (y.numpy() == np.arange(64)).all() and (z.numpy() == 1).all()


@pytest.mark.parametrize("in_graph", [False, True])
@pytest.mark.parametrize("rows", [1, 64, 2048])
def test_a_long_chain_through_reused_buffers(gpu, rows, in_graph):
    """Products by TMA, sums and plain kernels each read what the last one wrote."""
    start = np.arange(rows * 256).reshape(rows, 256) % 5
    x, y, total = asarray(start, tile.f16), zeros((rows, 256), tile.f16), zeros(256)
    shift, one = asarray(np.roll(np.eye(256), 1, 1), tile.f16), full(1, 1, tile.f16)
    totals = zeros(256)

    def steps():
        for _ in range(200):
            K.matmul(x, shift, out=y)
            K.add(y, one, out=x)
            K.add(totals, K.sum(x, 0, out=total), out=totals)

    run(steps, in_graph)
    assert (x.numpy() == np.roll(start, 200, 1) + 200).all()
    sums = start.sum(0)
    expected = np.cumsum([np.roll(sums, n) + n * rows for n in range(1, 201)], 0, np.float32)[-1]
    assert (totals.numpy() == expected).all()
