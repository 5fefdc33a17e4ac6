"""Inline PTX on the `cpu` device: a small kernel applies it, in the simulator."""

from __future__ import annotations

from collections.abc import Sequence
from types import FunctionType
from typing import Any, cast

import numpy as np

from ...codegen.targets import Options
from ...errors import DeviceError
from ...frontend.functions import inline_ptx
from ...frontend.parameters import Const
from ...frontend.views import Out, Tensor
from ...ir.core import Op
from ...ir.dtypes import DType, boolean, f32, tf32
from ..arrays import partition
from ..launch.calls import check_call
from ..launch.definitions import Function
from . import Device


def _apply(out: Out, rows: Tensor, text: Const[str], dtypes: Const[tuple[DType, ...]]) -> None:
    """Row `n` has the bits of operand `n`. The last dtype is the result's."""
    operands = [
        rows[n].load_like(out).astype(dtype)
        if dtype is boolean
        else rows[n].load_like(out).astype(dtype._unsigned).bitcast(dtype)
        for n, dtype in enumerate(dtypes[:-1])
    ]
    out.store(inline_ptx(text, *operands, dtype=dtypes[-1]))


_APPLY = Function(cast(FunctionType, _apply))


def run_inline_ptx(op: Op, operands: Sequence[Any], simulator: Device) -> Any:
    dtypes = tuple(f32 if v.dtype is tf32 else v.dtype for v in (*op.operands, op.result))
    out = np.zeros(np.broadcast_shapes(*map(np.shape, operands)), dtypes[-1].numpy)
    rows = np.zeros((len(operands), out.size), np.uint64)
    for row, operand in zip(rows, map(np.asarray, operands)):
        row[:] = np.broadcast_to(operand.view(f"u{operand.itemsize}"), out.shape).reshape(-1)
    arguments = partition(out.reshape(-1), (1024,)), rows, op["text"], dtypes
    try:
        simulator.launch(check_call(_APPLY, _APPLY.parameters, arguments, None, Options(), None))
    except DeviceError as error:
        where = op.location.excerpt() if op.location else ""
        raise DeviceError(f"the simulator cannot run this PTX:\n{where}\n{error}") from None
    return out
