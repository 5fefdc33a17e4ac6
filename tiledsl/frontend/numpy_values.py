"""A kernel's variables as NumPy values, from those that the `cpu` device has for its IR."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..ir.core import Value
from . import gaps
from .array_lists import ViewList
from .axis_ranges import AxisRange
from .host_values import is_traced, leaves
from .lists import FrozenList
from .pointers import Pointer
from .scopes import Unusable
from .tiles import Tile
from .views import Partition, Tensor

Known = dict[Value, Any]
Reader = Callable[[Known], Any]


@dataclass(frozen=True)
class Opaque:
    """Something that has no value in NumPy."""

    description: str

    def __repr__(self) -> str:
        return f"<{self.description}>"


@dataclass(frozen=True)
class Partitioned:
    view: Any
    shape: tuple[int, ...]

    @property
    def count(self) -> tuple[int, ...]:
        return tuple(-(-extent // size) for extent, size in zip(self.view.shape, self.shape))

    def __repr__(self) -> str:
        return f"<{self.count} tiles of shape {self.shape}, over a .view of {self.view.shape}>"


def _shown(values: Any, present: Any = True) -> Any:
    """It is read-only, since the kernel goes on to use the same memory."""
    array = np.asarray(values).view()
    array.flags.writeable = False
    if not np.all(present):
        array = np.ma.MaskedArray(array, ~np.broadcast_to(present, array.shape))
    return array[()]


class Readers:
    """Makes functions that read variables, and gathers the IR values that they will need."""

    def __init__(self) -> None:
        self.needed: dict[Value, None] = {}

    def of(self, value: Any) -> Reader:
        if isinstance(value, Value):
            self.needed[value] = None
            return lambda known: known[value]
        if isinstance(value, Tile):
            return self._tile(value)
        if isinstance(value, Tensor):
            return self._view(value)
        if isinstance(value, Partition):
            view = self.of(value._view)
            return lambda known: Partitioned(view(known), value._shape)
        if isinstance(value, ViewList):
            table, rank = self.of(value._table), value._rank
            return lambda known: [_shown(a if rank else a[0]) for a in table(known).arrays]
        if isinstance(value, Pointer):
            memory, offset = self.of(value._memory), self.of(value._offset)
            before = Opaque("a pointer to before its array")
            return lambda k: _shown(memory(k)[offset(k) :]) if offset(k) >= 0 else before
        if isinstance(value, tuple):
            items = [self.of(item) for item in value]
            make = list if isinstance(value, FrozenList) else getattr(value, "_make", tuple)
            return lambda known: make(item(known) for item in items)
        if type(value) is dict and any(map(is_traced, leaves(value))):
            return self.each(value)
        if is_traced(value):
            return lambda _: Opaque(value.reason if isinstance(value, Unusable) else repr(value))
        return lambda _: value

    def each(self, named: dict[str, Any]) -> Reader:
        entries = {name: self.of(value) for name, value in named.items()}
        return lambda known: {name: entry(known) for name, entry in entries.items()}

    def _tile(self, tile: Tile) -> Reader:
        values = self.of(tile._value)
        if tile._is_number and not tile._gaps:
            return lambda known: values(known).item()
        present = self.of(gaps.present(tile._gaps, tile.shape))
        return lambda known: _shown(values(known), present(known))

    def _view(self, view: Tensor) -> Reader:
        array, axes = self.of(view._array), [self._positions(own) for own in view._ranges]
        dropped = [axis for axis in range(len(view._ranges)) if axis not in view._axes]

        def read(known: Known) -> Any:
            whole, places = array(known), [each(known) for each in axes]
            shape = [len(each) for each in places]
            values, present = np.zeros(shape, whole.dtype), np.zeros(shape, bool)
            inside = np.ix_(*(each >= 0 for each in places))
            # An axis of extent 1 repeats.
            at = np.ix_(*(p[p >= 0] * (extent != 1) for p, extent in zip(places, whole.shape)))
            values[inside], present[inside] = whole[at], True
            first = (0,) * len(dropped)
            return _shown(*(a.transpose(*dropped, *view._axes)[first] for a in (values, present)))

        return read

    def _positions(self, own: AxisRange) -> Reader:
        """Where each position of a range is along its array's axis, and -1 if it is missing."""
        base, picks = own.rows or (own, None)
        fields = self.of((own.start, own.size, own.fixed_count, picks, base.start, base.size))
        limit = self.of(base.limit)

        def read(known: Known) -> Any:
            start, size, fixed, picked, first, length = fields(known)
            steps = np.arange(size) if picked is None else picked[start : start + size]
            is_inside = (steps >= 0) & (steps < length) & (fixed != 0)
            if base.limit is not None:
                is_inside &= first + steps < limit(known)
            return np.where(is_inside, first + steps, -1)

        return read
