"""Random pipelines under load. The data are small integers, so any difference is a fault.

A race shows only when blocks crowd a multiprocessor and follow each other there. So on a GPU each
pipeline has several times more blocks than the card holds, and is launched 20 times.
TILEDSL_FUZZ_RACES=N runs N of them, and TILEDSL_FUZZ_SEED picks others.
"""

import itertools
import math
import os
import random
from typing import NamedTuple

import numpy as np
import pytest
from support import recurrences, whole

import tiledsl as tile

COUNT = int(os.environ.get("TILEDSL_FUZZ_RACES", 0))
SEED = os.environ.get("TILEDSL_FUZZ_SEED", "0")
PIECES = [(64, 64), (64, 64), (64, 128), (128, 64), (128, 128), (128, 256), (64, 32), (32, 64)]
CHAINS = "chained", "constant", "carried"
# `xp` is tiledsl in the kernel, and NumPy in the reference.
PROLOGUES = {
    "none": lambda xp, t: t,
    "relu": lambda xp, t: xp.maximum(t, 0),
    "shift": lambda xp, t: t + 1,
}
EPILOGUES = {
    "none": lambda xp, t, residual: t,
    "residual": lambda xp, t, residual: t + residual,
    "gate": lambda xp, t, residual: xp.where(residual > 0, t, residual),
}


def gathered(array, shape, at):
    rows, columns = (n * size + tile.iota(size) for n, size in zip(at, shape))
    return array.gather((rows[:, None], columns))


def paged(array, shape, at):
    rows = shape[0] // 2 if shape[0] % 16 == 0 else shape[0]
    pages, count = array.partition((rows, shape[1])), shape[0] // rows
    return tile.cat([pages.load((at[0] * count + n, at[1])) for n in range(count)])


SPELLINGS = {
    "load": lambda array, shape, at: array.partition(shape).load(at),
    "gathered": gathered,
    "paged": paged,
    "reshaped": lambda array, shape, at: (
        array.reshape(array.shape[0], array.shape[1], 1)[::-1, :, 0][::-1].partition(shape).load(at)
    ),
}


class Recipe(NamedTuple):
    form: str
    """`one` product; two `sharing` a left factor; two `in turn`, in two loops; one that is
    `corrected` by others before and after its loop; or a chain.

    The first left factor of a chain is `chained` from memory, `constant`, or `carried`.
    """
    BK: int
    left: str
    right: str
    epilogue: str
    centres: bool
    """Whether each row of a piece loses its maximum, which takes shared memory of its own."""
    spelling: str
    """How the factors of `x` and `y` are reached."""
    scales: str
    """What each trip multiplies by a vector of its own: the `left` factor, the `sum` or `none`."""
    extra: str
    """Whether a trip `subtracts` its product, or also `sums` the rows of its left factor."""
    dtype: str
    """Of the factors."""


@tile.entry
def pipeline(
    z: tile.Out,
    x: tile.Tensor,
    y: tile.Tensor,
    w: tile.Tensor,
    residual: tile.Tensor,
    scales: tile.Tensor,
    recipe: tile.Const[tuple],
):
    form, BK, left, right, epilogue, centres, spelling, scaled, extra, name = recipe
    dtype = getattr(tile, name)
    (BM, BN), i, j = z.shape, tile.block_id(0), tile.block_id(1)

    def factor(prologue, array, shape, at, spelling="load"):
        return PROLOGUES[prologue](tile, SPELLINGS[spelling](array, shape, at)).astype(dtype)

    acc, other, trips = tile.zeros((BM, BN)), tile.zeros((BM, BN)), y.partition((BK, BN)).count[0]
    rows = tile.zeros((BM, 1))
    queries = factor(left, x, (BM, 32), (i, 0)) if form in CHAINS else None
    if form == "constant":
        queries = (tile.iota(BM)[:, None] % 32 >= tile.iota(32)).astype(dtype)
    if form == "corrected":
        acc -= factor("none", x, (BM, BK), (i, 0)) @ factor("none", w, (BK, BN), (0, j))
    for k in range(trips):
        if form in CHAINS:
            a = (queries @ factor(right, w, (BK, 32), (k, 0)).T).astype(dtype)
            queries = (-queries).astype(dtype) if form == "carried" else queries
        else:
            a = factor(left, x, (BM, BK), (i, k), spelling)
        if scaled == "left":
            a = (a * scales.partition((BK,)).load((k,)).astype(dtype)).astype(dtype)
        b = factor(right, y, (BK, BN), (k, j), spelling if BN < 128 else "load")
        if scaled == "sum":
            acc += (a @ b) * scales.partition((1, BN)).load((k, j))
        else:
            acc = acc - a @ b if extra == "subtracts" else tile.mma(a, b, acc)
        if extra == "sums":
            rows += a.astype(tile.f32).sum(axis=1, keepdims=True).fill(0)
        if form == "sharing":
            other = tile.mma(a, factor("none", w, (BK, BN), (k, j)), other)
    if form == "in turn":
        for k in range(trips):
            a = factor("none", x, (BM, BK), (i, k))
            acc = tile.mma(a, factor(left, w, (BK, BN), (k, j)), acc)
    if form == "corrected":
        acc -= factor("none", x, (BM, BK), (i, 1)) @ factor("none", w, (BK, BN), (1, j))
    acc = acc + rows if extra == "sums" else acc
    acc = EPILOGUES[epilogue](tile, acc - other, residual.load_like(z))
    z.store(acc - tile.max(acc, axis=1, keepdims=True) if centres else acc)


def reference(recipe, width, *arrays):
    x, y, w, residual, scales = (array.astype(np.float32) for array in arrays)
    left, right = PROLOGUES[recipe.left], PROLOGUES[recipe.right]
    a = left(np, x)
    if recipe.form == "constant":
        a = (np.arange(len(x))[:, None] % 32 >= np.arange(32)).astype(np.float32)
    if recipe.form in CHAINS:
        a = a @ right(np, w).T
    if recipe.form == "carried":
        a[:, np.arange(len(w)) // recipe.BK % 2 == 1] *= -1
    a = a * scales if recipe.scales == "left" else a
    z = a @ (
        right(np, y) * (scales.repeat(recipe.BK, 0)[: len(y)] if recipe.scales == "sum" else 1)
    )
    z = -z if recipe.extra == "subtracts" and recipe.scales != "sum" else z
    z += a.sum(axis=1, keepdims=True) if recipe.extra == "sums" else 0
    if recipe.form == "sharing":
        z -= a @ w
    if recipe.form == "in turn":
        z += x @ left(np, w)
    if recipe.form == "corrected":
        z -= x[:, : 2 * recipe.BK] @ w[: 2 * recipe.BK]
    z = EPILOGUES[recipe.epilogue](np, z, residual)
    if recipe.centres:
        for start in range(0, z.shape[1], width):
            z[:, start : start + width] -= z[:, start : start + width].max(axis=1, keepdims=True)
    return z


def upload(array):
    """With its order kept."""
    return (
        tile.device.asarray(array) if array.flags.c_contiguous else tile.device.asarray(array.T).T
    )


def check(pick, is_loaded):
    recipe = Recipe(
        pick(["one", "one", "sharing", "in turn", "corrected", "chained", *CHAINS]),
        pick([16, 32, 32, 32, 40, 64, 64]),
        pick(list(PROLOGUES)),
        pick(["none", *PROLOGUES]),
        pick(list(EPILOGUES)),
        pick([False, False, False, True]),
        pick(["load", *SPELLINGS]),
        pick(["none", "none", "left", "sum"]),
        pick(["none", "none", "subtracts", "sums", "sums"]),
        pick(["f16", "f16", "f16", "f16", "tf32", "f32"]),
    )
    piece = pick([p for p in PIECES if recipe.form != "sharing" or p[1] <= 128])
    side = math.isqrt(max(700, (8 << 20) // math.prod(piece)))
    blocks, trips = ((side, side), pick([3, 9, 20, 32])) if is_loaded else ((4, 2), pick([2, 7]))
    # Rows that straddle cache lines make pairs of blocks share their loads.
    m, n, k = (
        count * size - pick([0, 0, 8]) for count, size in zip((*blocks, trips), (*piece, recipe.BK))
    )

    def array(shape):
        dtype = pick([tile.f16, tile.f16, tile.f16, tile.f32, tile.bf16, tile.i8])
        return np.asarray(whole(shape, dtype, pick(range(99)), 2), order=pick("CCCF"))

    is_chained = recipe.form in CHAINS
    shapes = (m, 32 if is_chained else k), (k, n), (k, 32 if is_chained else n), (m, n)
    inputs, dtype = list(map(array, shapes)), pick([tile.bf16, tile.f32])
    scales = (trips, n) if recipe.scales == "sum" else (k,)
    scales = whole(scales, pick([tile.f32, tile.f32, tile.f16]), pick(range(99)), 1)
    inputs.append(np.asarray(scales, order=pick("CF")))
    expected = reference(recipe, piece[1], *inputs).astype(dtype.numpy)
    kernel = pipeline.options(stages=pick([None, None, None, 1, 2, 3]))
    z, inputs = tile.device.empty((m, n), dtype), list(map(upload, inputs))

    def is_wrong():
        z[...] = np.nan
        kernel(z.partition(piece), *inputs, tuple(recipe))
        found = z.numpy()
        return found.tobytes() != expected.tobytes() and not np.array_equal(found, expected)

    launches = [is_wrong() for _ in range(20 if is_loaded else 1)]
    assert not any(launches), f"{sum(launches)} of {len(launches)} are wrong: {recipe}, {piece}"


def check_recurrence(pick, is_loaded):
    """Its products are reordered, and its buffers stay in use under other work."""
    how = pick([64, 64, 128]), pick(list(itertools.permutations(recurrences.PARTS)))
    how += (pick(["keys", "values"]),)
    DK, DV, length = pick([64, 128]), pick([32, 64, 128]), 3 * how[0] - pick([0, 0, 8])
    arrays = recurrences.inputs(400 if is_loaded else 1, length, DK, DV)
    dtype, kernel = pick([tile.bf16, tile.f32]), recurrences.recurrence
    expected = recurrences.expected(arrays, how).astype(dtype.numpy)
    o, arrays = tile.device.empty(expected.shape, dtype), list(map(upload, arrays))
    kernel = kernel.options(stages=pick([None, None, 1, 2]))
    for _ in range(20 if is_loaded else 1):
        o[...] = np.nan
        kernel(o.partition((1, None, DV)), *arrays, how)
        assert np.array_equal(o.numpy(), expected), (how, DK, DV)


@pytest.mark.devices("cuda")
@pytest.mark.parametrize("number", range(COUNT // 2 or 16))
def test_a_random_recurrence_under_load(device, number):
    check_recurrence(random.Random(f"{SEED} {number}").choice, is_loaded=True)


@pytest.mark.devices("sim")
@pytest.mark.parametrize("number", range(COUNT // 2 or 2))
def test_the_simulator_finds_no_race_in_a_random_recurrence(device, number):
    check_recurrence(random.Random(f"{SEED} {number}").choice, is_loaded=False)


@pytest.mark.devices("cuda")
@pytest.mark.parametrize("number", range(COUNT or 32))
def test_a_random_pipeline_under_load(device, number):
    check(random.Random(f"{SEED} {number}").choice, is_loaded=True)


@pytest.mark.devices("sim")
@pytest.mark.parametrize("number", range(COUNT or 6))
def test_the_simulator_finds_no_race_in_a_random_pipeline(device, number):
    check(random.Random(f"{SEED} {number}").choice, is_loaded=False)
