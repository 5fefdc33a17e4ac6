"""Operands with their names resolved, and the slots of the register file."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from .values import UNSIGNED, Array, Registers

# What a register or byte holds before it is written: a NaN in every floating-point type.
GARBAGE_BYTE = 0xFF


@dataclass(frozen=True, slots=True)
class Register:
    name: str
    slot: int
    bits: int


@dataclass(frozen=True, slots=True)
class Negated:
    predicate: Operand


@dataclass(frozen=True, slots=True)
class Immediate:
    text: str


@dataclass(frozen=True, slots=True)
class Symbol:
    """A variable in memory, with its address in its own state space."""

    space: str
    address: int


@dataclass(frozen=True, slots=True)
class Address:
    base: Operand
    offset: int
    coordinates: tuple[Operand, ...] = ()


@dataclass(slots=True, eq=False)
class Target:
    """A label, as the index of the instruction that follows it."""

    index: int = -1


@dataclass(frozen=True, slots=True)
class Sink:
    """The destination `_`."""


Operand = Register | Negated | Immediate | Symbol | Address | Target | Sink | tuple["Operand", ...]


@dataclass
class Slots:
    """Numbers the registers. Constants and special registers take slots too, and read alike."""

    widths: list[int] = field(default_factory=list)
    constants: dict[tuple[int, int], int] = field(default_factory=dict)
    specials: dict[str, Register] = field(default_factory=dict)

    def register(self, name: str, bits: int) -> Register:
        self.widths.append(bits)
        return Register(name, len(self.widths) - 1, bits)

    def constant(self, value: int, bits: int) -> Register:
        if (value, bits) not in self.constants:
            self.constants[value, bits] = self.register("", bits).slot
        return Register(str(value), self.constants[value, bits], bits)

    def special(self, name: str, bits: int = 32) -> Register:
        if name not in self.specials:
            self.specials[name] = self.register(name, bits)
        return self.specials[name]

    def initial_registers(self, threads: int) -> Registers:
        garbage: dict[int, Array] = {1: np.zeros(threads, bool)}
        for bits in (8, 16, 32, 64, 128):
            raw = np.full(threads * bits // 8, GARBAGE_BYTE, np.uint8)
            garbage[bits] = raw.view(UNSIGNED[bits].dtype)
        registers = [garbage[bits] for bits in self.widths]
        for (value, bits), slot in self.constants.items():
            registers[slot] = np.full(threads, value, UNSIGNED[bits].dtype)
        return registers
