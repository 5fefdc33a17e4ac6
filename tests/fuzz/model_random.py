"""The model of random numbers: Philox4x32-10, in Python integers."""

import math

import numpy as np
from fuzz.model_numbers import F32, F64, finite_size, ulps
from fuzz.model_tiles import positionwise, provides

WORD = (1 << 32) - 1


def philox(counter, key):
    a, b, c, d = (counter >> shift & WORD for shift in (0, 32, 64, 96))
    for step in range(10):
        low, high = key + step * 0x9E3779B9, (key >> 32) + step * 0xBB67AE85
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = (
            n & WORD for n in (second >> 32 ^ b ^ low, second, first >> 32 ^ d ^ high, first)
        )
    return a, b, c, d


def _words(seed, offsets):
    def word(offset):
        return philox(int(offset) % (1 << 64) // 4, seed % (1 << 64))[int(offset) % 4]

    return np.vectorize(word, otypes=[np.uint32])(offsets)


def _uniform(seed, offsets):
    return ((_words(seed, offsets) >> 8) / (1 << 24)).astype(F32)


@provides("randint")
def randint(seed, offsets):
    return positionwise(lambda places: _words(seed, places), [offsets])


@provides("rand")
def rand(seed, offsets):
    return positionwise(lambda places: _uniform(seed, places), [offsets])


@provides("randn")
def randn(seed, offsets):
    def normal(places):
        radius = np.sqrt(-2 * np.log(1 - _uniform(seed, places - places % 2).astype(F64)))
        angle = (_uniform(seed, places | 1) * np.float32(2 * math.pi)).astype(F64)
        return (radius * np.where(places % 2, np.sin(angle), np.cos(angle))).astype(F32)

    return positionwise(normal, [offsets], lambda result, _: ulps(5, finite_size(result), F32))
