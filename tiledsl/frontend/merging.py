"""Run-time `if`: the variables that its arms set become its results.

Each variable is merged on its own. One that cannot be becomes `Unusable`, which is an error only
if the kernel goes on to read it.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ..ir.builder import Scope
from ..ir.core import Region, Value
from ..ir.dtypes import DType
from ..ir.types import Shape
from . import cells, choices, gaps, weak
from . import promotion as rules
from .cells import EMPTY, Cell
from .context import builder, trace
from .fingerprints import fingerprint
from .gaps import ALWAYS, NEVER, Gap, Gaps
from .iterators import Iterator as KernelIterator
from .lists import FrozenList, ListOrTuple
from .scopes import Unusable, settled
from .text import is_constant
from .tiles import Tile, describe

Variables = dict[str, Any]
UNSET: Any = object()
"""The value of a variable on a path that will never read it."""


class Form(NamedTuple):
    dtype: DType
    shape: Shape
    is_number: bool

    @staticmethod
    def of(leaf: Any) -> Form:
        return Form(rules.dtype_of(leaf), rules.shape_of(leaf), rules.is_number(leaf))

    def meet(self, other: Form) -> Form | None:
        """The form that holds both. Only Python numbers adapt."""
        if self == other:
            return self
        loose, firm = sorted((self, other), key=lambda f: (not f.is_number, rules.level(f.dtype)))
        adapts = loose.is_number and rules.level(loose.dtype) <= rules.level(firm.dtype)
        if adapts and firm.is_number:
            trace().widened.add(rules.level(loose.dtype))
        return firm if adapts else None

    def value(self, leaf: Any) -> Value:
        return builder().broadcast(rules.coerce(leaf, self.dtype), self.shape)


class Mismatch(Exception):
    """Two values of a variable cannot become one."""

    def __init__(self, *values: Any) -> None:
        super().__init__(*map(describe, values))
        self.values = values
        self.iterators = tuple(each.place for each in values if isinstance(each, KernelIterator))
        self.advice = f". {choices.RULE}" if any(map(choices.form_of, values)) else ""


def pairs(a: Any, b: Any) -> Iterator[tuple[Any, Any]]:
    """The matching leaves of two nests of tuples."""
    if isinstance(a, tuple) and isinstance(b, tuple) and len(a) == len(b):
        for left, right in zip(a, b):
            yield from pairs(left, right)
    else:
        yield a, b


def rebuild(nest: Any, leaves: Iterator[Any]) -> Any:
    if not isinstance(nest, tuple):
        return next(leaves)
    items = [rebuild(item, leaves) for item in nest]
    if all(map(operator.is_, items, nest)):
        return nest
    if isinstance(nest, FrozenList):
        return FrozenList(items, nest)
    return nest._make(items) if hasattr(nest, "_make") else _plain(items, nest)


def _plain(items: list[Any], *nests: Any) -> tuple[Any, ...]:
    may_be_list = any(isinstance(nest, FrozenList | ListOrTuple) for nest in nests)
    return ListOrTuple(items) if may_be_list else tuple(items)


def is_resized(old: Any, new: Any) -> bool:
    if isinstance(old, tuple) and isinstance(new, tuple):
        return old is not new and (len(old) != len(new) or any(map(is_resized, old, new)))
    are_tiles = isinstance(old, Tile) and isinstance(new, Tile)
    return are_tiles and bool(old.shape) and old.shape != new.shape


def is_numeric(leaf: Any) -> bool:
    return isinstance(leaf, Tile | int | float)


def same(a: Any, b: Any) -> bool:
    return a is b or fingerprint(a) == fingerprint(b)


def note_chosen(value: Any) -> None:
    """`value` comes out of a run-time branch or loop, so in Python it may be an earlier object."""
    trace().chosen.update((id(leaf), leaf) for leaf, _ in pairs(value, value))


def quoted(name: str) -> str:
    return f"`{name}`" if name.isidentifier() else name


def placeholder(value: Any) -> Any:
    """Something that merges with `value`, for a path that never set it."""
    if isinstance(value, tuple):
        return rebuild(value, (placeholder(leaf) for leaf, _ in pairs(value, value)))
    if form := choices.form_of(value):
        return choices.Blank.like(form)
    return False if isinstance(value, Tile) else value if is_constant(value) else None


def _common_form(a: Any, b: Any) -> Form:
    form = Form.of(a).meet(Form.of(b)) if is_numeric(a) and is_numeric(b) else None
    if form is None:
        raise Mismatch(a, b)
    return form


def common_nest(a: Any, b: Any) -> Any:
    """`a`, in containers that can stand for those of `b` too."""
    if a is b or not (isinstance(a, tuple) and isinstance(b, tuple)):
        return a
    items = list(map(common_nest, a, b))
    if isinstance(a, FrozenList) and isinstance(b, FrozenList):
        return FrozenList(items, a, b)
    if hasattr(a, "_fields") and hasattr(b, "_fields") and a._fields != b._fields:
        return tuple(items)  # A field's name would pick the wrong item.
    return a._make(items) if hasattr(a, "_make") else _plain(items, a, b)


def _condition(gap: Gap, conditions: dict[Gap, Value]) -> Value:
    return conditions.get(gap, NEVER)


def _value_if(gap: Gap, is_there: bool, shape: Shape) -> Value:
    return gap.value if is_there else gaps.nothing_missing(gap, shape)


def branch(
    condition: Value,
    arms: Sequence[Callable[[], Variables]],
    adjust: Callable[[Variables, Variables], None] = lambda own, other: None,
) -> Variables:
    """Trace both arms of an `if`, `adjust` each one's variables by the other's, and merge them."""
    build = builder()
    location, scopes, outcomes = build.location, [Scope(Region()), Scope(Region())], []
    for scope, arm in zip(scopes, arms):
        with build.inside(scope), cells.undone(settled) as written:
            outcome = {name: settled(value) for name, value in arm().items()}
        outcomes.append(outcome | written)
    build.location = location
    first, second = outcomes
    for own, other in ((first, second), (second, first)):
        with cells.undone():  # The lists that the arm left alone are read as it saw them.
            cells.commit(own)
            unwritten = [c for c in other if type(c) is Cell and c not in own]
            own |= {c: settled(c.value) for c in unwritten if c.value is not EMPTY}
    adjust(first, second)
    adjust(second, first)
    op_results: list[Value] = []
    yields: list[list[Value]] = [[], []]

    def result_of(*makers: Callable[[], Value]) -> Value:
        values = []
        for scope, make in zip(scopes, makers):
            with build.inside(scope):
                values.append(make())
        # As a select, it stays visible to the host's checks and to loops.
        is_ready = max(map(build.depth, values)) < len(build.scopes)
        if is_ready and values[0].is_scalar:
            return build.elementwise("select", condition, *values)
        for own, value in zip(yields, values):
            own.append(value)
        op_results.append(Value(values[0].type))
        return op_results[-1]

    def merge_gaps(own: Sequence[Gaps], shape: Shape) -> Iterator[tuple[Gap, Value]]:
        """Each plain gap once, with whether it is there. A loop can then still tell them apart."""
        if set(own[0]) == set(own[1]):
            yield from ((gap, ALWAYS) for gap in own[0])
            return
        found = []
        for scope, missing in zip(scopes, own):
            with build.inside(scope):
                found.append(gaps.conditions(missing, shape))
        for plain in gaps.union(*found):
            applies = result_of(*(functools.partial(_condition, plain, each) for each in found))
            if build.depth(plain.value) >= len(build.scopes):  # It was made inside its arm.
                value = (
                    functools.partial(_value_if, plain, plain in each, shape) for each in found
                )
                plain = replace(plain, value=result_of(*value))
            yield plain, applies

    def merge_views(a: Any, b: Any, own: choices.Form) -> Callable[[], Any]:
        if (form := own.meet(choices.form_of(b))) is None:
            raise Mismatch(a, b)
        found = []
        for scope, leaf in zip(scopes, (a, b)):
            with build.inside(scope):
                found.append(choices.values_of(leaf, form))
        values = [x if x is y else result_of(lambda x=x: x, lambda y=y: y) for x, y in zip(*found)]  # type: ignore[misc]

        def make() -> Any:
            note_chosen(made := form.made_of(values))
            return made

        return make

    def merge_leaf(a: Any, b: Any) -> Callable[[], Any]:
        """The leaf is made later, since its gaps need the results of the `if`."""
        if same(a, b):
            return lambda: a
        if own := choices.form_of(a):
            return merge_views(a, b, own)
        form = _common_form(a, b)
        value = result_of(lambda: form.value(a), lambda: form.value(b))
        missing = list(merge_gaps([rules.gaps_of(a), rules.gaps_of(b)], form.shape))
        twin = None
        if weak.needs_twin(form.dtype, [a, b]):
            twin = result_of(
                *(functools.partial(weak.twin_of, leaf, form.shape) for leaf in (a, b))
            )

        def make() -> Tile:
            left = gaps.union(gaps.only_when(*pair, form.shape) for pair in missing)
            note_chosen(made := Tile(value, left, is_number=form.is_number, twin=twin))
            return made

        return make

    merged: Variables = {}
    leaves: dict[str, list[Callable[[], Any]]] = {}
    where = f"the `if` on line {location.line}" if location else "an `if`"
    for name in first | second:
        a, b = first.get(name), second.get(name)
        if (a is UNSET) != (b is UNSET) and not isinstance(
            known := b if a is UNSET else a, Unusable
        ):
            a, b = (placeholder(known) if each is UNSET else each for each in (a, b))
        if name not in first or name not in second:
            merged[name] = Unusable(
                f"`{name}` is set on only one branch of {where}; set it before", is_unset=True
            )
        elif isinstance(a, Unusable) or isinstance(b, Unusable):
            faults = [each for each in (a, b) if isinstance(each, Unusable)]
            merged[name] = min(faults, key=lambda fault: fault.is_unset)
        elif a is b:
            merged[name] = a
        else:
            try:
                leaves[name] = [merge_leaf(*pair) for pair in pairs(a, b)]
                merged[name] = common_nest(a, b)
            except Mismatch as fault:
                merged[name] = Unusable(
                    f"{quoted(name)} is {fault.args[0]} on one branch of {where} and"
                    f" {fault.args[1]} on the other; only tiles and numbers of one dtype and shape"
                    f" can differ{fault.advice}",
                    iterators=fault.iterators,
                )
    for scope, values in zip(scopes, yields):
        with build.inside(scope):
            build.finish(values)
    build.adopt(build.op("if", [condition], regions=[s.region for s in scopes]), op_results)
    for name, makers in leaves.items():
        merged[name] = rebuild(merged[name], (make() for make in makers))
    return cells.commit(merged)


def either(condition: Value, chosen: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    """The value of a run-time `chosen() if condition else otherwise()`."""
    arms = [lambda: {"the value": chosen()}, lambda: {"the value": otherwise()}]
    result = branch(condition, arms)["the value"]
    if isinstance(result, Unusable):
        raise result.error()
    return result
