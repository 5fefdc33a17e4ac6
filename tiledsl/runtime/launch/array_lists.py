"""Arguments that are lists of arrays, and the table that the device gets for one."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...codegen.access_facts import VECTOR_BYTES, Geometry, Items
from ...frontend.parameters import Parameter
from ...ir.analysis.ranges import Range
from ...ir.analysis.symbols import concrete
from ...ir.dtypes import i64
from ..arrays.strided import Strided
from .arguments import ArrayArgument, read_array, refuse
from .spreading import members_of


class ListArgument(NamedTuple):
    parameter: Parameter
    members: tuple[ArrayArgument, ...]
    geometry: Geometry
    table: Any = None
    """The memory that holds its table, once a device has made one."""
    is_workspace: bool = False

    @property
    def view(self) -> Strided:
        """Of the table."""
        return Strided(self.table.address, i64, *self.geometry[:2])

    def with_members(self, members: Iterable[ArrayArgument]) -> ListArgument:
        listed = tuple(members)
        return ListArgument(self.parameter, listed, _geometry([each.view for each in listed]))

    def table_bytes(self) -> bytes:
        rows = [
            (view.address, *(view.shape or (1,)), *(view.strides or (0,))) for view in self.views
        ]
        return np.array([*rows, [0] * len(rows[0])], np.int64).tobytes()

    @property
    def views(self) -> list[Strided]:
        return [member.view for member in self.members]


def read_list(parameter: Parameter, value: Any) -> ListArgument:
    members = tuple(read_array(*pair) for pair in members_of(parameter, value))
    members = tuple(each._replace(view=concrete(each.view)) for each in members)
    if not members:
        raise refuse(parameter, "is empty, so it has no dtype and no rank to compile for")
    views = [member.view for member in members]
    dtype, rank = views[0].dtype, len(views[0].shape)
    for member, view in zip(members, views):
        if view.dtype is not dtype or len(view.shape) != rank:
            raise member.refuse(
                f"is {view.dtype} of rank {len(view.shape)}, but a list's arrays must be alike, and"
                f" the first is {dtype} of rank {rank}"
            )
    return ListArgument(parameter, members, _geometry(views))


def _geometry(views: Sequence[Strided]) -> Geometry:
    def hull(numbers: Sequence[int]) -> Range:
        return Range(min(numbers, default=0), max(numbers, default=0), math.gcd(*numbers))

    rank, filled = max(len(views[0].shape), 1), [view for view in views if 0 not in view.shape]
    shapes = [view.shape or (1,) for view in views]
    extents = [hull([0, *(shape[axis] for shape in shapes)]) for axis in range(rank)]
    # No stride is ever taken along an axis of extent 1.
    strides = [
        hull([view.strides[axis] for view in filled if view.shape and view.shape[axis] > 1])
        for axis in range(rank)
    ]
    alignment = (
        math.gcd(VECTOR_BYTES, *(view.address for view in filled)) // views[0].dtype.itemsize
    )
    width = 1 + 2 * rank
    return Geometry(
        (len(views), width), (width, 1), 0, Items(tuple(extents), tuple(strides), alignment)
    )
