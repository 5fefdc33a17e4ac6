"""The choices that tuning has for one kernel, and how each is applied to a call."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ..codegen.targets import OPTION_NAMES, Options
from ..errors import CompileError, LaunchError
from ..frontend.parameters import Parameter, Role
from ..runtime.arrays import Partitioned, Ragged, partition
from ..runtime.launch.arguments import refuse
from .constants import encode, spelling

Space = Mapping[str, Iterable[Any]] | Iterable[Mapping[str, Any]]


class Candidate:
    def __init__(self, settings: Mapping[str, Any], parameters: Sequence[Parameter]) -> None:
        roles = {p.name: p.role for p in parameters if p.role in (Role.OUT, Role.CONST)}
        self.settings = dict(settings)
        self.pieces: dict[str, Any] = {}
        self.constants: dict[str, Any] = {}
        self.options: dict[str, Any] = {}
        self.saved: dict[str, Any] = {}
        """The settings as a tuning record has them."""
        for name, value in settings.items():
            if name not in roles and name not in OPTION_NAMES:
                known = ", ".join([*roles, *OPTION_NAMES])
                raise CompileError(f"cannot tune `{name}`; this kernel has {known}")
            try:
                self.saved[name] = encode(value)
                if roles.get(name) is Role.OUT:
                    self.pieces[name] = partition(None, value).piece
                else:
                    (self.constants if name in roles else self.options)[name] = value
            except (TypeError, LaunchError) as error:
                raise CompileError(f"cannot tune `{name}`: {error}") from None
        Options(**self.options)

    def __str__(self) -> str:
        settings = self.settings.items()
        return ", ".join(f"{name}={getattr(value, '__name__', value)}" for name, value in settings)

    def complete(self, parameters: Sequence[Parameter], given: Iterable[Any]) -> list[Any]:
        """The value of each parameter. `given` lacks the constants that are tuned."""
        rest, values = iter(given), []
        for parameter in parameters:
            value = (
                self.constants[parameter.name] if parameter.name in self.constants else next(rest)
            )
            piece = self.pieces.get(parameter.name)
            if piece is not None and value is not None:
                value = _with_piece(parameter, value, piece)
            values.append(value)
        return values


def _with_piece(parameter: Parameter, value: Any, piece: Any) -> Any:
    if type(value) is Partitioned:
        raise refuse(parameter, "has tuned pieces, so pass the array without a partition")
    if type(value) is not Ragged:
        return partition(value, piece)
    if value.piece is not None:
        raise refuse(parameter, "has tuned pieces, so pass tile.partition(array, offsets=offsets)")
    return value._replace(piece=piece)


def read_space(space: Space, parameters: Sequence[Parameter]) -> dict[str, Candidate]:
    """Each candidate in order, by its spelling."""
    if isinstance(space, Mapping):
        for name, values in space.items():
            if not isinstance(values, Iterable) or isinstance(values, str):
                raise CompileError(f"give `{name}` a list of values to try, not {values!r}")
        listed = [dict(zip(space, values)) for values in itertools.product(*space.values())]
    else:
        listed = list(space) if isinstance(space, Iterable) else []  # type: ignore[arg-type]
    if not listed or not all(isinstance(each, Mapping) for each in listed):
        raise CompileError("autotune takes a dict of lists, or a list of dicts, that is not empty")
    candidates: dict[str, Candidate] = {}
    for each in (Candidate(settings, parameters) for settings in listed):
        if candidates.setdefault(spelling(each.saved), each).constants != each.constants:
            raise CompileError(
                f"two candidates are both saved as {each}; name their functions apart"
            )
    if len({frozenset(each.pieces | each.constants) for each in candidates.values()}) > 1:
        raise CompileError("every candidate must set the same parameters")
    return candidates
