"""Keeps the scalars of a producer, an issuer and their consumers off the stack."""

from __future__ import annotations

from ....ir.core import Kernel, Op, Value
from ....ir.ops.effects import Effect
from ....ir.ops.kinds import KINDS
from ....ir.rewrite import prune
from ....ir.types import TileType
from ...targets import WARP, registers_per_consumer
from .. import pressure
from ..context import PassContext

_SHARES, _SHARES_WITH_ISSUER = (24, 40, 56), (40, 56, 72)


def share_registers(kernel: Kernel, context: PassContext) -> Kernel:
    """Gives the producer some of the registers that the consumers' tiles leave, in place."""
    # A producer that copies has its own large share.
    if not context.target.spills_scalars or kernel.find("produce_copy", "produce_gathered"):
        return kernel
    threads = WARP * kernel.attributes["warps"]
    least, *more = _SHARES_WITH_ISSUER if kernel.find("issuer") else _SHARES
    for op in kernel.find("warp_specialise"):
        needed = max(pressure.live_registers(kernel).values()) + pressure.BESIDE_TILES
        fitting = (n for n in more if registers_per_consumer(threads, False, n) >= needed)
        op.attributes["producer_registers"] = max(fitting, default=least)
    return kernel


def sink_scalars(kernel: Kernel, context: PassContext) -> Kernel:
    """Repeats in each role the scalar arithmetic that came before the roles part, in place."""
    # When uniform registers run out, ptxas parks a value in a plain one, unless it lives through
    # `setmaxnreg`: then it goes to the stack.
    if not context.target.spills_scalars:
        return kernel
    scalars = list(filter(_is_scalar_arithmetic, kernel.body.ops))
    # An issuer lies in the producer's region, but another thread runs it. So it goes first.
    holders = kernel.find("issuer") + kernel.find("warp_specialise")
    for role in (region for op in holders for region in op.regions):
        twins = [
            Op(op.kind, op.operands, [op.result.type], dict(op.attributes), (), op.location)
            for op in scalars
        ]
        own: dict[Value, Value] = {op.result: twin.result for op, twin in zip(scalars, twins)}
        role.ops[:0] = twins
        for op in role.walk():
            op.operands[:] = [own.get(operand, operand) for operand in op.operands]
    return prune(kernel)


def _is_scalar_arithmetic(op: Op) -> bool:
    if KINDS[op.kind].effect is not Effect.PURE or op.regions or len(op.results) != 1:
        return False
    return isinstance(op.result.type, TileType) and not op.result.is_tile
