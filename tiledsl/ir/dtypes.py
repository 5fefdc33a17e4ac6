"""Element types.

ml_dtypes is imported only once bf16 or fp8 needs it, since its release 0.7 takes most of a second.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from ..errors import CompileError

Kind = Literal["bool", "signed", "unsigned", "float"]


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """The type of a tile's elements, such as `tile.f32`. There is one instance of each."""

    name: str
    kind: Kind
    itemsize: int
    """Bytes in memory. A bool takes one."""
    _long_name: str
    """NumPy's, which is also PyTorch's."""

    def __repr__(self) -> str:
        return self.name

    def __eq__(self, other: object) -> bool:
        """As in NumPy, a dtype also equals the other ways to spell it, such as `np.float32`."""
        if type(other) is DType or self is tf32:
            return self is other or (isinstance(other, str) and other == self.name)
        if isinstance(other, np.dtype | type):
            return bool(self.numpy == other)
        if isinstance(other, str):  # Not NumPy's codes: its "i8" is eight bytes.
            return other in (self.name, self._long_name)
        return type(other).__module__ == "torch" and str(other) == f"torch.{self._long_name}"

    __hash__ = object.__hash__

    def __reduce__(self) -> tuple[Any, ...]:
        return _named, (self.name,)

    @functools.cached_property
    def numpy(self) -> np.dtype[Any]:
        if self is f4e2m1:
            return _FP4_PAIR
        if self not in _EXTENSIONS:
            return np.dtype(self._long_name)
        import ml_dtypes

        extension: np.dtype[Any] = np.dtype(getattr(ml_dtypes, self._long_name))
        return extension

    @property
    def bits(self) -> int:
        return 1 if self.kind == "bool" else 8 * self.itemsize

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_integer(self) -> bool:
        return self.kind in ("signed", "unsigned")

    @property
    def is_fp8(self) -> bool:
        """Any float of one byte, f8e8m0 and f4e2m1's pairs included."""
        return self.is_float and self.bits == 8

    @property
    def is_storage(self) -> bool:
        """tf32 and fp8 are stored, moved and multiplied as matrices, and have no arithmetic."""
        return self.is_fp8 or self is tf32

    @property
    def _unsigned(self) -> DType:
        """The unsigned integer of the same size in memory."""
        return DTYPES[f"u{8 * self.itemsize}"]

    @property
    def limits(self) -> tuple[int, int]:
        """The least and the greatest value of an integer or bool type."""
        if self.kind == "signed":
            return -(1 << self.bits - 1), (1 << self.bits - 1) - 1
        return 0, (1 << self.bits) - 1


boolean = DType("bool", "bool", 1, "bool")
i8 = DType("i8", "signed", 1, "int8")
i16 = DType("i16", "signed", 2, "int16")
i32 = DType("i32", "signed", 4, "int32")
i64 = DType("i64", "signed", 8, "int64")
u8 = DType("u8", "unsigned", 1, "uint8")
u16 = DType("u16", "unsigned", 2, "uint16")
u32 = DType("u32", "unsigned", 4, "uint32")
u64 = DType("u64", "unsigned", 8, "uint64")
f16 = DType("f16", "float", 2, "float16")
bf16 = DType("bf16", "float", 2, "bfloat16")
f32 = DType("f32", "float", 4, "float32")
f64 = DType("f64", "float", 8, "float64")
tf32 = DType("tf32", "float", 4, "float32")
f8e4m3 = DType("f8e4m3", "float", 1, "float8_e4m3fn")
f8e5m2 = DType("f8e5m2", "float", 1, "float8_e5m2")
f8e8m0 = DType("f8e8m0", "float", 1, "float8_e8m0fnu")
f4e2m1 = DType("f4e2m1", "float", 1, "float4_e2m1fn_x2")
"""As in PyTorch, an element is a byte with two numbers, the first in its low bits."""
_FP4_PAIR = np.dtype([("float4_e2m1fn_x2", np.uint8)])
SCALE_NAN, LEAST_SCALE_BITS = 0xFF, 1 << 22
"""The code of f8e8m0's NaN, and the bits of its least value as an f32."""
TF32_SPARE_BITS = 13
"""A tf32 is an f32 whose lowest bits are clear."""

_INTEGERS = i8, i16, i32, i64, u8, u16, u32, u64
_FLOATS = f16, bf16, f32, f64, tf32, f8e4m3, f8e5m2, f8e8m0, f4e2m1
DTYPES = {dtype.name: dtype for dtype in (boolean, *_INTEGERS, *_FLOATS)}
_EXTENSIONS = bf16, f8e4m3, f8e5m2, f8e8m0, f4e2m1
BY_LONG_NAME = {d._long_name: d for d in (boolean, *_INTEGERS, f16, f32, f64, *_EXTENSIONS)}
"""Those that arrays can have. A search of them meets those of ml_dtypes last."""


@functools.cache
def from_numpy(dtype: np.dtype[Any]) -> DType:
    """Raises `KeyError` if there is none, as for the other byte order."""
    if (ours := f4e2m1 if dtype.names else BY_LONG_NAME[dtype.name]).numpy != dtype:
        raise KeyError(dtype)
    return ours


def float_format(dtype: DType) -> np.finfo[Any]:
    """For tf32, it is that of f32."""
    if dtype not in _EXTENSIONS:
        return np.finfo(dtype.numpy)
    import ml_dtypes

    return ml_dtypes.finfo(ml_dtypes.float4_e2m1fn if dtype is f4e2m1 else dtype.numpy)


def spelled(thing: object) -> DType | None:
    """The dtype that this is, or that NumPy, PyTorch or Python means by it. Text is none."""
    if isinstance(thing, DType | str):
        return thing if isinstance(thing, DType) else None
    return next((ours for ours in BY_LONG_NAME.values() if ours.__eq__(thing)), None)


def _named(name: str) -> DType:
    return DTYPES[name]


def convert(values: Any, dtype: DType) -> Any:
    """The meaning of a cast: it rounds once, and saturates to integers and to fp8."""
    values = np.asarray(values)
    source = from_numpy(values.dtype)
    if source is dtype:
        return values
    if dtype is f4e2m1 and not values.any():
        return np.zeros(values.shape, dtype.numpy)
    expect_castable(source, dtype)
    with np.errstate(all="ignore"):
        if dtype is f8e8m0:
            return _nearest_scale(values.astype(np.float32))
        if source is f8e8m0:
            return convert(values.astype(np.float32), dtype)
        if source.is_float and dtype.is_integer:
            low, high = dtype.limits
            wide = np.nan_to_num(values.astype(np.float64), nan=0.0)
            inside = np.where((wide > low) & (wide < high), wide, 0).astype(dtype.numpy)
            least, greatest = dtype.numpy.type(low), dtype.numpy.type(high)
            return np.where(wide <= low, least, np.where(wide >= high, greatest, inside))
        is_narrow = dtype is bf16 or dtype.is_storage
        if is_narrow and source.bits >= 32 and source is not f32:
            values = _round_to_odd(values)
        elif is_narrow or (source.is_float and source.bits < 32):
            values = values.astype(np.float32)
        if dtype is tf32:
            bits, last = values.view(np.uint32), 1 << TF32_SPARE_BITS
            rounded = (bits + (last // 2 - 1) + (bits // last & 1)) // last * last
            return np.where(np.isnan(values), np.nan, np.asarray(rounded).view(np.float32))
        if dtype.is_fp8:
            values = np.clip(values, -largest(dtype), largest(dtype))
        return np.asarray(values).astype(dtype.numpy)


def expect_castable(source: DType, result: DType) -> None:
    if source is not result and f4e2m1 in (source, result):
        raise CompileError(
            f"cannot convert {source} to {result}, since an f4e2m1 holds two numbers; multiply it"
            " with tile.mma_scaled, or reach its bits as u8"
        )


def _nearest_scale(values: Any) -> Any:
    bits = values.view(np.int32).astype(np.int64)
    codes = np.minimum(bits + (1 << 22) >> 23, SCALE_NAN - 1) * (bits >= LEAST_SCALE_BITS * 3 // 2)
    return np.where(np.isnan(values), SCALE_NAN, codes).astype(np.uint8).view(f8e8m0.numpy)


def fp4_values(pairs: Any) -> Any:
    """As f32, with twice as many along the last axis."""
    sizes = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
    codes = np.asarray(pairs).view(np.uint8)
    numbers = np.concatenate([sizes, -sizes])[np.stack([codes & 15, codes >> 4], axis=-1)]
    return numbers.reshape(*codes.shape[:-1], -1)


def largest(dtype: DType) -> float:
    """The greatest finite value of a float type."""
    return float(float_format(dtype).max)


def _round_to_odd(values: Any) -> Any:
    """An f32 that rounds to the same narrower float as `values`, which a nearest f32 may not."""
    nearest = values.astype(np.float32)
    exact = values.astype(object if values.dtype.kind in "iu" else np.float64)
    rounded = nearest.astype(np.float64).astype(exact.dtype)
    too_far = np.asarray(abs(rounded) > abs(exact), dtype=bool)
    inexact = np.asarray(rounded != exact, dtype=bool) & ~np.isnan(nearest)
    bits = (nearest.view(np.uint32) - too_far) | inexact
    return np.asarray(bits, dtype=np.uint32).view(np.float32)
