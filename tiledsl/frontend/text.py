"""f-strings with run-time values in them, for `print` and `assert`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ..errors import CompileError
from ..ir.dtypes import DType
from . import gaps
from .context import builder, split_message
from .tiles import Tile


@dataclass(frozen=True, eq=False)
class Field:
    tile: Tile
    spec: str


@dataclass(frozen=True, eq=False)
class Text:
    parts: tuple[str | Field, ...]

    def __repr__(self) -> str:
        return "a string with run-time values"


def is_run_time(value: Any) -> bool:
    if isinstance(value, tuple):
        return any(map(is_run_time, value))
    return isinstance(value, Tile | Text)


def is_constant(value: Any) -> bool:
    """Whether `value` holds nothing of the IR."""
    if isinstance(value, tuple):
        return all(map(is_constant, value))
    return value is None or isinstance(value, int | float | str | DType)


def parts_of(value: Any, spec: str = "") -> list[str | Field]:
    if isinstance(value, Text):
        return list(value.parts)
    if isinstance(value, Tile):
        try:
            format(0.0 if value.dtype.is_float else 0, spec)
        except ValueError:
            raise CompileError(f"`{spec}` is not a format for {value}") from None
        return [Field(value, spec)]
    if is_run_time(value):
        return ["(", *_separated(value, ", "), ",)" if len(value) == 1 else ")"]
    return [format(value, spec)]


def _separated(values: tuple[Any, ...], separator: str) -> list[str | Field]:
    return [part for value in values for part in (separator, *parts_of(value))][1:]


def join(parts: list[str | Field]) -> str | Text:
    text, fields = split_message(parts)
    return Text(tuple(parts)) if fields else text[0]


def print_from_device(*values: Any, sep: str = " ", end: str = "\n", flush: bool = False) -> None:
    if not isinstance(sep, str) or not isinstance(end, str):
        raise CompileError("print's `sep` and `end` must be constant strings")
    text, fields = split_message([*_separated(values, sep), end])
    operands = []
    for field in fields:
        operands += [field.tile._value, gaps.present(field.tile._gaps, field.tile.shape)]
    builder().op("print", operands, text=text, formats=tuple(field.spec for field in fields))
