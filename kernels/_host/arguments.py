"""Checks the arguments of host functions. Every error names the argument at fault."""

import numbers
from collections.abc import Collection, Sequence
from typing import Any, cast

import numpy as np

import tiledsl as tile

from .._private import Symbolic, index
from .._tiling.pieces import Shape
from .arrays import Array, address, dtype_of, empty, is_array

FLOATS: tuple[tile.DType, ...] = tile.f32, tile.f16, tile.bf16
INDICES: tuple[tile.DType, ...] = tile.i32, tile.i64


def refuse(name: str, problem: str) -> tile.LaunchError:
    return tile.LaunchError(f"argument `{name}` {problem}")


def check(
    name: str, array: Array, dtypes: Sequence[tile.DType] = FLOATS, shape: Shape | None = None
) -> tile.DType:
    """The dtype of `array`, which must be one of `dtypes`."""
    if not is_array(array):
        kinds = "a NumPy or CuPy array, a strided PyTorch tensor or a tile.Array"
        raise refuse(name, f"must be {kinds}, not {type(array).__name__}")
    dtype = dtype_of(array)
    if dtype is None or dtype not in dtypes:
        wanted = " or ".join(map(str, dict.fromkeys(dtypes)))
        raise refuse(name, f"has dtype {dtype or array.dtype}, not {wanted}")
    if shape is not None and array.shape != shape:
        raise refuse(name, f"has shape {tuple(array.shape)}, not {tuple(shape)}")
    return dtype


def check_rank(name: str, array: Array, least: int) -> None:
    if array.ndim < least:
        raise refuse(name, f"has shape {tuple(array.shape)}, but needs a rank of {least} or more")


def check_axes(name: str, array: Array, *axes: str) -> None:
    if array.ndim != len(axes):
        raise refuse(name, f"has shape {tuple(array.shape)}, not ({', '.join(axes)})")


def check_offsets(name: str, offsets: Array, rows: int, shape: Shape | None = None) -> None:
    """Values are checked only in a NumPy array, since reading others would wait for the GPU."""
    check(name, offsets, INDICES, shape)
    check_axes(name, offsets, "segments + 1")
    if not offsets.shape[0]:
        raise refuse(name, "is empty, but must begin with the first segment's start")
    if isinstance(offsets, np.ndarray) and (np.diff(offsets, prepend=0, append=rows) < 0).any():
        raise refuse(name, f"must be in rising order, and from 0 to {rows}")


def common_shape(**shapes: Shape) -> Shape:
    """`np.broadcast_shapes` would tie a plan to the very sizes that it was made at."""
    common: Shape = ()
    for name, shape in shapes.items():
        longer, shorter = sorted((common, tuple(shape)), key=len, reverse=True)
        sizes = list(zip(longer, (1,) * (len(longer) - len(shorter)) + shorter))
        if any(a != b and 1 not in (a, b) for a, b in sizes):
            problem = f"has axes {tuple(shape)}, which do not broadcast with {tuple(common)}"
            raise refuse(name, problem)
        common = tuple([b if a == 1 else a for a, b in sizes])
    return common


def check_broadcasts(name: str, array: Array, shape: Shape) -> None:
    sizes = zip(reversed(array.shape), reversed(shape))
    if array.ndim > len(shape) or any(own not in (1, size) for own, size in sizes):
        raise refuse(
            name, f"has shape {tuple(array.shape)}, which does not broadcast to {tuple(shape)}"
        )


def as_flag(name: str, value: Any) -> bool:
    """Anything else is meant for another parameter, such as a scale given as `causal`."""
    if not isinstance(value, (int, np.bool_, np.integer, Symbolic)) or value not in (0, 1):
        raise refuse(name, f"must be True or False, not {type(value).__name__}")
    return bool(value)


def as_float(name: str, value: Any) -> float:
    if isinstance(value, Symbolic):
        return cast(float, value)
    if not isinstance(value, numbers.Real):
        raise refuse(name, f"must be a number, not {type(value).__name__}")
    return float(value)


def as_integer(name: str, value: Any, least: int, most: int) -> int:
    try:
        integer: int = index(value)
    except TypeError:
        raise refuse(name, f"must be an integer, not {type(value).__name__}") from None
    if not least <= integer <= most:
        raise refuse(name, f"is {integer}, which is not from {least} to {most}")
    return integer


def as_choice(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise refuse(name, f"is {value!r}, not one of {', '.join(map(repr, choices))}")
    return value


def as_names(name: str, values: Any, choices: Collection[str]) -> list[str]:
    """Some of `choices`, or all for None."""
    if values is None:
        return list(choices)
    given = values if isinstance(values, tuple | list) else [values]
    names = [as_choice(name, each, choices) for each in given]
    if len(set(names)) < len(names):
        raise refuse(name, f"is {values!r}, which repeats a name")
    return names


def as_axis(axis: Any, rank: int) -> int:
    """As in PyTorch, an array of no axes is taken to have one."""
    rank = max(rank, 1)
    return int(as_integer("axis", axis, -rank, rank - 1)) % rank


def output(
    out: Array | None,
    like: Array,
    shape: Shape,
    *dtypes: tile.DType,
    name: str = "out",
    **apart: Array,
) -> Array:
    """`out`, which may have any of `dtypes`; or a new array of the first, of `like`'s kind.

    It must not be one of the arrays in `apart`. A launch refuses any overlap, but only among its
    own arguments, and after earlier launches have written.
    """
    if out is None:
        return empty(like, shape, dtypes[0])
    check(name, out, dtypes, shape)
    for other, array in apart.items():
        if address(out) == address(array) and 0 not in (*out.shape, *array.shape):
            raise refuse(name, f"shares memory with `{other}`")
    return out


def outputs(
    out: Sequence[Array] | None, like: Array, *forms: tuple[Shape, tile.DType], **apart: Array
) -> tuple[Array, ...]:
    """`output` for a function with several results, each of a shape and a dtype."""
    if out is None:
        return tuple(empty(like, *form) for form in forms)
    if not isinstance(out, tuple | list) or len(out) != len(forms):
        raise refuse("out", f"must be a tuple of {len(forms)} arrays")
    checked: dict[str, Array] = {}
    for i, (array, (shape, dtype)) in enumerate(zip(out, forms)):
        name = f"out[{i}]"
        checked[name] = output(array, like, shape, dtype, name=name, **apart, **checked)
    return tuple(checked.values())
