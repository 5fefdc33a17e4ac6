"""The structure of the IR: values, ops, regions and kernels, in structured SSA form."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from ..errors import Location
from .dtypes import DType, convert, f4e2m1
from .types import ArrayType, Layout, RingType, Shape, SharedType, TensorType, TileType, Type


class Value:
    """The result of an op, or an argument of a region (then `op` is None)."""

    __slots__ = ("name", "op", "type")

    def __init__(self, type: Type, op: Op | None = None, name: str = "") -> None:
        self.type = type
        self.op = op
        self.name = name

    @property
    def dtype(self) -> DType:
        assert not isinstance(self.type, RingType)
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        assert isinstance(self.type, (TileType, SharedType, TensorType))
        return self.type.shape

    @property
    def rank(self) -> int:
        return self.type.rank if isinstance(self.type, ArrayType) else len(self.shape)

    @property
    def layout(self) -> Layout:
        assert isinstance(self.type, TileType)
        assert self.type.layout is not None
        return self.type.layout

    @property
    def is_scalar(self) -> bool:
        return isinstance(self.type, TileType) and not self.type.shape

    @property
    def is_tile(self) -> bool:
        """Whether this is a tile with at least one axis."""
        return isinstance(self.type, TileType) and bool(self.type.shape)

    def made_by(self, *kinds: str) -> Op | None:
        return self.op if self.op is not None and self.op.kind in kinds else None


class Constant(Value):
    """A scalar literal. It belongs to no op, and equals any literal of the same type and bits."""

    __slots__ = ("data", "key", "number")

    def __init__(self, number: Any, dtype: DType) -> None:
        super().__init__(TileType(dtype))
        if isinstance(number, int) and dtype.is_integer:
            self.data = np.array(number % (1 << 64), np.uint64).astype(dtype.numpy)
        elif isinstance(number, int) and abs(number) >= 1 << 63:
            self.data = convert(float(number), dtype)
        else:
            self.data = convert(number, dtype)
        self.key = dtype.name, self.data.tobytes()
        self.number: Any
        """The value as a Python bool, int or float. A pair is no number, unless it is all clear."""
        if dtype is f4e2m1:
            self.number = np.nan if any(self.data.tobytes()) else 0.0
        else:
            self.number = float(self.data) if dtype.is_float else self.data.item()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)


def number_of(value: Value) -> Any:
    """The Python number that `value` is known to be, or None."""
    return value.number if isinstance(value, Constant) else None


class Op:
    """One operation. `kind` names its declaration, which says what the rest must look like."""

    __slots__ = ("attributes", "kind", "location", "operands", "regions", "results")

    def __init__(
        self,
        kind: str,
        operands: Sequence[Value] = (),
        types: Sequence[Type] = (),
        attributes: dict[str, Any] | None = None,
        regions: Sequence[Region] = (),
        location: Location | None = None,
    ) -> None:
        self.kind = kind
        self.operands = list(operands)
        self.results = [Value(type, self) for type in types]
        self.attributes = attributes or {}
        self.regions = list(regions)
        self.location = location

    @property
    def result(self) -> Value:
        (result,) = self.results
        return result

    def __getitem__(self, attribute: str) -> Any:
        return self.attributes[attribute]

    def walk(self) -> Iterator[Op]:
        yield self
        for region in self.regions:
            yield from region.walk()

    def reads(self, values: Container[Value]) -> bool:
        """Whether it, or an op in its regions, has one of `values` as an operand."""
        return any(operand in values for op in self.walk() for operand in op.operands)


@dataclass(eq=False)
class Region:
    """A list of ops with arguments. It ends in a `yield` if it has anything to hand back."""

    arguments: list[Value] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)

    @property
    def yielded(self) -> list[Value]:
        return self.ops[-1].operands if self.ops and self.ops[-1].kind == "yield" else []

    def walk(self) -> Iterator[Op]:
        """Every op, nested ones too, in program order."""
        for op in self.ops:
            yield op
            for region in op.regions:
                yield from region.walk()


@dataclass(eq=False)
class Kernel:
    """What one block does. The arguments of `body` are the launch's parameters."""

    name: str
    body: Region
    attributes: dict[str, Any] = field(default_factory=dict)

    printer: ClassVar[Callable[[Kernel], str]]
    """The package sets it, since the text form is built on this module."""

    def __str__(self) -> str:
        return Kernel.printer(self)

    def find(self, *kinds: str) -> list[Op]:
        return [op for op in self.body.walk() if op.kind in kinds]

    def repeated(self) -> set[Op]:
        """The loops, and every op inside them."""
        return {op for loop in self.find("for") for op in loop.walk()}

    def regions(self) -> list[Region]:
        """The body, and every region inside it."""
        return [self.body, *(region for op in self.body.walk() for region in op.regions)]

    def parents(self) -> dict[Op, Region]:
        """The region that holds each op."""
        return {op: region for region in self.regions() for op in region.ops}

    def users(self) -> dict[Value, list[Op]]:
        """The ops that read each value, once for each reading, in program order."""
        users: dict[Value, list[Op]] = {}
        for op in self.body.walk():
            for operand in op.operands:
                users.setdefault(operand, []).append(op)
        return users


def slice_of(values: Sequence[Value], until: Container[str] = ()) -> set[Value]:
    """`values`, and all that their ops read, back to arguments, literals and ops of those kinds."""
    seen = set(values)
    pending = list(values)
    while pending:
        op = pending.pop().op
        for operand in op.operands if op is not None and op.kind not in until else ():
            if operand not in seen:
                seen.add(operand)
                pending.append(operand)
    return seen
