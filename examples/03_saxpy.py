"""Tutorial 3: y = a * x + y, in place.

A block may read its own piece of an output. `a` is a run-time scalar, so a new value does not
compile a new kernel. NumPy arrays work too: the written ones are back when the call returns.
"""

import numpy as np

import tiledsl as tile


@tile.entry
def saxpy(y: tile.Out, a: float, x: tile.Tensor):
    y.store(a * x.load_like(y) + y.load())


if __name__ == "__main__":
    x = np.arange(32, dtype=np.float32).reshape(4, 8)
    y = x.copy()
    saxpy(tile.partition(y, (2, 2)), 2.0, x)
    np.testing.assert_array_equal(y, 3 * x)
    print(y)
