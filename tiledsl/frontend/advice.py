"""What to write in place of what a kernel lacks. The tests run the code that is in backticks."""

from __future__ import annotations

_CONSTANT = "its shape would depend on the values, and a tile's is constant"
MASKS = (
    f"{_CONSTANT}. Keep the shape with `tile.where(mask, t, 0)`, reduce with `t.sum(where=mask)`,"
    " change positions with `t.at[mask].set(value)`, or bring the chosen ones to the front with"
    " `t.ravel()[tile.argsort(~mask.ravel())]`"
)
SLICES = "; from a run-time start, write `t[start + tile.arange(n)]`"
IMMUTABLE = (
    "tiles are immutable; make a changed copy with `t = t.at[index].set(value)`, or for += with"
    " `t = t.at[index].add(value)`"
)
VIEW_INDICES = (
    "a view takes one 1-D tile of indices, or else an index for every axis. Write"
    " `v[rows[:, None], columns]`, with `tile.arange(n)` in place of a slice; or index in steps,"
    " as in `v[rows][:, columns]`"
)
VIEW_MASKS = (
    f"a view cannot be indexed by a mask: {_CONSTANT}. Write the chosen positions with"
    " `v.store(tile.where(mask, value, v.load()))`, or read them with `v.gather(indices, mask)`"
)
ATOMICS = "; a subscript has loaded it, so update the view, as in `v.atomic_add((i, j), value)`"
NONZERO = (
    f"{_CONSTANT}. `tile.argsort(t.ravel() == 0)` starts with the flat positions that are not"
    " zero, and `tile.count_nonzero(t)` says how many they are"
)
RANDOM = (
    "np.random keeps a state, which blocks cannot share; give each position its own offset, as in"
    " `tile.rand(seed, start + tile.arange(n))`. There are also tile.randn and tile.randint"
)
_UNIQUE = (
    f"{_CONSTANT}. Count small integers with `tile.bincount(t, minlength=n)`; or sort, and mark"
    " the first of each run: `s = tile.sort(t.ravel());"
    " first = (s != tile.roll(s, 1).fill(0)) | (tile.arange(s.size) == 0)`"
)

_BY_NAMES = {
    "unique unique_all unique_counts unique_inverse unique_values": _UNIQUE,
    "nonzero flatnonzero argwhere": NONZERO,
    "extract compress": MASKS,
    "put putmask place put_along_axis fill_diagonal copyto add.at": IMMUTABLE,
    "imag": "no dtype is complex; write `tile.zeros_like(t)`",
    "cummax": "write `np.maximum.accumulate(t, axis)`",
    "cummin": "write `np.minimum.accumulate(t, axis)`",
    "fft rfft": (
        "no dtype is complex. Multiply by each part of the transform's matrix: `k ="
        " tile.arange(n); angle = -2 * tile.pi / n * tile.outer(k, k);"
        " parts = t[:n] @ tile.stack([tile.cos(angle), tile.sin(angle)])`"
    ),
    "gradient": (
        "its ends would be the tile's, not the array's. Load one more position on each side, and"
        " write `(t[2:] - t[:-2]) / 2`"
    ),
    "log_softmax": "write `t - tile.logsumexp(t, axis, keepdims=True)`",
    "gelu": "write `t * (1 + tile.erf(t * 0.5**0.5)) / 2`",
    "erfc": "write `1 - tile.erf(t)`, which loses digits as t grows",
}
INSTEAD = {name: text for names, text in _BY_NAMES.items() for name in names.split()}
"""For the functions that other array libraries have."""


def instead_of(name: str) -> str:
    return f": {INSTEAD[name]}" if name in INSTEAD else ""
