"""Takes a call's values apart, so that the rest of a launch sees one thing for each parameter.

A tuple spreads into its members, and a ragged partition into a plain one and its offsets. A scalar
that is given as an array becomes a `Tensor`. The parameters that result are the call's leaves.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from ...frontend.parameters import Parameter, Role
from ..arrays import Array, Partitioned, Ragged, Spec
from ..arrays.foreign import is_foreign_array
from .arguments import refuse

Leaves = tuple[Parameter, ...]


def is_any_array(value: Any) -> bool:
    return isinstance(value, Array | Spec) or is_foreign_array(value)


def check_members(parameter: Parameter, value: Any) -> None:
    if isinstance(value, Partitioned | Ragged | Spec) or not isinstance(value, tuple | list):
        wanted = "a list of arrays" if parameter.is_list else "a tuple"
        raise refuse(parameter, f"must be {wanted}, not {type(value).__name__}")
    if parameter.fields and getattr(value, "_fields", parameter.fields) != parameter.fields:
        raise refuse(parameter, f"must have the fields {', '.join(parameter.fields)}")
    if parameter.has_fixed_length and len(value) != len(parameter.members):
        raise refuse(parameter, f"must have {len(parameter.members)} items, not {len(value)}")


def members_of(parameter: Parameter, value: Any) -> list[tuple[Parameter, Any]]:
    """Of a tuple or a list, each with its own parameter."""
    check_members(parameter, value)
    return [(parameter.member(place), item) for place, item in enumerate(value)]


def spread(parameters: Sequence[Parameter], values: Sequence[Any]) -> tuple[Leaves, list[Any]]:
    """The leaves, and a value for each. Spreading those again changes nothing."""
    leaves: list[Parameter] = []
    flat: list[Any] = []
    outs: list[tuple[Parameter, Any]] = []
    for parameter, value in _flattened(zip(parameters, values)):
        if parameter.role is Role.OUT and value is not None:
            outs.append((parameter, value))
            value = Partitioned._make(value[:2]) if type(value) is Ragged else value
        elif parameter.dtype and type(value) not in (int, float) and is_any_array(value):
            parameter = parameter.as_array
        leaves.append(parameter)
        flat.append(value)
    for first, ragged in outs:
        if type(ragged) is Ragged:
            _check_ragged(first, ragged, outs)
            return (*leaves, first.offsets), [*flat, ragged.offsets]
    return tuple(leaves), flat


def _flattened(pairs: Iterable[tuple[Parameter, Any]]) -> Iterator[tuple[Parameter, Any]]:
    """Not nested in its caller: a closure that calls itself is a cycle, and keeps arrays alive."""
    for parameter, value in pairs:
        if parameter.role is not Role.TUPLE:
            yield parameter, value
            continue
        members = [] if value is None and parameter.optional else members_of(parameter, value)
        if parameter.optional or not parameter.has_fixed_length:
            yield parameter.length, None if value is None else len(members)
        yield from _flattened(members)


def _check_ragged(first: Parameter, ragged: Ragged[Any], outs: list[tuple[Parameter, Any]]) -> None:
    for parameter, out in outs:
        if type(out) is not Ragged or out.offsets is not ragged.offsets:
            raise refuse(parameter, f"must be partitioned by the same offsets as `{first.name}`")
        if not out.piece:
            raise refuse(parameter, "has offsets, so its pieces need a shape, of one axis or more")


def replace_arrays(
    parameters: Sequence[Parameter], values: Sequence[Any], change: Callable[[Parameter, Any], Any]
) -> list[Any]:
    """The same call with `change(leaf, array)` for each array, wherever it lies."""
    offsets: dict[int, Any] = {}
    return [
        _replaced(parameter, value, change, offsets) for parameter, value in zip(parameters, values)
    ]


def _replaced(
    parameter: Parameter,
    value: Any,
    change: Callable[[Parameter, Any], Any],
    offsets: dict[int, Any],
) -> Any:
    if value is None or parameter.role is Role.CONST:
        return value
    if parameter.role is Role.TUPLE or parameter.is_list:
        return tuple(_replaced(*each, change, offsets) for each in members_of(parameter, value))
    if parameter.dtype is not None:
        return change(parameter.as_array, value) if is_any_array(value) else value
    if type(value) is Partitioned:
        return Partitioned(change(parameter, value.array), value.piece)
    if type(value) is Ragged:
        if id(value.offsets) not in offsets:
            offsets[id(value.offsets)] = change(parameter.offsets, value.offsets)
        return Ragged(change(parameter, value.array), value.piece, offsets[id(value.offsets)])
    return change(parameter, value)


def arrays_in(
    parameters: Sequence[Parameter], values: Sequence[Any]
) -> list[tuple[Parameter, Any]]:
    found: list[tuple[Parameter, Any]] = []
    replace_arrays(parameters, values, lambda *pair: found.append(pair))
    return found
