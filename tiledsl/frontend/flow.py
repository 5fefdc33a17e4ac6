"""Blocks of statements, `if`, loops, and the jumps out of them.

The IR has no jumps. `break`, `continue` and `return` set hidden variables, which merge like any
other, and the statements that follow run only where those are clear.
"""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ..errors import CompileError
from ..ir.core import Constant, Value
from ..ir.dtypes import boolean, i64
from . import merging, text
from . import promotion as rules
from .context import builder, trace
from .expressions import Expressions, negation, truth
from .loops import Loop
from .merging import UNSET, Variables
from .python_builtins import MAX_UNROLLED_TRIPS, LoopRange, items_of
from .scopes import Unusable
from .source import Definition
from .tiles import Tile, number

MAX_STATEMENTS = 100_000
MAX_LOOP_DEPTH = 8
"""A loop's body is traced two or three times, and so an inner loop's many more."""
# Each of these implies the one before it.
JUMPED, BROKE, RETURNED = FLAGS = "$jumped", "$broke", "$returned"
RESULT, GOES_ON = "the result", "$goes_on"


def _own_nodes(nodes: Sequence[ast.AST], *opaque: type[ast.AST]) -> Iterator[ast.AST]:
    """Every node in order, except inside nested functions, comprehensions and `opaque` nodes."""
    pending = list(reversed(nodes))
    while pending:
        yield (node := pending.pop())
        if not isinstance(node, (Definition, ast.ListComp, ast.GeneratorExp, *opaque)):
            pending += reversed(list(ast.iter_child_nodes(node)))


def _assigned_names(nodes: Sequence[ast.AST]) -> list[str]:
    names = [
        node.id if isinstance(node, ast.Name) else node.name
        for node in _own_nodes(nodes)
        if isinstance(node, ast.FunctionDef)
        or (isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))
    ]
    return list(dict.fromkeys(names))


def _always_jumps(body: Sequence[ast.stmt]) -> bool:
    if body and isinstance(last := body[-1], ast.If):
        return _always_jumps(last.body) and _always_jumps(last.orelse)
    return bool(body) and isinstance(body[-1], ast.Return | ast.Break | ast.Continue)


class Flow(Expressions):
    loop_depth = 0

    def function_body(self) -> Any:
        body = self.frame.source.definition.body
        if isinstance(body, ast.expr):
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
        state = trace()
        for place, statement in enumerate(body):
            with self.at(statement):
                if self.frame.variables[JUMPED] is not False:
                    flag = JUMPED if self.loop_depth else RETURNED
                    self.unless(flag, functools.partial(self.block, body[place:]))
                    return
                state.statements += 1
                if state.statements > MAX_STATEMENTS:
                    raise CompileError(
                        f"unrolled and inlined, the kernel is past the limit of {MAX_STATEMENTS}"
                        " statements; use `for` over range(...)"
                    )
                if not isinstance(statement, ast.If):
                    getattr(self, f"_{type(statement).__name__}", self.unsupported)(statement)
                elif self._if(statement, body, place):
                    return

    def _if(self, node: ast.If, body: Sequence[ast.stmt], place: int) -> bool:
        """True if it has also run the rest of `body`."""
        arms, condition = [node.body, node.orelse], self.condition(node.test)
        # After `if ...: return`, the rest is simply the other arm.
        takes_rest = not isinstance(condition, bool) and any(map(_always_jumps, arms))
        if takes_rest:
            arms = [arm if _always_jumps(arm) else [*arm, *body[place + 1 :]] for arm in arms]
        self.branch(condition, *(functools.partial(self.block, arm) for arm in arms))
        return takes_rest

    def condition(self, test: ast.expr) -> bool | Value:
        with self.at(test):
            return truth(self.evaluate(test))

    def branch(self, condition: bool | Value, *arms: Callable[[], None]) -> None:
        if isinstance(condition, bool):
            arms[0 if condition else 1]()
            return
        before = self.frame.variables

        def traced(arm: Callable[[], None]) -> Variables:
            self.frame.variables = dict(before)
            arm()
            return self.frame.variables

        def forget_dead(own: Variables, other: Variables) -> None:
            """What an arm that has jumped cannot pass on need not agree with the other arm."""
            for name, value in other.items() if own[JUMPED] is True else ():
                held = own.get(name, UNSET)
                is_unset = held is UNSET or (isinstance(held, Unusable) and held.is_unset)
                if name not in (*FLAGS, RESULT) and (is_unset or own[RETURNED] is True):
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
        if isinstance(iterable, range):
            iterable = LoopRange((iterable.start, iterable.stop, iterable.step))
        with self.at(node.iter):
            if isinstance(iterable, LoopRange):
                bounds = [rules.as_index(bound, "a range's bound") for bound in iterable.bounds]
                if bounds[2] == Constant(0, i64):
                    raise CompileError("a range's step cannot be zero")
            else:
                items = items_of(iterable)
        if isinstance(iterable, LoopRange):
            self._loop(node, bounds, True)
        else:
            self._unroll(node, items)
        self._after_loop(node)

    def _unroll(self, node: ast.For, items: Sequence[Any]) -> None:
        state = trace()
        if (trips := state.unrolled_trips * len(items)) > MAX_STATEMENTS:
            raise CompileError(
                f"with the loops around it, this unrolls to {trips} trips, past the"
                f" limit of {MAX_STATEMENTS} statements; use `for` over range(...)"
            )
        outer, state.unrolled_trips = state.unrolled_trips, trips
        try:
            for item in items:
                self.unless(BROKE, functools.partial(self._trip, node, item))
        finally:
            state.unrolled_trips = outer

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
            if condition is not True or not self._trip_on_constants(node):
                break
            condition = self.frame.variables[BROKE] is False and self.condition(node.test)
        if condition is not False:
            endless: list[Value] = [Constant(bound, i64) for bound in (0, i64.limits[1], 1)]
            self._loop(node, endless, condition is True or number(condition))
            own = _own_nodes(node.body, ast.For, ast.While)
            if isinstance(node.test, ast.Constant) and not any(
                isinstance(n, ast.Break) for n in own
            ):
                self.frame.variables[RETURNED] = True  # There is no other way out.
        self._after_loop(node)

    def _trip_on_constants(self, node: ast.While) -> bool:
        """Run a trip now if it only computes with constants, so that those stay constant."""
        before, depth = self.frame.variables, self.loop_depth
        self.frame.variables = before | dict.fromkeys(FLAGS, False)
        try:
            with builder().region() as region:
                self._trip(node, None)
        except CompileError:  # It may be right with run-time values, as `x[i - 1]` is for 0.
            self.frame.variables, self.loop_depth = before, depth
            return False
        after = self.frame.variables
        changed = [value for name, value in after.items() if value is not before.get(name)]
        if region.ops or not all(map(text.is_constant, changed)):
            self.frame.variables = before
        return self.frame.variables is after

    def _loop(self, node: ast.For | ast.While, bounds: list[Value], starts: Any) -> None:
        returns = any(isinstance(each, ast.Return) for each in _own_nodes(node.body))
        breaks = any(isinstance(n, ast.Break) for n in _own_nodes(node.body, ast.For, ast.While))
        ends_early = returns or breaks or isinstance(node, ast.While)

        def decide() -> None:
            goes_on = self.condition(node.test) if isinstance(node, ast.While) else True
            self.frame.variables[GOES_ON] = (
                goes_on if isinstance(goes_on, bool) else number(goes_on)
            )

        def trip(index: Tile, variables: Variables) -> Variables:
            self.frame.variables = variables | dict.fromkeys(FLAGS, False)
            self._trip(node, index)
            if isinstance(node, ast.While):
                self.frame.variables[GOES_ON] = False
                self.unless(BROKE, decide)
            else:
                self.frame.variables[GOES_ON] = negation(self.frame.variables[BROKE])
            return self.frame.variables

        hidden = [GOES_ON] * ends_early + [RETURNED, RESULT] * returns
        assigned = _assigned_names(
            [*([node.target] if isinstance(node, ast.For) else []), *node.body]
        )
        loop = Loop(bounds, self.frame.variables | {GOES_ON: starts}, hidden + assigned)
        starts_value = rules.coerce(starts, boolean) if ends_early else None
        state = trace()
        if state.loop_depth >= MAX_LOOP_DEPTH:
            raise CompileError(f"run-time loops nest more than {MAX_LOOP_DEPTH} deep; merge some")
        state.loop_depth += 1
        try:
            self.frame.variables = loop.run(trip, self.frame.assigned_at, starts_value)
        finally:
            state.loop_depth -= 1
        del self.frame.variables[GOES_ON]
