"""Element types."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

import ml_dtypes
import numpy as np

Kind = Literal["bool", "signed", "unsigned", "float"]


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """The type of a tile's elements, such as `tile.f32`. There is one instance of each."""

    name: str
    kind: Kind
    numpy: np.dtype[Any]

    def __repr__(self) -> str:
        return self.name

    def __eq__(self, other: object) -> bool:
        """As in NumPy, a dtype also equals the other ways to spell it, such as `np.float32`."""
        if type(other) is DType or self is tf32:
            return self is other or (isinstance(other, str) and other == self.name)
        if isinstance(other, np.dtype | type):
            return bool(self.numpy == other)
        if isinstance(other, str):  # Not NumPy's codes: its "i8" is eight bytes.
            return other in (self.name, self.numpy.name)
        return type(other).__module__ == "torch" and str(other) == f"torch.{self.numpy.name}"

    __hash__ = object.__hash__

    def __reduce__(self) -> tuple[Any, ...]:
        return _named, (self.name,)

    @property
    def itemsize(self) -> int:
        """Bytes in memory. A bool takes one."""
        return self.numpy.itemsize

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


boolean = DType("bool", "bool", np.dtype(np.bool_))
i8 = DType("i8", "signed", np.dtype(np.int8))
i16 = DType("i16", "signed", np.dtype(np.int16))
i32 = DType("i32", "signed", np.dtype(np.int32))
i64 = DType("i64", "signed", np.dtype(np.int64))
u8 = DType("u8", "unsigned", np.dtype(np.uint8))
u16 = DType("u16", "unsigned", np.dtype(np.uint16))
u32 = DType("u32", "unsigned", np.dtype(np.uint32))
u64 = DType("u64", "unsigned", np.dtype(np.uint64))
f16 = DType("f16", "float", np.dtype(np.float16))
bf16 = DType("bf16", "float", np.dtype(ml_dtypes.bfloat16))
f32 = DType("f32", "float", np.dtype(np.float32))
f64 = DType("f64", "float", np.dtype(np.float64))
tf32 = DType("tf32", "float", np.dtype(np.float32))
f8e4m3 = DType("f8e4m3", "float", np.dtype(ml_dtypes.float8_e4m3fn))
f8e5m2 = DType("f8e5m2", "float", np.dtype(ml_dtypes.float8_e5m2))
TF32_SPARE_BITS = 13
"""A tf32 is an f32 whose lowest bits are clear."""

_INTEGERS = i8, i16, i32, i64, u8, u16, u32, u64
_FLOATS = f16, bf16, f32, f64, tf32, f8e4m3, f8e5m2
DTYPES = {dtype.name: dtype for dtype in (boolean, *_INTEGERS, *_FLOATS)}
FROM_NUMPY = {dtype.numpy: dtype for dtype in DTYPES.values() if dtype is not tf32}


def spelled(thing: object) -> DType | None:
    """The dtype that this is, or that NumPy, PyTorch or Python means by it. Text is none."""
    if isinstance(thing, DType | str):
        return thing if isinstance(thing, DType) else None
    return next((ours for ours in FROM_NUMPY.values() if ours.__eq__(thing)), None)


def _named(name: str) -> DType:
    return DTYPES[name]


def convert(values: Any, dtype: DType) -> Any:
    """The meaning of a cast: it rounds once, and saturates to integers and to fp8."""
    values = np.asarray(values)
    source = FROM_NUMPY[values.dtype]
    if source is dtype:
        return values
    with np.errstate(all="ignore"):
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


def largest(dtype: DType) -> float:
    """The greatest finite value of a float type."""
    return float(ml_dtypes.finfo(dtype.numpy).max)


def _round_to_odd(values: Any) -> Any:
    """An f32 that rounds to the same narrower float as `values`, which a nearest f32 may not."""
    nearest = values.astype(np.float32)
    exact = values.astype(object if values.dtype.kind in "iu" else np.float64)
    rounded = nearest.astype(np.float64).astype(exact.dtype)
    too_far = np.asarray(abs(rounded) > abs(exact), dtype=bool)
    inexact = np.asarray(rounded != exact, dtype=bool) & ~np.isnan(nearest)
    bits = (nearest.view(np.uint32) - too_far) | inexact
    return np.asarray(bits, dtype=np.uint32).view(np.float32)
