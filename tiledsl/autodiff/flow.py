"""Finds the values through which a gradient flows, and refuses what cannot be differentiated."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator

from ..errors import CompileError
from ..ir.core import Constant, Kernel, Op, Value
from ..ir.ops.arrays import array_name, parameters_behind
from ..ir.ops.control import Loop
from ..ir.ops.elementwise import ELEMENTWISE
from ..ir.ops.gradients import GradientRule
from ..ir.ops.indexed import Indexing
from ..ir.ops.memory import READS, Access

WRITES = "store", "scatter", "accumulate", "scatter_accumulate", "atomic"
_FLAT = "floor", "ceil", "round"
_MOVES = "broadcast", "reshape", "permute", "slice", "cat", "fill_edge", "mma"
Edges = dict[Value, list[Value]]


def written_tile(op: Op) -> Value:
    return Access.of(op).rest[0] if "axes" in op.attributes else Indexing.of(op).values[0]


def _links(op: Op) -> Iterator[tuple[Iterable[Value], Iterable[Value]]]:
    """Values whose data reach other values. Indices and conditions only choose."""
    if op.kind in READS:
        yield parameters_behind(op.operands[0]), op.results
    elif op.kind in WRITES:
        yield [written_tile(op)], parameters_behind(op.operands[0])
    elif op.kind == "for":
        loop = Loop.of(op)
        for first, last, *targets in zip(loop.initial, loop.body.yielded, loop.carries, op.results):
            yield (first, last), targets
    elif op.kind == "if":
        for result, *arms in zip(op.results, *(region.yielded for region in op.regions)):
            yield arms, [result]
    elif op.kind == "with_gradient":
        rule = GradientRule.of(op)
        if rule.is_identity:
            yield from (([source], [result]) for source, result in zip(rule.inputs, op.results))
        else:
            yield rule.inputs, op.results
    elif op.kind in ("reduce", "scan"):
        inside = (operand for inner in op.regions[0].ops for operand in inner.operands)
        yield [*op.operands[: len(op.results)], *inside], op.results
    elif op.kind == "fill_edge":
        yield op.operands[::2], op.results
    elif op.kind in (*ELEMENTWISE, *_MOVES) and op.kind not in _FLAT:
        yield op.operands[: 1 if op.kind == "copysign" else None], op.results


def reachable(edges: Edges, starts: Iterable[Value], passes: Callable[[Value], bool]) -> set[Value]:
    found, pending = set[Value](), list(starts)
    while pending:
        if (value := pending.pop()) not in found:
            found.add(value)
            pending += filter(passes, edges.get(value, ()))
    return found


def is_float(value: Value) -> bool:
    return value.dtype.is_float and not isinstance(value, Constant)


class Flow:
    """A value is active if it depends on `inputs`, and useful if `outputs` depend on it."""

    def __init__(
        self, kernel: Kernel, inputs: Collection[Value], outputs: Collection[Value]
    ) -> None:
        self.kernel, self.edges, back = kernel, Edges(), Edges()
        for op in kernel.body.walk():
            for sources, targets in _links(op):
                for source in sources:
                    for target in targets:
                        self.edges.setdefault(source, []).append(target)
                        back.setdefault(target, []).append(source)
        self.active = reachable(self.edges, inputs, is_float)
        self.useful = reachable(back, outputs, is_float)
        self.flowing = self.active & self.useful

    def __contains__(self, value: Value) -> bool:
        return value in self.flowing

    def check(self, outputs: Collection[Value]) -> None:
        """Raises wherever a gradient would be lost."""
        casts = self.kernel.find("bitcast")
        bits = (op.result for op in casts if op.operands[0] in self.active)
        bits_reach = reachable(self.edges, bits, lambda value: value.dtype.is_integer)
        for op in self.kernel.body.walk():
            changed = parameters_behind(op.operands[0]) if op.kind == "atomic" else ()
            if op.kind in WRITES and self.active.intersection([written_tile(op), *changed]):
                if op.kind == "atomic" or not set(parameters_behind(op.operands[0])) <= set(
                    outputs
                ):
                    how = "an atomic on" if op.kind == "atomic" else "a write to"
                    raise CompileError(
                        f"cannot differentiate {how} `{array_name(op.operands[0])}`; write the"
                        " value to a tile.Out or add it to a tile.Sum, or cut it off with"
                        " tile.stop_gradient",
                        op.location,
                    )
            elif self.useful.isdisjoint(op.results):
                continue
            elif op.kind == "inline_ptx" and op.reads(self.active):
                raise _needs_a_rule(op, "inline PTX")
            elif op.kind == "dequantise" and op.reads(self.active):
                raise _needs_a_rule(op, "a block-scaled factor")
            elif op.kind == "bitcast" and (op.reads(bits_reach) or op.reads(self.active)):
                raise _needs_a_rule(op, "a float that is made from another's bits")
            elif op.attributes.get("custom") and self.active.intersection(
                GradientRule.of(op).values
            ):
                raise CompileError(
                    "this function with @tile.custom_gradient uses a value that needs a gradient,"
                    " but that is not one of its positional arguments; pass that tile as one",
                    op.location,
                )


def _needs_a_rule(op: Op, what: str) -> CompileError:
    return CompileError(
        f"cannot differentiate {what}; give its function a rule with @tile.custom_gradient, or cut"
        " its operands off with tile.stop_gradient",
        op.location,
    )
