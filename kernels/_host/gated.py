"""Host functions for the kernels of `gated`."""

import contextlib
from collections.abc import Sequence
from typing import cast

import tiledsl as tile

from .. import gated as kernels
from .._device.activations import BY_NAME, SLOPES
from .._private import planned
from .._tiling import configs, layers, pieces
from .arguments import as_choice, as_flag, as_names, check, output, outputs
from .arrays import Array, dense_like, empty, swapped
from .launch import matrix_shape, reshaped, writing_as
from .products import check_linear, matmul


def _check(x: Array, gate: Array, up: Array, activation: str) -> tile.DType:
    dtype = check_linear(x, "gate", gate)
    check("up", up, [dtype], gate.shape)
    as_choice("activation", activation, BY_NAME)
    return dtype


@planned
def gated_linear(
    x: Array,
    gate: Array,
    up: Array,
    activation: str = "silu",
    *,
    return_products: bool = False,
    out: Array | Sequence[Array] | None = None,
) -> Array:
    """`activation(g) * u`, where `g` is `x @ gate.T` and `u` is `x @ up.T`.

    With `return_products`, it gives `(y, g, u)`.
    """
    dtype = _check(x, gate, up, activation)
    (rows, depth), width = matrix_shape(x), gate.shape[0]
    form, inputs = ((*x.shape[:-1], width), dtype), {"x": x, "gate": gate, "up": up}
    if return_products := as_flag("return_products", return_products):
        results = outputs(out, x, form, form, form, **inputs)
    else:
        results = (output(out, x, *form, **inputs),)
    config = layers.for_gated((rows, width), depth, dtype)
    with contextlib.ExitStack() as stack:
        matrices = [stack.enter_context(writing_as(each, (rows, width))) for each in results]
        z, *kept = [tile.partition(each, config.piece) for each in matrices]
        factors = reshaped(x, (rows, depth)), gate, up
        kernel = config.applied_to(kernels.gated_gemm)
        kernel(z, tuple(kept), *factors, BY_NAME[activation], config.step)
    return results if return_products else results[0]


@planned
def gated_linear_backward(
    dy: Array,
    x: Array,
    gate: Array,
    up: Array,
    g: Array,
    u: Array,
    activation: str = "silu",
    *,
    down: Array | None = None,
    wrt: Sequence[str] | None = None,
) -> tuple[Array, ...]:
    """The gradients of `x`, `gate`, `up` and any `down`, or of those that `wrt` names.

    With `down`, `dy` is the gradient of `gated_linear(x, gate, up) @ down.T`.
    """
    dtype = _check(x, gate, up, activation)
    (rows, depth), width = matrix_shape(x), gate.shape[0]
    check("g", g, [dtype], (*x.shape[:-1], width))
    check("u", u, [dtype], g.shape)
    inputs, columns = {"x": x, "gate": gate, "up": up}, width
    if down is not None:
        check_linear(g, "down", down)
        inputs["down"], columns = down, down.shape[0]
    check("dy", dy, [dtype], (*x.shape[:-1], columns))
    found = {name: empty(dy, inputs[name].shape, dtype) for name in as_names("wrt", wrt, inputs)}

    dy, x = reshaped(dy, (rows, columns)), reshaped(x, (rows, depth))
    g, u = reshaped(g, (rows, width)), reshaped(u, (rows, width))
    dg, du, z = dense_like(g), dense_like(g), dense_like(g) if "down" in found else None
    if down is None:
        config = configs.Config(cast(tuple[int, int], pieces.elementwise(g.shape)), 0)
    else:
        config = layers.for_gate_backward(g.shape, columns, dtype)
    outs = [None if each is None else tile.partition(each, config.piece) for each in (dg, du, z)]
    functions = BY_NAME[activation], SLOPES[activation]
    config.applied_to(kernels.gate_backward)(*outs, dy, down, g, u, *functions, config.step)

    for name, left, right in (("down", dy, z), ("gate", dg, x), ("up", du, x)):
        if name in found:
            matmul(swapped(left), right, out=found[name])
    if "x" in found:
        config = layers.for_two_products(x.shape, width, dtype)
        dx = tile.partition(reshaped(found["x"], x.shape), config.piece)
        config.applied_to(kernels.summed_gemm)(dx, (dg, du), (gate, up), config.step)
    return tuple(found.values())
