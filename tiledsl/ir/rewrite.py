"""The base of most passes: copy a kernel op by op, and drop what nothing needs."""

from __future__ import annotations

from collections.abc import MutableMapping, Sequence
from typing import Any

from .builder import Builder
from .core import Constant, Kernel, Op, Region, Value
from .ops.control import ends_early
from .ops.effects import Effect
from .ops.kinds import KINDS
from .types import Type


class Rewriter:
    """Copies a kernel through a `Builder`. A pass overrides `rewrite` for the ops it changes."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.builder = Builder(Region(list(kernel.body.arguments)))
        self.copies: MutableMapping[Value, Value] = {}

    def __getitem__(self, value: Value) -> Value:
        return self.copies.get(value, value)

    def run(self) -> Kernel:
        self.visit(self.kernel.body.ops)
        return self.finish()

    def finish(self) -> Kernel:
        body = self.builder.scopes[0].region
        return prune(Kernel(self.kernel.name, body, dict(self.kernel.attributes)))

    def visit(self, ops: Sequence[Op]) -> None:
        for op in ops:
            self.builder.location = op.location
            self.keep(op, self.rewrite(op))

    def keep(self, op: Op, results: Sequence[Value]) -> None:
        """Let `results` stand for those of `op`."""
        for old, new in zip(op.results, results):
            self.copies[old] = new
            if not isinstance(new, Constant):
                new.name = new.name or old.name

    def rewrite(self, op: Op) -> Sequence[Value]:
        """Build what replaces `op`, and give the values that replace its results."""
        return self.copy(op)

    def operands(self, op: Op) -> list[Value]:
        return [self[operand] for operand in op.operands]

    def type_of(self, value: Value) -> Type:
        """The type that the copy of `value` gets."""
        return value.type

    def argument(self, old: Value) -> Value:
        self.copies[old] = Value(self.type_of(old), name=old.name)
        return self.copies[old]

    def inline(self, region: Region) -> list[Value]:
        """Copy a region's ops to the current place, and give what it yields."""
        self.visit([op for op in region.ops if op.kind != "yield"])
        return [self[value] for value in region.yielded]

    def copy_region(self, region: Region) -> Region:
        with self.builder.region(*map(self.argument, region.arguments)) as copy:
            self.visit(region.ops)
        return copy

    def copy(self, op: Op, operands: Sequence[Value] | None = None, **changes: Any) -> list[Value]:
        operands = self.operands(op) if operands is None else operands
        if op.kind == "if" and isinstance(operands[0], Constant):
            return self.inline(op.regions[0 if operands[0].number else 1])
        types, attributes = [self.type_of(v) for v in op.results], op.attributes | changes
        if len(types) == 1 and not op.regions:
            return [self.builder.value(op.kind, operands, types[0], **attributes)]
        regions = [self.copy_region(region) for region in op.regions]
        self.builder.location = op.location
        return self.builder.op(op.kind, operands, types, regions, **attributes).results


def prune(kernel: Kernel) -> Kernel:
    """Remove, in place, the ops, loop carries and branch results that no effect depends on."""
    effects = [op for op in kernel.body.walk() if KINDS[op.kind].effect is Effect.WRITES]
    _sweep(kernel.body, needed_by(kernel, effects))
    return kernel


def needed_by(kernel: Kernel, ops: Sequence[Op]) -> set[Op | Value]:
    """`ops`, and every op and value that decides their operands or whether they run."""
    needs: dict[Op | Value, list[Op | Value]] = {}
    pending: list[Op | Value] = list(ops)

    def survey(region: Region, parent: list[Op | Value]) -> None:
        for op in region.ops:
            needs[op] = [*parent, *op.operands]
            for result in op.results:
                needs[result] = [op]
            if op.kind == "for":
                (body,) = op.regions
                needs[op] = [*parent, *op.operands[:3], *op.results[: ends_early(op)]]
                for result, *others in zip(
                    op.results, body.arguments[1:], op.operands[3:], body.yielded
                ):
                    needs[result] += others
                    needs[others[0]] = [result]
            elif op.kind == "if":
                for result, *yielded in zip(op.results, *(r.yielded for r in op.regions)):
                    needs[result] += yielded
            elif op.regions:
                needs[op] += [value for inner in op.regions for value in inner.yielded]
            for inner in op.regions:
                survey(inner, [op])

    survey(kernel.body, [])
    live: set[Op | Value] = set()
    while pending:
        if (item := pending.pop()) not in live:
            live.add(item)
            pending += needs.get(item, ())
    return live


def _sweep(region: Region, live: set[Op | Value]) -> None:
    region.ops = [op for op in region.ops if op in live or (op.kind == "yield" and op.operands)]
    for op in region.ops:
        if op.kind in ("for", "if"):
            kept = [index for index, result in enumerate(op.results) if result in live]
            op.results = [op.results[index] for index in kept]
            for inner in op.regions:
                inner.yielded[:] = [inner.yielded[index] for index in kept]
            if op.kind == "for":
                arguments = op.regions[0].arguments
                op.operands[3:] = [op.operands[3 + index] for index in kept]
                arguments[1:] = [arguments[1 + index] for index in kept]
        for inner in op.regions:
            _sweep(inner, live)
