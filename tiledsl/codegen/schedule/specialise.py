"""Writes a launch's facts into the kernel: how memory can be reached, and what fits 32 bits."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ...ir.core import Kernel, Op, Value
from ...ir.dtypes import i32, i64
from ...ir.facts import Facts, Survey
from ...ir.memory_ops import Access, parameter_behind
from ...ir.rewrite import Rewriter
from ...ir.types import TileType


def specialise(survey: Survey, facts: Facts) -> Kernel:
    return _Specialiser(survey, facts).run()


class _Specialiser(Rewriter):
    def __init__(self, survey: Survey, facts: Facts) -> None:
        super().__init__(survey.kernel)
        self.accesses = dict(zip(survey.accesses, facts.accesses))
        self.narrow = {survey.narrowable[number] for number in facts.narrow}
        parameters = survey.kernel.body.arguments
        self.written = {parameter_behind(op.operands[0]) for op in survey.kernel.find("store")}
        self.written.update(parameters[place] for pair in facts.aliases for place in pair)

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op in self.accesses:
            access = Access.of(op)
            operands = self.operands(op)
            operands[1 : 1 + access.array.rank] = map(self.index, access.origins)
            details = self.accesses[op]._asdict()
            if op.kind == "load":
                details["read_only"] = parameter_behind(access.array) not in self.written
            return self.copy(op, operands, **details)
        if op.kind == "overlap":
            return self.copy(op, [self.index(operand) for operand in op.operands])
        if op.kind == "for" and op in self.narrow:
            return self.narrow_loop(op)
        if op in self.narrow or op.kind == "blocks":  # A launch has fewer than 2^31 blocks.
            return self.narrow_op(op)
        return self.copy(op)

    def index(self, value: Value) -> Value:
        """The copy of an index, without a cast that only widens it."""
        cast = self[value].made_by("cast")
        return cast.operands[0] if cast and cast.operands[0].dtype is i32 else self[value]

    def narrowed(self, value: Value) -> Value:
        return self.builder.cast(self[value], i32) if value.dtype is i64 else self[value]

    def narrow_op(self, op: Op) -> Sequence[Value]:
        operands = [self.narrowed(operand) for operand in op.operands]
        types = [
            replace(result.type, dtype=i32)
            if isinstance(result.type, TileType) and result.dtype is i64
            else result.type
            for result in op.results
        ]
        if op.kind == "blocks":
            results = self.builder.op(op.kind, operands, types).results
        else:
            results = [self.builder.value(op.kind, operands, types[0], **op.attributes)]
        for new, old in zip(results, op.results):
            new.name = new.name or old.name
        return [self.builder.cast(new, old.dtype) for new, old in zip(results, op.results)]

    def narrow_loop(self, op: Op) -> Sequence[Value]:
        (body,), build = op.regions, self.builder
        bounds = [self.narrowed(bound) for bound in op.operands[:3]]
        index = Value(TileType(i32), name=body.arguments[0].name)
        with build.region(index, *map(self.argument, body.arguments[1:])) as region:
            self.copies[body.arguments[0]] = build.cast(index, i64)
            self.visit(body.ops)
        build.location = op.location
        types = [result.type for result in op.results]
        return build.op("for", bounds + self.operands(op)[3:], types, [region]).results
