"""Reads a kernel's arguments from the command line."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..codegen.targets import OPTION_NAMES
from ..ir.dtypes import DTYPES, convert
from ..runtime.arrays import Spec, partition, spec
from .terminal import UsageError

_ARRAY = re.compile(
    r"(?:(?P<file>.+\.npy)|(?P<dtype>\w+):(?P<shape>[^@]*))(?:@(?P<piece>\w*)(?:@(?P<offsets>.+))?)?"
)
_HAS_ARRAYS = re.compile(r"[^'\"]*(\w:|\.npy)[^'\"]*")
_KEYWORD = re.compile(r"([^\W\d][\w.]*)=(.*)", re.DOTALL)
_NUMBERS = ("inf", "-inf", "nan")


def read_sizes(text: str, *, whole_axes: bool = False) -> tuple[Any, ...]:
    """From `64x128`. With `whole_axes`, `all` gives None."""
    parts = text.split("x") if text else []
    if not all(re.fullmatch(r"[0-9]{1,18}|all" if whole_axes else "[0-9]{1,18}", p) for p in parts):
        raise UsageError(f"`{text}` is not a shape; write one as 1024 or 64x128")
    return tuple(None if part == "all" else int(part) for part in parts)


def read_constant(text: str) -> Any:
    """A Python literal or a dtype. Any other word is a string."""
    if text in DTYPES or text in _NUMBERS:
        return DTYPES.get(text) or float(text)
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError):
        if text.isidentifier():
            return text
    raise UsageError(
        f"cannot read `{text}`; write an array as f32:64x128, its pieces as f32:64x128@8x128,"
        " and a number as in Python"
    )


def read_options(words: Sequence[str]) -> dict[str, Any]:
    options = {}
    for word in words:
        name, equals, value = word.partition("=")
        if not equals:
            raise UsageError(f"write an option as NAME=VALUE, not `{word}`")
        if name not in OPTION_NAMES:
            raise UsageError(f"unknown option `{name}`; there are {', '.join(OPTION_NAMES)}")
        options[name] = read_constant(value)
    return options


def _read_value(text: str, fill: Callable[[Spec], Any]) -> Any:
    if text[:1] + text[-1:] in ("()", "[]") and _HAS_ARRAYS.fullmatch(text):
        return tuple(_read_value(item, fill) for item in _items(text[1:-1]))
    if (match := _ARRAY.fullmatch(text)) is None:
        return read_constant(text)
    if match["file"]:
        try:
            with open(match["file"], "rb") as file:
                array = np.lib.format.read_array(file)
        except ValueError as error:
            raise UsageError(f"{match['file']} is not a saved NumPy array: {error}") from None
    elif match["dtype"] in DTYPES:
        array = fill(spec(read_sizes(match["shape"]), DTYPES[match["dtype"]]))
    else:
        raise UsageError(f"`{match['dtype']}` is not a dtype; there are {', '.join(DTYPES)}")
    if match["piece"] is None:
        return array
    offsets = match["offsets"] and _read_value(match["offsets"], fill)
    offsets = np.array(offsets) if type(offsets) in (list, tuple) else offsets
    return partition(array, read_sizes(match["piece"], whole_axes=True), offsets=offsets)


def _items(text: str) -> list[str]:
    """Splits at the commas that no bracket encloses."""
    items, depth = [""], 0
    for character in text:
        depth += (character in "([") - (character in ")]")
        if character == "," and not depth:
            items.append("")
        else:
            items[-1] += character
    return [item.strip() for item in items if item.strip()]


def read_arguments(
    words: Sequence[str], seed: int | None = None
) -> tuple[list[Any], dict[str, Any]]:
    """Arrays that are given by shape are `tile.spec`s, or with a `seed` are random."""
    generator = np.random.default_rng(abs(seed or 0))

    def fill(array: Spec) -> Any:
        if seed is None:
            return array
        try:
            if array.dtype.is_float:
                return convert(generator.standard_normal(array.shape), array.dtype)
            values = generator.integers(10 if array.dtype.is_integer else 2, size=array.shape)
            return np.array(values, array.dtype.numpy)
        except ValueError:
            raise UsageError(f"an array of shape {array.shape} is too large") from None

    args, kwargs = [], {}
    for word in words:
        if keyword := _KEYWORD.fullmatch(word):
            if keyword[1] in kwargs:
                raise UsageError(f"`{keyword[1]}` is given twice")
            kwargs[keyword[1]] = _read_value(keyword[2], fill)
        else:
            args.append(_read_value(word, fill))
    return args, kwargs
