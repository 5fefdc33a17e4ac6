"""The matrix engines. Each owns its shapes, where its operands live, and its lowering."""

from __future__ import annotations

from ...ir.core import Op
from ...ir.ops.tiles import Product
from ..emit.state import Emitter, Registers, lowers
from ..emit.writer import Register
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
    engine, writer, sums = engine_of(op), emitter.writer, list(emitter[Product.of(op).accumulator])
    if engine.negates or "negated" not in op.attributes:
        return engine.lower(emitter, op, sums)
    sums = engine.lower(emitter, op, [writer.value(each.type, f"fneg {each}") for each in sums])
    # A difference that cancels is +0, which `fneg` would make -0.
    return [writer.binary("fsub", Register(each.type, "0.0"), each) for each in sums]
