"""Goes back through a region's ops, and hands each one's cotangents to its rule."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from ...errors import Location
from ...ir.core import Kernel, Op, Region, Value
from ...ir.ops.arrays import parameters_behind
from ...ir.ops.control import Loop
from ...ir.ops.elementwise import ELEMENTWISE
from ...ir.ops.gradients import GradientRule, cotangent_type
from ...ir.ops.indexed import Indexing
from ...ir.ops.memory import READS
from ...ir.rewrite import Rewriter
from ..assumptions import Assumptions
from ..buffers import Workspace, grid_of
from ..flow import WRITES, Flow, written_tile
from ..terms import Term, zeros
from . import arithmetic, tiles
from .carries import Carry
from .cotangents import Cotangent, Zeros
from .layouts import Orders, with_dense_strides
from .memory import Memory
from .regions import Found, Given, undo_branch, undo_sums
from .tapes import Tape, drop_unread
from .views import Views

_DONE_ALREADY = "require", "assert", "print", "begin_sum"
Flows = Iterable[tuple[Value, Cotangent | tiles.Part]]


@dataclass
class Task:
    """What is to be differentiated, and what that turns out to need."""

    inputs: Sequence[Value]
    cotangents: Mapping[Value, Value]
    """For each output that has one, its array."""
    consumed: Collection[Value]
    orders: Orders
    host: Assumptions
    workspaces: list[Workspace] = field(default_factory=list)
    notes: dict[Location | None, str] = field(default_factory=dict)
    """The rule that each loop got."""


class Sweeper(Rewriter):
    """Copies the forward kernel without its effects. What no rule reads of that is then pruned."""

    def __init__(self, kernel: Kernel, task: Task) -> None:
        super().__init__(kernel)
        self.task, self.flow = task, Flow(kernel, task.inputs, task.cotangents)
        views = Views(self.builder, task.orders)
        self.memory = Memory(views, task.inputs, task.cotangents, task.consumed)
        self.tapes: set[Value] = set()

    def run(self) -> Kernel:
        self.inline(self.kernel.body)
        self.sweep(self.kernel.body, [])
        return drop_unread(self.finish(), self.tapes)

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op.kind == "atomic":  # If its old values are needed, this read is refused.
            array, mask, indices, _ = Indexing.of(Op(op.kind, self.operands(op)))
            return [self.builder.value("gather", [array, mask, *indices], op.result.type)]
        if op.kind == "with_gradient":
            values, inputs, _ = GradientRule.of(op)
            if op.attributes.get("twins"):  # Their rules then read what was saved, too.
                self.copies.update({t: self[v] for t, v in zip(inputs, values) if t.op})
            return [self[each] for each in values]
        return [] if op.kind in (*WRITES, *_DONE_ALREADY) else self.copy(op)

    def replay(self, region: Region, arguments: Sequence[Value]) -> list[Value]:
        self.copies.update(zip(region.arguments, arguments))
        return self.inline(region)

    def sweep(self, region: Region, given: Given) -> Found:
        """The region must just have been copied. `given` is for what it yields."""
        terms: dict[Value, list[Cotangent | tiles.Part]] = {}

        def add(flows: Flows) -> None:
            for value, term in flows:
                if value in self.flow:
                    terms.setdefault(value, []).append(term)

        add((value, g) for value, g in zip(region.yielded, given) if g)
        for op in reversed(region.ops):
            self.builder.location = op.location
            results = [tiles.total(terms.pop(v), v) if v in terms else None for v in op.results]
            for value, g in zip(op.results, results):
                if g and g.tile.op and value.name:
                    g.tile.name = g.tile.name or f"d{value.name}"
            if any(results) or any(map(self._is_undone, op.walk())):
                add(self._undo(op, results))
        return {value: tiles.total(each, value) for value, each in terms.items()}

    def _is_undone(self, op: Op) -> bool:
        """Whether it is a write that the reverse pass has to visit."""
        return op.kind in WRITES and (written_tile(op) in self.flow or self._consumes(op))

    def _consumes(self, op: Op) -> bool:
        is_access = op.kind in (*READS, *WRITES)
        return is_access and any(p in self.task.consumed for p in parameters_behind(op.operands[0]))

    def _undo(self, op: Op, given: Given) -> Flows:
        if op.kind == "if":
            return undo_branch(self, op, given).items()
        if op.kind == "for":
            return self._undo_loop(op, given)
        if op.kind == "with_gradient":
            return self._pull_back(op, given)
        copy = Op(op.kind, self.operands(op), attributes=op.attributes)
        if op.kind in WRITES:
            return [(written_tile(op), g) for g in self.memory.undo_write(copy)]
        (g,) = given
        assert g is not None
        if op.kind in READS:
            self.memory.undo_read(copy, g)
            return []
        return self._by_rule(op, g, copy.operands)

    def _by_rule(self, op: Op, g: Cotangent, operands: Sequence[Value]) -> Flows:
        count = 1 if op.kind in ("reduce", "scan", "copysign") else None
        for place, operand in enumerate(op.operands[:count]):
            if operand in self.flow:
                if op.kind in tiles.RULES:
                    term = tiles.RULES[op.kind](op, place, g, operands, self[op.result])
                else:
                    term = arithmetic.operand_cotangent(
                        op.kind, place, g, self[op.result], operands
                    )
                yield operand, tiles.fitted(term, operand) if isinstance(term, Cotangent) else term

    def _pull_back(self, op: Op, given: Given) -> Iterator[tuple[Value, Cotangent]]:
        build, rule = self.builder, GradientRule.of(op)
        if rule.is_identity:
            yield from ((twin, g) for twin, g in zip(rule.inputs, given) if g)
            return
        (g, *others), pullback = given, rule.pullback
        if g and not others and _keeps_positions(rule):
            for value, tile in zip(rule.inputs, self.replay(pullback, [g.tile])):
                if g.zeros is Zeros.MASKS:  # A user's rule may make something of a zero.
                    term, is_zero = Term(build, tile), Term(build, g.tile).equals(0)
                    tile = term.where(term.equals(tile) | ~is_zero, 0).value
                yield value, g.holding(tile)
            return
        seeds = [
            g.value if g else zeros(build, cotangent_type(v)) for v, g in zip(op.results, given)
        ]
        for value, tile in zip(rule.inputs, self.replay(pullback, seeds)):
            yield value, Cotangent(build, tile, zeros=Zeros.MASKS)

    def _undo_loop(self, op: Op, given: Given) -> Flows:
        loop, notes = Loop.of(op), self.task.notes
        places = [n for n, g in enumerate(given) if g or loop.carries[n] in self.flow]
        carries = [Carry(self.flow, op, place) for place in places]
        others = [carry for carry in carries if not carry.is_sum]
        if not others and not any(map(self._consumes, op.walk())):
            rule = f"{_names(carries, 'is a sum', 'are sums')}" if carries else "nothing is carried"
            notes.setdefault(op.location, f"{rule}, so its trips are undone in any order")
            return undo_sums(self, op, given)
        users = self.kernel.users()
        rounded = [carry.value for carry in others if carry.is_read_as_bf16(users)]
        tape = Tape(self, op, grid_of(self), self.task.host, rounded)
        self.tapes.update(buffer.array for buffer in tape.buffers)
        self.task.workspaces += (buffer.workspace for buffer in tape.buffers)
        reason = _why_in_reverse(others, is_whole=tape.is_whole)
        if reason not in (known := notes.setdefault(op.location, reason)):
            notes[op.location] = f"{known}. But {reason}"
        tape.record()
        return tape.undo(given)


class Checker(Sweeper):
    """Gives a kernel that only checks, for the gradients' strides, what the forward one did."""

    def run(self) -> Kernel:
        self.inline(self.kernel.body)
        return self.finish()

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op.kind == "assert":
            old, *others = self.operands(op)
            if (new := with_dense_strides(self.builder, old, self.task.orders)) is not old:
                return self.copy(op, [new, *others])
        return super().rewrite(op)


def _keeps_positions(rule: GradientRule) -> bool:
    """Whether each position of the one cotangent reaches only that position of the inputs'."""
    reach = set(rule.pullback.arguments)
    for op in rule.pullback.ops[:-1]:
        if op.reads(reach):
            if op.kind not in (*ELEMENTWISE, "fill_edge", "with_gradient"):
                return False
            reach.update(op.results)
    return all(each.shape == rule.values[0].shape for each in rule.inputs)


def _names(carries: Sequence[Carry], one: str, several: str) -> str:
    names = ", ".join(f"`{each.value.name}`" if each.value.name else "a value" for each in carries)
    return f"{names} {several if len(carries) > 1 else one}"


def _why_in_reverse(carries: Sequence[Carry], *, is_whole: bool) -> str:
    general = [each for each in carries if not each.is_affine]
    if general:
        reason = f"{_names(general, 'is', 'are')} neither a sum nor affine"
    elif carries:
        reason = f"{_names(carries, 'is', 'are')} affine"
    else:
        reason = "it reads an output, or may write an element twice"
    rest = "" if is_whole else "; a tape keeps only some trips, and the others are run again"
    return f"{reason}, so its trips are undone from the last{rest}"
