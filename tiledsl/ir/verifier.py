"""Checks that a kernel is well formed: definitions come first, and each op keeps its rule."""

from __future__ import annotations

from collections import deque

from ..errors import CompileError
from .core import Constant, Kernel, Op, Region, Value
from .ops.effects import Effect
from .ops.kinds import KINDS
from .ops.scheduled import KERNEL
from .ops.signatures import InvalidOp, expect
from .types import ArrayType

_ON_DEVICE = ("inline_ptx", "item")
"""They are pure, but the host cannot run them."""


def verify(kernel: Kernel) -> None:
    for parameter in kernel.body.arguments:
        if not (parameter.is_scalar or isinstance(parameter.type, ArrayType)):
            raise CompileError(f"parameter %{parameter.name} must be an array or a scalar")
    try:
        KERNEL.check_attributes(kernel.attributes)
    except InvalidOp as fault:
        raise CompileError(f"a kernel {fault}") from None
    _verify_region(kernel.body, set())
    grids = kernel.find("blocks")
    if len(grids) != 1:
        raise CompileError("a kernel declares its grid with exactly one `blocks` op")
    top_level, known = set(kernel.body.ops), set[Value]()
    for op in grids + kernel.find("require"):
        if op not in top_level or not is_launch_constant(kernel.body, op.operands, known):
            message = f"`{op.kind}` must be at the top level and depend only on the parameters"
            raise CompileError(message, op.location)


def is_launch_constant(body: Region, values: list[Value], known: set[Value] | None = None) -> bool:
    """Whether the host can work `values` out from the parameters of the kernel with `body`.

    `known` gathers the values that it can, so that later calls need not visit them again.
    """
    known, seen, pending = set() if known is None else known, set(values), deque(values)
    while pending:  # Nearest first, so that a load is found without walking a long chain.
        value = pending.popleft()
        if isinstance(value, Constant) or value in known:
            continue
        if (op := value.op) is None:
            if value not in body.arguments:
                return False
        elif KINDS[op.kind].effect is not Effect.PURE or op.regions or op.kind in _ON_DEVICE:
            return False
        else:
            pending += (operand for operand in op.operands if operand not in seen)
            seen.update(op.operands)
    known |= seen
    return True


def _verify_region(region: Region, visible: set[Value]) -> None:
    defined = list(region.arguments)
    visible.update(defined)
    for op in region.ops:
        try:
            _verify_op(op, visible)
            expect(op.kind != "yield" or op is region.ops[-1], "must end its region")
        except InvalidOp as fault:
            raise CompileError(f"`{op.kind}` {fault}", op.location) from None
        defined += op.results
        visible.update(op.results)
    visible.difference_update(defined)


def _verify_op(op: Op, visible: set[Value]) -> None:
    expect(op.kind in KINDS, "is not an op")
    kind = KINDS[op.kind]
    for operand in op.operands:
        expect(isinstance(operand, Constant) or operand in visible, "uses a value out of scope")
    kind.signature.check_attributes(op.attributes)
    kind.signature.bind(op)
    expect(len(op.regions) == kind.regions, f"has {kind.regions} regions")
    for region in op.regions:
        _verify_region(region, visible)
    try:
        kind.rule(op)
    except (ValueError, IndexError, TypeError, AssertionError):
        # Rules unpack what they expect, so that they stay short.
        raise InvalidOp("has the wrong number or kind of operands or results") from None
