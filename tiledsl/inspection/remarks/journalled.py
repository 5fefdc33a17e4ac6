"""Prices the remarks of the passes. One about code that did not come out costs nothing."""

from __future__ import annotations

from collections.abc import Iterator

from ...codegen.advice import Miss, Remark
from ...ir.core import Op
from ..code import Code
from ..estimates import Estimates, tensor_core_cycles

CLUSTER_SHARE = 0.25
_OF_THE_KERNEL = {
    Miss.WHOLE_TILES: 0.5,
    Miss.PRODUCER: 0.25,
    Miss.CLUSTER: CLUSTER_SHARE,
    Miss.SMALL_BLOCKS: 0.15,
}
"""For a miss that slows everything: the part of the time that it is taken to cost."""


def confirmed(journal: list[Remark], code: Code, estimates: Estimates) -> Iterator[Remark]:
    for remark in journal:
        if remark.missed is Miss.CLUSTER and "cluster" in code.kernel.attributes:
            continue
        ops = (op for op in code.around if op.location == remark.location)
        shares = (estimates.share(op, _lost(remark.missed, op, estimates)) for op in ops)
        yield remark._replace(share=_OF_THE_KERNEL.get(remark.missed) or sum(shares))


def _lost(missed: Miss, op: Op, estimates: Estimates) -> float:
    match missed, op.kind:
        case Miss.TENSOR_CORES, "mma" if 1 not in op.result.shape:  # A vector gains nothing.
            return max(estimates.once(op) - tensor_core_cycles(op), 0)
        case Miss.WGMMA | Miss.TCGEN05, "mma":
            return estimates.once(op) / 3  # mma.sync reaches about two thirds of its rate.
        case Miss.TMA, "copy_async":
            return estimates.issue(op) + estimates.traffic(op) / 4
        case Miss.TMA, "produce_copy":
            return estimates.issue(op)
        case Miss.TMA_STORE, "store":  # TMA's would run under the next piece's products.
            return estimates.issue(op) + estimates.traffic(op) / 2
        case Miss.UNMASKED_TRIPS, "select":
            return 2 * estimates.issue(op)  # The mask has to be worked out, too.
    return 0
