"""Checks attention's options, and puts them in the form that its kernels take."""

import math
import sys

import tiledsl as tile

from .. import flash
from .._device.scores import Options
from .._private import minimum
from .._tiling.pieces import Shape
from .arguments import INDICES, as_float, as_integer, check, check_broadcasts, refuse
from .arrays import Array, empty, is_array, with_new_axes

FARTHEST = 1 << 30
"""Of a query from a key."""
_PADDING_CHUNK = 2048


def as_options(
    like: Array,
    shape: Shape,
    reach: int,
    *,
    window: int | None = None,
    softcap: float | None = None,
    alibi_slopes: Array | None = None,
    sinks: Array | None = None,
    mask: Array | None = None,
    bias: Array | None = None,
    key_mask: Array | None = None,
    dropout: float = 0.0,
    seed: int | Array | None = None,
    **unknown: object,
) -> Options:
    """For scores of `shape`, which ends with heads, queries and keys.

    No key that a query could see lies `reach` from it, so a window of that size is left out.
    """
    for name in unknown:
        raise refuse(name, "is no option of attention")
    options = Options()
    if window is not None and (window := as_integer("window", window, 1, sys.maxsize)) < reach:
        options = Options(has_window=True, window=minimum(window, 2 * FARTHEST))
    for name, array in ("alibi_slopes", alibi_slopes), ("sinks", sinks):
        if array is not None:
            check(name, array, shape=shape[-3:-2])
    if mask is not None:
        check("mask", mask, [tile.bool])
    if bias is not None:
        check("bias", bias)
    return options._replace(
        softcap=_as_cap(softcap),
        slopes=alibi_slopes,
        sinks=sinks,
        mask=like_scores("mask", mask, shape),
        bias=like_scores("bias", bias, shape),
        dropout=_as_dropout(dropout, seed),
        padding=None if key_mask is None else _padding(like, key_mask, shape),
    )


def is_plain(options: Options) -> bool:
    return not options.has_window and all(each is None for each in options[2:])


def like_scores(name: str, array: Array | None, shape: Shape) -> Array | None:
    if array is None:
        return None
    check_broadcasts(name, array, shape)
    return with_new_axes(array, tuple(range(4 - array.ndim)))


def _as_cap(softcap: float | None) -> float | None:
    if softcap is not None and not 0 < (softcap := as_float("softcap", softcap)) < math.inf:
        raise refuse("softcap", f"is {softcap}, which is not positive and finite")
    return softcap


def _as_dropout(p: float, seed: Array) -> tuple[float, int] | None:
    if not 0 <= (p := as_float("dropout", p)) < 1:
        raise refuse("dropout", f"is {p}, which is not at least 0 and below 1")
    if p == 0:
        return None
    if is_array(seed):
        check("seed", seed, INDICES, ())
        return p, seed
    return p, as_integer("seed", seed, *tile.i64.limits)


def _padding(like: Array, key_mask: Array, shape: Shape) -> tuple[Array, Array]:
    check("key_mask", key_mask, [tile.bool, *INDICES], (*shape[:-3], shape[-1]))
    rows = with_new_axes(key_mask, tuple(range(2 - key_mask.ndim)))
    # Rows that start on 16 bytes can be loaded ahead, with the keys.
    biases = empty(like, (rows.shape[0], tile.cdiv(shape[-1] + 1, 4) * 4), tile.f32)
    spans = empty(like, (rows.shape[0], 2), tile.i32)
    partitions = tile.partition(biases, (1, None)), tile.partition(spans, (1, 2))
    flash.find_padding(*partitions, rows, _PADDING_CHUNK)
    return biases[:, None, None], spans
