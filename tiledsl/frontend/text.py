"""Strings with run-time values in them, for `print` and `assert`."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

from ..errors import CompileError
from ..ir.dtypes import DType
from . import gaps
from .context import builder, split_message
from .host_values import leaves, observe
from .tiles import Tile

_FIRST_MARK, _MARK = 0x100000, "([\U00100000-\U0010ffff])"
"""Characters of Unicode's last private plane."""


@dataclass(frozen=True, eq=False)
class Field:
    tile: Tile
    spec: str


@dataclass(frozen=True, eq=False)
class Text:
    parts: tuple[str | Field, ...]

    def __repr__(self) -> str:
        return "a string with run-time values"

    def __add__(self, other: str | Text) -> str | Text:
        return formatted(operator.add, self, other)

    def __radd__(self, other: str) -> str | Text:
        return formatted(operator.add, other, self)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, str | Text):
            raise CompileError(f"{self} can be printed, but not compared")
        return False


def is_run_time(value: Any) -> bool:
    return any(isinstance(leaf, Tile | Text) for leaf in leaves(value))


def is_constant(value: Any) -> bool:
    """Whether `value` holds nothing of the IR."""
    if isinstance(value, tuple):
        return all(map(is_constant, value))
    return value is None or isinstance(value, int | float | str | DType)


def parts_of(value: Any) -> list[str | Field]:
    shown = value if isinstance(value, Text) else formatted(format, value)
    return list(shown.parts) if isinstance(shown, Text) else [shown]


def formatted(render: Callable[..., str], /, *args: Any, **kwargs: Any) -> str | Text:
    """Let Python make a string, with a mark for each run-time value; the marks become fields."""
    if not is_run_time((args, kwargs)):
        result: str = observe(render, *args, **kwargs)
        return result

    def attempt(width: int) -> tuple[str, list[Field]]:
        marks = _Marks(width)
        return observe(render, *marks.put_in(args), **marks.put_in(kwargs)), marks.fields

    (text, fields), (wider, _) = attempt(1), attempt(2)
    if re.sub(_MARK, r"\1\1", text) != wider:
        raise CompileError(
            "a run-time value cannot be padded, cut or quoted as text; give the number a format"
            " of its own, as in f'{n:8d}'"
        )
    pieces = re.split(_MARK, text)
    return join([fields[ord(p) - _FIRST_MARK] if n % 2 else p for n, p in enumerate(pieces)])


class _Marks:
    def __init__(self, width: int) -> None:
        self.width, self.fields = width, list[Field]()

    def mark(self, field: Field) -> str:
        try:
            format(0.0 if field.tile.dtype.is_float else 0, field.spec)
        except ValueError:
            raise CompileError(f"`{field.spec}` is not a format for {field.tile}") from None
        self.fields.append(field)
        return chr(_FIRST_MARK + len(self.fields) - 1) * self.width

    def put_in(self, value: Any) -> Any:
        if isinstance(value, Tile):
            return _Marked(value, self)
        if isinstance(value, Text):
            return "".join(p if isinstance(p, str) else self.mark(p) for p in value.parts)
        if isinstance(value, dict):
            return {key: self.put_in(item) for key, item in value.items()}
        if isinstance(value, tuple):
            return getattr(value, "_make", type(value))(map(self.put_in, value))
        return value


@dataclass(frozen=True, eq=False, repr=False)
class _Marked:
    tile: Tile
    marks: _Marks

    def __format__(self, spec: str) -> str:
        return self.marks.mark(Field(self.tile, spec))

    def __repr__(self) -> str:
        return format(self)

    def __index__(self) -> NoReturn:
        raise CompileError("% formats a run-time value only with %s; use an f-string")


def join(parts: list[str | Field]) -> str | Text:
    text, fields = split_message(parts)
    return Text(tuple(parts)) if fields else text[0]


def print_from_device(*values: Any, sep: str = " ", end: str = "\n", flush: bool = False) -> None:
    if not isinstance(sep, str) or not isinstance(end, str):
        raise CompileError("print's `sep` and `end` must be constant strings")
    text, fields = split_message(
        [*[p for value in values for p in (sep, *parts_of(value))][1:], end]
    )
    operands = []
    for field in fields:
        operands += [field.tile._value, gaps.present(field.tile._gaps, field.tile.shape)]
    builder().op("print", operands, text=text, formats=tuple(field.spec for field in fields))
