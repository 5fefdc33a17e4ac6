"""Random numbers from Philox4x32-10: a pure function of a seed and an offset."""

from __future__ import annotations

import math

from ..errors import CompileError
from ..ir.dtypes import f32, u32, u64
from . import arithmetic, functions
from . import promotion as rules
from .context import kernel_only
from .tiles import Operand, Tile, describe

_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
_ROUNDS = 10


def _as_bits(operand: Operand, role: str) -> Tile:
    if not rules.dtype_of(operand).is_integer:
        raise CompileError(f"{role} must be an integer, not {describe(operand)}")
    return arithmetic.astype(operand % (1 << 64) if isinstance(operand, int) else operand, u64)


def _halves(bits: Tile) -> tuple[Tile, Tile]:
    return bits.astype(u32), (bits >> 32).astype(u32)


def _pair(seed: Operand, offsets: Operand) -> tuple[Tile, Tile, Tile]:
    """Words 0 and 1, or 2 and 3, of counter `offsets // 4`; and whether the offset is odd."""
    keys, offsets = _halves(_as_bits(seed, "a seed")), _as_bits(offsets, "an offset")
    zero = arithmetic.astype(0, u32)
    words = *_halves(offsets >> 2), zero, zero
    for _ in range(_ROUNDS):
        low0, high0 = _halves(words[0].astype(u64) * _MULTIPLIERS[0])
        low1, high1 = _halves(words[2].astype(u64) * _MULTIPLIERS[1])
        words = high1 ^ words[1] ^ keys[0], low1, high0 ^ words[3] ^ keys[1], low0
        keys = keys[0] + _KEY_STEPS[0], keys[1] + _KEY_STEPS[1]
    even, odd = (functions.where(offsets & 2, words[n + 2], words[n]) for n in (0, 1))
    return even, odd, offsets & 1 != 0


def _uniform(bits: Tile) -> Tile:
    return (bits >> 8).astype(f32) * 2.0**-24


@kernel_only
def randint(seed: Operand, offsets: Operand) -> Tile:
    """32 random bits, as u32, for each offset: word `offset % 4` of counter `offset // 4`."""
    even, odd, is_odd = _pair(seed, offsets)
    return functions.where(is_odd, odd, even)


@kernel_only
def rand(seed: Operand, offsets: Operand) -> Tile:
    """A uniform f32 in [0, 1) for each offset, from the top 24 bits of `randint`."""
    return _uniform(randint(seed, offsets))


@kernel_only
def randn(seed: Operand, offsets: Operand) -> Tile:
    """A standard normal f32 for each offset, by Box and Muller's method on a pair of words."""
    even, odd, is_odd = _pair(seed, offsets)
    radius = functions.sqrt(-2 * functions.log(1 - _uniform(even)))
    angle = 2 * math.pi * _uniform(odd)
    return radius * functions.where(is_odd, functions.sin(angle), functions.cos(angle))
