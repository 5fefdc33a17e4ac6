"""Gives a derived kernel its parameters."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ..ir.core import Constant, Kernel, Op, Region, Value
from ..ir.dtypes import i64
from ..ir.ops.arrays import parameters_reached
from ..ir.ops.memory import READS
from ..ir.ops.sums import ADDS
from ..ir.rewrite import Rewriter
from ..ir.types import ArrayType, TileType
from ..ir.verifier import verify
from .flow import WRITES


class Size(Value):
    """A parameter for an extent or a stride of an array whose elements a kernel does not touch."""

    __slots__ = ("array", "axis", "kind")

    def __init__(self, kind: str, array: Value, axis: int) -> None:
        super().__init__(TileType(i64), name=f"{array.name}.{kind}{axis}")
        self.kind, self.array, self.axis = kind, array, axis


def with_parameters(kernel: Kernel, gradients: Mapping[Value, Value]) -> Kernel:
    """What was written to an input goes to its gradient. Every other free value is a parameter."""
    kernel = _Retargeter(kernel, gradients).run()
    defined = {v for op in kernel.body.walk() for v in op.results}
    defined.update(v for region in kernel.regions()[1:] for v in region.arguments)
    operands = (v for op in kernel.body.walk() for v in op.operands)
    free = (v for v in operands if v not in defined and not isinstance(v, Constant))
    arguments = sorted(dict.fromkeys(free), key=lambda v: not isinstance(v.type, ArrayType))
    sums = parameters_reached(kernel.find(*ADDS))
    begun = [
        Op("begin_sum", [v], location=kernel.body.ops[0].location) for v in arguments if v in sums
    ]
    kernel = Kernel(kernel.name, Region(arguments, begun + kernel.body.ops))
    verify(kernel)
    return kernel


class _Retargeter(Rewriter):
    def __init__(self, kernel: Kernel, gradients: Mapping[Value, Value]) -> None:
        super().__init__(kernel)
        self.gradients, self.sizes = gradients, dict[object, Value]()
        reads = parameters_reached(kernel.find(*READS, "item", "find_piece"))
        self.touched = reads | parameters_reached(kernel.find(*WRITES)) - set(gradients)

    def rewrite(self, op: Op) -> Sequence[Value]:
        operands = self.operands(op)
        if (
            op.kind in ("dim", "stride")
            and op.operands[0].op is None
            and op.operands[0] not in self.touched
        ):
            key = op.kind, op.operands[0], op["axis"]
            return [self.sizes.setdefault(key, Size(*key))]
        if op.kind in WRITES:
            operands[0] = self.retargeted(operands[0])
        if op.kind == "store" and op.operands[0] in self.gradients:
            operands[-1] = self.builder.cast(operands[-1], operands[0].dtype)
        return self.copy(op, operands)

    def retargeted(self, array: Value) -> Value:
        restride = array.made_by("restride")
        if restride is None or restride.operands[0] not in self.gradients:
            return self.gradients.get(array, array)
        gradient = self.gradients[restride.operands[0]]
        type = ArrayType(gradient.dtype, array.rank)
        return self.builder.value("restride", [gradient, *restride.operands[1:]], type)
