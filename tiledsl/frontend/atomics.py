"""The atomic updates that views and partitions both have."""

from __future__ import annotations

import abc
from typing import Any

from ..errors import CompileError
from .tiles import Operand, Tile

Where = Operand | tuple[Operand, ...] | None
Given = Operand | None


class Atomics(abc.ABC):
    """Each gives the old values.

    On a view, `indices` has a tile for each axis; without it, as in `v.atomic_add(t)`, all of a
    window or a piece is updated. On a partition, it is the index of one tile.
    """

    def atomic_add(self, indices: Where = None, t: Given = None, mask: Given = None) -> Tile:
        """Add `t` to the elements at `indices`. Gives the old values."""
        return self._call_atomic("add", indices, [t], mask)

    def atomic_max(self, indices: Where = None, t: Given = None, mask: Given = None) -> Tile:
        """Keep the greater of `t` and the elements at `indices`. Gives the old values."""
        return self._call_atomic("max", indices, [t], mask)

    def atomic_min(self, indices: Where = None, t: Given = None, mask: Given = None) -> Tile:
        """Keep the lesser of `t` and the elements at `indices`. Gives the old values."""
        return self._call_atomic("min", indices, [t], mask)

    def atomic_and(self, indices: Where = None, t: Given = None, mask: Given = None) -> Tile:
        """AND `t` into the elements at `indices`. Gives the old values."""
        return self._call_atomic("and", indices, [t], mask)

    def atomic_or(self, indices: Where = None, t: Given = None, mask: Given = None) -> Tile:
        """OR `t` into the elements at `indices`. Gives the old values."""
        return self._call_atomic("or", indices, [t], mask)

    def atomic_xor(self, indices: Where = None, t: Given = None, mask: Given = None) -> Tile:
        """XOR `t` into the elements at `indices`. Gives the old values."""
        return self._call_atomic("xor", indices, [t], mask)

    def atomic_exchange(self, indices: Where = None, t: Given = None, mask: Given = None) -> Tile:
        """Write `t` over the elements at `indices`. Gives the old values."""
        return self._call_atomic("exchange", indices, [t], mask)

    def atomic_cas(
        self,
        indices: Where = None,
        expected: Given = None,
        t: Given = None,
        mask: Given = None,
    ) -> Tile:
        """Write `t` over the elements that have the bits of `expected`; gives the old values."""
        return self._call_atomic("cas", indices, [expected, t], mask)

    def _call_atomic(self, operation: str, indices: Any, values: list[Any], mask: Any) -> Tile:
        given = [each for each in (indices, *values) if each is not None]
        if len(given) < len(values) or any(isinstance(v, tuple) for v in given[-len(values) :]):
            wanted = "expected, t" if operation == "cas" else "t"
            raise CompileError(f"a value is missing; write .atomic_{operation}(indices, {wanted})")
        where = indices if len(given) > len(values) else None
        return self._atomic(operation, where, given[::-1][: len(values)], mask)

    @abc.abstractmethod
    def _atomic(self, operation: str, where: Any, values: list[Any], mask: Any) -> Tile:
        """`values` are `t`, and then what is expected."""
