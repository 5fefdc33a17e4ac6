"""Puts the operands of each mma in shared memory.

A load that reaches an mma unchanged becomes a `fetch`, which never passes through registers.
Anything else is stored from registers, except that the tensor cores can take a left operand there.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ....ir.core import Kernel, Op, Value
from ....ir.dtypes import f32, tf32
from ....ir.ops.effects import Effect
from ....ir.ops.kinds import KINDS
from ....ir.ops.memory import Access
from ....ir.rewrite import Rewriter, needed_by
from ....ir.types import SharedType, unit_reshape_axes
from ... import buffers
from ...engines import engine_of
from ...journal import remark
from ...targets import WARP
from ..context import PassContext, Strategy
from ..remarks import report_no_tma, report_slow_factor
from .invariants import invariant_products


class Origin(NamedTuple):
    load: Op
    axes: tuple[int, ...]
    """The axis of the load behind each axis of the operand."""


def fetchable_load(operand: Value, may_round: bool = False) -> Origin | None:
    """With `may_round`, a cast from f32 to tf32 may lie on the way, since TMA can do that."""
    origin = _origin(operand, may_round)
    return origin if origin and can_copy(origin.load) else None


def _origin(operand: Value, may_round: bool) -> Origin | None:
    axes = tuple(range(operand.rank))
    if operand.rank != 2 or 1 in operand.shape:
        return None
    while (op := operand.made_by("permute", "reshape", "cast")) is not None:
        (source,) = op.operands
        if op.kind == "cast" and not (may_round and (source.dtype, operand.dtype) == (f32, tf32)):
            return None
        back = (
            op["axes"] if op.kind == "permute" else unit_reshape_axes(operand.shape, source.shape)
        )
        if back is None:
            return None
        operand, axes = source, tuple(back[axis] for axis in axes)
    load = operand.made_by("load")
    return Origin(load, axes) if load else None


def can_copy(load: Op) -> bool:
    """Whether it can be asynchronous. The smallest such copy is 4 bytes."""
    is_wide = load["vector"] * load.result.dtype.itemsize >= 4
    return bool(load["read_only"] and load["contiguous"] is not None and is_wide)


def suits_tma(load: Op, buffer: SharedType) -> bool:
    """A single row can be sent only to a multiple of 128 bytes."""
    return bool(load["boxed"] or (load["row_boxed"] and buffer.swizzle == 128))


def fetch_details(load: Op, axes: tuple[int, ...], tma: bool) -> dict[str, Any]:
    details = Access.of(load)._replace(axes=axes).attributes
    details |= {"vector": load["vector"], "whole_vectors": load["whole_vectors"]}
    if tma and not load["boxed"]:
        details["rows"] = load.result.shape[load["axes"].index(axes[0])]
    return details | {"tma": tma}


class _Buffer(NamedTuple):
    source: Value
    type: SharedType
    axes: tuple[int, ...] | None
    """For a fetch: the array axes along the buffer's rows and columns."""
    flips: bool
    """For a tile that is stored: whether it is transposed first."""


def share_operands(kernel: Kernel, context: PassContext) -> Kernel:
    """Puts the factors of each mma in buffers, by a `fetch` where they are loaded as they are."""
    if not kernel.find("mma"):
        return kernel
    shared = _Sharer(kernel, context.tma_engines(kernel), context.strategy).run()
    fetches = [op for op in shared.find("fetch") if op["tma"]]
    if one_thread_can_run(shared, fetches):
        return shared
    for op in fetches:
        reason = "the place of some factor depends on a tile, or on memory that the kernel writes"
        remark(op.location, "TMA", reason, "work out indices from scalars and read-only arrays")
    return _Sharer(kernel, (), context.strategy).run()


def one_thread_can_run(kernel: Kernel, fetches: list[Op]) -> bool:
    """Whether a producer, which holds no tiles and runs ahead, can work out their addresses."""
    return all(
        not item.is_tile
        if isinstance(item, Value)
        else KINDS[item.kind].effect is Effect.PURE
        or item.kind in ("fetch", "blocks", "view")
        or item.attributes.get("read_only")
        for item in needed_by(kernel, fetches)
    )


class _Sharer(Rewriter):
    def __init__(self, kernel: Kernel, tma_engines: tuple[str, ...], strategy: Strategy) -> None:
        super().__init__(kernel)
        self.tma_engines, self.stores_early = tma_engines, strategy is not Strategy.PIECEWISE
        """A tile is stored where it is made, or else by each mma that uses it."""
        self.plans: dict[Op, list[tuple[_Buffer, bool] | None]] = {}
        self.wanted: dict[Value, dict[_Buffer, bool]] = {}
        """The buffers made of each value, and whether TMA may fill them."""
        self.made: dict[_Buffer, Value] = {}
        self.repeated, self.invariant = kernel.repeated(), invariant_products(kernel)
        for op in kernel.find("mma"):
            self.plans[op] = [self.plan(op, side) for side in (0, 1)]

    def plan(self, op: Op, side: int) -> tuple[_Buffer, bool] | None:
        """The buffer for an operand, and whether it holds the operand transposed."""
        operand, engine, k = op.operands[side], engine_of(op), op["k"]
        padded_k, wants_tma = engine.padded_k(operand.dtype, k), engine.name in self.tma_engines
        # TMA would fill padding with the array's next elements, which must not be summed.
        tma = wants_tma and k == padded_k
        rounded = fetchable_load(operand, may_round=tma)
        origin = rounded if rounded and rounded.load["boxed"] else fetchable_load(operand)
        may_stay = side == 0 and engine.takes_left_in_registers(operand.dtype, op in self.invariant)
        if origin is None and may_stay:
            return None
        is_flexible = engine.transposes(operand.dtype)
        if origin and not is_flexible and origin.axes[1 - side] != origin.load["contiguous"]:
            origin = None
        if origin is None and operand.op in self.repeated:
            plain = rounded or _origin(operand, may_round=False)
            report_slow_factor(op, plain.load if plain else None, side)
        axes, flips = None, False
        if origin is not None:
            source, transposed = origin.load.result, origin.axes[0] == origin.load["contiguous"]
            axes = tuple(origin.load["axes"][a] for a in origin.axes[:: -1 if transposed else 1])
        elif not is_flexible:
            source, transposed, flips = operand, side == 1, side == 1
        elif permute := operand.made_by("permute"):
            source, transposed = permute.operands[0], True
        else:
            source, transposed = operand, False

        accumulator = engine.accumulator_layout(op, WARP * self.kernel.attributes["warps"])
        shape = [padded_k, padded_k]
        shape[side] = accumulator.extent(side)
        grain = engine.column_grain(accumulator) if side == 1 and not transposed else 0
        rows, columns = shape[::-1] if transposed else shape
        buffer = _Buffer(
            source, buffers.buffer_type(operand.dtype, rows, columns, grain), axes, flips
        )

        tma = tma and origin is not None and suits_tma(origin.load, buffer.type)
        if origin and wants_tma and not tma:
            report_no_tma(origin.load, k, padded_k)
        if origin or self.stores_early:
            wanted = self.wanted.setdefault(source, {})
            wanted[buffer] = wanted.get(buffer, True) and tma
        return buffer, transposed

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op.kind == "mma":
            operands, transposed = self.operands(op), [False, False]
            for side, plan in enumerate(self.plans[op]):
                if plan is not None:
                    buffer, transposed[side] = plan
                    operands[side] = self.made.get(buffer) or self.store(
                        buffer, self[buffer.source]
                    )
            results = self.copy(op, operands, transposed=tuple(transposed))
        else:
            results = self.copy(op)
        # Filling a buffer where its tile is made keeps that work out of inner loops.
        for old, new in zip(op.results, results):
            for buffer, tma in self.wanted.get(old, {}).items():
                self.made[buffer] = (
                    self.fetch(op, buffer, tma) if buffer.axes else self.store(buffer, new)
                )
        return results

    def fetch(self, load: Op, buffer: _Buffer, tma: bool) -> Value:
        place = [self[value] for value in Access.of(load).place]
        assert buffer.axes is not None
        return self.builder.value(
            "fetch", place, buffer.type, **fetch_details(load, buffer.axes, tma)
        )

    def store(self, buffer: _Buffer, tile: Value) -> Value:
        allocation = self.builder.value("alloc", [], buffer.type, slots=1)
        self.builder.op(
            "shared_store",
            [allocation, self.builder.permute(tile, (1, 0)) if buffer.flips else tile],
        )
        return allocation
