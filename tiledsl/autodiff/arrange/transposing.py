"""Makes a product transposed where its result is needed so, since moving that would be dear."""

from __future__ import annotations

from collections.abc import Sequence

from ...ir.core import Kernel, Op, Value
from ...ir.ops.elementwise import ELEMENTWISE
from ...ir.rewrite import Rewriter
from ...ir.types import TileType

_TRANSPOSABLE = *ELEMENTWISE, "fill_edge", "broadcast", "mma"


def sink_transposes(kernel: Kernel) -> Kernel:
    """It gives up if some product would then be made both ways."""
    computed: set[Value] = set()
    for op in kernel.body.walk():
        if op.kind == "mma" or (op.kind in (*_TRANSPOSABLE, "permute") and op.reads(computed)):
            computed.add(op.result)
    pending = [op.operands[0] for op in kernel.find("permute") if op.operands[0] in computed]
    flipped: set[Value] = set()
    for value in pending:
        if value not in flipped and _is_matrix(value) and (made := value.made_by(*_TRANSPOSABLE)):
            flipped.add(value)
            factors = made.operands[: 2 * (made.kind == "mma")]
            pending += [each for each in made.operands if each in computed or each not in factors]
    transposed = _Transposer(kernel, flipped).run()
    return transposed if len(transposed.find("mma")) <= len(kernel.find("mma")) else kernel


def _is_matrix(value: Value) -> bool:
    return value.rank == 2 and 1 not in value.shape


class _Transposer(Rewriter):
    """Makes each of some values both ways, in place. The way that nothing reads is pruned."""

    def __init__(self, kernel: Kernel, wanted: set[Value]) -> None:
        super().__init__(kernel)
        self.wanted, self.flipped = wanted, dict[Value, Value]()

    def transposed(self, value: Value) -> Value:
        if value in self.flipped or value.is_scalar:
            return self.flipped.get(value) or self[value]
        if _is_matrix(value):
            return self.builder.permute(self[value], (1, 0))
        return self.builder.reshape(self[value], value.shape[::-1])

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op.kind == "permute" and op.operands[0] in self.flipped:
            self.flipped[op.result] = self[op.operands[0]]
            return [self.flipped[op.operands[0]]]
        if not self.wanted.isdisjoint(op.results):
            operands, attributes = list(map(self.transposed, op.operands)), dict(op.attributes)
            if op.kind == "mma":
                operands[:2] = operands[1::-1]
            elif op.kind == "fill_edge":
                attributes["axis"] = 1 - op["axis"]
            type = TileType(op.result.dtype, op.result.shape[::-1])
            self.flipped[op.result] = self.builder.value(op.kind, operands, type, **attributes)
        return self.copy(op)
