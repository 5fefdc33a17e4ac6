"""Ops that scheduling adds: layouts, shared memory, asynchronous copies and warp specialisation.

They have type rules but no NumPy meaning; the simulator checks the code that they become.
"""

from __future__ import annotations

from typing import Any

from ..core import Op
from ..types import RingType, SharedType, TileType, Type
from .effects import Effect, MemoryEffect, Proxy, reads, writes
from .indexed import INDEXING
from .kinds import KINDS, OpKind, Rule, expect_types
from .memory import PLACE, PLACED, expect_access
from .signatures import Attribute, Signature, expect, optional

KERNEL = Signature(
    "",
    {
        "aliases": optional(tuple),
        "large_grid": optional(bool),
        "split_lines": optional(bool),
        "small_arrays": optional(bool),
        "warps": optional(int),
        "cluster": optional(int),
        "grid": optional("flat", "persistent"),
        "tapers": optional(bool),
        "blocks_at_once": optional(int),
        "shared_bytes": optional(int),
        "piecewise": optional(bool),
        "target": optional(str),
    },
)
"""The attributes of a scheduled kernel itself. The first four are facts about its launch."""


def declare_scheduled(
    name: str,
    summary: str,
    operands: str = "",
    rule: Rule | None = None,
    effect: Effect = Effect.WRITES,
    *memory: MemoryEffect,
    regions: int = 0,
    **attributes: type | Attribute,
) -> None:
    signature = Signature(operands, attributes)
    KINDS[name] = OpKind(summary, signature, rule or gives(), effect, memory, regions, None)


def gives(*types: type[Type]) -> Rule:
    def rule(op: Op) -> None:
        expect(tuple(type(v.type) for v in op.results) == types, "has the wrong results")

    return rule


def _transfer(*results: type[Type]) -> Rule:
    def rule(op: Op) -> None:
        expect_access(op)
        gives(*results)(op)

    return rule


def _relayout_rule(op: Op) -> None:
    gives(TileType)(op)
    (source,), result = op.operands, op.result
    expect((source.dtype, source.shape) == (result.dtype, result.shape), "changes only the layout")


declare_scheduled(
    "relayout",
    "The same tile, in another layout. If it stays `in_warps`, they need no barrier.",
    "source: tile",
    _relayout_rule,
    Effect.PURE,
    in_warps=optional(bool),
    scratch=optional(int),
)

declare_scheduled(
    "tally",
    "For each position of its result, combines the values that the indices send there.",
    "mask: tile, indices: tile, values: tile, identity: scalar",
    gives(TileType),
    Effect.PURE,
    operation=str,
    scratch=optional(int),
)

# Buffers

declare_scheduled(
    "alloc",
    "Shared memory for `slots` matrices.",
    "",
    gives(SharedType),
    Effect.READS,
    slots=int,
    offset=optional(int),
)
declare_scheduled(
    "slot",
    "One of the matrices of an `alloc`.",
    "allocation: buffer, slot: index",
    lambda op: expect_types(op.results, op.operands[:1], "results"),
    Effect.PURE,
)
declare_scheduled(
    "shared_store",
    "Writes a tile to a buffer, and zeros to the buffer's padding.",
    "buffer: buffer, tile: tile",
    None,
    Effect.WRITES,
    writes("buffer"),
)
declare_scheduled(
    "shared_load",
    "Reads a tile from a buffer, whose rows and columns lie along `axes`, from the column `start`."
    " A vector has one axis, and its buffer one row. One that is `late` stays by its first use.",
    "buffer: buffer",
    gives(TileType),
    Effect.READS,
    reads("buffer"),
    axes=tuple,
    start=optional(int),
    late=optional(bool),
)

# Copies

COPY_FOR = {"fetch": "copy_async", "fetch_gathered": "copy_gathered"}
FETCHES = tuple(COPY_FOR)
COPIED: dict[str, Any] = {
    **PLACED,
    "vector": int,
    "whole_vectors": bool,
    "box": optional(tuple),
    "part": optional(tuple),
}
GATHERED: dict[str, Any] = {"axes": tuple, "vector": int, "unit_axis": optional(int)}
"""The attributes that each kind of fetch shares with its copies."""


def has_own_buffer(fetch: Op) -> bool:
    """The later parts of a stack use the first one's."""
    return not fetch.attributes.get("part", (0,))[0]


def is_copied_by_producer(fetch: Op) -> bool:
    return "produced" in fetch.attributes


def is_produced(fetch: Op) -> bool:
    """Whether a producer makes it, and not the threads that hold tiles."""
    return bool(fetch.attributes.get("tma") or is_copied_by_producer(fetch))


declare_scheduled(
    "fetch",
    "A load into a buffer of its own, until pipelining replaces it with copies. One that is `late`"
    " feeds an epilogue, and has a single slot. With a `box`, the buffer's rows run along several"
    " axes, of those sizes. With a `part`, it fills only so many rows, from such a row. A"
    " producer makes one that is by `tma`, or by `cp.async` one that is `produced`.",
    PLACE,
    _transfer(SharedType),
    Effect.READS,
    reads("array"),
    **COPIED,
    tma=bool,
    produced=optional(bool),
    rows=optional(int),
    late=optional(bool),
    multicast=optional(bool),
    streamed=optional(bool),
)
declare_scheduled(
    "copy_async",
    "Starts a copy to a buffer by `cp.async`.",
    f"{PLACE}, buffer: buffer",
    _transfer(),
    Effect.WRITES,
    reads("array", until="wait_copies"),
    writes("buffer", until="wait_copies"),
    **COPIED,
)
declare_scheduled(
    "stack",
    "The one buffer that several fetches each fill a `part` of.",
    "parts: buffer*",
    lambda op: expect_types(op.results * len(op.operands), op.operands, "parts"),
    Effect.PURE,
)
declare_scheduled(
    "fetch_gathered",
    "A `fetch` of a gather. The buffer's columns run along the last of the tile's `axes`, and its"
    " rows along the others. If it is `produced`, its layouts are of one warpgroup.",
    INDEXING,
    gives(SharedType),
    Effect.READS,
    reads("array"),
    **GATHERED,
    produced=optional(bool),
)
declare_scheduled(
    "copy_gathered",
    "Starts a gather to a buffer by `cp.async`.",
    f"{INDEXING}, buffer: buffer",
    None,
    Effect.WRITES,
    reads("array", until="wait_copies"),
    writes("buffer", until="wait_copies"),
    **GATHERED,
)
declare_scheduled(
    "produce_copy",
    "Starts a copy to a ring's slot by `cp.async`, in each thread of the producer.",
    f"{PLACE}, buffer: buffer, ring: ring, slot: i32",
    _transfer(),
    Effect.WRITES,
    reads("array", until="acquire"),
    writes("buffer", until="acquire"),
    **COPIED,
)
declare_scheduled(
    "produce_gathered",
    "The same for a gather.",
    f"{INDEXING}, buffer: buffer, ring: ring, slot: i32",
    None,
    Effect.WRITES,
    reads("array", until="acquire"),
    writes("buffer", until="acquire"),
    **GATHERED,
)
declare_scheduled("commit_copies", "Closes a group of copies.")
declare_scheduled(
    "wait_copies",
    "Waits until `pending` groups of copies remain.",
    "buffers: buffer*",
    pending=int,
)
declare_scheduled(
    "tma_load",
    "Starts a load to a ring's slot. With `rows`, a slice may end inside those of the array, and"
    " the rest are still zeros. With `multicast`, two blocks each load half for both. The L2"
    " cache drops what is `streamed` first.",
    f"{PLACE}, buffer: buffer, ring: ring, slot: i32",
    _transfer(),
    Effect.WRITES,
    reads("array", proxy=Proxy.ASYNC, until="acquire"),
    writes("buffer", proxy=Proxy.ASYNC, until="acquire"),
    **PLACED,
    box=optional(tuple),
    part=optional(tuple),
    rows=optional(int),
    multicast=optional(bool),
    streamed=optional(bool),
)
declare_scheduled(
    "tma_store",
    "Stores an accumulator through a buffer, each warp sending its own rows. With `rows`, the"
    " count may end inside those of the array. With `adds`, each element is added atomically.",
    f"{PLACE}, tile: tile, buffer: buffer",
    _transfer(),
    Effect.WRITES,
    writes("buffer", per_warp=True),
    reads("buffer", proxy=Proxy.ASYNC, until="drain_stores", per_warp=True),
    writes("array", proxy=Proxy.ASYNC, until="drain_stores"),
    **PLACED,
    box=optional(tuple),
    rows=optional(int),
    adds=optional(bool),
)
declare_scheduled("drain_stores", "Waits until TMA has read the buffer.", "buffer: buffer")

# Warp specialisation

declare_scheduled(
    "warp_specialise",
    "One thread runs the first region, the producer, while the other warps run the consumer. If it"
    " uses `cp.async`, a warpgroup runs it. Its threads keep `producer_registers` each.",
    regions=2,
    producer_registers=optional(int),
)
declare_scheduled(
    "ring",
    "The mbarriers that hand slots from the producer to the consumers. A cluster of two blocks"
    " shares them if `is_paired` is true. Each slot waits for TMA, and for so many `copies`."
    " An `issuer` that reads the slots is their only consumer, and one that writes their producer.",
    "is_paired: bool?",
    gives(RingType),
    Effect.READS,
    copies=optional(int),
    issuer=optional("reads", "writes"),
    offset=optional(int),
)
declare_scheduled(
    "reserve",
    "Waits until the ring's next slot is free for loads of `bytes`, and gives it.",
    "ring: ring",
    gives(TileType),
    bytes=int,
)
declare_scheduled(
    "acquire",
    "Waits until the next slot is full, and gives it, ready for either proxy.",
    "ring: ring",
    gives(TileType),
)
declare_scheduled("release", "Frees the oldest slot that was acquired.", "ring: ring")

# Order

declare_scheduled("barrier", "Orders the plain accesses of all the threads that hold tiles.")
declare_scheduled("warp_barrier", "Orders the plain accesses of each warp's threads.")
declare_scheduled(
    "proxy_fence", "Orders a thread's plain accesses to buffers before the async proxy's."
)
declare_scheduled(
    "wait_for_earlier",
    "In a dependent launch, waits for the stream's earlier kernels.",
)
declare_scheduled(
    "start_later", "Lets the stream's next kernel start, if this launch leaves it room."
)
declare_scheduled(
    "wait_mma",
    "Waits until `pending` asynchronous products remain, and gives accumulators that can be read.",
    "accumulators: tile*",
    lambda op: expect_types(op.results, op.operands, "results"),
    pending=int,
)
declare_scheduled(
    "open_cluster_reduction",
    "Makes ready the shared memory to which a cluster's warps send their partial results.",
    slot_bytes=int,
    start=optional(int),
)
declare_scheduled(
    "await_cluster", "Waits until every block of the cluster has made that memory ready."
)
