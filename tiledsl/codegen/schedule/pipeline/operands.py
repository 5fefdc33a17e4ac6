"""Puts the operands of each mma in shared memory.

A load or a gather that reaches an mma unchanged becomes a fetch, which never passes through
registers. It may be transposed on the way, reshaped so that several of its axes become rows,
or joined to the rows of others.
Anything else is stored from registers, except that the tensor cores can take a left operand there.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ....ir.core import Kernel, Op, Value, slice_of
from ....ir.dtypes import DType, f32, tf32
from ....ir.ops.elementwise import ELEMENTWISE
from ....ir.ops.memory import READS, Access
from ....ir.ops.scheduled import is_copied_by_producer
from ....ir.ops.tiles import Product
from ....ir.rewrite import Rewriter
from ....ir.types import Shape, SharedType, regrouping, without_units
from ... import buffers
from ...access_facts import VECTOR_BYTES
from ...advice import Miss, Remedy
from ...engines import engine_of
from ...engines.engine import Engine
from ...journal import remark
from ...program import MAX_BOX_SIDE
from ...targets import WARP
from ..context import PassContext, Strategy
from ..remarks import report_no_tma
from ..repeatable import find_repeatable
from .dependences import first_parts, one_thread_can_run, warpgroup_can_run
from .invariants import invariant_products


class Origin(NamedTuple):
    load: Op
    """Or a gather."""
    axes: tuple[tuple[int, ...], ...]
    """The axes of the load behind each axis of the operand, the slowest first."""
    cat: Op | None = None
    """If the load is the first of several that this joins."""

    @property
    def source(self) -> Value:
        return self.cat.result if self.cat else self.load.result

    @property
    def is_transposed(self) -> bool:
        """Whether the operand's rows are the columns of a buffer that the load fills."""
        return self.axes[0] == (self.load["contiguous"],)

    def suits(self, engine: Engine, dtype: DType, side: int) -> bool:
        """An engine that cannot transpose needs the summed axis along a buffer's rows."""
        return engine.transposes(dtype) or self.is_transposed == (side == 1)

    @property
    def buffer_axes(self) -> tuple[int, ...]:
        rows, columns = self.axes[:: -1 if self.is_transposed else 1]
        return rows + columns


def fetchable_load(operand: Value, may_round: bool = False) -> Origin | None:
    """With `may_round`, a cast from f32 to tf32 may lie on the way, since TMA can do that."""
    origin = _origin(operand, may_round)
    if not origin or not can_copy(origin.load) or (origin.load["contiguous"],) not in origin.axes:
        return None
    return origin if origin.load["whole_vectors"] or len(origin.buffer_axes) == 2 else None


def _origin(operand: Value, may_round: bool) -> Origin | None:
    axes: tuple[tuple[int, ...], ...] = (0,), (1,)
    if operand.rank != 2 or 1 in operand.shape:
        return None
    while (op := operand.made_by("permute", "reshape", "cast")) is not None:
        (source,) = op.operands
        if op.kind == "cast" and not (may_round and (source.dtype, operand.dtype) == (f32, tf32)):
            return None
        groups = regrouping(operand.shape, source.shape) if op.kind != "permute" else []
        if any(len(merged) > 1 for merged, _ in groups):
            return None
        back = {merged[0]: parts for merged, parts in groups}
        back = back or {axis: [behind] for axis, behind in enumerate(op["axes"])}
        operand, axes = source, tuple(tuple(b for a in each for b in back[a]) for each in axes)
    if (cat := operand.made_by("cat")) and (parts := _stacked_loads(cat)):
        return Origin(parts[0], axes, cat)
    load = operand.made_by(*READS)
    return Origin(load, axes) if load else None


def _stacked_loads(cat: Op) -> list[Op]:
    """Its parts, if they are matrices that are loaded alike, and it joins their rows."""
    loads = [load for part in cat.operands if (load := part.made_by("load"))]
    if len(set(loads)) < len(cat.operands) or cat.result.rank != 2:
        return []
    first, axis = loads[0], cat["axis"]
    facts = "contiguous", "vector", "read_only", "boxed", "row_boxed"
    are_alike = all(load[fact] == first[fact] for load in loads for fact in facts)
    are_whole = all(load["whole_vectors"] and load.result.shape[axis] % 8 == 0 for load in loads)
    return loads if are_alike and are_whole and first["contiguous"] == 1 - axis else []


def _lies_otherwise(operand: Value) -> bool:
    """Whether it is made of sums that are not in a left factor's layout. Only that of 16-bit
    elements is an accumulator's, and tensor cores transpose those for nothing from a buffer."""
    if operand.dtype.bits != 16:
        return any(tile.made_by("mma", "for") for tile in slice_of([operand], until=READS))
    permute = operand.made_by("permute")
    pending = list(permute.operands) if permute else []
    for tile in pending:
        if op := tile.made_by(*ELEMENTWISE, "fill_edge"):
            pending += [each for each in op.operands if each.is_tile and each not in pending]
    return any(tile.made_by("mma") for tile in pending)


def _is_traded(product: Op) -> bool:
    """Whether several warpgroups need all of a left factor that they could share the making of.
    In registers, each would either read it back from shared memory or repeat all that work."""
    behind = slice_of([Product.of(product).left], until=READS)
    is_needed_twice = engine_of(product).converts_left_cheaply and product["warps"][1] > 1
    return is_needed_twice and any(tile.made_by("mma", "scan") for tile in behind)


def _fills_slabs(origin: Origin) -> bool:
    tile = origin.load.result
    return tile.shape[origin.buffer_axes[-1]] * tile.dtype.itemsize % buffers.SWIZZLES[-1] == 0


def can_copy(load: Op, is_updated: bool = False) -> bool:
    """Whether it can be asynchronous. The smallest such copy is 4 bytes."""
    is_wide = load["vector"] * load.result.dtype.itemsize >= 4
    return bool((load["read_only"] or is_updated) and load["contiguous"] is not None and is_wide)


def _is_box(load: Op) -> bool:
    """Whether TMA takes it, whatever its buffer. Only a matrix's rows are sent in several boxes."""
    sides = without_units(load.result.shape)
    rows = [size for axis, size in enumerate(load.result.shape) if axis != load["contiguous"]]
    return bool(load["boxed"] and (len(sides) <= 2 or max(rows) <= MAX_BOX_SIDE))


def suits_tma(load: Op, buffer: SharedType) -> bool:
    """A single row can be sent only to a multiple of 128 bytes."""
    is_matrix = len(without_units(load.result.shape)) <= 2
    return _is_box(load) or bool(is_matrix and load["row_boxed"] and buffer.swizzle == 128)


def _suits_producer(load: Op, buffer: SharedType) -> bool:
    """Its few threads would not keep up with narrow copies."""
    is_wide = load["vector"] * load.result.dtype.itemsize == VECTOR_BYTES and load["whole_vectors"]
    return bool(is_wide or suits_tma(load, buffer))


def fetch_details(load: Op, axes: tuple[int, ...], tma: bool) -> dict[str, Any]:
    """`axes` are those of the tile that the buffer's rows, and then its columns, run along."""
    details = Access.of(load)._replace(axes=tuple(load["axes"][axis] for axis in axes)).attributes
    details |= {"vector": load["vector"], "whole_vectors": load["whole_vectors"]}
    rows = tuple(load.result.shape[axis] for axis in axes[:-1])
    if len(rows) > 1:
        details["box"] = rows
    elif tma and not load["boxed"]:
        details["rows"] = rows[0]
    details |= {"streamed": True} if tma and "streamed" in load.attributes else {}
    return details | {"tma": tma}


class _Buffer(NamedTuple):
    source: Value
    type: SharedType
    axes: tuple[int, ...] | None
    """For a fetch: the load's axes along the buffer's rows, and then the one along its columns."""
    flips: bool
    """For a tile that is stored: whether it is transposed first."""


def share_operands(kernel: Kernel, context: PassContext) -> Kernel:
    """Puts the factors of each mma in buffers, by a `fetch` where they are loaded as they are."""
    if not kernel.find("mma"):
        return kernel
    shared = _Sharer(kernel, context.tma_engines(kernel), context.strategy).run()
    fetches = [op for op in shared.find("fetch") if op["tma"]]
    if not one_thread_can_run(shared, fetches):
        for op in fetches:
            reason = (
                "the place of some factor depends on a tile, or on memory that the kernel writes"
            )
            remark(op.location, Miss.TMA, reason, Remedy.SCALAR_PLACES)
        return _Sharer(kernel, (), context.strategy).run()
    # The parts of a stack share a buffer, so the producer makes all of them or none.
    firsts = first_parts(shared)
    copied = list(filter(is_copied_by_producer, firsts))
    repeatable = find_repeatable(shared).tiles if copied else set()
    refused = {firsts[op] for op in copied if not warpgroup_can_run(shared, op, repeatable)}
    for op, first in firsts.items():
        if first in refused:
            del op.attributes["produced"]
    return shared


class _Sharer(Rewriter):
    def __init__(self, kernel: Kernel, tma_engines: tuple[str, ...], strategy: Strategy) -> None:
        super().__init__(kernel)
        self.tma_engines, self.stores_early = tma_engines, strategy is not Strategy.PIECEWISE
        """A tile is stored where it is made, or else by each mma that uses it."""
        self.plans: dict[Op, list[tuple[_Buffer, bool] | None]] = {}
        self.wanted: dict[Value, dict[_Buffer, bool]] = {}
        """The buffers made of each value, and whether a producer may fill them."""
        self.made: dict[_Buffer, Value] = {}
        self.invariant = invariant_products(kernel)
        for op in kernel.find("mma"):
            self.plans[op] = [self.plan(op, side) for side in (0, 1)]

    def plan(self, op: Op, side: int) -> tuple[_Buffer, bool] | None:
        """The buffer for an operand, and whether it holds the operand transposed."""
        operand, engine, k = op.operands[side], engine_of(op), op["k"]
        padded_k, wants_tma = engine.padded_k(operand.dtype, k), engine.name in self.tma_engines
        # TMA would fill padding with the array's next elements, which must not be summed.
        tma = wants_tma and k == padded_k
        rounded = fetchable_load(operand, may_round=tma)
        origin = rounded if rounded and _is_box(rounded.load) else fetchable_load(operand)
        accumulator = engine.accumulator_layout(op, WARP * self.kernel.attributes["warps"])
        shape = [padded_k, padded_k]
        shape[side] = accumulator.extent(side)
        # Only a plain matrix's copies fill a buffer's padding.
        is_plain = (
            origin
            and origin.load.kind == "load"
            and len(origin.buffer_axes) == 2
            and not origin.cat
        )
        is_exact = tuple(shape) == operand.shape and all(size % 8 == 0 for size in shape)
        if origin and not is_plain and not (is_exact and _fills_slabs(origin)):
            origin = None
        if origin and not origin.suits(engine, operand.dtype, side):
            origin = None
        may_stay = side == 0 and engine.takes_left_in_registers(operand.dtype, op in self.invariant)
        if origin is None and may_stay and not (_lies_otherwise(operand) or _is_traded(op)):
            return None
        axes, flips = None, False
        if origin is not None:
            source, transposed, axes = origin.source, origin.is_transposed, origin.buffer_axes
        elif not engine.transposes(operand.dtype):
            source, transposed, flips = operand, side == 1, side == 1
        elif permute := operand.made_by("permute"):
            source, transposed = permute.operands[0], True
        else:
            source, transposed = operand, False

        grain = engine.column_grain(accumulator) if side == 1 and not transposed else 0
        rows, columns = shape[::-1] if transposed else shape
        buffer = _Buffer(
            source, buffers.buffer_type(operand.dtype, rows, columns, grain), axes, flips
        )

        is_produced = tma and origin is not None and _suits_producer(origin.load, buffer.type)
        tma = tma and origin is not None and suits_tma(origin.load, buffer.type)
        if origin and origin.load.kind == "load" and wants_tma and not tma:
            report_no_tma(origin.load, k, padded_k)
        if origin or self.stores_early:
            wanted = self.wanted.setdefault(source, {})
            wanted[buffer] = wanted.get(buffer, True) and is_produced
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
            for buffer, is_produced in self.wanted.get(old, {}).items():
                self.made[buffer] = (
                    self.fetch(op, buffer, is_produced) if buffer.axes else self.store(buffer, new)
                )
        return results

    def fetch(self, load: Op, /, buffer: _Buffer, is_produced: bool, **part: Shape) -> Value:
        assert buffer.axes is not None
        if load.kind == "cat":
            parts, top = [], 0
            for each in _stacked_loads(load):
                rows, self.builder.location = each.result.shape[load["axis"]], each.location
                parts.append(self.fetch(each, buffer, is_produced, part=(top, rows)))
                top += rows
            return self.builder.value("stack", parts, buffer.type)
        tma = is_produced and suits_tma(load, buffer.type)
        details: dict[str, Any] = {"produced": True} if is_produced and not tma else {}
        if load.kind == "gather":
            details |= {"axes": buffer.axes, "vector": load["vector"]}
            details |= {"unit_axis": load["unit_axis"]} if "unit_axis" in load.attributes else {}
            return self.builder.value("fetch_gathered", self.operands(load), buffer.type, **details)
        place = [self[value] for value in Access.of(load).place]
        details |= fetch_details(load, buffer.axes, tma) | part
        return self.builder.value("fetch", place, buffer.type, **details)

    def store(self, buffer: _Buffer, tile: Value) -> Value:
        allocation = self.builder.value("alloc", [], buffer.type, slots=1)
        self.builder.op(
            "shared_store",
            [allocation, self.builder.permute(tile, (1, 0)) if buffer.flips else tile],
        )
        return allocation
