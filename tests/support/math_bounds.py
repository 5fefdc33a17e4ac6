"""The error of each math function in f32, in units of the last place. docs/accuracy.md has them.

Run this file to measure them on the current device: python tests/support/math_bounds.py [samples]
"""

import math
import sys
from typing import NamedTuple

import numpy as np

import tiledsl as tile


class Row(NamedTuple):
    reference: object
    ranges: list
    bound: float
    precise_bound: float | None = None


WIDE, POSITIVE = (-1e30, 1e30), (1e-37, 1e37)
ROWS = {
    "sqrt": Row(np.sqrt, [POSITIVE], 0.5),
    "rsqrt": Row(lambda x: 1 / np.sqrt(x), [POSITIVE], 2, 0.5),
    "exp": Row(np.exp, [(-87, 88)], 2.5, 2.5),
    "exp2": Row(np.exp2, [(-126, 127)], 2.5, 2.5),
    "sigmoid": Row(lambda x: 1 / (1 + np.exp(-x)), [(-80, 80)], 5, 5),
    "expm1": Row(np.expm1, [(-87, 88)], 1.5),
    "log": Row(np.log, [POSITIVE], 1.5),
    "log2": Row(np.log2, [POSITIVE], 1.5),
    "log1p": Row(np.log1p, [(-0.999, 1e30)], 1.5),
    "pow": Row(np.power, [(1e-3, 1e3), (-10, 10)], 4.5),
    "sin": Row(np.sin, [WIDE], 2.5),
    "cos": Row(np.cos, [WIDE], 2.5),
    "tan": Row(np.tan, [WIDE], 4.5),
    "atan2": Row(np.arctan2, [(-1e6, 1e6), (-1e6, 1e6)], 3.5),
    "sinh": Row(np.sinh, [(-88, 88)], 3.5),
    "cosh": Row(np.cosh, [(-88, 88)], 2.5),
    "tanh": Row(np.tanh, [(-20, 20)], 2.5),
    "erf": Row(np.vectorize(math.erf), [(-6, 6)], 2.5),
}
# Rounding x * log2(e) costs the fast form of these this much more for each unit of |x|.
GROWTH = {"exp": 1.25, "sigmoid": 1.25}


@tile.entry
def evaluate(out: tile.Out, inputs: tile.Tensor, function: tile.Const[object], n: tile.Const[int]):
    out.store(function(*[inputs[i].load_like(out) for i in range(n)]))


def samples(low, high, count, random):
    """Half spread evenly, and half evenly in magnitude."""
    sizes = np.exp(random.uniform(math.log(max(low, 1e-6)), math.log(high), count // 2))
    signed = np.clip(sizes * random.choice([1, -1 if low < 0 else 1], count // 2), low, high)
    return np.r_[random.uniform(low, high, count // 2), signed].astype(np.float32)


def worst_error(name, precise, count):
    """The largest error, less what `GROWTH` allows."""
    row, random = ROWS[name], np.random.default_rng(0)
    inputs = np.stack([samples(*each, count, random) for each in row.ranges])
    out = tile.partition(np.empty(count, np.float32), (1024,))
    result = evaluate.options(precise=precise)(out, inputs, getattr(tile, name), len(inputs))
    exact = row.reference(*inputs.astype(np.float64))
    errors = np.abs(result - exact) / np.spacing(np.abs(exact).astype(np.float32))
    return float((errors - (0 if precise else GROWTH.get(name, 0)) * np.abs(inputs[0])).max())


if __name__ == "__main__":
    for name in ROWS:
        count = int(sys.argv[1]) if sys.argv[1:] else 1 << 22
        print(name, *(f"{worst_error(name, precise, count):.2f}" for precise in (False, True)))
