"""A fault on the device, and a fork."""

import textwrap

import pytest
from support import run_python
from support.host import PIECE, increment

import tiledsl as tile
from tiledsl.device import zeros
from tiledsl.runtime import driver

KERNELS = """
import os
import tiledsl as tile

@tile.entry
def fill(out: tile.Out):
    out.store(7)

@tile.entry
def stray(pointer: tile.Pointer[tile.f32], offset: int):
    tile.view(pointer + offset, (1,))[0] = 1

def filled():
    return fill(tile.device.empty(1).partition((1,))).numpy().item()
"""


def output_of(program, tmp_path, **environment):
    (script := tmp_path / "script.py").write_text(KERNELS + textwrap.dedent(program))
    done = run_python(script, **environment)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_a_fault_names_the_latest_kernels_and_asks_for_a_restart(fake):
    @tile.entry
    def stray(pointer: tile.Pointer[tile.f32]):
        tile.view(pointer + 1000, (1,))[0] = 1

    z = zeros(10)
    tile.device.synchronize()
    increment(z.partition(PIECE))
    stray[1](z)
    message = "last launched `stray`, and before it `increment`;.*the process must restart"
    for action in (z.numpy, lambda: increment(z.partition(PIECE)), lambda: zeros(1)):
        with pytest.raises(tile.DeviceError, match=message):
            action()
    driver.launched.clear()


@pytest.mark.parametrize(("blocking", "named"), [("0", "launched `stray`"), ("1", "was `stray`")])
def test_a_real_fault_is_an_error_and_the_process_ends_cleanly(gpu, tmp_path, blocking, named):
    program = """
    x = tile.device.zeros(1)
    for action in (lambda: stray[1](x, 1 << 40) or x.numpy(), filled):
        try:
            action()
        except tile.DeviceError as error:
            print(error)
    """
    first, second = output_of(program, tmp_path, CUDA_LAUNCH_BLOCKING=blocking).splitlines()
    assert named in first and "must restart" in first and "must restart" in second


@pytest.mark.parametrize("place", ["cpu", "gpu"])
def test_import_decorate_fork_launch(request, place, tmp_path):
    request.getfixturevalue(place)
    program = """
    def in_a_child():
        if os.fork():
            return os.wait()
        try:
            print(filled(), flush=True)
        except tile.DeviceError as error:
            print(error, flush=True)
        os._exit(0)

    in_a_child()
    print(filled(), flush=True)
    in_a_child()
    """
    before, parent, after = output_of(program, tmp_path, PYTHONWARNINGS="ignore").splitlines()
    assert before == parent == "7.0"
    assert after == "7.0" if place == "cpu" else "does not survive a fork" in after
