"""Single loads and stores of up to 16 bytes, and the addresses of a tile in shared memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...ir.dtypes import DType
from ...ir.types import Digit, Layout, Shape
from .. import layouts
from .state import Emitter, Registers, llvm_type
from .writer import TRUE, Index, Register, Writer, literal


class Address(NamedTuple):
    base: Index
    offset: int = 0

    def operand(self, number: int) -> str:
        return f"[#{number}+{self.offset}]" if self.offset else f"[#{number}]"


def to_words(writer: Writer, elements: Sequence[Register]) -> Registers:
    """The same bytes in i32s, or in one i16 if they are fewer than four."""
    if elements[0].type == "i1":
        elements = [writer.convert("zext", element, "i8") for element in elements]
    bits = len(elements) * _bits(elements[0].type)
    whole = writer.vector(elements) if len(elements) > 1 else elements[0]
    if bits <= 32:
        word = writer.convert("bitcast", whole, f"i{bits}")
        return [writer.convert("zext", word, "i16") if bits == 8 else word]
    return writer.elements(writer.convert("bitcast", whole, f"<{bits // 32} x i32>"))


def packed(emitter: Emitter, elements: Registers) -> Registers:
    """16-bit elements, two to a word."""
    return [to_words(emitter.writer, pair)[0] for pair in zip(elements[::2], elements[1::2])]


def from_words(writer: Writer, words: Registers, dtype: DType, count: int) -> Registers:
    type = "i8" if dtype.kind == "bool" else llvm_type(dtype)
    whole = writer.vector(words) if len(words) > 1 else words[0]
    if count * dtype.itemsize == 1:
        whole = writer.convert("trunc", whole, "i8")
    if count == 1:
        elements = [writer.convert("bitcast", whole, type)]
    else:
        elements = writer.elements(writer.convert("bitcast", whole, f"<{count} x {type}>"))
    if type == "bfloat" and count > 1:
        writer.halves.update({e: (words[n // 2], n % 2) for n, e in enumerate(elements)})
    return [writer.binary("icmp ne", e, 0) for e in elements] if dtype.kind == "bool" else elements


def _bits(type: str) -> int:
    return {"half": 16, "bfloat": 16, "float": 32, "double": 64}.get(type) or int(type[1:])


def listed(sigil: str, numbers: range) -> str:
    return "{" + ", ".join(f"{sigil}{number}" for number in numbers) + "}"


def _form(nbytes: int) -> str:
    return f"v{nbytes // 4}.b32" if nbytes > 4 else f"b{8 * nbytes}"


def load(
    writer: Writer,
    space: str,
    address: Address,
    dtype: DType,
    count: int,
    when: Register = TRUE,
    fill: int = 0,
) -> Registers:
    """`count` neighbouring elements, or unless `when`, words that are each `fill`."""
    nbytes = count * dtype.itemsize
    types, form = ["i32"] * (nbytes // 4) or ["i16"], _form(nbytes)
    if dtype.itemsize == nbytes == 8:  # ptxas would copy two halves to join them.
        types, form = ["i64"], "b64"
    outputs = types if when == TRUE else [literal(fill, type) for type in types]
    target = listed("$", range(len(types))) if len(types) > 1 else "$0"
    text = f"ld.{space}.{form} {target}, {address.operand(0)};"
    words = writer.asm(text, address.base.register, outputs=outputs, when=when)
    return from_words(writer, words, dtype, count)


def store(
    writer: Writer, space: str, address: Address, elements: Registers, when: Register = TRUE
) -> None:
    words, nbytes = to_words(writer, elements), len(elements) * max(_bits(elements[0].type) // 8, 1)
    source = listed("#", range(1, len(words) + 1)) if len(words) > 1 else "#1"
    text = f"st.{space}.{_form(nbytes)} {address.operand(0)}, {source};"
    writer.asm(text, address.base.register, *words, when=when)


def runs(
    layout: Layout, rank: int, axis: int | None, length: int
) -> Iterator[tuple[Shape, list[int]]]:
    """A thread's registers in runs of `length` along `axis`, each with the offset of its first."""
    places = layouts.register_places(layout, rank)
    for offsets, register in places.items():
        if axis is None or length == 1:
            yield offsets, [register]
        elif offsets[axis] % length == 0:
            before, first, after = offsets[:axis], offsets[axis], offsets[axis + 1 :]
            yield offsets, [places[*before, first + step, *after] for step in range(length)]


def run_length(layout: Layout, axis: int | None, *limits: int) -> int:
    return math.gcd(layouts.run_length(layout, axis), *limits)


class SharedAddresses:
    """Addresses `base + place(position)`, for positions at offsets from a thread's own.

    A swizzle is not linear, but offsets still fall into a few groups that lie a fixed distance
    apart in every thread. Each group costs one computed address, and the rest are immediates.
    """

    def __init__(
        self,
        emitter: Emitter,
        base: Index,
        digits: Sequence[Digit],
        rank: int,
        place: Callable[..., Any],
    ) -> None:
        self.emitter, self.base, self.place = emitter, base, place
        self.table = layouts.table(tuple(digits), rank)
        self.position = emitter.position(digits, rank)
        self.groups: dict[bytes, tuple[Index, int]] = {}

    def __getitem__(self, offsets: Shape) -> Address:
        places = np.atleast_1d(self.place(*(self.table + np.array(offsets, np.int64)).T))
        first, pattern = int(places[0]), (places - places[0]).tobytes()
        if pattern not in self.groups:
            own = self.place(*(start + offset for start, offset in zip(self.position, offsets)))
            self.groups[pattern] = self.base + own, first
        address, reference = self.groups[pattern]
        return Address(address, first - reference)
