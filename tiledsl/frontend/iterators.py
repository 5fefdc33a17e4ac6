"""What a kernel can loop over. As in Python, an iterator is lazy, and gives each item once."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from ..errors import CompileError
from ..ir.core import Constant, Value, number_of
from ..ir.ops.effects import Effect
from ..ir.ops.kinds import KINDS
from . import functions, limits
from . import promotion as rules
from .array_lists import ViewList
from .cells import Cell, undone
from .context import NeedsTuples, builder, trace
from .host_values import observe
from .lists import current
from .scopes import Unusable
from .tiles import Tile, describe, not_constant, number
from .views import Tensor

DONE: Any = object()
_MAX_ROWS = 64
"""Each is a slice, which may move data between threads."""
_UNKNOWN = Unusable(
    "how much is left of this iterator depends on a run-time branch or loop; make it a tuple first"
)


@dataclass(frozen=True, eq=False)
class LoopRange:
    """A `range` with a run-time bound."""

    bounds: tuple[Any, Any, Any]

    def __repr__(self) -> str:
        return "a range with run-time bounds"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, range | LoopRange) and self._refuse()

    def _refuse(self) -> NoReturn:
        raise not_constant(
            "only a `for` statement can go over a range with run-time bounds", *self.bounds
        )

    def __getitem__(self, key: Any) -> LoopRange:
        is_reversal = type(key) is slice and key.start is key.stop is None and type(key.step) is int
        return self.reversed() if is_reversal and key.step == -1 else self._refuse()

    def indices(self) -> list[Value]:
        bounds = [rules.as_index(bound, "a range's bound") for bound in self.bounds]
        if number_of(bounds[2]) == 0:
            raise CompileError("a range's step cannot be zero")
        return bounds

    def _numbers(self) -> tuple[Any, Any, Any, Any]:
        """The bounds as Python numbers, and the sign of the step."""
        start, stop, step = (
            bound.number if isinstance(bound, Constant) else number(bound)
            for bound in self.indices()
        )
        return start, stop, step, 1 - 2 * (step < 0)

    def reversed(self) -> LoopRange:
        start, stop, step, sign = self._numbers()
        last = start + (sign * (stop - start) - 1) // (sign * step) * step
        return LoopRange((last, start - sign, -step))

    def length(self) -> Any:
        """Below 0, there are no items either."""
        start, stop, step, sign = self._numbers()
        return (sign * (stop - start) + (sign * step - 1)) // (sign * step)

    def item(self, place: Any) -> Any:
        start, _, step, _ = self._numbers()
        return start + place * step

    def place(self, item: Any) -> Any:
        start, _, step, sign = self._numbers()
        return sign * (item - start) // (sign * step)

    __bool__ = __iter__ = _refuse
    __hash__ = object.__hash__


class Iterator(abc.ABC):
    stands_for: type = reversed
    """What it is in Python."""
    runs_code = False
    """Whether taking an item may have an effect."""

    def __init__(self, state: Any) -> None:
        self.cell, self.place = Cell("an iterator", state), builder().location

    def __repr__(self) -> str:
        return "an iterator"

    @property
    def state(self) -> Any:
        if isinstance(self.cell.value, Unusable | Tile):
            raise CompileError(_UNKNOWN.reason)
        return self.cell.value

    @abc.abstractmethod
    def advance(self) -> Any:
        """The next item, or DONE."""

    @abc.abstractmethod
    def remaining(self) -> int:
        """How many items are likely to be left; 0 if there is no telling."""

    @abc.abstractmethod
    def is_used_up(self) -> bool: ...

    def trips_left(self) -> int:
        """With those that a filter may drop."""
        return self.remaining()

    def lose_place(self) -> None:
        self.cell.set(_UNKNOWN)


class Items(Iterator):
    def __init__(self, items: Sequence[Any]) -> None:
        super().__init__(0)
        self._items = items

    @property
    def items(self) -> Sequence[Any]:
        items: Sequence[Any] = current(self._items)  # A list may grow while a loop goes over it.
        return items

    def advance(self) -> Any:
        if not self.remaining():
            return DONE
        items = self.items
        limits.expect_unrollable(len(items))  # It may have grown, or be a reversed range.
        self.cell.set(self.state + 1)
        return items[self.state - 1]

    def remaining(self) -> int:
        return len(self.items) - int(self.state)

    def is_used_up(self) -> bool:
        return bool(self.items) and not self.remaining()


class Reversed(Items):
    """A list's items may change while a loop goes over it. Those added at its end are behind."""

    @property
    def items(self) -> Sequence[Any]:
        if len(latest := super().items) < len(self._items):
            raise CompileError("this list has shrunk since `reversed` took it; go over a[::-1]")
        return latest[: len(self._items)][::-1]


class Zip(Iterator):
    """With `start`, each item begins with its number, as `enumerate`'s does."""

    def __init__(self, parts: Sequence[Any], strict: bool = False, start: Any = None) -> None:
        super().__init__(0)
        self.parts, self.strict, self.start = list(map(iterate, parts)), strict, start
        self.stands_for = zip if start is None else enumerate
        self.runs_code = any(part.runs_code for part in self.parts)

    def advance(self) -> Any:
        count, items = self.state, []
        for place, part in enumerate(self.parts):
            items.append(part.advance())
            if items[-1] is DONE:
                others = self.parts[1:] if self.strict else []
                if others and (place or any(other.advance() is not DONE for other in others)):
                    raise CompileError("the arguments of zip(strict=True) differ in length")
                return DONE
        self.cell.set(count + 1)
        if self.start is not None:
            return self.start + count, *items
        return tuple(items) or DONE

    def remaining(self) -> int:
        return min((part.remaining() for part in self.parts), default=0)

    def is_used_up(self) -> bool:
        return any(part.is_used_up() for part in self.parts)


class RangeItems(Iterator):
    """An iterator over ranges with run-time bounds. Only a `for` can take its items."""

    def __init__(self, stands_for: type, counts: LoopRange, item: Callable[[Tile], Any]) -> None:
        super().__init__(0)
        self.stands_for, self.counts, self.item = stands_for, counts, item

    @staticmethod
    def taking(source: Any) -> RangeItems:
        """All of a range or of an iterator over ranges, which is then used up."""
        if isinstance(source, Items) and isinstance(source.items, range):
            remaining = source.items[source.state :]
            source.lose_place()
            source = remaining
        if isinstance(source, range):
            source = LoopRange((source.start, source.stop, source.step))
        if isinstance(source, LoopRange):
            return RangeItems(range, source, lambda count: count)
        if not isinstance(source, RangeItems):
            raise CompileError(
                f"a range with run-time bounds zips only with ranges, not {describe(source)}"
            )
        if source.cell.value is _UNKNOWN:
            raise CompileError(_UNKNOWN.reason)
        source.lose_place()
        return source

    def advance(self) -> Any:
        return iter(self.counts)  # Its error says what to write.

    def remaining(self) -> int:
        return 0

    def is_used_up(self) -> bool:
        return False


def enumerated(iterable: Any, start: Any = 0) -> Iterator:
    if not isinstance(iterable, LoopRange | RangeItems):
        return Zip([iterable], start=start)
    inner = RangeItems.taking(iterable)
    return RangeItems(
        enumerate,
        inner.counts,
        lambda count: (start + inner.counts.place(count), inner.item(count)),
    )


def zipped(*iterables: Any, strict: bool = False) -> Iterator:
    if not any(isinstance(each, LoopRange | RangeItems) for each in iterables):
        return Zip(iterables, strict)
    if strict:
        raise CompileError("zip(strict=True) needs constant lengths; assert that they are equal")
    parts = list(map(RangeItems.taking, iterables))
    trips = functools.reduce(functions.minimum, (part.counts.length() for part in parts))
    return RangeItems(
        zip,
        LoopRange((0, trips, 1)),
        lambda trip: tuple(part.item(part.counts.item(trip)) for part in parts),
    )


class Lookahead:
    """Takes items that Python might not, since a loop or a search may have ended at run time."""

    def __init__(self, iterator: Iterator) -> None:
        self.iterator, self.moved = iterator, set[Any]()

    def is_harmless(self) -> bool:
        """Whether making the next item has no effect. If so, the caller must go on to take it."""
        usage = trace().usage
        before = usage.shared_writes
        with builder().region() as region, undone() as written:
            self.iterator.advance()
        effects = (KINDS[op.kind].effect for op in region.walk())
        if usage.shared_writes != before or Effect.WRITES in effects:
            return False
        self.moved.update(written)
        return True

    def finish(self) -> None:
        for cell in self.moved:
            cell.set(_UNKNOWN)


def _sequence(iterable: Any) -> Sequence[Any]:
    if isinstance(iterable, Tile) and iterable.shape:
        if len(iterable) > _MAX_ROWS:
            raise CompileError(
                f"going over {iterable} unrolls it, past the limit of {_MAX_ROWS} items; reduce"
                " it, or index it in a `for` over range(...)"
            )
        return tuple(iterable[row] for row in range(len(iterable)))
    if isinstance(iterable, Tile | Tensor | ViewList | LoopRange):
        iter(iterable)  # Its error says what to write.
    if not isinstance(iterable, tuple | range | str | dict):
        raise CompileError(f"cannot unpack or loop over {describe(iterable)}")
    if isinstance(iterable, dict):
        iterable = observe(tuple, iterable)
    limits.expect_unrollable(limits.size_of(iterable) if type(iterable) is range else len(iterable))
    return iterable  # type: ignore[no-any-return]


def iterate(iterable: Any) -> Iterator:
    if not isinstance(iterable, Iterator):
        return Items(_sequence(iterable))
    if iterable.is_used_up():
        trace().warn(
            "this iterator is used up, so it gives nothing; keep its items with tuple(...)"
        )
    return iterable


def items_of(iterable: Any) -> tuple[Any, ...]:
    """All the items of something that is unpacked or unrolled."""
    if not isinstance(iterable, Iterator):
        return tuple(_sequence(iterable))
    iterator, items, forecast = iterate(iterable), [], limits.Forecast()
    while (item := iterator.advance()) is not DONE:
        items.append(item)
        if iterator.runs_code:
            certain = iterator.remaining()
            forecast.after_trip(certain, iterator.trips_left() - certain)
    limits.spend_on_items(len(items) * 20)  # An item costs more here than in Python's own loops.
    return tuple(items)


def as_made(iterator: Iterator) -> Any:
    """The iterator that an expression has just made, or the tuple that has to stand for it."""
    if iterator.place not in trace().tuples:
        return iterator
    if trace().tuples[iterator.place]:
        trace().warn(
            "this iterator comes out of a run-time branch or loop, so it is made a tuple here: it"
            " is not lazy, and is never used up. Write tuple(...) around it"
        )
    return items_of(iterator)


def drained(value: Any) -> Any:
    """For a function that takes a tuple wherever Python takes any iterable."""
    return items_of(value) if isinstance(value, Iterator) else value


def as_sequence(value: Any) -> Any:
    """Where Python needs a sequence, a kernel also takes an iterator."""
    if not isinstance(value, Iterator):
        return value
    if value.runs_code:
        raise NeedsTuples([value.place], is_valid_python=False)
    if isinstance(value, Items):
        return value.items[value.state :]
    with undone():
        return items_of(value)
