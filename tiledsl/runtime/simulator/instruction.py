"""Turns an instruction into a closure, with its modifiers and operands looked up once."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Literal, TypeVar

import numpy as np

from .operands import Address, Immediate, Negated, Operand, Register, Sink, Slots, Symbol
from .reports import Kind, Site, Unsupported
from .values import PRED, S64, TYPES, U32, UNSIGNED, Array, Lanes, Registers, Type, literal_bits

if TYPE_CHECKING:
    from .block import Block

Reader = Callable[[Registers], Array]
Writer = Callable[[Registers, Lanes, Array], None]
Run = Callable[["Block", Lanes], None]
# Gives the mask of the threads that may run the instruction now. The others wait.
Gate = Callable[["Block", Lanes], Array]


@dataclass(slots=True)
class Gated:
    gate: Gate
    run: Run


@dataclass(slots=True)
class Jump:
    """Goes to the only target, or to the one that `selector` picks. No target ends the thread."""

    targets: list[int]
    selector: Reader | None = None


Action = Run | Gated | Jump


@dataclass(slots=True)
class Step:
    """A decoded instruction."""

    site: Site
    guard: Reader | None
    run: Run | None
    gate: Gate | None
    jump: Jump | None
    reads: list[Register]
    writes: list[Register]
    slots: frozenset[int]
    is_copy: bool
    is_product: bool


class Instruction:
    """An instruction being decoded. It notes which registers the decoder reads and writes."""

    def __init__(
        self,
        opcode: str,
        operands: tuple[Operand, ...],
        guard: Operand | None,
        site: Site,
        slots: Slots,
    ) -> None:
        self.opcode = opcode
        self.operands = operands
        self.guard = guard
        self.site = site
        self.slots = slots
        self.words, self.types = _split(opcode)
        self.name = self.words[0]
        self.reads: list[Register] = []
        self.writes: list[Register] = []

    @property
    def type(self) -> Type:
        return self.types[-1]

    @property
    def reaches_cluster(self) -> bool:
        """Whether its shared addresses may be those of other blocks."""
        return "shared::cluster" in self.opcode

    def has(self, modifier: str) -> bool:
        return modifier in self.words

    def choice(self, modifiers: str, default: str | None = None) -> str:
        """The one of the space-separated `modifiers` that the instruction has."""
        found = next((word for word in modifiers.split() if word in self.words), default)
        if found is None:
            raise Unsupported
        return found

    def vector(self, position: int) -> tuple[Operand, ...]:
        operand = self.operands[position]
        return operand if isinstance(operand, tuple) else (operand,)

    def integer(self, position: int) -> int:
        operand = self.operands[position]
        if not isinstance(operand, Immediate):
            raise Unsupported
        return int(operand.text, 0)

    def source(self, position: int, type_: Type) -> Reader:
        return self.reader(self.operands[position], type_)

    def destination(self, position: int, type_: Type) -> Writer:
        return self.writer(self.operands[position], type_)

    def reader(self, operand: Operand, type_: Type) -> Reader:
        if isinstance(operand, Register):
            self.reads.append(operand)
        elif isinstance(operand, Immediate):
            operand = self.slots.constant(literal_bits(operand.text, type_), type_.bits)
        elif isinstance(operand, Symbol):
            operand = self.slots.constant(operand.address % (1 << type_.bits), type_.bits)
        elif isinstance(operand, Negated):
            read = self.reader(operand.predicate, PRED)
            return lambda registers: ~read(registers)
        else:
            raise Unsupported
        slot, dtype = operand.slot, type_.dtype
        if operand.bits < type_.bits:
            raise ValueError(f"{operand.name} is too narrow for .{type_.name}")
        if operand.bits > type_.bits:
            wide, narrow = UNSIGNED[operand.bits].dtype, UNSIGNED[type_.bits].dtype
            return lambda registers: registers[slot].view(wide).astype(narrow).view(dtype)

        def read_register(registers: Registers) -> Array:
            values = registers[slot]
            return values if values.dtype is dtype else values.view(dtype)

        return read_register

    def writer(self, operand: Operand, type_: Type) -> Writer:
        if isinstance(operand, Sink):
            return lambda registers, lanes, values: None
        if not isinstance(operand, Register):
            raise Unsupported
        if operand.bits < type_.bits:
            raise ValueError(f"{operand.name} is too narrow for .{type_.name}")
        self.writes.append(operand)
        slot, raw = operand.slot, UNSIGNED[operand.bits].dtype

        def write(registers: Registers, lanes: Lanes, values: Array) -> None:
            if not lanes.everyone:
                merged = registers[slot].view(values.dtype).copy()
                merged[lanes.index] = values[lanes.index]
                values = merged
            registers[slot] = values

        if operand.bits > type_.bits:
            # Only a signed type is extended with its sign.
            narrow = type_.dtype if type_.is_signed else UNSIGNED[type_.bits].dtype
            return lambda registers, lanes, x: write(registers, lanes, x.view(narrow).astype(raw))
        if type_.is_packed:
            return lambda registers, lanes, values: write(registers, lanes, values.view(raw))
        return write

    def address(self, position: int, space: str) -> Reader:
        """Reads an address operand as int64."""
        operand = self.operands[position]
        if not isinstance(operand, Address):
            raise Unsupported
        base, offset = operand.base, operand.offset
        if space == "shared" or (isinstance(base, Register) and base.bits == 32):
            read_narrow, wrapped = self.reader(base, U32), np.uint32(offset % (1 << 32))
            return lambda registers: (read_narrow(registers) + wrapped).astype(np.int64)
        read = self.reader(base, S64)
        return (lambda registers: read(registers) + offset) if offset else read

    def compute(self, function: Callable[..., Array], result: Type, *sources: Type) -> Run:
        """The action `operand 0 = function(other operands)`, computed for the whole block."""
        if len(self.operands) != len(sources) + 1:
            raise Unsupported
        write = self.destination(0, result)
        reads = [self.source(position, type_) for position, type_ in enumerate(sources, 1)]
        if len(reads) == 2:
            left, right = reads

            def run_binary(block: Block, lanes: Lanes) -> None:
                registers = block.registers
                write(registers, lanes, function(left(registers), right(registers)))

            return run_binary

        def run(block: Block, lanes: Lanes) -> None:
            registers = block.registers
            write(registers, lanes, function(*[read(registers) for read in reads]))

        return run


Decoder = Callable[[Instruction], Action]
_D = TypeVar("_D", bound=Decoder)
_DECODERS: dict[tuple[str, bool], tuple[Decoder, set[str]]] = {}


def decodes(
    names: str, modifiers: str = "", only: Literal["integers", "floats"] | None = None
) -> Callable[[_D], _D]:
    """Registers a decoder. An instruction with a modifier that is not listed is unknown."""

    def register(decoder: _D) -> _D:
        for name in names.split():
            for is_float in (False, True) if only is None else (only == "floats",):
                _DECODERS[name, is_float] = decoder, set(modifiers.split())
        return decoder

    return register


@cache
def _split(opcode: str) -> tuple[list[str], list[Type]]:
    words = opcode.split(".")
    # Only the address tells which block's memory is meant.
    words = ["shared" if word in ("shared::cta", "shared::cluster") else word for word in words]
    return words, [TYPES[word] for word in words if word in TYPES]


@cache
def _find_decoder(opcode: str) -> Decoder:
    words, types = _split(opcode)
    is_float = bool(types) and types[-1].is_float
    for length in range(len(words), 0, -1):
        found = _DECODERS.get((".".join(words[:length]), is_float))
        if found is not None:
            decoder, modifiers = found
            if all(word in modifiers or word in TYPES for word in words[length:]):
                return decoder
    raise Unsupported


def decode(instruction: Instruction) -> Step:
    site = instruction.site
    try:
        action = _find_decoder(instruction.opcode)(instruction)
        guard = instruction.reader(instruction.guard, PRED) if instruction.guard else None
    except Unsupported:
        message = f"the simulator does not know this form of {instruction.opcode}"
        raise site.error(Kind.UNKNOWN_INSTRUCTION, message) from None
    except IndexError:
        raise site.error(Kind.INVALID, "an operand or a type is missing") from None
    except ValueError as error:
        raise site.error(Kind.INVALID, str(error)) from None
    reads, writes = instruction.reads, instruction.writes
    slots = frozenset([register.slot for register in reads + writes])
    is_copy, is_product = instruction.name == "mov", instruction.name == "wgmma"
    step = Step(site, guard, None, None, None, reads, writes, slots, is_copy, is_product)
    if isinstance(action, Jump):
        step.jump = action
    elif isinstance(action, Gated):
        step.gate, step.run = action.gate, action.run
    else:
        step.run = action
    return step
