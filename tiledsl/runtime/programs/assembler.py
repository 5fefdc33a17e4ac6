"""Turns a program into instructions for the machine, and those into a builtin function."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...ir.analysis.guards import WORD, Node
from .machine import Machine
from .nodes import DECLINED, Branch, Program, call
from .routines import FIRST_ITEM, HEADER, INSTRUCTION, WIDE_ARGUMENTS

_ARGUMENTS, _COUNT, _UNUSED = range(3)
"""Places in the frame. The entry fills the first two."""
_TYPE, _LENGTH = object.__basicsize__ - 8, object.__basicsize__
"""Where an object has them, as the stable ABI says."""
_BLOCK_WORDS = 8
_PACKED = 3
"""An instruction has room for the count, and this many items."""


class TooWide(Exception):
    """The program has a number that does not fit 64 bits."""


def _tuple(*items: Any) -> tuple[Any, ...]:
    return items


@functools.cache
def _address(name: str) -> int:
    return ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value or 0


class _Assembler:
    def __init__(self, machine: Machine) -> None:
        self.machine, self.frame = machine, [0, 0, 0]
        self.code: list[tuple[int, ...]] = []
        self.places: dict[Node | int, int] = {}
        self.owned: list[int] = []
        """The places of references to give up at the end."""
        self.objects: list[Any] = []

    def reserve(self, word: int = 0) -> int:
        if not WORD[0] <= word <= WORD[1]:
            raise TooWide
        self.frame.append(word)
        return len(self.frame) - 1

    def emit(self, routine: str, *operands: int, to: int | None = None) -> int:
        to = self.reserve() if to is None else to
        self.code.append((self.machine.addresses[routine], to, *operands, 0, 0, 0, 0, 0)[:7])
        return to

    def place(self, node: Node | int) -> int:
        if node not in self.places:
            self.places[node] = self.reserve(node) if isinstance(node, int) else self.lower(node)
        return self.places[node]

    def guard(self, place: int, low: int, high: int) -> None:
        low, high = max(low, WORD[0]), min(high, WORD[1])
        width = (high - low - WORD[0]) % (1 << 64) + WORD[0]
        self.emit("guard", place, self.place(low), self.place(width), to=_UNUSED)

    def block(self, words: Sequence[Node | int], alignment: int = 1) -> int:
        """The place of its address."""
        sources = [
            word
            if isinstance(word, int)
            else self.place(word.operands[0] if word.op == "address" else word)
            for word in words
        ]
        self.frame += [0] * (-len(self.frame) % alignment)
        zero, first = self.places[0], len(self.frame)
        for word, source in zip(words, sources):
            if isinstance(word, int):
                self.reserve(word)
            else:
                self.emit("address" if word.op == "address" else "add", source, zero)
        return self.emit("address", first)

    def new_object(self, function: str, *operands: int) -> int:
        self.owned.append(self.emit("call_python", self.place(_address(function)), *operands))
        return self.owned[-1]

    def lower(self, node: Node) -> int:
        op, operands, place = node.op, node.operands, self.place
        if op == "object":
            self.objects.append(operands[0])
            return place(id(operands[0]))
        if op == "block":
            return self.block(operands, _BLOCK_WORDS if len(operands) > 1 else 1)
        if op == "tuple" and len(operands) <= _PACKED:
            return self.new_object("PyTuple_Pack", place(len(operands)), *map(place, operands))
        if op == "tuple":
            return place(call(_tuple, *operands))
        if op == "has_entry":
            mapping, key, value = operands
            found = self.emit("call", place(_address("PyDict_GetItem")), place(mapping), place(key))
            return self.emit("eq", found, place(0 if value.operands[0] is None else value))
        if op == "call":
            function, *arguments = operands
            if len(arguments) == 1:
                return self.new_object("PyObject_CallOneArg", place(function), place(*arguments))
            given = place(function), self.block(arguments), place(len(arguments))
            return self.new_object("PyObject_Vectorcall", *given, place(0))
        if op == "call_c" and len(operands) > 5:
            words = (*operands[1:], *[0] * WIDE_ARGUMENTS)[:WIDE_ARGUMENTS]
            return self.emit("call_wide", place(operands[0]), self.block(words))
        first = place(operands[0])
        if op == "box":
            return self.new_object("PyLong_FromLongLong", first)
        if op == "integer":
            overflow = self.emit("address", flag := self.reserve())
            read = self.emit(
                "call", place(_address("PyLong_AsLongLongAndOverflow")), first, overflow
            )
            self.guard(flag, 0, 0)
            return read
        if op in ("f32_bits", "f64_bits"):
            return self.emit(op, place(_address("PyFloat_AsDouble")), first)
        if op in ("type", "length"):
            return self.emit("load", first, place(_TYPE if op == "type" else _LENGTH))
        if op == "item":
            return self.emit("load", first, place(FIRST_ITEM + 8 * operands[1]))
        if op in ("floordiv", "mod") and isinstance(by := operands[1], int) and not by & by - 1:
            amount = by - 1 if op == "mod" else min(by.bit_length() - 1, 63)
            return self.emit("and" if op == "mod" else "shr", first, place(amount))
        routine = {"is": "eq", "call_c": "call"}.get(op, op)
        return self.emit(routine, first, *map(place, operands[1:]))

    def run(self, steps: Sequence[Node | Branch]) -> None:
        for step in steps:
            if isinstance(step, Node):
                result = self.place(step)
                continue
            self.emit("skip_unless", self.place(step.condition), distance := self.reserve())
            start, known = len(self.code), self.places.copy()
            self.run(step.steps)
            self.frame[distance], self.places = len(self.code) - start, known
        self.emit("return", result)

    def take_code(self) -> Any:
        code, self.code = self.code, []
        return _buffer(b"".join([struct.pack(INSTRUCTION, *each) for each in code]))


def _buffer(content: bytes) -> Any:
    return np.frombuffer(content, np.uint8)


def function_of(program: Program, machine: Machine) -> Callable[..., Any]:
    assembler, count = _Assembler(machine), len(program.inputs)
    place = assembler.place
    place(0)
    assembler.guard(_COUNT, count, count)
    for number, node in enumerate(program.inputs):
        assembler.places[node] = assembler.emit("load", _ARGUMENTS, place(8 * number))
    for node, low, high in program.guards:
        if node.op == "is" and low:
            known = assembler.frame[place(node.operands[1])]
            assembler.guard(place(node.operands[0]), known, known)
        else:
            assembler.guard(place(node), low, high)
    assembler.run(program.steps)
    steps = assembler.take_code()
    for owned in assembler.owned:
        assembler.emit("call", place(_address("Py_DecRef")), owned, to=_UNUSED)
    assembler.emit("return", _UNUSED)
    cleanup, words = assembler.take_code(), assembler.frame
    frame = _buffer(struct.pack(f"{len(words)}q", *words))
    own = {"frame": frame, "steps": steps, "cleanup": cleanup}
    fields = {name: buffer.ctypes.data for name, buffer in own.items()}
    fields |= {"frame_bytes": len(frame), "declined": id(DECLINED)}
    header = [fields[name] if name in fields else _address(name) for name in HEADER]
    return machine.function(struct.pack(f"{len(header)}Q", *header), (own, assembler.objects))
