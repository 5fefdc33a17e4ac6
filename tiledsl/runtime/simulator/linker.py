"""Flattens a module into one list of instructions: lays out variables and inlines calls."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass

from tiledsl.errors import Location

from . import syntax
from .instruction import Instruction
from .memory import PARAMETERS_AT, SHARED_AT, VARIABLES_AT
from .operands import Address, Immediate, Negated, Operand, Sink, Slots, Symbol, Target
from .reports import Kind, SimulationError, Site
from .special_registers import is_special
from .values import TYPES, Type, literal_bits

_OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}|\([^)]*\)|[^,\s][^,]*")
_NUMBERED = re.compile(r"(.*?)(\d+)")


@dataclass(frozen=True, slots=True)
class Placement:
    """Where a parameter or a module's variable lies in global memory."""

    name: str
    address: int
    size: int
    initial: bytes = b""
    writable: bool = False


def _element_type(variable: syntax.Variable) -> Type:
    for word in variable.attributes:
        if word in TYPES:
            return TYPES[word]
    raise SimulationError(Kind.INVALID, f"{variable.name} has no known type")


def _size(variable: syntax.Variable) -> int:
    extents = [len(variable.initial) if n is None else n for n in variable.extents]
    return _element_type(variable).size * math.prod(extents)


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


class _Names:
    """The names of one scope."""

    def __init__(self, parent: _Names | None, slots: Slots) -> None:
        self.parent = parent
        self.slots = slots
        self.bound: dict[str, Operand] = {}
        self.families: dict[str, int] = {}

    def find(self, name: str) -> Operand | None:
        if name in self.bound:
            return self.bound[name]
        numbered = _NUMBERED.fullmatch(name) if self.families else None
        if numbered and numbered[1] in self.families:
            self.bound[name] = self.slots.register(name, self.families[numbered[1]])
            return self.bound[name]
        return self.parent.find(name) if self.parent else None

    def operands(self, text: str) -> tuple[Operand, ...]:
        return tuple(self.operand(part.strip()) for part in _OPERAND.findall(text))

    def operand(self, text: str) -> Operand:
        if text in self.bound:
            return self.bound[text]
        if text[0] in "{(":
            return self.operands(text[1:-1])
        if text[0] == "[":
            place, _, coordinates = text[1:-1].partition(",")
            base, _, offset = place.partition("+")
            return Address(
                self.operand(base.strip()),
                int(offset.replace(" ", "") or "0", 0),
                self.operands(coordinates.strip()[1:-1]),
            )
        if text[0] in "-0123456789":
            return Immediate(text)
        if text[0] == "!":
            return Negated(self.operand(text[1:]))
        if "|" in text:
            return self.operands(text.replace("|", ","))
        if text == "_":
            return Sink()
        found = self.find(text)
        if found is not None:
            return found
        if is_special(text):
            return self.slots.special(text)
        raise ValueError(f"{text} is neither declared nor a known special register")


class Linked:
    """A module's entry as a flat list of instructions, and the memory that it needs."""

    def __init__(self, module: syntax.Module) -> None:
        entries = [function for function in module.functions.values() if function.is_entry]
        if len(entries) != 1:
            raise SimulationError(Kind.INVALID, f"a module needs one .entry, not {len(entries)}")
        self.entry = entries[0]
        self.slots = Slots()
        self.instructions: list[Instruction] = []
        self.parameters: list[Placement] = []
        self.variables: list[Placement] = []
        self.local_bytes = 0
        self._module = module
        self._shared_end = SHARED_AT
        self._location: Location | None = None
        self._locations: dict[syntax.SourcePoint, Location] = {}
        self._calls: list[str] = []
        self._globals = _Names(None, self.slots)

        self._place_shared()
        for variable in module.variables:
            if variable.space != "shared":
                self._declare(variable, self._globals)
        names = _Names(self._globals, self.slots)
        for number, parameter in enumerate(self.entry.parameters):
            address = PARAMETERS_AT + (number << 16)
            self.parameters.append(Placement(parameter.name, address, _size(parameter)))
            names.bound[parameter.name] = Symbol("param", address)
        self._inline(self.entry, names)

    def shared_bytes(self, dynamic_bytes: int) -> int:
        """The size of a block's shared memory, static variables included."""
        end = self._dynamic_at + dynamic_bytes if dynamic_bytes else self._shared_end
        return end - SHARED_AT

    def _place_shared(self) -> None:
        """Puts dynamic shared memory after every static variable, wherever that is declared."""
        declared = [variable for variable in self._module.variables if variable.space == "shared"]
        scopes = [function.body for function in self._module.functions.values() if function.body]
        for scope in scopes:
            for item in scope.items:
                if isinstance(item, syntax.Scope):
                    scopes.append(item)
                elif isinstance(item, syntax.Variable) and item.space == "shared":
                    declared.append(item)
        for variable in declared:
            if None not in variable.extents:
                alignment = variable.alignment or _element_type(variable).size
                address = _round_up(self._shared_end, alignment)
                self._globals.bound[variable.name] = Symbol("shared", address)
                self._shared_end = address + _size(variable)
        self._dynamic_at = _round_up(self._shared_end, 1024)
        for variable in declared:
            if None in variable.extents:
                self._globals.bound[variable.name] = Symbol("shared", self._dynamic_at)

    def _declare(self, variable: syntax.Variable, names: _Names) -> None:
        element = _element_type(variable)
        if variable.is_family:
            names.families[variable.name] = element.bits
        elif variable.space == "reg":
            names.bound[variable.name] = self.slots.register(variable.name, element.bits)
        elif variable.space in ("local", "param"):
            # The arguments of a call are private to a thread, as local memory is.
            address = _round_up(self.local_bytes, 16)
            names.bound[variable.name] = Symbol("local", address)
            self.local_bytes = address + _size(variable)
        elif variable.space != "shared":
            address = VARIABLES_AT + (len(self.variables) << 32)
            initial = b"".join(
                self._initial_value(text, element).to_bytes(element.size, "little")
                for text in variable.initial
            )
            writable = variable.space == "global"
            size = _size(variable)
            self.variables.append(Placement(variable.name, address, size, initial, writable))
            names.bound[variable.name] = Symbol(variable.space, address)

    def _initial_value(self, text: str, element: Type) -> int:
        symbol = self._globals.find(text.removeprefix("generic(").removesuffix(")"))
        return symbol.address if isinstance(symbol, Symbol) else literal_bits(text, element)

    def _inline(self, function: syntax.Function, names: _Names) -> None:
        assert function.body is not None
        end = Target()
        self._calls.append(function.name)
        self._flatten(function.body, names, end)
        self._calls.pop()
        end.index = len(self.instructions)

    def _flatten(self, scope: syntax.Scope, outer: _Names, end: Target) -> None:
        names = _Names(outer, self.slots)
        labels = {item.name: Target() for item in scope.items if isinstance(item, syntax.Label)}
        names.bound.update(labels)
        for item in scope.items:
            if isinstance(item, syntax.JumpTable):
                names.bound[item.name] = names.operands(",".join(item.labels))
        for item in scope.items:
            if isinstance(item, syntax.Statement):
                self._add(item, names, end)
            elif isinstance(item, syntax.Label):
                labels[item.name].index = len(self.instructions)
            elif isinstance(item, syntax.Position):
                self._move_to(item)
            elif isinstance(item, syntax.Variable):
                self._declare(item, names)
            elif isinstance(item, syntax.Scope):
                self._flatten(item, names, end)

    def _move_to(self, position: syntax.Position) -> None:
        # Line 0 marks code that the compiler merged; the last real line is the best hint.
        if position.point[1] == 0:
            return
        caller = None
        if position.inlined_at is not None:
            caller = self._locations.get(position.inlined_at) or self._locate(position.inlined_at)
        self._location = self._locations[position.point] = self._locate(position.point, caller)

    def _locate(self, point: syntax.SourcePoint, caller: Location | None = None) -> Location:
        return Location(self._module.files.get(point[0], "<unknown>"), point[1], caller=caller)

    def _add(self, statement: syntax.Statement, names: _Names, end: Target) -> None:
        text = f"{statement.opcode} {statement.operands}"
        if statement.guard:
            text = f"@{statement.guard} {text}"
        site = Site(statement.line, text, self._location)
        try:
            guard = names.operand(statement.guard) if statement.guard else None
            name = statement.opcode.partition(".")[0]
            if name == "call":
                self._call(statement.operands, guard, site, names)
            elif name == "ret":
                self._emit("bra", (end,), guard, site)
            else:
                self._emit(statement.opcode, names.operands(statement.operands), guard, site)
        except ValueError as error:
            raise site.error(Kind.INVALID, str(error)) from None

    def _emit(
        self, opcode: str, operands: tuple[Operand, ...], guard: Operand | None, site: Site
    ) -> None:
        self.instructions.append(Instruction(opcode, operands, guard, site, self.slots))

    def _call(self, text: str, guard: Operand | None, site: Site, names: _Names) -> None:
        parts = [part.strip() for part in _OPERAND.findall(text)]
        name = next((part for part in parts if part[0] != "("), "")
        actuals = [x for part in parts if part[0] == "(" for x in names.operands(part[1:-1])]
        if name == "__assertfail":
            self._emit(name, tuple(actuals), guard, site)
            return
        callee = self._module.functions.get(name)
        if callee is None or name in self._calls:
            problem = "is recursive" if callee else "has no body in this module"
            raise site.error(Kind.UNKNOWN_INSTRUCTION, f"the called function {name} {problem}")
        after = Target()
        if guard is not None:
            self._emit("bra", (after,), Negated(guard), site)
        frame = _Names(self._globals, self.slots)
        for formal, actual in zip(callee.results + callee.parameters, actuals, strict=True):
            frame.bound[formal.name] = actual
        self._inline(callee, frame)
        self._location = site.location
        after.index = len(self.instructions)
