"""Which calls share a tuned choice. Tuning files hold these descriptions, so they never change."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ..frontend.parameters import Role
from ..ir.analysis.symbols import concrete
from ..runtime.kernel import Kernel
from ..runtime.launch.arguments import ArrayArgument
from ..runtime.launch.calls import Call
from ..runtime.launch.spreading import spread
from .candidates import Candidate
from .constants import encode

_ALIGNED_BYTES = 16


def describe_call(
    kernel: Kernel, candidate: Candidate, values: Sequence[Any], call: Call
) -> dict[str, Any]:
    """All but what `candidate` sets, and the run-time scalars."""
    by_name = {array.parameter.name: array for array in call.arrays}
    lists = {each.parameter.name: each.views for each in call.lists}
    described: dict[str, Any] = {}
    for parameter, value in zip(*spread(kernel._definition.parameters, values)):
        name = parameter.name
        if name in by_name:
            described[name] = _describe_array(by_name[name], name in candidate.pieces)
        elif views := lists.get(name):
            count, elements = rounded([len(views), sum(math.prod(view.shape) for view in views)])
            described[name] = f"{count} of {views[0].dtype}, with {elements} elements"
        elif parameter.role is Role.CONST and name not in candidate.constants:
            try:
                described[name] = encode(concrete(value))
            except TypeError:
                described[name] = type(value).__name__
    if kernel._grid is not None:
        described["[grid]"] = rounded(kernel._grid)
    for option in ("num_warps", "stages", "precise"):
        if option not in candidate.options and (value := getattr(kernel._options, option)):
            described[f"[{option}]"] = value
    if "ordered" not in candidate.options and not kernel._options.ordered:
        described["[ordered]"] = False
    return described


def rounded(sizes: Sequence[int]) -> list[int]:
    return [int(size and 1 << (size - 1).bit_length()) for size in sizes]


def _describe_array(array: ArrayArgument, is_piece_tuned: bool) -> str:
    address, dtype, shape, strides = array.view
    if isinstance(array.source, int):  # A bare address has no size.
        return f"{dtype}"
    words = [f"{dtype}{rounded(shape)}"]
    long_axes = [axis for axis, extent in enumerate(shape) if extent > 1]
    if long_axes and strides[long_axes[-1]] != 1:
        words.append(f"along axis {strides.index(1)}" if 1 in strides else "strided")
    offsets = [address, *(stride * dtype.itemsize for stride in strides if stride != 1)]
    if any(offset % _ALIGNED_BYTES for offset in offsets):
        words.append("unaligned")
    if array.piece is not None and not is_piece_tuned:
        words.append(f"in pieces of {array.piece}")
    return " ".join(words)
