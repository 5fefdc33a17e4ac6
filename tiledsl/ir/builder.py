"""Builds IR, simplifying as it goes.

Pure ops are folded and merged with their twins. Scalar ones go to the outermost region that
has their operands, so a scalar that does not depend on a loop is never defined inside it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any

from ..errors import Location
from .core import Constant, Op, Region, Value
from .dtypes import DType, bf16, boolean, expect_castable, f8e8m0, f32
from .folding import fold
from .ops.effects import Effect
from .ops.elementwise import ARITHMETIC
from .ops.kinds import KINDS
from .scales import from_scale, to_scale
from .types import Shape, TileType, Type, resized


@dataclass(eq=False)
class Scope:
    """A region under construction, with the pure ops that it already holds."""

    region: Region
    known: dict[tuple[Any, ...], Value] = field(default_factory=dict)
    bounds: Sequence[Value] = ()
    """Start, stop and step, if this is the body of a loop that is being traced."""


def _key(op: Op) -> tuple[Any, ...]:
    return op.kind, *op.operands, op.result.type, *op.attributes.items()


class Builder:
    def __init__(self, body: Region) -> None:
        self.scopes = [Scope(body)]
        self.location: Location | None = None
        self._depths: dict[Value, int] = {}
        self._hoisted: set[Op] = set()

    @property
    def size(self) -> int:
        """How many values have been made."""
        return len(self._depths)

    def depth(self, value: Value) -> int:
        """How many regions lie between the kernel's body and the definition of `value`."""
        return self._depths.get(value, 0)

    @contextmanager
    def inside(self, scope: Scope) -> Iterator[Region]:
        """Build in a region. Add the op that holds it afterwards."""
        self._depths.update(dict.fromkeys(scope.region.arguments, len(self.scopes)))
        self.scopes.append(scope)
        try:
            yield scope.region
        finally:
            self.scopes.pop()

    def region(self, *arguments: Value) -> AbstractContextManager[Region]:
        return self.inside(Scope(Region(list(arguments))))

    def finish(self, values: Sequence[Value]) -> None:
        """End the current region by yielding `values`."""
        if values:
            self.op("yield", values)

    def op(
        self,
        kind: str,
        operands: Sequence[Value] = (),
        types: Sequence[Type] = (),
        regions: Sequence[Region] = (),
        depth: int | None = None,
        **attributes: Any,
    ) -> Op:
        """Add an op just as it is, to the innermost region or the one at `depth`."""
        op = Op(kind, operands, types, attributes, regions, self.location)
        self._place(op, len(self.scopes) - 1 if depth is None else depth)
        return op

    def value(self, kind: str, operands: Sequence[Value], type: Type, **attributes: Any) -> Value:
        """The result of an op without regions, or a simpler value that equals it."""
        op = Op(kind, operands, [type], attributes, (), self.location)
        depth = len(self.scopes) - 1
        if KINDS[kind].effect is Effect.PURE:
            if (simpler := fold(self, op)) is not None:
                return simpler
            key = _key(op)
            for scope in self.scopes:
                if twin := scope.known.get(key):
                    return twin
            if not op.result.is_tile:
                depth = max(map(self.depth, op.operands), default=0)
            self.scopes[depth].known[key] = op.result
        self._place(op, depth)
        return op.result

    def hoist(self, value: Value) -> None:
        """Move the pure ops behind a tile out to the outermost regions that have their operands."""
        pending, found = [value], dict[int, set[Op]]()
        while pending:
            each = pending.pop()
            if each.op is not None and self.depth(each) and each.op not in self._hoisted:
                self._hoisted.add(each.op)
                found.setdefault(self.depth(each), set()).add(each.op)
                pending += each.op.operands
        for depth, scope in enumerate(self.scopes[1:], 1):
            # They were added lately, so only the region's end is searched.
            wanted, ops, tail = found.get(depth, set()), scope.region.ops, list[Op]()
            missing = len(wanted)
            while missing and ops:
                tail.append(ops.pop())
                missing -= tail[-1] in wanted
            for op in reversed(tail):
                moves = op in wanted and not op.regions and KINDS[op.kind].effect is Effect.PURE
                outer = max(map(self.depth, op.operands), default=0) if moves else depth
                if outer < depth:
                    self.scopes[outer].known[_key(op)] = op.result
                self._place(op, min(outer, depth))

    def lifted(self, make: Callable[..., Value], *operands: Value) -> Value:
        """A pure function's result, made once and as far out as it can be, even if it reduces."""
        for operand in operands:
            self.hoist(operand)
        scopes, depth = self.scopes, max(map(self.depth, operands))
        known, key = scopes[depth].known, (make, *operands)
        if key not in known:
            self.scopes = scopes[: depth + 1]
            try:
                known[key] = make(*operands)
            finally:
                self.scopes = scopes
        return known[key]

    def _place(self, op: Op, depth: int) -> None:
        self.scopes[depth].region.ops.append(op)
        for result in op.results:
            self._depths[result] = depth

    def elementwise(self, kind: str, *operands: Value | int, dtype: DType | None = None) -> Value:
        """Python ints stand for literals of the dtype of the last IR operand."""
        last = [operand for operand in operands if isinstance(operand, Value)][-1]
        values = [v if isinstance(v, Value) else Constant(v, last.dtype) for v in operands]
        if kind in ARITHMETIC and ARITHMETIC[kind].compares:
            dtype = boolean
        widest = max(values, key=lambda value: value.rank).type
        assert isinstance(widest, TileType)
        return self.value(kind, values, TileType(dtype or last.dtype, widest.shape, widest.layout))

    def cast(self, value: Value, dtype: DType) -> Value:
        expect_castable(value.dtype, dtype)
        if value.dtype is f8e8m0 and dtype is not f8e8m0:
            return self.cast(from_scale(self, value, bf16 if dtype is bf16 else f32), dtype)
        if dtype is f8e8m0 and value.dtype is not f8e8m0:
            return to_scale(self, self.cast(value, f32))
        return self.elementwise("cast", value, dtype=dtype)

    def reshape(self, value: Value, shape: Shape) -> Value:
        return self.value("reshape", [value], TileType(value.dtype, shape))

    def broadcast(self, value: Value, shape: Shape) -> Value:
        """NumPy's broadcasting, which also adds leading axes."""
        if value.shape:
            value = self.reshape(value, (1,) * (len(shape) - value.rank) + value.shape)
        return self.value("broadcast", [value], TileType(value.dtype, shape))

    def permute(self, value: Value, axes: Shape) -> Value:
        shape = tuple(value.shape[axis] for axis in axes)
        return self.value("permute", [value], TileType(value.dtype, shape), axes=axes)

    def slice(self, value: Value, axis: int, positions: range) -> Value:
        type = TileType(value.dtype, resized(value.shape, axis, len(positions)))
        start, step = positions.start, positions.step
        return self.value("slice", [value], type, axis=axis, start=start, step=step)

    def cat(self, parts: Sequence[Value], axis: int) -> Value:
        shape = resized(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
        return self.value("cat", parts, TileType(parts[0].dtype, shape), axis=axis)

    def reduce(
        self, value: Value, axis: int, identity: Value, combine: Callable[[Value, Value], Value]
    ) -> Value:
        if value.shape[axis] == 1:
            return value
        with self.region(Value(identity.type), Value(identity.type)) as combiner:
            self.finish([combine(*combiner.arguments)])
        type = TileType(value.dtype, resized(value.shape, axis, 1))
        return self.op("reduce", [value, identity], [type], [combiner], axis=axis).result

    def sum(self, value: Value, axis: int) -> Value:
        zero = Constant(0, value.dtype)
        return self.reduce(value, axis, zero, lambda a, b: self.elementwise("add", a, b))

    def adopt(self, op: Op, results: Sequence[Value]) -> None:
        """Give the op just added results that were made before it."""
        op.results = list(results)
        for result in results:
            result.op = op
        self._depths.update(dict.fromkeys(results, len(self.scopes) - 1))
