"""A random Python program must do in a kernel what it does in CPython, or be refused at a line.

TILEDSL_FUZZ_PYTHON=N runs N programs, in shards. TILEDSL_FUZZ_SEED picks other programs.
"""

import collections
import contextlib
import io
import linecache
import os
import random

import numpy as np
import pytest
from fuzz.python_programs import Writer

import tiledsl as tile

PROGRAMS = int(os.environ.get("TILEDSL_FUZZ_PYTHON", 120))
SEED = os.environ.get("TILEDSL_FUZZ_SEED", "0")
SHARDS = min(PROGRAMS, 16 if "TILEDSL_FUZZ_PYTHON" in os.environ else 2)
INPUTS = [(0, 5, True), (3, -2, False), (8, 1, True)]
MEMORY = [4, 1, 0, 9, 0, 0]
REFUSALS = (
    "how much is left of this iterator",
    "is used before it is set",
    "set it before",
    "may have changed this list",
)


def launch(mem: tile.Mut, program: tile.Const[object], a: int, b: int, flag: bool):
    mem[5] = program(mem, a, b, flag)


def outcome(run, memory, *arguments):
    """The memory and what was printed; or the message of the assert that failed."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            run(memory, *arguments)
        except (AssertionError, tile.LaunchError) as failure:
            return str(failure).splitlines()[0].rpartition("failed: ")[2]
    return list(map(int, memory)), printed.getvalue()


def verdict(source, file):
    names, kernel = {}, tile.entry(launch)[1]
    linecache.cache[file] = (0, None, source.splitlines(True), file)
    exec(compile(source, file, "exec"), names)
    for numbers in INPUTS:
        try:
            found = outcome(kernel, np.array(MEMORY), names["program"], *numbers)
        except tile.CompileError as error:
            assert error.location.file == file and any(r in error.message for r in REFUSALS), error
            return "refused"
        assert found == outcome(launch, list(MEMORY), names["program"], *numbers), numbers
    return "agreed"


@pytest.mark.filterwarnings("ignore::tiledsl.CompileWarning")
@pytest.mark.parametrize("shard", range(SHARDS))
def test_random_programs_do_what_they_do_in_cpython(cpu, shard, record_property):
    counts = collections.Counter()
    for number in range(shard, PROGRAMS, SHARDS):
        source = Writer(random.Random(f"{SEED} {number}")).program()
        try:
            counts[verdict(source, f"<program {SEED} {number}>")] += 1
        except Exception as fault:
            pytest.fail(f"{source}\n# Program {number}: {fault!r}", pytrace=False)
    record_property("kernels", dict(counts))
    assert counts["refused"] <= 2 + counts["agreed"] // 6
