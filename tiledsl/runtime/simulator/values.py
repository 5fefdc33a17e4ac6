"""PTX types, the arrays that hold a value for each thread, and sets of threads."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import ml_dtypes
import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]
DType = np.dtype[Any]

# A register's array is replaced, never changed in place, so registers and blocks can share arrays.
Registers = list[Array]

WARP = 32
WARPGROUP = 128


@dataclass(frozen=True, slots=True, eq=False)
class Type:
    """A PTX type. A packed type such as f16x2 is read as two array elements a thread."""

    name: str
    dtype: DType
    bits: int
    is_float: bool = False
    is_packed: bool = False

    @property
    def size(self) -> int:
        return self.bits // 8

    @property
    def is_signed(self) -> bool:
        return self.dtype.kind == "i"


def _all_types() -> dict[str, Type]:
    types = [Type("pred", np.dtype(bool), 1), Type("b128", np.dtype("V16"), 128)]
    for bits in (8, 16, 32, 64):
        for letter, kind in (("b", "u"), ("u", "u"), ("s", "i")):
            types.append(Type(f"{letter}{bits}", np.dtype(f"{kind}{bits // 8}"), bits))
    floats: dict[str, Any] = {"f16": "f2", "bf16": ml_dtypes.bfloat16, "f32": "f4", "f64": "f8"}
    floats |= {"tf32": "f4", "e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2}
    for name, scalar in floats.items():
        dtype = np.dtype(scalar)
        types.append(Type(name, dtype, 8 * dtype.itemsize, is_float=True))
    types += [
        Type(f"{half.name}x2", half.dtype, 2 * half.bits, half.is_float, is_packed=True)
        for half in types
        if half.name in ("f16", "bf16", "f32", "s16", "u16", "e4m3", "e5m2")
    ]
    return {type_.name: type_ for type_ in types}


TYPES = _all_types()
PRED, U32, S32, U64, S64, F32, F64 = (
    TYPES[name] for name in ("pred", "u32", "s32", "u64", "s64", "f32", "f64")
)
UNSIGNED = {bits: TYPES[f"b{bits}"] for bits in (8, 16, 32, 64, 128)} | {1: PRED}


def bits_of(values: Array) -> Array:
    return values.view(UNSIGNED[8 * values.itemsize].dtype)


def literal_bits(text: str, type_: Type) -> int:
    """The bits of a PTX literal that is used as `type_`."""
    prefix = text[:2].lower()
    if prefix in ("0f", "0d"):
        written = F32 if prefix == "0f" else F64
        if written.bits == type_.bits:
            return int(text[2:], 16)
        value = np.array(int(text[2:], 16), UNSIGNED[written.bits].dtype).view(written.dtype)
        return int(bits_of(value.astype(type_.dtype)))
    if type_.is_float and prefix != "0x":
        return int(bits_of(np.array(float(text)).astype(type_.dtype)))
    digits = text.rstrip("U")
    is_octal = digits.lstrip("-").isdigit() and digits.lstrip("-").startswith("0")
    integer = int(digits, 8 if is_octal else 0)
    return int(integer != 0) if type_ is PRED else integer % (1 << type_.bits)


class Lanes:
    """A set of a block's threads that is not empty."""

    def __init__(self, mask: Array) -> None:
        self.mask = mask
        self.threads: Array = mask.nonzero()[0]
        self.everyone = len(self.threads) == len(mask)
        self.first = int(self.threads[0])
        stop = int(self.threads[-1]) + 1
        # A slice indexes several times faster than an array.
        self.index: slice | Array = (
            slice(self.first, stop) if stop - self.first == len(self.threads) else self.threads
        )

    def where(self, condition: Array) -> Lanes | None:
        mask = self.mask & condition
        count = np.count_nonzero(mask)
        if count == len(self.threads):
            return self
        return Lanes(mask) if count else None

    def __or__(self, other: Lanes) -> Lanes:
        return Lanes(self.mask | other.mask)

    @cached_property
    def whole_warps(self) -> bool:
        return np.count_nonzero(self.mask[::WARP]) * WARP == len(self.threads) and bool(
            (self.mask.reshape(-1, WARP) == self.mask[::WARP, None]).all()
        )

    def spread(self, values: Array) -> Array:
        """Widens a last axis with one element a member to one element a thread of the block."""
        if self.everyone:
            return np.ascontiguousarray(values)
        widened = np.zeros((*values.shape[:-1], len(self.mask)), values.dtype)
        widened[..., self.index] = values
        return widened

    def split_by(self, keys: Array) -> list[tuple[int, Lanes]]:
        """The members grouped by their value in `keys`."""
        own = keys[self.index]
        if (own == own[0]).all():
            return [(int(own[0]), self)]
        return [(int(key), Lanes(self.mask & (keys == key))) for key in np.unique(own)]

    def __str__(self) -> str:
        runs = np.split(self.threads, np.flatnonzero(np.diff(self.threads) > 1) + 1)
        spans = [f"{run[0]}-{run[-1]}" if len(run) > 1 else f"{run[0]}" for run in runs]
        noun = "threads" if len(self.threads) > 1 else "thread"
        return f"{noun} {', '.join(spans[:8])}{', ...' if len(spans) > 8 else ''}"
