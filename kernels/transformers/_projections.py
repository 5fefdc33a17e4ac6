"""A layer's first norm and its three projections, as one operator.

Autograd then has one node for them, and keeps no normalised copy of the input.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

import tiledsl as tile

from .._host.arguments import check
from .._host.arrays import Array, empty, swapped
from .._host.launch import matrix_shape, reshaped
from .._host.normalization import rms_norm, rms_norm_backward
from .._host.products import check_linear, matmul
from .._private import planned
from .._tiling import configs
from ..torch._operators import Function, define, like_needed, with_blanks
from . import _projection_kernels as kernels
from ._checks import why_not_fused
from ._norms import can_normalise, eps_and_offset, is_our_norm

_FEW_ROWS = 16
"""Each block of a product normalises its rows anew, which is cheap only in a decoding step."""
_INPUTS = "Tensor x, Tensor norm, Tensor q, Tensor k, Tensor v, float eps, float offset"


@planned
def _project(
    x: Array, norm: Array, q: Array, k: Array, v: Array, eps: float, offset: float
) -> tuple[Array, ...]:
    dtype, (rows, depth), weights = check("x", x), matrix_shape(x), (q, k, v)
    check("norm", norm, shape=(depth,))
    for name, weight in zip("qkv", weights):
        check_linear(x, name, weight)
    results = tuple(empty(x, (*x.shape[:-1], weight.shape[0]), dtype) for weight in weights)
    if rows > _FEW_ROWS or dtype is not tile.bf16:
        normed = rms_norm(x, norm, eps, offset=offset)
        for weight, result in zip(weights, results):
            matmul(normed, swapped(weight), out=result)
        return results
    config = configs.for_matmul((1, rows, q.shape[0] + k.shape[0] + v.shape[0]), depth, dtype)
    blocks = sum(tile.cdiv(weight.shape[0], config.piece[1]) for weight in weights)
    matrices = tuple(reshaped(result, matrix_shape(result)) for result in results)
    inputs = reshaped(x, (rows, depth)), norm, weights, eps, offset, (*config.piece, config.step)
    config.applied_to(kernels.normed_gemms)[blocks](matrices, *inputs)
    return results


@planned
def _gradients(
    cotangents: Sequence[Array],
    x: Array,
    norm: Array,
    weights: Sequence[Array],
    eps: float,
    offset: float,
    needed: Sequence[bool],
) -> tuple[Array, ...]:
    """Those that are needed, of `x`, `norm` and the weights."""
    dys, found = [reshaped(dy, matrix_shape(dy)) for dy in cotangents], []
    if any(needed[:2]):
        total = matmul(dys[0], weights[0])
        for dy, weight in zip(dys[1:], weights[1:]):
            total = matmul(dy, weight, residual=total)
        both = rms_norm_backward(reshaped(total, x.shape), x, norm, eps, offset=offset)
        found += [each for each, wanted in zip(both, needed) if wanted]
    if any(needed[2:]):
        normed = reshaped(rms_norm(x, norm, eps, offset=offset), matrix_shape(x))
        found += [matmul(swapped(dy), normed) for dy, wanted in zip(dys, needed[2:]) if wanted]
    return tuple(found)


def _run_backward(*given: Tensor) -> tuple[Tensor, ...]:
    (x, norm), (eps, offset, needed) = given[3:5], given[8:]
    found = _gradients(given[:3], x, norm, given[5:8], eps, offset, tuple(needed))
    return with_blanks(found, needed, x)


_backward = define(
    f"normed_projections_backward(Tensor dq, Tensor dk, Tensor dv, {_INPUTS}, bool[] needed)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _run_backward,
    lambda *given: like_needed(given[3:8], given[-1]),
)
_operator: Function = define(
    f"normed_projections({_INPUTS}) -> (Tensor queries, Tensor keys, Tensor values)",
    _project,
    lambda x, _, *rest: tuple(x.new_empty((*x.shape[:-1], w.shape[0])) for w in rest[:3]),
    lambda dqueries, dkeys, dvalues, x, norm, q, k, v, eps, offset, needed: _backward(
        dqueries, dkeys, dvalues, x, norm, q, k, v, eps, offset, needed[:5]
    ),
)


def can_fuse(norm: nn.Module, projections: Sequence[nn.Module], x: Tensor) -> bool:
    """Only if nothing on the way would be cast."""
    if not (is_our_norm(norm) and can_normalise(norm, x)) or any(map(why_not_fused, projections)):
        return False
    kind = x.device.type
    is_cast = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) != x.dtype
    return not is_cast and all(each.weight.dtype == x.dtype for each in (norm, *projections))


def project(norm: nn.Module, projections: Sequence[nn.Module], x: Tensor) -> list[Tensor]:
    weights = [each.weight for each in projections]
    return list(_operator(x, norm.weight, *weights, *eps_and_offset(norm)))
