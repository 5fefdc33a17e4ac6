"""The model of gather, scatter and atomics."""

import numpy as np
from fuzz.model_numbers import (
    BOOL,
    F32,
    F64,
    Undefined,
    always_fits,
    cast,
    finite_size,
    is_float,
    quantum,
)
from fuzz.model_tiles import Tile, as_tile

COMMUTING = {
    "add": np.add,
    "max": np.maximum,
    "min": np.minimum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}
ATOMICS = [*COMMUTING, "exchange", "cas"]


class Places:
    """The positions that take part, and the elements of the view that they name."""

    def __init__(self, view, indices, mask, values=()):
        indices = [i if isinstance(i, Tile) else Tile(i) for i in indices]
        places = [view.locate(axis, index.values) for axis, index in enumerate(indices)]
        tests = [(index, place >= 0) for index, place in zip(indices, places)]
        if mask is not None:
            tests.append((as_tile(mask, BOOL), as_tile(mask, BOOL).values))
        if any(((t.slack > 0) & t.present).any() for t, _ in tests):
            raise Undefined("indices and masks must be known")
        values = [as_tile(value, view.dtype) for value in values]
        tested = [Tile(t.values, [*t.gaps, (range(t.ndim), holds)]) for t, holds in tests]
        shape = np.broadcast_shapes(*(t.shape for t in tested + values))
        self.gaps = [gap for t in tested + values for gap in t.broadcast(shape).gaps]
        self.active = np.asarray(Tile(np.zeros(shape), self.gaps).present & view.is_inside)
        self.elements = tuple(map(self.of, places))
        self.values = [self.of(value.values) for value in values]
        self.slack = sum(self.of(value.slack) for value in values)

    def of(self, array):
        return np.broadcast_to(array, self.active.shape)[self.active]

    def tile(self, values, slack):
        whole, slacks = np.zeros(self.active.shape, values.dtype), np.zeros(self.active.shape)
        whole[self.active], slacks[self.active] = values, slack
        return Tile(whole, self.gaps, slacks)

    def pooled(self, view, ufunc, start, values):
        """For each position, `values` combined over all that name its element."""
        totals = np.full(view.data.shape, start, F64)
        ufunc.at(totals, self.elements, values)
        return totals[self.elements]


class Indexed:
    """The methods of a view that take tiles of indices."""

    def gather(self, indices, mask=None, pad=None):
        places = Places(self, indices, mask)
        t = places.tile(self.data[places.elements], self.slack[places.elements])
        return t if pad is None else Tile(t.values, [((), places.active)], t.slack).fill(pad)

    def scatter(self, indices, t, mask=None):
        self._write(Places(self, indices, mask, [t]))

    def _write(self, places):
        """Where positions disagree about an element, any of them may win."""
        self.data[places.elements] = places.values[0]
        disagrees = np.where(self.data[places.elements] != places.values[0], np.inf, 0)
        is_alone = places.pooled(self, np.add, 0, 1) == 1
        slack = places.slack + np.where(is_alone, 0, disagrees)
        self.slack[places.elements] = places.pooled(self, np.maximum, 0, slack)

    def _atomic(self, operation, indices, *values, mask=None):
        places = Places(self, indices, mask, values)
        at, is_shared = places.elements, places.pooled(self, np.add, 0, 1) > 1
        old, old_slack = self.data[at], self.slack[at]
        is_open = old_slack + places.slack > 0
        if operation == "exchange":
            self._write(places)
        elif operation == "cas":
            expected, new = places.values
            self.data[at] = np.where(old == expected, new, old)
            # It compares bits, and those of zeros and NaNs are not modelled.
            sizes = np.abs(cast(old, F64)), np.abs(cast(expected, F64))
            is_open |= is_shared | is_float(self.dtype) & ~(sizes[0] > 0) & ~(sizes[1] > 0)
        else:
            COMMUTING[operation].at(self.data, at, places.values[0])
            if operation == "add" and is_float(self.dtype):
                is_open |= self._sum_is_open(places, old, is_shared)
        if operation != "exchange":
            self.slack[at] = places.pooled(self, np.maximum, 0, np.where(is_open, np.inf, 0))
        return places.tile(old, np.where(is_shared, np.inf, old_slack))

    def _sum_is_open(self, places, old, is_shared):
        """A sum depends on its order unless it is exact. In f32, hardware flushes subnormals."""
        (terms,) = places.values
        size = finite_size(old) + places.pooled(self, np.add, 0, finite_size(terms))
        unit = np.minimum(quantum(old), places.pooled(self, np.minimum, np.inf, quantum(terms)))
        may_flush = (self.dtype == F32) & (unit < np.finfo(F32).tiny)
        return may_flush | is_shared & ~always_fits(size, unit, self.dtype)
