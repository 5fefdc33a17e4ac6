"""The scheduled ops on tensor memory, where Blackwell's products keep their sums.

An op that changes a tensor gives a new value for it, and the old one is not used again.
"""

from __future__ import annotations

from ..types import TensorType, TileType
from .effects import Effect
from .kinds import expect_types
from .scheduled import declare_scheduled, gives
from .signatures import optional

declare_scheduled(
    "open_tensor_memory",
    "Takes so many `columns` for the block. Products that are not delegated report to the ring.",
    "ring: ring?",
    columns=int,
    scratch=optional(int),
)
declare_scheduled("close_tensor_memory", "Gives those columns back.", "ring: ring?")
declare_scheduled(
    "tensor_alloc",
    "Room for `slots` matrices, from such a `column`. Until one is written, it counts as zeros.",
    "",
    gives(TensorType),
    Effect.READS,
    slots=int,
    column=optional(int),
)
declare_scheduled(
    "tensor_slot",
    "One of the matrices of a `tensor_alloc`.",
    "allocation: tensor, slot: i32, is_written: bool",
    lambda op: expect_types(op.results, op.operands[:1], "results"),
    Effect.PURE,
)
declare_scheduled(
    "tensor_store",
    "Writes a tile to a tensor, and zeros to the padding of a factor.",
    "tensor: tensor, tile: tile",
    lambda op: expect_types(op.results, op.operands[:1], "results"),
    Effect.READS,
)
declare_scheduled(
    "tensor_load", "Reads a whole tensor.", "tensor: tensor", gives(TileType), Effect.READS
)
declare_scheduled(
    "wait_tensors",
    "A `wait_mma` for sums in tensor memory. It covers the whole block's part of each product.",
    "sums: tensor*",
    lambda op: expect_types(op.results, op.operands, "results"),
    pending=int,
)
declare_scheduled(
    "issuer",
    "The last op of a producer. A thread of its second warp runs the region instead, and issues"
    " the products that are `delegated`.",
    regions=1,
)
declare_scheduled(
    "publish",
    "Marks a ring's slot as full, once the issuer's products have ended.",
    "sums: tensor, ring: ring, slot: i32",
)
