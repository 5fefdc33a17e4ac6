"""Small kernels, and a child process that launches one."""

import contextlib
import io
import linecache
import runpy
import textwrap

import numpy as np

import tiledsl as tile
from support import run_python

SCRIPT = """\
import sys
import numpy as np
import tiledsl as tile

STEP = {step}

@tile.entry
def shift(z: tile.Out, by: tile.Const[object]):
    z.store(z.load() * by + STEP)

{action}
print("compiled" if "llvmlite" in sys.modules else "hit")
"""
LAUNCH = "print(shift(tile.partition(np.ones(4, np.float32), (4,)), 2)[0])"


def write_script(folder, step=123, action=LAUNCH):
    path = folder / "script.py"
    path.write_text(SCRIPT.format(step=step, action=textwrap.dedent(action)))
    return path


def output_of(*arguments, **environment):
    done = run_python(*arguments, **environment)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def output_here(script):
    """Cheaper than a child process. It leaves out the last word, which only a child can tell."""
    linecache.checkcache(str(script))
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        runpy.run_path(str(script))
    return printed.getvalue().split()[:-1]


def new_add():
    """A kernel that has compiled nothing in this process."""

    @tile.entry
    def add(z: tile.Out, x: tile.Tensor, step: tile.Const[object] = 1):
        z.store(x.load_like(z) + step)

    return add


def run_add(add, size=64, step=1):
    x = np.arange(size, dtype=np.float32)
    z = add(tile.partition(np.full(size, np.nan, np.float32), (32,)), x, step)
    np.testing.assert_array_equal(z, x + step)
