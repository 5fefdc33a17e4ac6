"""Every kernel of the catalogue and the library, as it stands, against finite differences."""

import numpy as np
import pytest
from support import catalogue, library_catalogue, normal, whole
from support.differences import slopes

import tiledsl as tile
from tiledsl.runtime.arrays import Spec

SMALL = {name: case for name, case in catalogue.CASES.items() if name.startswith(("core", "tut"))}
CASES = SMALL | library_catalogue.CASES


READ_BITS = ["topk", "topk_of_runs"]
UPDATES = ["adamw", "count_steps", "exponentials_backward"]
"""They write only `Mut`s, which have no gradient."""
BLOCK_SCALED = ["quantize", "scaled_gemm"]
"""Nor have such numbers."""
WORKSPACES = ["prepare_queries", "attention_backward"]
"""Some of their results go to a `Mut`, so a gradient is refused."""


def filled(argument, seed):
    if isinstance(argument, Spec) and argument.dtype.is_float:
        return np.asarray(abs(normal(argument.shape, seed=seed)) + 0.1, argument.dtype.numpy)
    if argument is library_catalogue.INDICES:
        return np.array([0, 0, 5, 22, 23, 40, 41, 60, 64], np.int32)
    if isinstance(argument, Spec):
        return abs(whole(argument.shape, argument.dtype, seed, limit=1))
    if hasattr(argument, "_fields"):
        return type(argument)(*(filled(each, seed) for each in argument))
    return tuple(filled(each, seed) for each in argument) if type(argument) is tuple else argument


@pytest.mark.parametrize(
    "name", [name for name in CASES if name not in READ_BITS + UPDATES + BLOCK_SCALED + WORKSPACES]
)
def test_a_kernels_gradient(name):
    kernel, *arguments = CASES[name]
    values = kernel._definition.bind(list(map(filled, arguments, range(99))), {})
    for input, (derived, measured) in slopes(kernel, values).items():
        assert derived == pytest.approx(measured, rel=1e-5, abs=1e-6), input


@pytest.mark.parametrize("name", WORKSPACES)
def test_a_result_in_a_workspace_has_no_gradient(name):
    kernel, *arguments = CASES[name]
    values = kernel._definition.bind(list(map(filled, arguments, range(99))), {})
    with pytest.raises(tile.CompileError, match="cannot differentiate"):
        slopes(kernel, values)


@pytest.mark.parametrize("name", READ_BITS)
def test_the_greatest_of_each_row_takes_the_cotangent(cpu, name):
    kernel, *arguments = CASES[name]
    values, places, x, *others = map(filled, arguments, range(99))
    (_, places), pullback = tile.vjp(kernel, "x")(values, places, x, *others)
    (dx,) = pullback(np.ones_like(values.array), None)
    np.testing.assert_array_equal(dx, places == np.arange(x.shape[1]))
