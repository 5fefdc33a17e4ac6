"""Host functions for the kernels of `optimizers`."""

import math
from collections.abc import Sequence

import tiledsl as tile

from .. import optimizers as kernels
from .._tiling import pieces
from .arguments import as_flag, as_float, check, refuse
from .arrays import Array, is_array, is_dense

_MOST_BLOCKS = 4 * pieces.ENOUGH_BLOCKS
"""For each parameter: enough for one alone to keep memory busy."""


# It has no plan of its own, since that would be made again for each new set of addresses.
def adamw(
    params: Sequence[Array],
    grads: Sequence[Array],
    means: Sequence[Array],
    squares: Sequence[Array],
    steps: Sequence[Array],
    lr: float | Array = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 1e-2,
    *,
    peaks: Sequence[Array] | None = None,
    maximize: bool = False,
) -> None:
    """One step of AdamW, in place. Each of `steps` is an f32 with no axes, and goes up by 1.

    `peaks`, the greatest `squares` so far, make it AMSGrad.
    """
    lists = {"params": params, "grads": grads, "means": means, "squares": squares}
    lists |= {} if peaks is None else {"peaks": peaks}
    for name, arrays in (*lists.items(), ("steps", steps)):
        if not isinstance(arrays, list | tuple) or len(arrays) != len(params):
            raise refuse(name, "must be a list, with an array for each parameter")
    settings = _settings(lr, betas, eps, weight_decay, maximize)
    # The arrays of a launch's list have one dtype.
    launches: dict[tuple[tile.DType, ...], list[list[Array]]] = {}
    for i, (param, step) in enumerate(zip(params, steps)):
        check(f"params[{i}]", param)
        check(f"steps[{i}]", step, [tile.f32], ())
        own = {f"{name}[{i}]": arrays[i] for name, arrays in lists.items()}
        dtypes = tuple([check(name, array, shape=param.shape) for name, array in own.items()])
        launches.setdefault(dtypes, []).append([step, *map(_as_vector, own, own.values())])
    for rows in launches.values():
        counts, *vectors = map(list, zip(*rows))
        size = 2 * pieces.ELEMENTWISE
        blocks = min(tile.cdiv(max(each.shape[0] for each in vectors[0]), size), _MOST_BLOCKS)
        kernels.adamw[len(rows), blocks](*[*vectors, None][:5], counts, settings, size)
        kernels.count_steps[len(rows)](counts)


def _as_vector(name: str, array: Array) -> Array:
    if array.ndim == 1:
        return array
    if not is_dense(array):
        raise refuse(name, "must be a vector, or dense in row-major order")
    return array.reshape(-1)


def _settings(
    lr: float | Array, betas: tuple[float, float], eps: float, weight_decay: float, maximize: bool
) -> kernels.Adam:
    def within(name: str, value: float, limit: float = math.inf) -> float:
        if not 0 <= (number := as_float(name, value)) < limit:
            raise refuse(name, f"is {number:g}, which is not at least 0 and under {limit:g}")
        return number

    if is_array(lr):
        check("lr", lr, shape=())
    else:
        lr = within("lr", lr)
    if not isinstance(betas, list | tuple) or len(betas) != 2:
        raise refuse("betas", "must be two numbers")
    beta1, beta2 = (within("betas", each, 1) for each in betas)
    others = within("eps", eps), within("weight_decay", weight_decay), as_flag("maximize", maximize)
    return kernels.Adam(lr, beta1, beta2, *others)
