"""`tcgen05.mma`: one thread starts a product, whose sums are in tensor memory."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from .block import Block
from .descriptors import STEP_BYTES, as_rows, operand_chunks
from .factors import factors, scaled
from .instruction import Instruction, Run, decodes
from .operands import Address
from .ops_tensor_memory import ONE_BLOCK, checked_descriptor, read_shared
from .reports import Fault, Kind, Unsupported
from .tensor_maps import CHUNK
from .tensor_memory import LANES, Actor
from .values import PRED, TYPES, U32, U64, WARP, Array, Lanes

_NARROW = {0: "e4m3", 1: "e5m2", 3: "e2m3", 4: "e3m2", 5: "e2m1"}
# For each kind: the codes of its factors' types and of its sums' types.
_KINDS = {
    "f16": ({0: "f16", 1: "bf16"}, {0: "f16", 1: "f32"}),
    "tf32": ({2: "tf32"}, {1: "f32"}),
    "f8f6f4": (_NARROW, {0: "f16", 1: "f32"}),
    "i8": ({0: "u8", 1: "s8"}, {2: "s32"}),
    "mxf8f6f4": (_NARROW, {}),
    "mxf4": ({1: "e2m1"}, {}),
    "mxf4nvf4": ({1: "e2m1"}, {}),
}
_KIND_NAMES = " ".join(f"kind::{kind}" for kind in _KINDS)
_SCALE_SIZES = "scale_vec::1X scale_vec::2X scale_vec::4X block16 block32"
# The scales of each row, for each kind and modifier. With none, the modifier is "".
_SCALE_COUNTS = {
    "mxf8f6f4": {"": 1, "scale_vec::1X": 1, "block32": 1},
    "mxf4": {"": 2, "scale_vec::2X": 2, "block32": 2},
    "mxf4nvf4": {"scale_vec::2X": 2, "block32": 2, "scale_vec::4X": 4, "block16": 4},
}


class _Factor(NamedTuple):
    type: str
    rows: int
    is_negated: bool
    is_transposed: bool
    first_scale: int
    """The byte of a word at which a row's scales start."""


class _Form(NamedTuple):
    """What an instruction descriptor says."""

    left: _Factor
    right: _Factor
    total: str
    scale: str
    saturates: bool


@lru_cache(maxsize=256)
def _form(kind: str, scales: int, bits: int) -> _Form:
    """Raises `ValueError` for one that the manual forbids."""

    def field(first: int, width: int = 1) -> int:
        return bits >> first & (1 << width) - 1

    def require(condition: object, problem: str) -> None:
        if not condition:
            raise ValueError(f"the instruction descriptor {bits:#x} {problem}")

    types, totals = _KINDS[kind]
    rows, columns = field(24, 5) << 4, field(17, 6) << 3
    total = "f32" if scales else totals.get(field(4, 2), "")
    left, right = (
        _Factor(
            types.get(field(7 + 3 * side, 3), ""),
            size,
            bool(field(13 + side)),
            bool(field(15 + side)),
            field(place, 2) if scales else 0,
        )
        for side, (size, place) in enumerate([(rows, 29), (columns, 4)])
    )
    require(total and left.type and right.type, f"has a type that kind::{kind} lacks")
    require(total == "f32" or "bf16" not in (left.type, right.type), "sums bf16 in f16")
    reserved = 0x8000004B if scales else 0xE0800040 | (0x6000 if kind == "i8" else 8)
    require(not bits & reserved, "sets a reserved bit")
    is_wide = (kind == "i8" and columns > 32) or (right.is_transposed and kind != "f16")
    is_shape = rows in ((128,) if scales else (64, 128)) and 8 <= columns <= 256
    require(is_shape and not (is_wide and columns % 16), f"has no such shape as {rows}x{columns}")
    scale = "ue8m0" if field(23) else "ue4m3"
    require(scales in (0, 4) or scale == "ue8m0", "has the wrong type of scales")
    for each in left, right:
        require(not each.first_scale % (scales or 1), "splits a row's scales between words")
        # Only the swizzle of 32-byte pieces transposes tf32.
        require(not each.is_transposed or each.type not in ("e2m1", "tf32"), "cannot transpose")
    if field(2) or {left.type, right.type} & {"e2m3", "e3m2"}:
        raise Unsupported
    return _Form(left, right, total, scale, bool(field(3)))


def _lanes(rows: int, address: int, thread: int) -> Array:
    """A product of 64 rows has 16 in each quarter, in its lower or its upper half."""
    if address >> 16 not in ((0,) if rows == LANES else (0, 16)):
        message = f"a matrix of {rows} rows cannot start at lane {address >> 16}"
        raise Fault(Kind.MISALIGNED, message, thread)
    quarter, row = np.divmod(np.arange(rows)[:, None], rows // 4)
    lanes: Array = quarter * WARP + row
    return lanes


def _from_shared(block: Block, actor: Actor, descriptor: int, factor: _Factor, kind: str) -> Array:
    size = TYPES[factor.type].size if factor.is_transposed else 0
    chunks = operand_chunks(checked_descriptor(descriptor, actor.threads[0]), factor.rows, size)
    is_padded = factor.type == "e2m1" and kind.endswith("f8f6f4")
    data = read_shared(block, actor, chunks, CHUNK // 2 if is_padded else CHUNK)
    return as_rows(factors(data, factor.type), factor.rows, size)


def _from_tensor_memory(
    block: Block, actor: Actor, address: int, factor: _Factor, kind: str
) -> Array:
    memory, thread = block.tensor_memory, actor.threads[0]
    if factor.is_transposed:
        raise Fault(Kind.INVALID, "a factor in tensor memory cannot be transposed", thread)
    if factor.type == "e2m1" and kind.endswith("f8f6f4"):
        raise Unsupported
    place = _lanes(factor.rows, address, thread), np.arange(STEP_BYTES // 4)
    return factors(memory.read(actor, memory.cells(address, *place, thread)), factor.type)


def _scales(
    block: Block, actor: Actor, address: int, factor: _Factor, rows: Array, count: int
) -> Array:
    """Of `rows`, by (quarter, row, group). Each quarter has its own copy, 32 rows a column."""
    lanes = np.arange(0, LANES, WARP)[:, None] + rows % WARP
    cells = block.tensor_memory.cells(address, lanes, rows // WARP, actor.threads[0])
    data = block.tensor_memory.read(actor, cells)[..., None].view(np.uint8)
    return data[..., factor.first_scale :][..., :count]


def _words(sums: Array, form: _Form) -> Array:
    """A 16-bit sum has the low half of a word."""
    if form.saturates:
        sums = sums.clip(-(2**31), 2**31 - 1)
    type_ = TYPES[form.total]
    return sums.astype(type_.dtype).view(f"u{type_.size}")


@decodes("tcgen05.mma", f"{ONE_BLOCK} {_KIND_NAMES} block_scale {_SCALE_SIZES}")
def _mma(instruction: Instruction) -> Run:
    kind = instruction.choice(_KIND_NAMES).removeprefix("kind::")
    scales = _SCALE_COUNTS.get(kind, {"": 0}).get(instruction.choice(_SCALE_SIZES, ""))
    if scales is None or bool(scales) != instruction.has("block_scale"):
        raise ValueError(f"kind::{kind} does not take these scales")
    if len(instruction.operands) != (7 if scales else 5):
        raise Unsupported  # Lanes that are disabled, or sums that are scaled.
    is_left_shared = not isinstance(instruction.operands[1], Address)
    reads = [
        instruction.address(0, "shared"),
        instruction.source(1, U64) if is_left_shared else instruction.address(1, "shared"),
        instruction.source(2, U64),
        instruction.source(3, U32),
        instruction.source(-1, PRED),
        *(instruction.address(position, "shared") for position in (4, 5) if scales),
    ]

    def multiply(block: Block, thread: int) -> None:
        memory = block.tensor_memory
        total, a, b, bits, adds, *places = (int(read(block.registers)[thread]) for read in reads)
        form = _form(kind, scales, bits)
        rows, columns = form.left.rows, form.right.rows
        if not is_left_shared and a >> 16 != total >> 16:
            raise Fault(Kind.MISALIGNED, "the factor and the sums start at different lanes", thread)
        pipeline = kind, rows, columns, total
        actor = Actor(np.array([thread]), memory.tensor_core(thread), block.clocks.tick(), pipeline)
        cells = memory.cells(total, _lanes(rows, total, thread), np.arange(columns), thread)
        read_left = _from_shared if is_left_shared else _from_tensor_memory
        left = read_left(block, actor, a, form.left, kind).reshape(4, rows // 4, -1)
        right = _from_shared(block, actor, b, form.right, kind)
        if scales:
            own, every = np.arange(rows).reshape(4, -1), np.arange(columns)
            of_left = _scales(block, actor, places[0], form.left, own, scales)
            of_right = _scales(block, actor, places[1], form.right, every, scales)
            left = scaled(left, of_left, form.scale, thread)
            right = scaled(right, of_right, form.scale, thread)
        sums = (left @ right.swapaxes(-1, -2)).reshape(rows, columns)
        sums = -sums if form.left.is_negated != form.right.is_negated else sums
        if adds:
            type_ = TYPES[form.total]
            earlier = memory.read(actor, cells, is_updated=True).astype(f"u{type_.size}")
            sums = (sums if type_.is_float else sums.astype(np.int64)) + earlier.view(type_.dtype)
        memory.write(actor, cells, _words(sums, form))

    def run(block: Block, lanes: Lanes) -> None:
        for thread in lanes.threads.tolist():
            try:
                multiply(block, thread)
            except ValueError as error:
                raise Fault(Kind.INVALID, str(error), thread) from None
            except Unsupported:
                message = (
                    "the simulator knows no sparse or 6-bit factors, nor padded ones of 4 bits"
                )
                raise Fault(
                    Kind.UNKNOWN_INSTRUCTION, f"{message} in tensor memory", thread
                ) from None

    return run
