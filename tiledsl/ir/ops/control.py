"""Ops for the grid, for control flow, and for talking to the host."""

from __future__ import annotations

from types import FunctionType
from typing import Any, NamedTuple

from ...errors import DeviceError, LaunchError
from ..core import Op, Region, Value
from ..dtypes import boolean
from ..formatting import format_print
from ..types import TileType
from .effects import Effect
from .kinds import Machine, declare, expect_tiles, expect_types
from .signatures import expect, optional


def _blocks_rule(op: Op) -> None:
    expect_types(op.results, op.operands, "results")


@declare("blocks", "extents: index*", _blocks_rule, Effect.WRITES)
def _blocks(machine: Machine, op: Op, *extents: Any) -> Any:
    """Declare the grid's extents, and give this block's place in it."""
    return [result.dtype.numpy.type(index) for result, index in zip(op.results, machine.block)]


def _for_rule(op: Op) -> None:
    start, stop, step, *carried = op.operands
    (body,) = op.regions
    expect_types([stop, step], [start, start], "bounds")
    expect_types(body.arguments, [start, *carried], "body arguments")
    expect_types(body.yielded, carried, "yielded values")
    expect_types(op.results, carried, "results")
    expect(not ends_early(op) or carried[0].type == TileType(boolean), "needs a bool to break on")


class Loop(NamedTuple):
    """The parts of a `for`."""

    start: Value
    stop: Value
    step: Value
    initial: list[Value]
    counter: Value
    carries: list[Value]
    """The carried values, as a trip finds them."""
    body: Region

    @staticmethod
    def of(op: Op) -> Loop:
        (start, stop, step, *initial), (body,) = op.operands, op.regions
        return Loop(start, stop, step, initial, body.arguments[0], body.arguments[1:], body)

    @property
    def bounds(self) -> list[Value]:
        return [self.start, self.stop, self.step]


def ends_early(loop: Op) -> bool:
    return bool(loop.attributes.get("breaks"))


@declare(
    "for",
    "start: index, stop: index, step: index, initial: held*",
    _for_rule,
    regions=1,
    breaks=optional(bool),
    edge=optional(bool),
)
def _for(machine: Machine, op: Op, start: Any, stop: Any, step: Any, *first: Any) -> Any:
    """Python's `range`, but a step of zero makes no trips.

    With `breaks`, it also ends as soon as its first carried value is false. `edge` marks the
    trips that peeling left.
    """
    carried, index_type = list(first), op.operands[0].dtype.numpy.type
    for index in range(int(start), int(stop), int(step)) if step else ():
        if ends_early(op) and not carried[0]:
            break
        carried = machine.run(op.regions[0], [index_type(index), *carried])
    return carried


def _if_rule(op: Op) -> None:
    expect_tiles(op.results)
    for branch in op.regions:
        expect(not branch.arguments, "has branches without arguments")
        expect_types(branch.yielded, op.results, "yielded values")


@declare("if", "condition: bool", _if_rule, regions=2)
def _if(machine: Machine, op: Op, condition: Any) -> Any:
    """Runs one of its two regions, and gives what that yields."""
    return machine.run(op.regions[0 if condition else 1], [])


@declare(
    "yield", "values: held*", lambda op: expect(not op.results, "has no results"), Effect.READS
)
def _yield(*_: Any) -> Any:
    """Ends a region, and hands values to the op that holds it."""
    return []


def _check_rule(op: Op) -> None:
    expect(not op.results, "has no results")
    expect(all(isinstance(text, str) for text in op["text"]), "needs strings as its text")
    expect(len(op["text"]) == len(op.operands), "needs text around each value that it shows")


def check_message(op: Op, values: tuple[Any, ...]) -> str:
    shown = "".join(f"{value}{text}" for value, text in zip(values, op["text"][1:]))
    where = f"\n{op.location.excerpt()}" if op.location else ""
    return f"{op['text'][0]}{shown}{where}"


@declare(
    "require",
    "condition: bool, shown: scalar*",
    _check_rule,
    Effect.WRITES,
    text=tuple,
    static=optional(int, bool),
)
def _require(_: Machine, op: Op, condition: Any, *values: Any) -> Any:
    """A check on the host, before any block runs.

    With `static`, it says that the kernel was traced for that value of what it shows.
    """
    if not condition:
        raise LaunchError(check_message(op, values))
    return []


@declare("assert", "condition: bool, shown: scalar*", _check_rule, Effect.WRITES, text=tuple)
def _assert(machine: Machine, op: Op, condition: Any, *values: Any) -> Any:
    """A check on the device."""
    if not condition:
        raise DeviceError(f"in block {machine.block}: {check_message(op, values)}")
    return []


def _print_rule(op: Op) -> None:
    expect(all(isinstance(s, str) for s in op["text"] + op["formats"]), "needs strings")
    expect(len(op.operands) == 2 * len(op["formats"]), "needs a value and a mask for each format")
    expect(len(op["text"]) == len(op["formats"]) + 1, "needs text around each value")
    expect(not op.results, "has no results")
    for value, mask in zip(op.operands[::2], op.operands[1::2]):
        expect(mask.dtype is boolean and mask.shape in ((), value.shape), "has a bad mask")


@declare(
    "print",
    "values_and_masks: tile*",
    _print_rule,
    Effect.WRITES,
    text=tuple,
    formats=tuple,
    scratch=optional(int),
)
def _print(_: Machine, op: Op, *operands: Any) -> Any:
    """Each value comes with a mask of the positions that are present."""
    print(format_print(op, operands), end="")
    return []


@declare(
    "probe",
    "values: any*",
    lambda op: expect(not op.results, "has no results"),
    Effect.WRITES,
    action=FunctionType,
)
def _probe(machine: Machine, op: Op, *values: Any) -> Any:
    """Shows values to Python, for debugging. Only the `cpu` device's copy of a kernel has one."""
    op["action"](machine, values)
    return []
