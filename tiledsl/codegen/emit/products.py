"""Lowers mma: to wgmma, to ldmatrix and mma.sync, or to plain multiply-adds."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from ...ir.access_facts import VECTOR_BYTES
from ...ir.core import Constant, Op, Value
from ...ir.dtypes import DType
from ...ir.folding import is_zero
from ...ir.types import Digit, Layout, Shape
from .. import buffers, layouts
from ..layouts import COLUMN, ROW
from . import arithmetic, casts, shapes, transfers
from .shared_memory import addresses
from .state import Emitter, Registers, constant, lowers
from .transfers import listed, packed
from .writer import Index, Register, literal

STEP = 16
"""The rows of one warp's part of a tensor-core instruction, and its depth in 16-bit elements."""
UNROLLED_MULTIPLY_ADDS = 2048
_PTX_TYPES = {"i8": "s8", "i32": "s32", "f8e4m3": "e4m3", "f8e5m2": "e5m2"}
_SWIZZLE_MODES = {128: 1, 64: 2, 32: 3}


@lowers("mma")
def _mma(emitter: Emitter, op: Op) -> Registers:
    lower = {"wgmma": _wgmma, "mma_sync": _mma_sync, "fma": _multiply_add}[op["engine"]]
    return lower(emitter, op, list(emitter[op.operands[2]]))


def _types(op: Op) -> tuple[str, str]:
    """PTX's names for the dtypes of the accumulator and of the factors."""
    total, factor = (
        _PTX_TYPES.get(v.dtype.name, v.dtype.name) for v in (op.result, op.operands[0])
    )
    return total, factor


def _row_steps(accumulator: Layout) -> list[int]:
    """The offsets of a warp's 16-row strips."""
    return sorted({row for row, _ in layouts.register_places(accumulator, 2) if row % STEP == 0})


def strip(layout: Layout, row: int, columns: range) -> list[int]:
    """The registers of 16 rows of a fragment, in the order that the instructions list them."""
    places = layouts.register_places(layout, 2)
    return [places[row + r, column + c] for column in columns[::8] for r in (0, 8) for c in (0, 1)]


def _left_fragments(emitter: Emitter, op: Op) -> dict[Shape, Registers]:
    """The four words of each 16 by 16 piece of a left operand that is in registers."""
    tile, zero = op.operands[0], constant(Constant(0, op.operands[0].dtype))
    limits = shapes.limited(tile.layout, 2, COLUMN, op["k"])
    registers = shapes.filled(emitter, emitter[tile], tile.layout, limits, zero)
    return {
        (row, k): packed(
            emitter, [registers[r] for r in strip(tile.layout, row, range(k, k + STEP))]
        )
        for row in _row_steps(tile.layout)
        for k in range(0, op["k"], STEP)
    }


def _wgmma(emitter: Emitter, op: Op, sums: Registers) -> Registers:
    writer, (a, b, first), layout = emitter.writer, op.operands, op.result.layout
    a_is_transposed, b_is_transposed = op["transposed"]
    columns, step = buffers.wgmma_columns(layout), buffers.k_step(a.dtype)
    total, factor = _types(op)
    corner = layouts.coordinates(layout.threads, emitter.group_start, 2)
    right = _Descriptors(emitter, b, corner[COLUMN], is_k_major=b_is_transposed)
    fragments: dict[Shape, Registers] = {}
    if a.is_tile:
        # Tied to an empty statement, the words are all made before the fence.
        fragments = {
            at: writer.asm("", outputs=words) for at, words in _left_fragments(emitter, op).items()
        }
        emitter.wgmma_words[op.result] = [word for words in fragments.values() for word in words]
    else:
        left = _Descriptors(emitter, a, corner[ROW], is_k_major=not a_is_transposed)

    starts_from_zero = is_zero(first)
    if starts_from_zero:
        writer.asm("wgmma.fence.sync.aligned;")
    else:
        sums = writer.asm("wgmma.fence.sync.aligned;", outputs=sums)
    instruction = f"wgmma.mma_async.sync.aligned.m64n{columns}k{step}.{total}.{factor}.{factor}"
    # Floats take a sign for each operand, and 16-bit ones in shared memory may be transposed.
    flags = [1, 1] * a.dtype.is_float
    if a.dtype.bits == 16:
        flags += [a_is_transposed] * (not a.is_tile) + [not b_is_transposed]
    for k in range(0, op["k"], step):
        overwrites = starts_from_zero and k == 0
        for row in _row_steps(layout):
            for column in range(0, buffers.warp_columns(layout), columns):
                places = strip(layout, row, range(column, column + columns))
                operands = fragments[row, k] if a.is_tile else [left.at(row, k)]
                inputs = listed("#", range(4)) if a.is_tile else "#0"
                text = (
                    f"{instruction} {listed('$', range(len(places)))}, {inputs}, #{len(operands)},"
                    f" {', '.join(str(int(flag)) for flag in (not overwrites, *flags))};"
                )
                outputs = [sums[place].type if overwrites else sums[place] for place in places]
                updated = writer.asm(text, *operands, right.at(column, k), outputs=outputs)
                for place, register in zip(places, updated):
                    sums[place] = register
    writer.asm("wgmma.commit_group.sync.aligned;")
    return sums


class _Descriptors:
    """wgmma's descriptions of the pieces of an operand, from a warpgroup's first row or column."""

    def __init__(
        self, emitter: Emitter, buffer: Value, first: Index | int, is_k_major: bool
    ) -> None:
        self.type, self.is_k_major = buffers.type_of(buffer), is_k_major
        start = (emitter[buffer] + self.offset(first, 0) & 0x3FFFF) // 16
        between_slabs = 1 if is_k_major else buffers.slab_bytes(self.type) // 16
        between_eight_rows = 8 * self.type.swizzle // 16
        # The high word is constant, so stepping through the operand takes 32-bit additions.
        self.low = start + (between_slabs % (1 << 14) << 16)
        self.high = literal(between_eight_rows | _SWIZZLE_MODES[self.type.swizzle] << 30)
        self.writer = emitter.writer

    def offset(self, across: Index | int, k: int) -> Index | int:
        row, column = (across, k) if self.is_k_major else (k, across)
        return buffers.plain_offset(self.type, row, column)  # type: ignore[no-any-return]

    def at(self, across: int, k: int) -> Register:
        low = self.low + self.offset(across, k) // 16
        return self.writer.convert("bitcast", self.writer.vector([low.register, self.high]), "i64")


@lowers("wait_mma")
def _wait_mma(emitter: Emitter, op: Op) -> tuple[Registers, ...]:
    # Tying the accumulators to the wait keeps LLVM from reading them before it.
    held = [register for operand in op.operands for register in emitter[operand]]
    # As inputs, the left operand's registers cannot be given to another value before it.
    read = [word for operand in op.operands for word in emitter.wgmma_words.pop(operand, [])]
    text = f"wgmma.wait_group.sync.aligned {op['pending']};"
    ready = iter(emitter.writer.asm(text, *read, outputs=held))
    return tuple([next(ready) for _ in emitter[operand]] for operand in op.operands)


class _MatrixLoader:
    """Loads pieces of an operand, 16 across and one step deep, as the words of mma.sync."""

    def __init__(self, emitter: Emitter, op: Op, side: int) -> None:
        self.writer, is_transposed = emitter.writer, op["transposed"][side]
        buffer_rows, k_axis = int(is_transposed), 1 - side
        # Eight lanes point at the rows of each of four 8 by 8 matrices, which go down, then across.
        half = buffers.k_step(op.operands[side].dtype) // 2
        halves = (Digit(2, axis, half if axis == k_axis else 8) for axis in (ROW, COLUMN))
        lanes = Digit(8, buffer_rows, 1), *halves
        warps = (
            d if d.axis == side else Digit(d.size, None, 0)
            for d in buffers.warp_digits(op.result.layout)
        )
        self.addresses = addresses(emitter, op.operands[side], (*lanes, *warps), is_transposed)
        self.suffix = ".trans" if buffer_rows == k_axis else ""

    def __getitem__(self, offsets: Shape) -> Registers:
        address = self.addresses[offsets]
        instruction = f"ldmatrix.sync.aligned.m8n8.x4{self.suffix}.shared.b16"
        text = f"{instruction} {listed('$', range(4))}, {address.operand(0)};"
        return self.writer.asm(text, address.base.register, outputs=["i32"] * 4)


def _mma_sync(emitter: Emitter, op: Op, sums: Registers) -> Registers:
    a, layout = op.operands[0], op.result.layout
    left = _left_fragments(emitter, op) if a.is_tile else _MatrixLoader(emitter, op, 0)
    right = _MatrixLoader(emitter, op, 1)
    step, (total, factor) = buffers.k_step(a.dtype), _types(op)
    shape, parts = _mma_sync_parts(emitter, a.dtype)
    outputs, lefts, rights = map(len, parts[0])
    text = (
        f"mma.sync.aligned.{shape}.row.col.{total}.{factor}.{factor}.{total}"
        f" {listed('$', range(outputs))}, {listed('#', range(lefts))},"
        f" {listed('#', range(lefts, lefts + rights))}, {listed('$', range(outputs))};"
    )
    for k in range(0, op["k"], step):
        strips = {row: left[row, k] for row in _row_steps(layout)}
        for column in range(0, buffers.warp_columns(layout), STEP):
            words = right[k, column]
            for part, (row, fragment) in itertools.product(parts, strips.items()):
                for start, pair in (column, words[:2]), (column + 8, words[2:]):
                    piece = strip(layout, row, range(start, start + 8))
                    places = [piece[n] for n in part.sums]
                    factors = [fragment[n] for n in part.left] + [pair[n] for n in part.right]
                    updated = emitter.writer.asm(text, *factors, outputs=[sums[p] for p in places])
                    for place, register in zip(places, updated):
                        sums[place] = register
    return sums


class _Part(NamedTuple):
    """The registers that one instruction takes, of a product 16 by 8 and one step deep."""

    sums: Sequence[int]
    left: Sequence[int]
    right: Sequence[int]


def _mma_sync_parts(emitter: Emitter, dtype: DType) -> tuple[str, list[_Part]]:
    """The instruction's shape. Turing's take half a step, and of integers only 8 rows."""
    step = buffers.k_step(dtype)
    if emitter.target.has_wide_mma:
        return f"m16n8k{step}", [_Part(range(4), range(4), range(2))]
    if dtype.is_float:
        return f"m16n8k{step // 2}", [_Part(range(4), (2 * k, 2 * k + 1), (k,)) for k in (0, 1)]
    parts = [_Part((2 * m, 2 * m + 1), (2 * k + m,), (k,)) for k in (0, 1) for m in (0, 1)]
    return f"m8n8k{step // 2}", parts


def _multiply_add(emitter: Emitter, op: Op, sums: Registers) -> Registers:
    writer, layout, depth, dtype = emitter.writer, op.result.layout, op["k"], op.result.dtype
    places = layouts.register_places(layout, 2)
    chunk = math.gcd(depth, 4)

    def add_chunk(sums: Sequence[Register], k: Index | int) -> Registers:
        left, right = (_operand_chunk(emitter, op, side, k, chunk) for side in (0, 1))
        sums = list(sums)
        for step in range(chunk):
            for (row, column), place in places.items():
                factors = left[row, step], right[step, column]
                if dtype.is_float:
                    sums[place] = arithmetic.floating(writer, "fma", True, *factors, sums[place])
                else:
                    sums[place] = writer.binary("add", writer.binary("mul", *factors), sums[place])
        return sums

    if depth * len(places) <= UNROLLED_MULTIPLY_ADDS:
        for k in range(0, depth, chunk):
            sums = add_chunk(sums, k)
        return sums
    return writer.loop(
        [literal(0), *sums],
        lambda state: writer.binary("icmp ult", state[0], depth),
        lambda state: [
            writer.binary("add", state[0], chunk),
            *add_chunk(state[1:], emitter.index(state[0])),
        ],
    )[1:]


def _operand_chunk(
    emitter: Emitter, op: Op, side: int, k: Index | int, chunk: int
) -> dict[Shape, Register]:
    """What a thread needs of one operand for `chunk` steps from `k`, in the accumulator's dtype."""
    buffer, is_transposed, k_axis = op.operands[side], op["transposed"][side], 1 - side
    kept = layouts.reduced(op.result.layout, k_axis)
    layout = layouts.layout(kept.threads, (Digit(chunk, k_axis, 1), *kept.registers))
    axis = ROW if is_transposed else COLUMN
    length = transfers.run_length(layout, axis, VECTOR_BYTES // buffer.dtype.itemsize)
    position, offsets_of = (
        emitter.position(layout.threads, 2),
        list(layouts.register_places(layout, 2)),
    )
    position[k_axis] = emitter.index(k)
    elements: dict[Shape, Register] = {}
    for offsets, run in transfers.runs(layout, 2, axis, length):
        place = [start + offset for start, offset in zip(position, offsets)]
        offset = buffers.offset(buffers.type_of(buffer), *place[:: -1 if is_transposed else 1])
        address = transfers.Address(emitter[buffer] + offset)
        loaded = transfers.load(emitter.writer, "shared", address, buffer.dtype, length)
        wide = casts.cast(emitter, loaded, buffer.dtype, op.result.dtype)
        elements.update(zip((offsets_of[register] for register in run), wide))
    return elements
