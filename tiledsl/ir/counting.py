"""Turns a loop that counts by hand into a loop over a range.

Facts know the bounds of a range, and nothing of an integer that a loop carries. So `k += 64`
becomes arithmetic on the loop's counter, and `while k < n` or `if k >= n: break` becomes its stop.
"""

from __future__ import annotations

from collections.abc import Sequence

from .analysis.offsets import Terms, terms_of
from .analysis.trips import Limit, Trips
from .core import Constant, Kernel, Op, Value, number_of
from .dtypes import DType, boolean, i64
from .rewrite import Rewriter

_LEAST, _GREATEST = i64.limits


def count_loops(kernel: Kernel) -> Kernel:
    """A test of a carry can give a stop once that carry is gone, so this repeats."""
    grid, used, plans = kernel.find("blocks")[0].operands, kernel.users(), {}
    for op in kernel.find("for"):
        trips = Trips(op, grid, used)
        if (limit := trips.limit()) or _has_needless_carries(trips):
            plans[op] = trips, limit
    return count_loops(_Counter(kernel, plans).run()) if plans else kernel


def _has_needless_carries(trips: Trips) -> bool:
    loop = trips.loop
    is_regular = number_of(loop.step) and trips.direction(loop.counter) and not trips.is_endless
    return bool(is_regular) and len(trips.steps) > 1


class _Counter(Rewriter):
    def __init__(self, kernel: Kernel, plans: dict[Op, tuple[Trips, Limit | None]]) -> None:
        super().__init__(kernel)
        self.plans = plans
        guards = (limit.guard for _, limit in plans.values() if limit and limit.guard)
        self.known = {test.op: Constant(is_true, boolean) for test, is_true in guards}

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op in self.known:
            return [self.known[op]]
        return self.counted(*self.plans[op]) if op in self.plans else self.copy(op)

    def counted(self, trips: Trips, limit: Limit | None) -> Sequence[Value]:
        """The carries stay, for what reads them after the loop. Pruning drops the others."""
        build, op, loop = self.builder, trips.op, trips.loop
        counter = limit.counter if limit else loop.counter
        firsts = dict(zip(loop.body.arguments, (self[v] for v in (loop.start, *loop.initial))))
        start, stop, step = firsts[counter], self[loop.stop], self.total(trips.steps[counter], i64)
        if limit:
            stop = self.stop(trips, limit, start, step)
        index = Value(counter.type, name=counter.name)
        with build.region(index, *map(self.argument, loop.carries)) as body:
            for each, own_step in trips.steps.items():
                if each is counter:
                    self.copies[each] = index
                elif number_of(step) or each is loop.counter:
                    own = firsts[each], self.total(own_step, each.dtype)
                    self.copies[each] = self.beside(index, start, step, *own)
            self.visit(loop.body.ops)
        build.location = op.location
        operands = [start, stop, step, *(self[value] for value in loop.initial)]
        types, attributes = [result.type for result in op.results], {} if limit else op.attributes
        return build.op("for", operands, types, [body], **attributes).results

    def total(self, terms: Terms, dtype: DType) -> Value:
        calculate = self.builder.elementwise
        total: Value = Constant(terms.get(None, 0), dtype)
        for term, weight in terms.items():
            if term is not None:
                total = calculate("add", calculate("mul", self[term], weight), total)
        return total

    def beside(self, index: Value, start: Value, step: Value, first: Value, own: Value) -> Value:
        """Where a count from `first` in steps of `own` is, when the loop's is at `index`."""
        calculate, length = self.builder.elementwise, number_of(step)
        if first.type == index.type and length and number_of(own) and not number_of(own) % length:
            ratio = number_of(own) // length
            if terms_of(first) == {term: ratio * n for term, n in terms_of(start).items()}:
                return calculate("mul", index, ratio)  # Its range is as tight as the index's.
        if length and length < 0:
            trip = calculate("floordiv", calculate("sub", start, index), -length)
        else:
            trip = calculate("floordiv", calculate("sub", index, start), step)
        return calculate("add", first, calculate("mul", self.builder.cast(trip, own.dtype), own))

    def stop(self, trips: Trips, limit: Limit, start: Value, step: Value) -> Value:
        calculate, direction = self.builder.elementwise, trips.direction(limit.counter)
        nearer, farther = ("minimum", "maximum")[::direction]
        stop = self.first_refused(limit, start, step, direction)
        starts = self[trips.loop.initial[0]] if trips.goes_on else Constant(True, boolean)
        if limit.guard or starts != calculate("lt", *(start, stop)[::direction]):
            if not limit.guard:
                stop = calculate(farther, stop, self.less(start, -direction))
            stop = calculate("select", starts, stop, start)
        return stop if trips.is_endless else calculate(nearer, stop, self[trips.loop.stop])

    def first_refused(self, limit: Limit, start: Value, step: Value, direction: int) -> Value:
        """The first integer, in the counter's direction, that breaks the limit."""
        calculate, (_, factor, offset, relation, bound, guard) = self.builder.elementwise, limit
        bound = self[bound] if isinstance(bound, Value) else Constant(bound, i64)
        if relation == "ne":
            bound, length = calculate("sub", bound, offset), abs(number_of(step))
            is_ahead = calculate("le" if guard else "lt", *(start, bound)[::direction])
            rests = (calculate("mod", each, length) for each in (start, bound))
            is_met = calculate("and", is_ahead, calculate("eq", *rests))
            return calculate("select", is_met, bound, _GREATEST if direction > 0 else _LEAST)
        offset += {"le": -1, "ge": 1}.get(relation, 0)
        rounding = factor - 1 if direction > 0 else 0
        return calculate("floordiv", self.less(bound, offset - rounding), factor)

    def less(self, value: Value, number: int) -> Value:
        """A subtraction that saturates, since a bound may be `sys.maxsize`."""
        calculate = self.builder.elementwise
        if number > 0:
            value = calculate("maximum", value, _LEAST + number)
        elif number < 0:
            value = calculate("minimum", value, _GREATEST + number)
        return calculate("sub", value, number)
