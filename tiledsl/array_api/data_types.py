"""Questions about dtypes. Their answers are constants, and the host may ask them too."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..errors import CompileError
from ..frontend import promotion as rules
from ..frontend.numpy_calls import anywhere
from ..frontend.tiles import Tile
from ..ir.core import Constant
from ..ir.dtypes import TF32_SPARE_BITS, DType, boolean, f64, float_format, tf32

_KINDS = {
    "bool": {"bool"},
    "signed integer": {"signed"},
    "unsigned integer": {"unsigned"},
    "integral": {"signed", "unsigned"},
    "real floating": {"float"},
    "complex floating": set[str](),
    "numeric": {"signed", "unsigned", "float"},
}


class FloatInfo(NamedTuple):
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    smallest_subnormal: float
    tiny: float
    nmant: int
    dtype: DType


class IntegerInfo(NamedTuple):
    bits: int
    max: int
    min: int
    dtype: DType


def _dtype(of: Any) -> DType:
    """That of a tile, a view or an array, or else a dtype by any of its spellings."""
    return rules.as_dtype(of if isinstance(of, type) else getattr(of, "dtype", of))


def mantissa_bits(dtype: DType) -> int:
    return int(float_format(dtype).nmant) - (TF32_SPARE_BITS if dtype is tf32 else 0)


@anywhere
def finfo(dtype: Any) -> FloatInfo:
    """The limits of a float dtype, or of a tile's."""
    if not (dtype := _dtype(dtype)).is_float:
        raise CompileError(f"{dtype} is not a float; integers have tile.iinfo")
    info, eps = float_format(dtype), 2.0 ** -mantissa_bits(dtype)
    tiny, largest = float(info.tiny), (2 - eps) * 2.0**127 if dtype is tf32 else float(info.max)
    return FloatInfo(
        dtype.bits, eps, largest, -largest, tiny, tiny * eps, tiny, mantissa_bits(dtype), dtype
    )


@anywhere
def iinfo(dtype: Any) -> IntegerInfo:
    """The limits of an integer dtype, or of a tile's."""
    if not (dtype := _dtype(dtype)).is_integer:
        raise CompileError(f"{dtype} is not an integer; floats have tile.finfo")
    return IntegerInfo(dtype.bits, dtype.limits[1], dtype.limits[0], dtype)


@anywhere
def result_type(*operands: Any) -> DType:
    """The dtype in which these tiles, numbers and dtypes meet."""
    if not operands:
        raise CompileError("result_type needs a tile, a number or a dtype")
    return rules.promote(
        [o if isinstance(o, Tile | int | float) else Tile(Constant(0, _dtype(o))) for o in operands]
    )


@anywhere
def can_cast(source: Any, target: DType) -> bool:
    """Whether `target` holds every value of a dtype. As in NumPy, f64 is taken to hold any."""
    source, target = _dtype(source), rules.as_dtype(target)
    if source is boolean or target is f64:
        return True
    if not source.is_float:
        reach = 2 << mantissa_bits(target) if target.is_float else 0
        low, high = (-reach, reach) if reach else target.limits
        return bool(low <= source.limits[0] and source.limits[1] <= high)
    if not target.is_float:
        return False
    old, new = finfo(source), finfo(target)
    return new.eps <= old.eps and new.max >= old.max


@anywhere
def isdtype(dtype: DType, kind: Any) -> bool:
    """Whether `dtype` is `kind`: a dtype, a name such as "real floating", or a tuple of those."""
    dtype = rules.as_dtype(dtype)
    if isinstance(kind, tuple):
        return True in [isdtype(dtype, each) for each in kind]
    if not isinstance(kind, str):
        return dtype is rules.as_dtype(kind)
    if kind not in _KINDS:
        raise CompileError(f"{kind!r} is not a kind of dtype; those are {', '.join(_KINDS)}")
    return dtype.kind in _KINDS[kind]
