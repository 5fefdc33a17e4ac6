"""Writes one LLVM function as text, which is many times faster than building it as objects."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from ...errors import Location

_CONSTRAINTS = {"i1": "b", "i16": "h", "i32": "r", "i64": "l", "float": "f", "double": "d"}


class Register(NamedTuple):
    """An LLVM value or literal with its type. It prints as the two together."""

    type: str
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


TRUE = Register("i1", "true")


def literal(number: int, type: str = "i32") -> Register:
    return Register(type, str(number))


class Writer:
    def __init__(self, line_info: bool) -> None:
        self.variables: list[str] = []
        self.lines: list[str] = []
        self.declarations: dict[str, str] = {}
        self.locations: dict[tuple[str, int, int], int] | None = {} if line_info else None
        self.halves: dict[Register, tuple[Register, int]] = {}
        """For a bf16 that came out of a word: the word, and which half of it."""
        self._suffix = ""
        self._count = 0

    def locate(self, location: Location | None) -> None:
        if self.locations is not None and location is not None:
            key = location.file, location.line, location.column + 1
            self._suffix = f", !dbg !{self.locations.setdefault(key, 10 + 3 * len(self.locations))}"

    def fresh(self, prefix: str) -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def do(self, instruction: str) -> None:
        self.lines.append(f"  {instruction}{self._suffix}")

    def value(self, type: str, instruction: str) -> Register:
        name = self.fresh("%v")
        self.do(f"{name} = {instruction}")
        return Register(type, name)

    def binary(self, opcode: str, a: Register, b: Register | int) -> Register:
        type = "i1" if opcode.startswith(("icmp", "fcmp")) else a.type
        return self.value(type, f"{opcode} {a}, {b if isinstance(b, int) else b.name}")

    def convert(self, opcode: str, source: Register, type: str) -> Register:
        return source if source.type == type else self.value(type, f"{opcode} {source} to {type}")

    def select(self, condition: Register, a: Register, b: Register) -> Register:
        return a if condition == TRUE else self.value(a.type, f"select {condition}, {a}, {b}")

    def select_once(self, condition: Register, a: Register, b: Register) -> Register:
        """Of 32 bits. LLVM would turn its own select into one for each term of a conjunction."""
        text = f"selp.{'f32' if a.type == 'float' else 'b32'} $0, #1, #2, #0;"
        return self.asm(text, condition, a, b, outputs=[a.type], is_pure=True)[0]

    def both(self, *conditions: Register) -> Register:
        result = TRUE
        for condition in conditions:
            if condition != TRUE:
                result = condition if result == TRUE else self.binary("and", result, condition)
        return result

    def call(self, type: str, function: str, *arguments: Register) -> Register:
        types = ", ".join(argument.type for argument in arguments)
        self.declarations[function] = f"declare {type} @{function}({types})"
        text = f"call {type} @{function}({', '.join(map(str, arguments))})"
        if type != "void":
            return self.value(type, text)
        self.do(text)
        return Register(type, "")

    def special(self, name: str) -> Register:
        return self.call("i32", f"llvm.nvvm.read.ptx.sreg.{name}")

    def vector(self, elements: Sequence[Register]) -> Register:
        type = f"<{len(elements)} x {elements[0].type}>"
        result = Register(type, "poison")
        for place, element in enumerate(elements):
            result = self.value(type, f"insertelement {result}, {element}, i32 {place}")
        return result

    def elements(self, vector: Register) -> list[Register]:
        count, type = vector.type.strip("<>").split(" x ")
        return [self.value(type, f"extractelement {vector}, i32 {n}") for n in range(int(count))]

    def asm(
        self,
        text: str,
        *inputs: Register,
        outputs: Sequence[Register | str] = (),
        when: Register = TRUE,
        is_pure: bool = False,
    ) -> list[Register]:
        """Inline PTX, in which `$0`... are the outputs and `#0`... the inputs.

        An output is a type, or a register that the instruction updates in place.
        """
        tied = [(n, output) for n, output in enumerate(outputs) if isinstance(output, Register)]
        types = [output if isinstance(output, str) else output.type for output in outputs]
        if when != TRUE:
            text, inputs = f"@#{len(inputs)} {text}", (*inputs, when)
        for number in reversed(range(len(inputs))):
            text = text.replace(f"#{number}", f"${len(outputs) + number}")
        constraints = [f"={_CONSTRAINTS[type]}" for type in types]
        constraints += [_CONSTRAINTS[i.type] for i in inputs] + [str(n) for n, _ in tied]
        operands = ", ".join(map(str, [*inputs, *(output for _, output in tied)]))
        if is_pure:
            call = f'asm "{text}", "{",".join(constraints)}"({operands}) nounwind memory(none)'
        else:
            listed = ",".join([*constraints, "~{memory}"])
            call = f'asm sideeffect "{text}", "{listed}"({operands}) nounwind convergent'
        if not types:
            self.do(f"call void {call}")
            return []
        if len(types) == 1:
            return [self.value(types[0], f"call {types[0]} {call}")]
        struct = "{" + ", ".join(types) + "}"
        packed = self.value(struct, f"call {struct} {call}")
        return [self.value(type, f"extractvalue {packed}, {n}") for n, type in enumerate(types)]

    def variable(self, type: str) -> Variable:
        """A mutable register. LLVM turns these into SSA form."""
        name = self.fresh("%m")
        self.variables.append(f"  {name} = alloca {type}")
        return Variable(self, type, name)

    def label(self, name: str) -> None:
        self.lines.append(f"{name}:")

    def branch(
        self, condition: Register, arms: Sequence[Callable[[], Sequence[Register]]]
    ) -> list[Register]:
        """Run one of two arms, and give the registers that it returns."""
        label = self.fresh("if")
        self.do(f"br {condition}, label %{label}.then, label %{label}.else")
        results: list[Variable] = []
        for name, arm in zip(("then", "else"), arms):
            self.label(f"{label}.{name}")
            values = arm()
            results = results or [self.variable(value.type) for value in values]
            for result, value in zip(results, values):
                result.set(value)
            self.do(f"br label %{label}.end")
        self.label(f"{label}.end")
        return [result.get() for result in results]

    @contextmanager
    def when(self, condition: Register) -> Iterator[None]:
        label = self.fresh("when")
        self.do(f"br {condition}, label %{label}, label %{label}.end")
        self.label(label)
        yield
        self.do(f"br label %{label}.end")
        self.label(f"{label}.end")

    def loop(
        self,
        first: Sequence[Register],
        goes_on: Callable[[list[Register]], Register],
        trip: Callable[[list[Register]], Sequence[Register]],
    ) -> list[Register]:
        """Replace a list of registers by `trip` of them for as long as `goes_on`."""
        label, state = self.fresh("loop"), [self.variable(value.type) for value in first]

        def jump_with(values: Sequence[Register]) -> None:
            for variable, value in zip(state, values):
                variable.set(value)
            self.do(f"br label %{label}")

        jump_with(first)
        self.label(label)
        current = [variable.get() for variable in state]
        self.do(f"br {goes_on(current)}, label %{label}.body, label %{label}.end")
        self.label(f"{label}.body")
        jump_with(trip(current))
        self.label(f"{label}.end")
        return current


@dataclass(frozen=True)
class Variable:
    writer: Writer
    type: str
    name: str

    def get(self) -> Register:
        return self.writer.value(self.type, f"load {self.type}, ptr {self.name}")

    def set(self, value: Register) -> None:
        self.writer.do(f"store {value}, ptr {self.name}")


def _operator(opcode: str, neutral: int | None) -> Callable[[Index, Index | int], Index]:
    def apply(self: Index, other: Index | int) -> Index:
        if isinstance(other, int) and other == neutral:
            return self
        operand = other.register if isinstance(other, Index) else other
        return Index(self.writer, self.writer.binary(opcode, self.register, operand))

    return apply


@dataclass(frozen=True, eq=False)
class Index:
    """An emitted integer with Python's operators, so that one formula serves tables and code.

    Division is unsigned and comparison is signed.
    """

    writer: Writer
    register: Register

    __add__ = __radd__ = _operator("add", 0)
    __sub__ = _operator("sub", 0)
    __mul__ = __rmul__ = _operator("mul", 1)
    __floordiv__ = _operator("udiv", 1)
    __mod__ = _operator("urem", None)
    __xor__ = _operator("xor", 0)
    __and__ = _operator("and", -1)
    __or__ = _operator("or", 0)

    def compare(self, relation: str, other: Index | int) -> Register:
        operand = other.register if isinstance(other, Index) else other
        return self.writer.binary(f"icmp {relation}", self.register, operand)

    def at_least(self, other: Index | int) -> Index:
        return self._extreme("smax", other)

    def at_most(self, other: Index | int) -> Index:
        return self._extreme("smin", other)

    def _extreme(self, name: str, other: Index | int) -> Index:
        type = self.register.type
        operand = other.register if isinstance(other, Index) else literal(other, type)
        result = self.writer.call(type, f"llvm.{name}.{type}", self.register, operand)
        return Index(self.writer, result)

    def widened(self) -> Index:
        return Index(self.writer, self.writer.convert("sext", self.register, "i64"))

    def narrowed(self) -> Index:
        return Index(self.writer, self.writer.convert("trunc", self.register, "i32"))
