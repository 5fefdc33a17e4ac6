"""Gives equal spellings one form, once a launch's facts have removed the edges that they can."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ...ir.core import Constant, Kernel, Op, Value, number_of, slice_of
from ...ir.dtypes import i32, u32, u64
from ...ir.folding import is_true, repeated_scalar
from ...ir.ops.control import Loop, ends_early
from ...ir.ops.memory import READS, Access
from ...ir.ops.tiles import is_any_or_all
from ...ir.rewrite import Rewriter
from .context import PassContext
from .powers import cheaper_power
from .products import Products
from .quotients import Quotients
from .unpacking import Unpacker

MOST_SHARED_INDICES = 256


def simplify(kernel: Kernel, context: PassContext) -> Kernel:
    """Makes `acc + a @ b` one mma in a loop of step 1, and cheapens masks, casts and arithmetic."""
    return _Simplifier(kernel, context.options.precise).run()


class _Simplifier(Rewriter):
    def __init__(self, kernel: Kernel, precise: bool) -> None:
        super().__init__(kernel)
        self.precise, self.quotients = precise, Quotients(self, precise)
        self.products, self.unpacker = Products(self, precise), Unpacker(self)
        self.indices: dict[tuple[object, ...], Value] = {}

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op.kind == "for" and (_is_stepped_product(op) or _strides_over_rows(op)):
            return self.counted(op)
        simpler = None
        if op.kind in ("add", "sub"):
            simpler = self.products.accumulated(op)
        elif op.kind == "mma":
            simpler = self.products.without_engine(op)
        elif op.kind == "div" and op.result.is_tile:
            simpler = self.quotients.multiplied(op)
        elif op.kind == "pow" and not self.precise:
            simpler = cheaper_power(self.builder, *self.operands(op))
        elif op.kind == "cast" and op.result.is_tile:
            simpler = self.unpacker.convert(op)
        elif is_any_or_all(op) and (same := repeated_scalar(self[op.operands[0]])):
            simpler = self.builder.broadcast(same, op.result.shape)
        elif _reads_indices(op):
            region, details = self.builder.scopes[-1].region, op.attributes.items()
            key = region, op.kind, op.result.type, *self.operands(op), *details
            simpler = self.indices[key] = self.indices.get(key) or self.copy(op)[0]
        elif op.kind == "cat":
            first, *others = {repeated_scalar(part) for part in self.operands(op)}
            simpler = (
                self.builder.broadcast(first, op.result.shape) if first and not others else None
            )
        elif op.kind == "store" and (masks := Access.of(op).rest[1:]):
            keeps_all = is_true(self[masks[0]])
            return self.copy(op, self.operands(op)[: -1 if keeps_all else None])
        return [simpler] if simpler else self.copy(op)

    def counted(self, op: Op) -> Sequence[Value]:
        """The same loop over the numbers of its trips, which is the form that later passes know."""
        build, calculate, loop = self.builder, self.builder.elementwise, Loop.of(op)
        start, stop, step, *initial = self.operands(op)
        unsigned, is_rising = u32 if start.dtype is i32 else u64, calculate("lt", 0, step)
        low, high = (
            calculate("select", is_rising, *pair) for pair in ((start, stop), (stop, start))
        )
        distance = build.cast(calculate("sub", high, low), unsigned)
        length = calculate("maximum", build.cast(calculate("abs", step), unsigned), 1)
        later = calculate("floordiv", calculate("sub", distance, 1), length)
        trips = calculate("add", build.cast(later, start.dtype), 1)
        runs = calculate("and", calculate("lt", low, high), calculate("ne", step, 0))
        trips = calculate("select", runs, trips, 0)
        trip = Value(start.type, name="trip")
        with build.region(trip, *map(self.argument, loop.carries)) as body:
            self.copies[loop.counter] = calculate("add", start, calculate("mul", trip, step))
            self.visit(loop.body.ops)
        build.location = op.location
        bounds = Constant(0, start.dtype), trips, Constant(1, start.dtype)
        types = [result.type for result in op.results]
        return build.op("for", [*bounds, *initial], types, [body], **op.attributes).results


def _reads_indices(op: Op) -> bool:
    """A few integers that cannot change. If they are read once, what follows is worked out once."""
    is_steady = op.kind in READS and op.attributes.get("read_only") and op.result.dtype.is_integer
    return bool(is_steady) and math.prod(op.result.shape) <= MOST_SHARED_INDICES


def _is_stepped_product(op: Op) -> bool:
    """A loop that falls needs the step only for peeling off its masks."""
    loop = Loop.of(op)
    step, ops = number_of(loop.step) or 0, loop.body.ops
    masks = [each.operands[0] for each in ops if each.kind == "select" and each.result.is_tile]
    is_masked = step < 0 and loop.counter in slice_of(masks)
    return (step > 1 or is_masked) and any(each.kind == "mma" for each in ops)


def _strides_over_rows(op: Op) -> bool:
    """Its step is known only at run time, and each trip waits for loads and reduces them."""
    loop = Loop.of(op)
    kinds = {each.kind for each in loop.body.walk()}
    is_plain = not ends_early(op) and kinds.isdisjoint(("mma", "for"))
    return number_of(loop.step) is None and is_plain and {"load", "reduce"} <= kinds
