"""The model of indexing a tile by tiles, and of `t.at`.

Each indexed axis gets two more places, one for indices that are outside and one for those that are
missing. NumPy's own indexing then does the rest.
"""

import dataclasses

import numpy as np
from fuzz.model_numbers import BOOL, Undefined, accumulator, cast
from fuzz.model_reductions import sum_slack
from fuzz.model_tiles import Tile, as_tile, loosely, provides, unknown_where


def _places(index, size):
    index = index if isinstance(index, Tile) else Tile(index)
    if ((index.slack > 0) & index.present).any():
        raise Undefined("indices must be known")
    is_inside = (index.values >= -size) & (index.values < size)
    places = np.where(is_inside, index.values.astype(np.int64) % size, size)
    return np.where(index.present, places, size + 1)


def _padded(t, key):
    """The key for NumPy, and `pad(array, outside, missing)`, which makes an array fit for it."""
    items, axes, axis = [], [], 0
    for item in key if isinstance(key, tuple) else (key,):
        if isinstance(item, Tile) and item.dtype == BOOL:
            if (item.slack > 0)[item.present].any():
                raise Undefined("masks must be known")
            items.append(item.values & item.present)
            axis += item.ndim
        elif item is None or isinstance(item, slice):
            items.append(item)
            axis += item is not None
        else:
            items.append(_places(item, t.shape[axis]))
            axes.append(axis)
            axis += 1

    def pad(array, outside, missing):
        for value in (outside, missing):
            grown = np.full(
                [n + (a in axes) for a, n in enumerate(array.shape)], value, array.dtype
            )
            grown[tuple(map(slice, array.shape))] = array
            array = grown
        return array

    return tuple(items), pad


def _gathered(t, key):
    items, pad = _padded(t, key)
    # An index outside gives 0, but which of the tile's gaps that has is left open.
    slack = pad(t.slack, 0 if t.present.all() else np.inf, 0)[items]
    present = pad(t.present, True, False)[items]
    result = loosely(pad(t.values, 0, 0)[items], present, slack)
    result.twin = None if t.twin is None else _gathered(t.twin, key)
    return result


def _subscript(t, key, plain=Tile.__getitem__):
    items = key if isinstance(key, tuple) else (key,)
    is_advanced = any(isinstance(i, list) or getattr(i, "ndim", 0) for i in items)
    return _gathered(t, key) if is_advanced else plain(t, key)


@provides("take", method=True)
def take(t, indices, axis=None):
    t = t.reshape((t.size,)) if axis is None else t
    return t[(*[slice(None)] * ((axis or 0) % t.ndim), indices)]


@provides("take_along_axis")
def take_along_axis(t, indices, axis):
    key = list(np.indices(t.shape, sparse=True))
    key[axis] = indices
    return _gathered(t, tuple(key))


@dataclasses.dataclass
class At:
    t: Tile
    key: object = None

    def __getitem__(self, key):
        return At(self.t, key)

    def _writes(self, value):
        """The flat position that each write reaches, its value and its slack, in order."""
        (key, pad), value = _padded(self.t, self.key), as_tile(value, self.t.dtype)
        places = pad(np.arange(self.t.size).reshape(self.t.shape), -1, -1)[key]
        value = value.broadcast(places.shape)
        reaches = (places >= 0) & value.present
        return places[reaches], value.values[reaches], value.slack[reaches]

    def set(self, value):
        values, slack = self.t.values.flatten(), self.t.slack.flatten()
        for place, *written in zip(*self._writes(value)):
            values[place], slack[place] = written
        slack = slack.reshape(self.t.shape) + unknown_where(np.isinf(self.t.slack))
        return Tile(values.reshape(self.t.shape), self.t.gaps, slack)

    def add(self, value):
        t, (places, values, slack) = self.t, self._writes(value)
        values = cast(np.concatenate([t.values.ravel(), values]), accumulator(t.dtype))
        terms = Tile(values, (), np.concatenate([t.slack.ravel(), slack]))

        def over(ufunc, array):
            totals = array[: t.size].copy()
            ufunc.at(totals, places, array[t.size :])
            return totals.reshape(t.shape)

        return Tile(over(np.add, values), t.gaps, sum_slack(terms, over)).astype(t.dtype)


Tile.__getitem__, Tile.at = _subscript, property(At)
