"""The language's rules for numbers, in NumPy, and tests of whether float arithmetic is exact."""

import ml_dtypes
import numpy as np

INTEGERS = ["i8", "i16", "i32", "i64", "u8", "u16", "u32", "u64"]
FLOATS = ["f16", "bf16", "f32", "f64"]
FP8 = ["f8e4m3", "f8e5m2"]
STORAGE = [*FP8, "tf32"]
DTYPES = {
    "f8e4m3": np.dtype(ml_dtypes.float8_e4m3fn),
    "f8e5m2": np.dtype(ml_dtypes.float8_e5m2),
    # NumPy has no tf32, so the other byte order tells it from f32.
    "tf32": np.dtype(np.float32).newbyteorder(),
    "bool": np.dtype(bool),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    **{
        name: np.dtype(f"{name[0]}{int(name[1:]) // 8}")
        for name in [*INTEGERS, "f16", "f32", "f64"]
    },
}
NAMES = {dtype: name for name, dtype in DTYPES.items()}
BOOL, BF16, F32, F64, I32, I64 = (DTYPES[n] for n in ("bool", "bf16", "f32", "f64", "i32", "i64"))
TF32 = DTYPES["tf32"]
_NARROW_FORMATS = {"bf16": (8, -126), "tf32": (11, -126), "f8e4m3": (4, -6), "f8e5m2": (3, -14)}
"""The bits of precision, and the exponent of the least normal number."""


class Undefined(Exception):
    """The language refuses this, or leaves its result open."""


def is_float(dtype):
    return NAMES[dtype] in FLOATS + STORAGE


def is_fp8(dtype):
    return NAMES[dtype] in FP8


def level(dtype):
    return 2 if is_float(dtype) else int(dtype != BOOL)


def join(a, b):
    if a == b or level(a) != level(b):
        return max(a, b, key=level)
    if is_float(a):
        return F32 if a.itemsize == b.itemsize else max(a, b, key=lambda dtype: dtype.itemsize)
    if np.promote_types(a, b) == F64:
        raise Undefined("no integer type holds both")
    return np.promote_types(a, b)


def accumulator(dtype):
    return dtype if dtype.itemsize >= 4 and dtype != TF32 else F32 if is_float(dtype) else I32


def cast(values, dtype):
    values = np.asarray(values)
    if values.dtype == dtype:
        return values
    if NAMES[values.dtype] in _NARROW_FORMATS:
        values = values.astype(F32)
    if NAMES[dtype] in _NARROW_FORMATS:
        (bits, least), wide = _NARROW_FORMATS[NAMES[dtype]], values.astype(np.longdouble)
        if is_fp8(dtype):
            largest = float(ml_dtypes.finfo(dtype).max)
            wide = np.clip(wide, -largest, largest)
        exponent = np.maximum(np.frexp(wide)[1], least + 1) - bits
        rounded = np.ldexp(np.rint(np.ldexp(wide, -exponent)), exponent)
        return np.asarray(rounded, F32).astype(dtype)
    if values.dtype.kind == "f" and dtype.kind in "iu":
        low, high, wide = np.iinfo(dtype).min, np.iinfo(dtype).max, values.astype(F64)
        result = np.where((wide > low) & (wide < high), wide, 0).astype(dtype)
        result[wide <= low], result[wide >= high] = low, high
        return result
    return values.astype(dtype)


def rounded_at_random(values, dtype, bits):
    """`bits / 2**32` of a step is added to each size, which is then cut to whole steps."""
    size, step = np.abs(cast(values, F64)), 1.0
    if is_float(dtype):
        info = None if NAMES[dtype] in _NARROW_FORMATS else np.finfo(dtype)
        digits, least = (info.nmant + 1, info.minexp) if info else _NARROW_FORMATS[NAMES[dtype]]
        step = np.ldexp(1.0, np.maximum(np.frexp(size)[1], least + 1) - digits)
    fraction, steps = np.modf(size / step)
    steps = steps + (fraction * 2.0**32 >= 2.0**32 - bits)
    return cast(np.copysign(steps * step, cast(values, F64)), dtype)


def precision(dtype):
    return ml_dtypes.finfo(dtype).nmant + 1


def finite_size(values):
    """Magnitudes in f64, with 0 for infinities and NaN, whose effect no rounding changes."""
    return np.nan_to_num(np.abs(cast(values, F64)), nan=0, posinf=0)


def quantum(values):
    """The value of each float's lowest set bit; infinite for 0, which is a multiple of anything."""
    fraction, exponent = np.frexp(finite_size(values))
    bits = np.ldexp(fraction, 53).astype(I64)
    return np.where(bits == 0, np.inf, np.ldexp((bits & -bits).astype(F64), exponent - 53))


def always_fits(size, unit, dtype, spare_bits=0):
    """Whether `dtype` holds every multiple of `unit` up to `size`."""
    info = ml_dtypes.finfo(dtype)
    in_range = (size <= float(info.max)) & (unit >= float(info.tiny))
    return in_range & (size <= unit * 2.0 ** (precision(dtype) - spare_bits))


def ulps(count, size, dtype):
    """At least `count` units in the last place of a value of `size`. Unbounded near overflow."""
    info = ml_dtypes.finfo(dtype)
    bound = count * np.maximum(size * float(info.eps), float(info.smallest_subnormal))
    return np.where(size + bound < float(info.max), bound, np.inf)
