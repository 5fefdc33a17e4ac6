"""Take a barrier or a wait out of the PTX that we emit, and the simulator must report it."""

import re

import numpy as np
import pytest
from support import assert_close, normal, poison, softmax, wide

import tiledsl as tile
from tiledsl.kernels import movement, normalization, products
from tiledsl.runtime import simulator

ROWS, SQUARE = normal((1, 4096)), normal((64, 64))
LEFT, RIGHT = normal((128, 448), tile.f16), normal((448, 1024), tile.f16, 1)
# Each has its kernel, the shape and piece of its output, its inputs and the right result.
LAUNCHES = {
    "reduction": (normalization.softmax, (1, 4096), [ROWS], softmax(ROWS)),
    "transpose": (movement.transpose, (64, 64), [SQUARE], SQUARE.T),
    "gemm": (products.gemm, (128, 256), [LEFT, RIGHT], wide(LEFT) @ wide(RIGHT)),
}
EARLY = {"uninitialised", "race", "in-flight"}
DELETIONS = [
    ("reduction", "sm_90a", r"bar\.sync 0;", 0, EARLY),
    ("reduction", "sm_90a", r"bar\.sync 0;", 1, EARLY),
    ("transpose", "sm_90a", r"bar\.sync 0;", 0, EARLY),
    ("gemm", "sm_80", r"cp\.async\.wait_group \d;", 0, {"in-flight"}),
    ("gemm", "sm_80", r"bar\.sync 0;", 0, EARLY),
    ("gemm", "sm_80", r"bar\.sync 0;", 1, {"race"}),
    ("gemm", "sm_90a", r"bar\.sync 0;", 0, EARLY),
    ("gemm", "sm_90a", r"\{ \.reg \.pred p; W: mbarrier\.try_wait.*\}", 0, EARLY | {"invalid"}),
    ("gemm", "sm_90a", r"\{ \.reg \.pred p; W: mbarrier\.try_wait.*\}", 1, EARLY | {"invalid"}),
    ("gemm", "sm_90a", r"wgmma\.wait_group\.sync\.aligned 1;", 0, {"in-flight"}),
    ("gemm", "sm_90a", r"wgmma\.wait_group\.sync\.aligned 0;", 0, {"in-flight"}),
    ("gemm", "sm_90a", r"@%p\d+ mbarrier\.arrive\.shared.*;", 0, {"deadlock"}),
    ("gemm", "sm_90a", r"fence\.proxy\.async.*;", 0, {"missing-proxy-fence"}),
    ("gemm", "sm_90a", r"bar\.warp\.sync -1;", 1, {"race", "missing-proxy-fence"}),
    ("gemm", "sm_90a", r"@%p\d+ cp\.async\.bulk\.wait_group\.read 1;", 2, {"in-flight"}),
]


@pytest.fixture
def launch(monkeypatch):
    def launch(name, target, edit=lambda ptx: ptx):
        kernel, piece, inputs, expected = LAUNCHES[name]
        monkeypatch.setenv("TILEDSL_DEVICE", "sim")
        monkeypatch.setenv("TILEDSL_TARGET", target)
        program = simulator.Program
        monkeypatch.setattr(simulator, "Program", lambda ptx: program(edit(ptx)))
        out = np.full_like(poison(expected.shape), np.nan, inputs[0].dtype)
        tile.entry(kernel.__wrapped__)(tile.partition(out, piece), *inputs)  # Nothing is cached.
        assert_close(out, expected)

    return launch


@pytest.mark.parametrize("schedule", ["late", "early", "7"])
@pytest.mark.parametrize(("name", "target"), sorted({row[:2] for row in DELETIONS}))
def test_the_whole_code_is_clean_in_every_schedule(launch, name, target, schedule, monkeypatch):
    monkeypatch.setenv("TILEDSL_SIM_SCHEDULE", schedule)
    launch(name, target)


@pytest.mark.parametrize(
    ("name", "target", "pattern", "occurrence", "kinds"),
    DELETIONS,
    ids=lambda v: "" if isinstance(v, set) else None,
)
def test_a_deletion_is_reported_at_a_python_line(launch, name, target, pattern, occurrence, kinds):
    def delete(ptx):
        start, end = list(re.finditer(pattern, ptx))[occurrence].span()
        return ptx[:start] + ptx[end:]

    with pytest.raises(simulator.SimulationError, match=r"kernels/\w+\.py:\d+") as report:
        launch(name, target, delete)
    assert report.value.kind in kinds, report.value
