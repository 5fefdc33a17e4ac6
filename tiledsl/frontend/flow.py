"""Blocks of statements, `if`, loops, and the jumps out of them.

The IR has no jumps. `break`, `continue` and `return` set hidden variables, which merge like any
other, and the statements that follow run only where those are clear.
"""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable, Sequence
from typing import Any

from ..errors import CompileError
from ..ir.core import Constant, Value
from ..ir.dtypes import boolean, i64
from . import cells, debugging, limits, merging, surprises, text
from . import promotion as rules
from .cells import EMPTY, Cell
from .context import builder, trace
from .expressions import Expressions
from .host_values import leaves
from .iterators import DONE, Items, Iterator, Lookahead, LoopRange, RangeItems, iterate
from .limits import MAX_LOOP_DEPTH, MAX_STATEMENTS, MAX_UNROLLED_TRIPS
from .lists import FrozenList
from .loops import LoopTracer
from .merging import UNSET, Variables
from .operators import negation, truth
from .scopes import Unusable, settled
from .syntax import always_jumps, assigned_names, exits, subscripted_targets
from .tiles import Tile, number

# Each of these implies the one before it.
JUMPED, BROKE, RETURNED = FLAGS = "$jumped", "$broke", "$returned"
RESULT, GOES_ON = "the result", "$goes_on"


class _AlsoAssigns(Exception):
    """A loop's body has written these cells, so the loop has to carry them."""


class Flow(Expressions):
    loop_depth = 0

    def function_body(self, arguments: Variables) -> Any:
        trace().usage.definitions.add(self.frame.source.definition)
        for name, value in arguments.items():
            surprises.note_binding(self.frame, name, value)
            self.frame.store(name, value)
        body = self.frame.source.definition.body
        if isinstance(body, ast.expr):
            limits.count_step()
            return self.evaluate(body)
        self.frame.variables.update(dict.fromkeys(FLAGS, False))
        self.frame.variables[RESULT] = UNSET
        self.block(body)
        with self.at(body[-1]):
            result = self.frame.lookup(RESULT)
            if result is UNSET or result is None:
                return None
            if self.frame.variables[RETURNED] is not True:
                raise CompileError(
                    "this function returns a value on only some paths; end it with a `return`"
                )
            return result

    def block(self, body: Sequence[ast.stmt]) -> None:
        for place, statement in enumerate(body):
            with self.at(statement):
                if self.frame.variables[JUMPED] is not False:
                    flag = JUMPED if self.loop_depth else RETURNED
                    self.unless(flag, functools.partial(self.block, body[place:]))
                    return
                limits.count_statement()
                debugging.before_statement(self.frame)
                if not isinstance(statement, ast.If):
                    getattr(self, f"_{type(statement).__name__}", self.unsupported)(statement)
                elif self._if(statement, body, place):
                    return

    def _if(self, node: ast.If, body: Sequence[ast.stmt], place: int) -> bool:
        """True if it has also run the rest of `body`."""
        arms, condition = [node.body, node.orelse], self.condition(node.test)
        # After `if ...: return`, the rest is simply the other arm.
        takes_rest = not isinstance(condition, bool) and any(map(always_jumps, arms))
        trace().usage.skips += isinstance(condition, bool)
        if takes_rest:
            arms = [arm if always_jumps(arm) else [*arm, *body[place + 1 :]] for arm in arms]
        self.branch(condition, *(functools.partial(self.block, arm) for arm in arms))
        return takes_rest

    def condition(self, test: ast.expr) -> bool | Value:
        with self.at(test):
            return truth(self.evaluate(test))

    def branch(self, condition: bool | Value, *arms: Callable[[], None]) -> None:
        if isinstance(condition, bool):
            arms[0 if condition else 1]()
            return
        before, own_cells = self.frame.variables, self.frame.cells.values()

        def traced(arm: Callable[[], None]) -> Variables:
            self.frame.variables = dict(before)
            arm()
            return self.frame.variables

        def forget_dead(own: Variables, other: Variables) -> None:
            """What an arm that has jumped cannot pass on need not agree with the other arm."""
            if own[JUMPED] is not True:
                return
            # A closure or a generator that is handed out may still read the variables.
            is_over = own[RETURNED] is True and not any(
                hasattr(leaf, "frame") or isinstance(leaf, Iterator | functools.partial)
                for name, value in own.items()
                if name == RESULT or (type(name) is Cell and name not in own_cells)
                for leaf in leaves(value)
            )
            for name, value in other.items():
                if name in (*FLAGS, RESULT) or (type(name) is Cell and name not in own_cells):
                    continue
                held = own.get(name, UNSET)
                if is_over or held is UNSET or (isinstance(held, Unusable) and held.is_unset):
                    own[name] = value if value is before.get(name) else UNSET

        tracers = [functools.partial(traced, arm) for arm in arms]
        self.frame.variables = merging.branch(condition, tracers, forget_dead)

    def unless(self, flag: str, action: Callable[[], None]) -> None:
        """Run `action` where `flag` is clear. Each arm then knows more about the flags."""

        def skip() -> None:
            self.frame.variables.update(dict.fromkeys(FLAGS[: FLAGS.index(flag) + 1], True))

        def run() -> None:
            self.frame.variables.update(dict.fromkeys(FLAGS, False))
            action()

        self.branch(truth(self.frame.variables[flag]), skip, run)

    def jump(self, flag: str, result: Any = UNSET) -> None:
        self.frame.variables.update(dict.fromkeys(FLAGS[: FLAGS.index(flag) + 1], True))
        if flag == RETURNED:
            self.frame.variables[RESULT] = result

    def _Continue(self, node: ast.Continue) -> None:
        self.jump(JUMPED)

    def _Break(self, node: ast.Break) -> None:
        self.jump(BROKE)

    def _Return(self, node: ast.Return) -> None:
        self.jump(RETURNED, node.value and self.evaluate(node.value))

    def _For(self, node: ast.For) -> None:
        iterable = self.evaluate(node.iter)
        if isinstance(iterable, Items) and isinstance(iterable.items, range) and not iterable.state:
            iterable.lose_place()
            iterable = iterable.items  # It is reversed.
        here = builder().location
        is_counted = isinstance(iterable, LoopRange | RangeItems) or (
            isinstance(iterable, range) and not trace().unrolling.applies(here, iterable)
        )
        with self.at(node.iter):
            if is_counted:
                items = RangeItems.taking(iterable)
                bounds = items.counts.indices()
            else:
                iterator = iterate(iterable)
        if is_counted:
            self._loop(node, bounds, True, items.item)
        else:
            self._unroll(node, iterator)
        self._after_loop(node)

    def _unroll(self, node: ast.For, iterator: Iterator) -> None:
        state = trace()
        if (trips := state.unrolled_trips * iterator.remaining()) > MAX_STATEMENTS:
            raise CompileError(
                f"with the loops around it, this unrolls to {trips} trips, past the"
                f" limit of {MAX_STATEMENTS} statements; use `for` over range(...)"
            )
        outer, state.unrolled_trips = state.unrolled_trips, trips or state.unrolled_trips
        try:
            self._remaining_trips(node, iterator)
        finally:
            state.unrolled_trips = outer

    def _remaining_trips(self, node: ast.For, iterator: Iterator) -> None:
        forecast, ahead = limits.Forecast(), Lookahead(iterator)
        while (broke := self.frame.variables[BROKE]) is not True:
            if broke is not False and not ahead.is_harmless():
                self.unless(BROKE, functools.partial(self._remaining_trips, node, iterator))
                break
            if (item := iterator.advance()) is DONE:
                break
            self.unless(BROKE, functools.partial(self._trip, node, item))
            if not any(exits(node)):
                forecast.after_trip(iterator.remaining())
        ahead.finish()

    def _trip(self, node: ast.For | ast.While, item: Any) -> None:
        if isinstance(node, ast.For):
            self.assign(node.target, item)
        self.loop_depth += 1
        self.block(node.body)
        self.loop_depth -= 1

    def _after_loop(self, node: ast.For | ast.While) -> None:
        if node.orelse:
            raise CompileError("a loop cannot have an `else` inside a kernel; set a flag instead")
        variables = self.frame.variables
        variables[JUMPED] = variables[BROKE] = variables[RETURNED]

    def _While(self, node: ast.While) -> None:
        condition = self.condition(node.test)
        for _ in range(MAX_UNROLLED_TRIPS):
            if condition is not True or not self._unrolled_trip(node):
                break
            condition = self.frame.variables[BROKE] is False and self.condition(node.test)
        if condition is not False:
            endless: list[Value] = [Constant(bound, i64) for bound in (0, i64.limits[1], 1)]
            self._loop(node, endless, condition is True or number(condition))
            if isinstance(node.test, ast.Constant) and not exits(node)[0]:
                self.frame.variables[RETURNED] = True  # There is no other way out.
        self._after_loop(node)

    def _unrolled_trip(self, node: ast.While) -> bool:
        """Run a trip now if it only computes with constants, so that those stay constant.

        So too if it changes a shape or a length, which a run-time loop cannot.
        """
        before, depth = self.frame.variables, self.loop_depth
        self.frame.variables = before | dict.fromkeys(FLAGS, False)
        try:
            with builder().region() as region, cells.undone() as written:
                self._trip(node, None)
                latest = {name: settled(value) for name, value in self.frame.variables.items()}
        except CompileError:  # It may be right with run-time values, as `x[i - 1]` is for 0.
            self.frame.variables, self.loop_depth = before, depth
            return False
        after = self.frame.variables
        changed = [value for name, value in after.items() if value is not before.get(name)]
        if not region.ops and all(map(text.is_constant, [*changed, *written.values()])):
            cells.commit(written)
            trace().probes.move(region, builder().scopes[-1].region)
            return True
        self.frame.variables = before
        kept = before.keys() & latest.keys()  # An inner loop drops the outer one's GOES_ON.
        resizes = any(merging.is_resized(settled(before[name]), latest[name]) for name in kept)
        if not resizes or isinstance(node.test, ast.Constant) or isinstance(after[BROKE], Tile):
            return False
        self.frame.variables = before | dict.fromkeys(FLAGS, False)
        self._trip(node, None)
        return True

    def _loop(
        self,
        node: ast.For | ast.While,
        bounds: list[Value],
        starts: Any,
        item: Callable[[Tile], Any] = lambda count: count,
    ) -> None:
        state = trace()
        if state.loop_depth >= MAX_LOOP_DEPTH:
            raise CompileError(f"run-time loops nest more than {MAX_LOOP_DEPTH} deep; merge some")
        head = node.target if isinstance(node, ast.For) else node.test
        targets = subscripted_targets(node.body)
        lists = [name for name in targets if isinstance(self.frame.peek(name), FrozenList)]
        names = dict.fromkeys([*assigned_names([head, *node.body]), *lists])
        assigned = list(map(self.frame.key, names))
        before = {name: settled(value) for name, value in self.frame.variables.items()}
        since = cells.now()  # The lists that a trip starts with are its own.
        state.loop_depth += 1
        try:
            while True:
                self.frame.variables = before
                try:
                    return self._carry(node, bounds, starts, item, assigned, since)
                except _AlsoAssigns as found:
                    assigned += found.args
        finally:
            state.loop_depth -= 1

    def _carry(
        self,
        node: ast.For | ast.While,
        bounds: list[Value],
        starts: Any,
        item: Callable[[Tile], Any],
        assigned: list[str],
        since: int,
    ) -> None:
        breaks, returns = exits(node)
        ends_early = returns or breaks or isinstance(node, ast.While)

        def decide() -> None:
            goes_on = self.condition(node.test) if isinstance(node, ast.While) else True
            self.frame.variables[GOES_ON] = (
                goes_on if isinstance(goes_on, bool) else number(goes_on)
            )

        def trip(index: Tile, variables: Variables) -> Variables:
            merging.note_chosen(tuple(map(variables.get, assigned)))
            with cells.undone(settled, since) as written:
                self.frame.variables = cells.commit(variables) | dict.fromkeys(FLAGS, False)
                self._trip(node, item(index))
                if isinstance(node, ast.While):
                    self.frame.variables[GOES_ON] = False
                    self.unless(BROKE, decide)
                else:
                    self.frame.variables[GOES_ON] = negation(self.frame.variables[BROKE])
                after = {name: settled(value) for name, value in self.frame.variables.items()}
            if others := [cell for cell in written if cell not in variables]:
                raise _AlsoAssigns(*others)
            return after | written

        hidden = [GOES_ON] * ends_early + [RETURNED, RESULT] * returns
        shared = {c: settled(c.value) for c in assigned if type(c) is Cell and c.value is not EMPTY}
        variables = self.frame.variables | shared | {GOES_ON: starts}
        loop = LoopTracer(bounds, variables, hidden + assigned)
        starts_value = rules.coerce(starts, boolean) if ends_early else None
        after = loop.run(trip, self.frame.assigned_at, starts_value)
        merging.note_chosen(tuple(map(after.get, assigned)))
        self.frame.variables = cells.commit(after)
        del self.frame.variables[GOES_ON]
