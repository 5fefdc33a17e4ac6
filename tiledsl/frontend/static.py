"""`tile.static`: integers that the host knows at a launch, as constants."""

from __future__ import annotations

from typing import TypeVar, cast

import numpy as np

from ..errors import CompileError
from ..ir.core import Constant, slice_of
from ..ir.interpreter import Evaluator
from ..ir.verifier import is_launch_constant
from .context import kernel_only, trace
from .tiles import Tile, describe

T = TypeVar("T")


@kernel_only
def static(n: T) -> T:
    """`n` as a constant, if the host knows it at launch. Each value gets code of its own.

    A tuple, such as a shape, is taken item by item.
    """
    if isinstance(n, tuple):
        return cast("T", tuple(map(static, n)))
    if isinstance(n, int):
        return n
    if not isinstance(n, Tile) or n.shape or n.dtype.is_float:
        raise CompileError(f"tile.static takes an integer, or a tuple of them, not {describe(n)}")
    state, value = trace(), n._value
    build, body = state.builder, state.builder.scopes[0].region
    if n._gaps or not is_launch_constant(body, [value]):
        raise CompileError(
            "the host does not know this at launch: tile.static takes what is made of the"
            " arguments' sizes and numbers, and not of block ids, loop variables or loads"
        )
    inputs, machine = slice_of([value]), Evaluator(dict(zip(body.arguments, state.arguments)))
    ops = (op for scope in build.scopes for op in scope.region.ops)
    with np.errstate(all="ignore"):
        machine.execute(op for op in ops if not inputs.isdisjoint(op.results))
    constant = Constant(machine[value].item(), value.dtype)
    if not isinstance(value, Constant):
        build.hoist(value)
        operands = [build.elementwise("eq", value, constant), value]
        text = f"this code is for a static value of {constant.number}, not ", ""
        build.op("require", operands, depth=0, text=text, static=constant.number)
    return cast("T", constant.number)
