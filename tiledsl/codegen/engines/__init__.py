"""The matrix engines. Each owns its shapes, where its operands live, and its lowering."""

from __future__ import annotations

from ...ir.core import Op
from ...ir.ops.tiles import Product
from ..emit.state import Emitter, Registers, lowers
from .engine import Engine
from .fma import MultiplyAdds
from .mma_f64 import MmaF64
from .mma_sync import MmaSync
from .tcgen05 import Tcgen05
from .wgmma import Wgmma

ENGINES: dict[str, Engine] = {
    each.name: each for each in (Tcgen05(), Wgmma(), MmaSync(), MmaF64(), MultiplyAdds())
}


def engine_of(product: Op) -> Engine:
    return ENGINES[product["engine"]]


def uses_tensor_cores(op: Op) -> bool:
    return op.kind == "mma" and engine_of(op).uses_tensor_cores


@lowers("mma")
def _mma(emitter: Emitter, op: Op) -> Registers:
    engine = engine_of(op)

    def signed(sums: Registers) -> Registers:
        if engine.negates or "negated" not in op.attributes:
            return sums
        return [emitter.writer.value(each.type, f"fneg {each}") for each in sums]

    return signed(engine.lower(emitter, op, signed(list(emitter[Product.of(op).accumulator]))))
