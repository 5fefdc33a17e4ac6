"""Ops that scheduling adds: layouts, shared memory, asynchronous copies and warp roles.

They have type rules but no NumPy meaning; the simulator checks the code that they become.
"""

from __future__ import annotations

from .core import Op
from .kinds import KINDS, Effect, OpKind, Rule, expect, expect_indices, expect_types
from .memory_ops import expect_access
from .types import RingType, SharedType, TileType, Type


def is_wgmma(op: Op) -> bool:
    return op.kind == "mma" and op["engine"] == "wgmma"


def uses_tensor_cores(op: Op) -> bool:
    return op.kind == "mma" and op["engine"] != "fma"


def _declare(name: str, rule: Rule, effect: Effect, regions: int = 0, **attributes: type) -> None:
    KINDS[name] = OpKind(rule, effect, attributes, regions, None)


def _signature(*operands: type[Type], gives: type[Type] | None = None) -> Rule:
    def rule(op: Op) -> None:
        expect([type(v.type) for v in op.operands] == list(operands), "has the wrong operands")
        expect([type(v.type) for v in op.results] == [gives] * bool(gives), "has the wrong results")

    return rule


def _transfer(*rest: type[Type]) -> Rule:
    def rule(op: Op) -> None:
        operands = [type(value.type) for value in expect_access(op).rest]
        expect(operands == list(rest) and not op.results, "has the wrong operands")

    return rule


def _relayout_rule(op: Op) -> None:
    _signature(TileType, gives=TileType)(op)
    (source,), result = op.operands, op.result
    expect((source.dtype, source.shape) == (result.dtype, result.shape), "changes only the layout")


def _fetch_rule(op: Op) -> None:
    expect(not expect_access(op).rest, "takes no tile")


def _slot_rule(op: Op) -> None:
    _signature(SharedType, TileType, gives=SharedType)(op)
    expect_indices(op.operands[1:])
    expect_types(op.results, op.operands[:1], "results")


def _ring_rule(op: Op) -> None:
    _signature(*[TileType] * bool(op.operands), gives=RingType)(op)


def _wait_copies_rule(op: Op) -> None:
    _signature(*[SharedType] * len(op.operands))(op)


# The same tile, in another layout.
_declare("relayout", _relayout_rule, Effect.PURE)

# Room for `slots` matrices, and one of them.
_declare("alloc", _signature(gives=SharedType), Effect.READS, slots=int)
_declare("slot", _slot_rule, Effect.PURE)

# A load into a buffer of its own. Pipelining replaces it with copies.
# One that is `late` feeds an epilogue, and has a single slot. `multicast` is for a pair of blocks.
_declare("fetch", _fetch_rule, Effect.READS, axes=tuple)

# Write a tile to a buffer, and zeros to the buffer's padding.
_declare("shared_store", _signature(SharedType, TileType), Effect.WRITES)

# Read a tile from a buffer, whose rows and columns lie along the tile's `axes`, from
# the column `start` if there is one.
_declare("shared_load", _signature(SharedType, gives=TileType), Effect.READS, axes=tuple)

# Start a copy to a buffer; close a group of copies; wait until `pending` groups remain.
_declare("copy_async", _transfer(SharedType), Effect.WRITES, axes=tuple, vector=int)
_declare("commit_copies", _signature(), Effect.WRITES)
_declare("wait_copies", _wait_copies_rule, Effect.WRITES, pending=int)

# Order the memory accesses of all the threads that hold tiles.
_declare("barrier", _signature(), Effect.WRITES)

# Make ready the shared memory to which a cluster's warps send the partial results of reductions;
# and wait until every block has done so.
_declare("open_cluster_reduction", _signature(), Effect.WRITES, start=int, slot_bytes=int)
_declare("await_cluster", _signature(), Effect.WRITES)

# Wait until `pending` wgmma groups remain. The results are the operands, now safe to read.
_declare(
    "wait_mma",
    lambda op: expect_types(op.results, op.operands, "results"),
    Effect.WRITES,
    pending=int,
)

# One thread runs the first region, the producer, while the other warps run the consumer.
_declare("warp_specialise", _signature(), Effect.WRITES, regions=2)

# The producer reserves a ring's next slot and starts loads of `bytes` into it. Consumers
# acquire slots once they are full, and release them in the same order.
# A ring with an operand is shared by a cluster of two blocks, if that operand is true.
_declare("ring", _ring_rule, Effect.READS)
_declare("reserve", _signature(RingType, gives=TileType), Effect.WRITES, bytes=int)
# With `rows`, a slice may end inside those of the array, and the rest must still be zeros.
_declare("tma_load", _transfer(SharedType, RingType, TileType), Effect.WRITES, axes=tuple)
_declare("acquire", _signature(RingType, gives=TileType), Effect.WRITES)
_declare("release", _signature(RingType), Effect.WRITES)

# Store an accumulator through a buffer, each warp sending its own rows; and wait until
# the buffer has been read.
_declare("tma_store", _transfer(TileType, SharedType), Effect.WRITES, axes=tuple)
_declare("drain_stores", _signature(SharedType), Effect.WRITES)
