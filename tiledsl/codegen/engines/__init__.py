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
    return engine_of(op).lower(emitter, op, list(emitter[Product.of(op).accumulator]))
