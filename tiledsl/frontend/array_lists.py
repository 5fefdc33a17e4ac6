"""What a kernel gets for a `list[tile.Tensor]` or a `list[tile.Mut]`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NoReturn

from ..errors import CompileError
from ..ir.core import Value
from ..ir.dtypes import DType
from ..ir.types import ArrayType
from . import promotion as rules
from .context import builder
from .tiles import describe, number
from .views import ZERO, Tensor, dim, whole_view


@dataclass(frozen=True, eq=False, repr=False)
class ViewList:
    _name: str
    _table: Value
    _kind: type[Tensor]
    _dtype: DType
    _rank: int

    stands_for = list
    _as_tile_advice = "; take a view with [i], and load a tile of that"

    def __repr__(self) -> str:
        return f"the list `{self._name}`"

    def __len__(self) -> int:
        length: int = number(dim(self._table, 0))
        return length

    def __bool__(self) -> bool:
        return True  # An empty one is refused.

    def __iter__(self) -> NoReturn:
        raise CompileError(
            f"the length of {self} is known only at run time; write"
            f" `for i in range(len({self._name}))`, and use {self._name}[i]. To unroll"
            f" it, annotate `{self._name}` as tuple[tile.{self._kind.__name__}, ...]"
        )

    def __getitem__(self, key: Any) -> Tensor:
        if isinstance(key, slice | tuple) or rules.shape_of(key):
            raise CompileError(f"{self} takes one integer as an index, not {describe(key)}")
        build, index = builder(), rules.as_index(key, "an index into a list")
        from_end = build.elementwise("add", index, dim(self._table, 0))
        index = build.elementwise("select", build.elementwise("lt", index, 0), from_end, index)
        # An array of no axes travels as one of a single element, so that it too can be empty.
        array = build.value(
            "item", [self._table, index], ArrayType(self._dtype, max(self._rank, 1))
        )
        view = whole_view(self._kind, f"{self._name}[i]", array)
        return view if self._rank else view._narrowed(number(ZERO))
