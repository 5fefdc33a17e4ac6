"""Random nests of loops and branches around products, whose sums pass through tensor memory.

TILEDSL_FUZZ_CHAINS=N runs N of them for each untried target.
"""

import os
import random

import numpy as np
import pytest
from support import assert_equal, poison, whole

import tiledsl as tile
from tiledsl.codegen.targets import UNTRIED_TARGETS

COUNT = int(os.environ.get("TILEDSL_FUZZ_CHAINS", 0))
SEED = os.environ.get("TILEDSL_FUZZ_SEED", "0")
HEAD = """
import tiledsl as tile

def kernel(z: tile.Out, x: tile.Tensor, y: tile.Tensor, ends: tile.Tensor):
    i, xs, ys = tile.block_id(0), x.partition((z.shape[0], 32)), y.partition((32, z.shape[1]))
    a, b, k0 = tile.zeros(z.shape), tile.{first}, 0
    fixed = xs.load((i, 3))
"""


def statements(pick, depth):
    """Every value stays a small integer, so that any order of addition gives the same bits."""
    k = f"k{depth}"
    for _ in range(pick([1, 1, 2, 3] if depth else [2, 3])):
        own, other = pick(["ab", "ab", "ba"])
        loaded = f"xs.load((i, ({k} + {pick(range(3))}) % 4))"
        converted = f"tile.maximum({loaded}, 0)"
        chained = f"tile.minimum(abs({loaded} @ y.partition((32, 32)).load((1, 0))), 2)"
        left = pick([loaded] * 5 + ["fixed", converted, f"{chained}.astype(tile.f16)"])
        right = f"ys.load((({k} + {pick(range(3))}) % 4, 0))"
        kind = pick(["product"] * 5 + ["other"] + ["for", "for", "for", "if"] * (depth < 2))
        if kind == "product":
            yield f"{own} = tile.mma({left}, {right}, {pick([own] * 6 + [other])})"
        elif kind == "other":
            yield pick([f"{own} = -{own}", f"{own} = {own} + {other}", "a, b = b, a"])
        elif kind == "for":
            yield f"for k{depth + 1} in range({pick(['3', 'ends[i]', f'ends[i] - {k}', 'i % 3'])}):"
            yield from (f"    {line}" for line in statements(pick, depth + 1))
            if pick(range(6)) == 0:
                stop = pick([f"k{depth + 1} == i", f"tile.max({own}) > 40"])
                yield from (f"    if {stop}:", "        break")
        else:
            condition = pick([f"({k} + i) % 2 == 0", f"ends[{k} % 4] > 1", f"tile.max({own}) > 20"])
            for opening in [f"if {condition}:", "else:"][: pick([1, 2])]:
                yield from (opening, f"    k{depth + 1} = {k}")
                yield from (f"    {line}" for line in statements(pick, depth + 1))


@pytest.mark.parametrize("target", list(UNTRIED_TARGETS)[: 2 if COUNT else 1])
@pytest.mark.parametrize("number", range(COUNT or 2))
def test_the_simulator_agrees_with_the_interpreter(number, target, tmp_path, monkeypatch):
    pick = random.Random(f"{SEED} {number}").choice
    lines = [*statements(pick, 0), "z.store(a + 2 * b)"]
    source = HEAD.format(first=pick(["zeros(z.shape)", "full(z.shape, 1.0)"]))
    source += "".join(f"    {line}\n" for line in lines)
    (file := tmp_path / "chains.py").write_text(source)
    exec(compile(source, file, "exec"), names := {})
    options = {"stages": pick([None, 1, 2, 3]), "num_warps": pick([None, None, 4, 8])}
    kernel, piece = tile.entry(names["kernel"], **options), (pick([64, 128]), pick([32, 64]))
    depth = pick([128, 128, 128, 126])  # Rows of 126 are too short for TMA.
    x, y = whole((5 * piece[0], depth), tile.f16, limit=1), whole((128, 64), tile.f16, 1, limit=1)
    monkeypatch.setenv("TILEDSL_TARGET", target)
    monkeypatch.setenv("TILEDSL_SIM_SCHEDULE", pick(["late", "early", str(number)]))
    print(source, options, piece, depth)
    results = [poison((len(x), piece[1])) for _ in range(2)]
    for device, z in zip(("cpu", "sim"), results):
        monkeypatch.setenv("TILEDSL_DEVICE", device)
        kernel(tile.partition(z, piece), x, y, np.array([3, 0, 2, 4, 1], np.int32))
    assert_equal(*results)
