"""Python that a kernel cannot follow is an error at its line."""

import dataclasses
import itertools
from typing import NamedTuple

import pytest
from support.python_programs import SCALE, SHAPE, Point, run

import tiledsl as tile

REFUSED = {}
Record = dataclasses.make_dataclass("Record", ["value"])


def refused(message):
    """The error is on the function's last line."""
    return lambda function: REFUSED.setdefault(function, message) and function


@refused("a loop carries only tiles and numbers")
def empty_tuple_grows_in_a_loop(mem, n, flag):
    items = ()
    for i in range(n):
        items += (i,)


@refused("a constant is needed here")
def long_loop_needs_a_constant(mem, n, flag):
    for i in range(65):
        mem[0] += (1, 2)[i % 2]


@refused("a list of the host's")
def append_to_a_global(mem, n, flag):
    SHAPE.append(n)


@refused("changed this list under another name")
def item_changed_in_a_loop_under_another_name(mem, n, flag):
    items = other = [0]
    for i in range(n):
        items[0] = i
    return other[0]


@refused("hashable constants, not a run-time int")
def run_time_key(mem, n, flag):
    return {1: 2}[n]


@refused(r"d = {\*\*d, key: value}")
def dict_is_changed(mem, n, flag):
    table = {}
    table["a"] = n


@refused("has shrunk since")
def list_shrinks_under_reversed(mem, n, flag):
    items = [1, 2, 3]
    return sum(items.pop(0) for _ in reversed(items))


@refused("build a new list")
def list_is_sorted_in_place(mem, n, flag):
    [2, 1].sort()


@refused("as a typing.NamedTuple")
def dataclass_made_in_a_kernel(mem, n, flag):
    return Record(n).value


@refused("past the limit of 64 items")
def going_over_a_long_tile(mem, n, flag):
    return all(tile.arange(65) < n)


@refused("does not search a tile")
def searching_a_tile(mem, n, flag):
    return n in tile.ones((2, 2))


@refused("past the limit of 4096 trips")
def a_huge_product(mem, n, flag):
    return itertools.product(range(99), repeat=9)


@refused("declare it `nonlocal n`")
def outer_variable_is_assigned(mem, n, flag):
    def bump():
        n += 1  # noqa: F823, F841

    return bump()


@refused("is used before it is set")
def captured_variable_hides_a_global(mem, n, flag):
    return SCALE + sum([lambda: SCALE][0]() for _ in "a") + (SCALE := 1)  # noqa: F823


@refused("on one branch")
def list_changes_on_one_branch(mem, n, flag):
    items = alias = [n]
    if flag:
        items += [1]
    return len(alias)


@refused("changed this list under another name")
def list_may_be_the_one_that_changes(mem, n, flag):
    first, second = [n], [2]
    either = first if flag else second
    first += [1]
    return len(either)


@refused("changed this list under another name")
def list_changes_through_one_that_a_loop_carries(mem, n, flag):
    carried, other = [n], [2]
    for _ in range(n):
        carried = other
    carried += [1]
    return len(other)


@refused("changed this list under another name")
def list_changes_in_an_earlier_trip(mem, n, flag):
    window = first = [n]
    for _ in range(n):
        window += [1]
        window = window[1:]
        mem[0] += len(first)


@refused("changed this list under another name")
def list_changes_in_a_later_trip(mem, n, flag):
    carried, other = [n], [2]
    for _ in range(n):
        carried += [1]
        carried = other if flag else carried[1:]


@refused("on one branch")
def shared_list_changes_on_one_branch(mem, n, flag):
    items = alias = [n]
    if flag:
        alias += [1]
    else:
        mem[0] = len(items := [2])
    return len(items)


@refused("whether this is a list or a tuple")
def list_or_tuple_is_compared(mem, n, flag):
    return ([1, n] if flag else (1, n)) == [1, n]


@refused("type of this may depend")
def list_or_tuple_leaves_a_loop(mem, n, flag):
    pair = 1, 2
    for _ in range(n):
        pair = [1, n]
    return isinstance(pair, list)


@refused("how much is left of this iterator")
def search_has_stopped_somewhere(mem, n, flag):
    items = reversed((1, 2, 3))
    return any(item == n for item in items) + sum(items)


@refused("how much is left of this iterator")
def iterator_in_a_run_time_loop(mem, n, flag):
    items = (i for i in (1, 2))
    for _ in range(n):
        mem[0] += sum(items)


@refused("type of this may depend")
def type_depends_on_a_branch(mem, n, flag):
    return isinstance(1 if flag else 2.5, int)


@refused("type of this may depend")
def type_depends_on_an_extreme(mem, n, flag):
    return isinstance(max(n, 2.5), int)


@refused("`is` cannot compare")
def identity_of_integers(mem, n, flag):
    return n is SCALE


@refused("which object this is")
def identity_depends_on_a_branch(mem, n, flag):
    a, b = tile.zeros(2), tile.ones(2)
    return (a if flag else b) is a


@refused("which object this is")
def identity_depends_on_a_loop(mem, n, flag):
    a = b = tile.zeros(2)
    for _ in range(n):
        b += 1
    return a is b


@refused("can be printed, but not compared")
def strings_are_compared(mem, n, flag):
    return str(n) == "3"


@refused("cannot be padded")
def string_is_padded(mem, n, flag):
    print(f"{n!s:5}")


@refused("only a `for` statement")
def range_as_a_condition(mem, n, flag):
    return 1 if range(n) else 2


@refused("load a tile first")
def view_is_compared(mem, n, flag):
    return mem == 0


@refused("given twice")
def keyword_is_repeated(mem, n, flag):
    return (lambda k: k)(k=1, **dict(k=2))  # noqa: C408


@refused("combining function cannot change `n`")
def combiner_has_an_effect(mem, n, flag):
    def add(a, b):
        nonlocal n
        n += 1
        return a + b

    return tile.reduce(tile.iota(4), 0, 0, add)


class Swapped(NamedTuple):
    y: int
    x: int


@refused("has no `x`")
def records_differ(mem, n, flag):
    return (Point(n, 1) if flag else Swapped(n, 1)).x


@pytest.mark.parametrize("function", REFUSED)
def test_what_a_kernel_cannot_follow_is_refused_at_its_line(function):
    with pytest.raises(tile.CompileError, match=REFUSED[function]) as caught:
        run.compile(tile.spec(4, tile.i64), function, 3, True)
    location = caught.value.location
    while location.function != function.__name__:
        location = location.caller
    assert location.line == max(line or 0 for _, _, line in function.__code__.co_lines())
