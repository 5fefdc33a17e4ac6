"""Writes a launch's facts into the kernel: how memory can be reached, and what fits 32 bits."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ...ir.core import Constant, Kernel, Op, Value
from ...ir.dtypes import boolean, i32, i64, u32, u64
from ...ir.folding import unwidened
from ...ir.ops.arrays import parameters_behind
from ...ir.ops.control import Loop
from ...ir.ops.indexed import INDEXED, Indexing
from ...ir.ops.memory import READS, WRITES, Access, farthest_index, is_signed
from ...ir.rewrite import Rewriter
from ...ir.types import ArrayType, TileType
from ..access_facts import FARTHEST_BOX, AccessFacts
from ..facts import FactAnalysis, Facts
from .context import PassContext


def specialise(kernel: Kernel, context: PassContext) -> Kernel:
    """Writes the launch's facts into the kernel and its accesses, and narrows integers."""
    analysis, facts = context.launch or (FactAnalysis(kernel), None)
    facts = facts or Facts((AccessFacts(),) * len(analysis.accesses), frozenset(), False, ())
    kernel = _Specialiser(analysis, facts).run()
    noted = {
        "aliases": facts.aliases,
        "large_grid": not facts.small_grid,
        "split_lines": facts.split_lines,
        "small_arrays": facts.small_arrays,
    }
    kernel.attributes = {"target": context.target.name} | {k: v for k, v in noted.items() if v}
    return kernel


def memories(kernel: Kernel, aliases: Sequence[tuple[int, int]]) -> dict[Value, Value]:
    """For each array, one that stands for all those that may be the same memory."""
    parameters = kernel.body.arguments
    made = [v for op in kernel.body.walk() for v in op.results if isinstance(v.type, ArrayType)]
    pointers = [p for op in kernel.find("view") for p in parameters_behind(op.result)]
    groups = [pointers, *([parameters[place] for place in pair] for pair in aliases)]
    groups += [parameters_behind(op.result) for op in kernel.find("choose")]
    same = {each: each for each in (*parameters, *made)}
    for group in groups:
        joined = {same[each] for each in group}
        same |= {each: same[group[-1]] for each, memory in same.items() if memory in joined}
    return same | {array: same[parameters_behind(array)[0]] for array in made}


class _Specialiser(Rewriter):
    def __init__(self, analysis: FactAnalysis, facts: Facts) -> None:
        super().__init__(analysis.kernel)
        self.accesses = dict(zip(analysis.accesses, facts.accesses))
        self.narrow = {analysis.narrowable[number] for number in facts.narrow}
        self.holding = {analysis.bounds[number] for number in facts.holding}
        self.unsigned = {analysis.divisions[number] for number in facts.unsigned}
        self.streamed = {analysis.accesses[number] for number in facts.streamed}
        self.memories = memories(analysis.kernel, facts.aliases)
        self.written = {self.memories[op.operands[0]] for op in analysis.kernel.find(*WRITES)}

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op in self.accesses:
            operands, array = self.operands(op), op.operands[0]
            if op.kind not in INDEXED:
                operands[1 : 1 + array.rank] = self.origins(op)
            else:
                operands[2 : 2 + array.rank] = map(self.index, Indexing.of(op).indices)
            details = self.accesses[op].attributes()
            details |= {"streamed": True} if op in self.streamed else {}
            if op.kind in READS:
                details["read_only"] = self.memories[array] not in self.written
                if not details["read_only"]:  # A shifted load reads its neighbours too.
                    details.pop("shift", None)
            return self.copy(op, operands, **details)
        if op in self.holding:
            return [self.builder.broadcast(Constant(True, boolean), op.result.shape)]
        if op in self.unsigned:
            return [self.divide_unsigned(op)]
        if op.kind in ("overlap", "overhang"):
            return self.copy(op, [self.index(operand) for operand in op.operands])
        if op.kind == "tile_start":
            return [self.tile_start(op)]
        if op.kind == "for" and op in self.narrow:
            return self.narrow_loop(op)
        if op in self.narrow or op.kind == "blocks":  # A launch has fewer than 2^31 blocks.
            return self.narrow_op(op)
        return self.copy(op)

    def origins(self, op: Op) -> list[Value]:
        access, facts, calculate = Access.of(op), self.accesses[op], self.builder.elementwise
        origins = list(map(self.index, access.origins))
        for axis, count in enumerate(access.counts if facts.boxed or facts.row_boxed else ()):
            overlap = count.made_by("overlap")
            if overlap and is_signed(overlap) and origins[axis].dtype is i64:
                raised = calculate("maximum", origins[axis], -FARTHEST_BOX)
                origins[axis] = calculate("minimum", raised, FARTHEST_BOX)
        return origins

    def index(self, value: Value) -> Value:
        return unwidened(self[value])

    def narrowed(self, value: Value) -> Value:
        return self.builder.cast(self[value], i32) if value.dtype is i64 else self[value]

    def tile_start(self, op: Op) -> Value:
        """Only an index that may be far pays for saturation."""
        (index,), calculate = op.operands, self.builder.elementwise
        if op in self.narrow:
            return self.builder.cast(calculate("mul", self.narrowed(index), op["size"]), i64)
        farthest = farthest_index(op["size"])
        near = calculate("minimum", calculate("maximum", self[index], -farthest), farthest)
        return calculate("mul", near, op["size"])

    def divide_unsigned(self, op: Op) -> Value:
        """Rounding down past zero would take as long again as the division."""
        build, dtype = self.builder, i32 if op in self.narrow else op.result.dtype
        operands = (build.cast(value, u32 if dtype is i32 else u64) for value in self.operands(op))
        return build.cast(build.cast(build.elementwise(op.kind, *operands), dtype), op.result.dtype)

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
        bounds = list(map(self.narrowed, Loop.of(op).bounds))
        index = Value(TileType(i32), name=body.arguments[0].name)
        with build.region(index, *map(self.argument, body.arguments[1:])) as region:
            self.copies[body.arguments[0]] = build.cast(index, i64)
            self.visit(body.ops)
        build.location = op.location
        types = [result.type for result in op.results]
        return build.op(
            "for", bounds + self.operands(op)[3:], types, [region], **op.attributes
        ).results
