"""Tensor-core instructions, and the loads and stores of their fragments.

All fragments are made of 8x8 matrices in which lane `i` has row `i // 4`, columns `2 * (i % 4)`
and the next. A warp's 16 rows take two of them, upper then lower, for every 8 columns.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from .block import Block
from .clocks import AGENT_BITS, Agent
from .descriptors import STEP_BYTES, as_rows, operand_chunks
from .factors import factors, scaled
from .instruction import Gated, Instruction, Reader, Run, decodes
from .memory import check_alignment
from .operands import Immediate, Register
from .ops_memory import commit_group, groups_left_pending
from .reports import Fault, Kind, Unsupported
from .shadow import Access
from .tensor_maps import CHUNK
from .values import F32, F64, PRED, S32, U32, U64, WARP, WARPGROUP, Array, Lanes, Type

_WGMMA_SHAPES = " ".join(f"m64n{n}k{k}" for n in range(8, 257, 8) for k in (8, 16, 32))
_MMA_SHAPES = "m8n8k16 m16n8k8 m16n8k16 m16n8k32"
_F64_SHAPES = "m8n8k4 m16n8k4"
_HALF_STEP_SHAPES = {"f16": "m16n8k8", "bf16": "m16n8k8", "s8": "m8n8k16", "u8": "m8n8k16"}
_TOTALS = dict.fromkeys(("f16", "bf16", "tf32", "e4m3", "e5m2"), F32) | {"s8": S32, "u8": S32}

# ldmatrix is one read by the whole warp, so any lane can tell others that it is done.
_WARP = Agent("warp {}")
_TENSOR_CORE = Agent("the wgmma of warpgroup {}", is_asynchronous=True, uses_async_proxy=True)


def by_warps(run: Run) -> Gated:
    def checked(block: Block, lanes: Lanes) -> None:
        if not lanes.whole_warps:
            raise Fault(Kind.INVALID, "a lane of the warp has exited", lanes.first)
        run(block, lanes)

    return Gated(Block.converged, checked)


def _by_warpgroups(run: Run) -> Gated:
    def gate(block: Block, lanes: Lanes) -> Array:
        ready = np.zeros(block.size, bool)
        for first in range(0, block.size, WARPGROUP):
            members = slice(first, first + WARPGROUP)
            ready[members] = np.count_nonzero(lanes.mask[members]) == WARPGROUP
        return ready

    return Gated(gate, run)


def _warpgroups(lanes: Lanes) -> list[int]:
    return [thread // WARPGROUP for thread in lanes.threads[::WARPGROUP].tolist()]


def _gather(reads: list[Reader], block: Block, lanes: Lanes) -> Array:
    gathered: Array = np.array([read(block.registers) for read in reads])[:, lanes.index]
    return np.ascontiguousarray(gathered)


def _left_matrix(fragments: Array, type_: str, rows: int = 16) -> Array:
    """From (register, thread) to (warp, row, depth)."""
    warps = fragments.shape[1] // WARP
    elements = factors(fragments, type_).reshape(
        8 * len(fragments) // rows, rows // 8, warps, 8, -1
    )
    return elements.transpose(2, 1, 3, 0, 4).reshape(warps, rows, -1)


def _accumulator_fragments(matrix: Array) -> Array:
    """From (warp, row, column) to (register, thread)."""
    warps, rows, columns = matrix.shape
    digits = matrix.reshape(warps, rows // 8, 8, columns // 8, 4, 2)
    return digits.transpose(3, 1, 5, 0, 2, 4).reshape(-1, warps * WARP)


def _row_reader(instruction: Instruction, position: int) -> Callable[[Block, Lanes], Access]:
    """The rows of ldmatrix or stmatrix, whose addresses come from the first lanes of each warp."""
    count = int(instruction.choice("x1 x2 x4")[1])
    if len(instruction.vector(1 - position)) != count:
        raise ValueError(f".x{count} takes {count} registers")
    address = instruction.address(position, "shared" if instruction.has("shared") else "generic")

    def rows(block: Block, lanes: Lanes) -> Access:
        threads = lanes.threads.reshape(-1, WARP)[:, : 8 * count].reshape(-1)
        addresses = address(block.registers)[threads]
        check_alignment(addresses, CHUNK, threads)
        return Access(addresses, CHUNK, threads, threads, block.clocks.tick())

    return rows


@decodes("ldmatrix", "sync aligned m8n8 x1 x2 x4 trans shared")
def _load_matrices(instruction: Instruction) -> Gated:
    writes = [instruction.writer(target, U32) for target in instruction.vector(0)]
    rows, space = _row_reader(instruction, 1), instruction.choice("shared", "generic")
    axes = (1, 0, 3, 2) if instruction.has("trans") else (1, 0, 2, 3)

    def run(block: Block, lanes: Lanes) -> None:
        first_warp = block.clocks.number(_WARP, block.size // WARP)
        access = rows(block, lanes)
        loaded = block.memory.load(
            space, access._replace(agents=first_warp + access.threads // WARP)
        )
        block.clocks.observe(lanes.threads, first_warp + lanes.threads // WARP, access.tick)
        matrices = loaded.view(np.uint16).reshape(-1, len(writes), 8, 8).transpose(axes).copy()
        fragments = matrices.reshape(len(writes), -1).view(np.uint32)
        for write, values in zip(writes, lanes.spread(fragments)):
            write(block.registers, lanes, values)

    return by_warps(run)


@decodes("stmatrix", "sync aligned m8n8 x1 x2 x4 trans shared")
def _store_matrices(instruction: Instruction) -> Gated:
    reads = [instruction.reader(source, U32) for source in instruction.vector(1)]
    rows, space = _row_reader(instruction, 0), instruction.choice("shared", "generic")
    axes = (1, 0, 3, 2) if instruction.has("trans") else (1, 0, 2, 3)

    def run(block: Block, lanes: Lanes) -> None:
        matrices = _gather(reads, block, lanes).view(np.uint16).reshape(len(reads), -1, 8, 8)
        block.memory.store(
            space, rows(block, lanes), matrices.transpose(axes).copy().reshape(-1, 8)
        )

    return by_warps(run)


def _types(instruction: Instruction, shapes: str) -> tuple[Type, Type]:
    """Of the accumulator and of the factors."""
    total, left, right, *addend = instruction.types
    is_known = left is right and all(type_ is _TOTALS.get(left.name) for type_ in (total, *addend))
    shape = instruction.choice(shapes)
    is_whole_step = shape.endswith(f"k{STEP_BYTES // left.size}") and not shape.startswith("m8")
    if not is_known or not (is_whole_step or shape == _HALF_STEP_SHAPES.get(left.name)):
        raise Unsupported
    return total, left


@decodes("mma.sync.aligned", f"{_MMA_SHAPES} {_F64_SHAPES} row col satfinite")
def _mma(instruction: Instruction) -> Gated:
    if all(type_ is F64 for type_ in instruction.types):
        return _mma_f64(instruction)
    total_type, factor = _types(instruction, _MMA_SHAPES)
    rows, depth = map(int, instruction.choice(_MMA_SHAPES)[1:].split("n8k"))
    writes = [instruction.writer(target, total_type) for target in instruction.vector(0)]
    lefts, rights, addends = (
        [instruction.reader(source, type_) for source in instruction.vector(position)]
        for position, type_ in ((1, U32), (2, U32), (3, total_type))
    )
    chunks = depth * factor.size // CHUNK
    counts = [rows // 4, rows // 8 * chunks, chunks, rows // 4]
    if [len(writes), len(lefts), len(rights), len(addends)] != counts:
        raise ValueError("mma takes {}, {}, {} and {} registers".format(*counts))

    def run(block: Block, lanes: Lanes) -> None:
        left = _left_matrix(_gather(lefts, block, lanes), factor.name, rows)
        product = left @ _left_matrix(_gather(rights, block, lanes), factor.name, 8).swapaxes(1, 2)
        product, addend = _accumulator_fragments(product), _gather(addends, block, lanes)
        total = product + addend
        if instruction.has("satfinite"):
            total = (product.astype(np.int64) + addend).clip(-(2**31), 2**31 - 1).astype(np.int32)
        for write, values in zip(writes, lanes.spread(total)):
            write(block.registers, lanes, values)

    return by_warps(run)


@decodes("mma.sync.aligned.m16n8k32.row.col.kind::mxf8f6f4.block_scale", "scale_vec::1X ue8m0")
@decodes("mma.sync.aligned.m16n8k64.row.col.kind::mxf4.block_scale", "scale_vec::2X e2m1 ue8m0")
@decodes(
    "mma.sync.aligned.m16n8k64.row.col.kind::mxf4nvf4.block_scale",
    "scale_vec::2X scale_vec::4X e2m1 ue8m0 ue4m3",
)
def _scaled_mma(instruction: Instruction) -> Gated:
    """In each quad, a pair of lanes has the scales of two rows, and one lane those of a column."""
    _, *types, _, scale = instruction.words[-5:]
    count = 4 if instruction.has("scale_vec::4X") else 2 if instruction.has("m16n8k64") else 1
    writes = [instruction.writer(target, F32) for target in instruction.vector(0)]
    lefts, rights, addends, *scales = (
        [instruction.reader(source, F32 if n == 3 else U32) for source in instruction.vector(n)]
        for n in (1, 2, 3, 4, 6)
    )
    selectors = [x for n in (5, 7) for x in instruction.vector(n)]
    left_byte, pair, right_byte, lane = (int(x.text) for x in selectors if isinstance(x, Immediate))
    if left_byte % count or right_byte % count or pair > 1 or (scale == "ue4m3" and count < 4):
        raise ValueError("these scales cannot be selected")

    def run(block: Block, lanes: Lanes) -> None:
        quads, of_columns = (
            _gather(reads, block, lanes).view(np.uint8).reshape(-1, 8, 4, 4) for reads in scales
        )
        of_rows = quads[:, :, 2 * pair : 2 * pair + 2].swapaxes(1, 2).reshape(-1, 16, 4)
        left = _left_matrix(_gather(lefts, block, lanes), types[0])
        right = _left_matrix(_gather(rights, block, lanes), types[1], 8)
        left = scaled(left, of_rows[..., left_byte:][..., :count], scale, lanes.first)
        right = scaled(right, of_columns[:, :, lane, right_byte:][..., :count], scale, lanes.first)
        total = _accumulator_fragments(left @ right.swapaxes(1, 2)) + _gather(addends, block, lanes)
        for write, values in zip(writes, lanes.spread(total.astype(np.float32))):
            write(block.registers, lanes, values)

    return by_warps(run)


def _mma_f64(instruction: Instruction) -> Gated:
    """Lane `i` has step `i % 4` of row or column `i // 4`, in a register for every 8 rows."""
    strips = 1 + _F64_SHAPES.split().index(instruction.choice(_F64_SHAPES))
    writes = [instruction.writer(target, F64) for target in instruction.vector(0)]
    operands = [[instruction.reader(s, F64) for s in instruction.vector(n)] for n in (1, 2, 3)]
    if [len(writes), *map(len, operands)] != (counts := [2 * strips, strips, 1, 2 * strips]):
        raise ValueError("mma takes {}, {}, {} and {} registers".format(*counts))

    def run(block: Block, lanes: Lanes) -> None:
        lefts, rights, addends = (_gather(reads, block, lanes) for reads in operands)
        left = lefts.reshape(strips, -1, 8, 4).swapaxes(0, 1).reshape(-1, 8 * strips, 4)
        total = _accumulator_fragments(left @ rights.reshape(-1, 8, 4).swapaxes(1, 2)) + addends
        for write, values in zip(writes, lanes.spread(total)):
            write(block.registers, lanes, values)

    return by_warps(run)


def _shared_operand(
    instruction: Instruction, position: int, rows: int, is_transposed: bool
) -> Callable[[Block, int, int], Array]:
    """Reads a warpgroup's operand through its descriptor, as (row, depth)."""
    descriptors, factor = instruction.source(position, U64), _types(instruction, _WGMMA_SHAPES)[1]
    # Each warp reads its own quarter of the left operand, and the whole of the right one.
    copies = 1 if position == 1 else WARPGROUP // WARP
    leaders = np.arange(0, WARPGROUP, WARP).repeat(2 * rows * copies // 4)

    def read(block: Block, warpgroup: int, agent: int) -> Array:
        first = warpgroup * WARPGROUP
        own = descriptors(block.registers)[first : first + WARPGROUP]
        descriptor = int(own[0])
        if (own != own[0]).any():
            raise Fault(Kind.INVALID, "the warpgroup's threads give different descriptors", first)
        if descriptor >> 49 & 7:
            message = "the simulator does not know descriptors with a base offset"
            raise Fault(Kind.UNKNOWN_INSTRUCTION, message, first)
        chunks = np.tile(operand_chunks(descriptor, rows, 2 * is_transposed), copies)
        agents = np.full(len(chunks), agent)
        access = Access(chunks, CHUNK, first + leaders, agents, block.clocks.now)
        elements = factors(block.memory.shared.load(access)[: 2 * rows], factor.name)
        return as_rows(elements, rows, 2 * is_transposed)

    return read


def _tensor_core(block: Block, warpgroup: int) -> int:
    return block.clocks.number(_TENSOR_CORE, block.size // WARPGROUP) + warpgroup


@decodes("wgmma.mma_async", f"sync aligned {_WGMMA_SHAPES}")
def _wgmma(instruction: Instruction) -> Gated:
    total_type, factor = _types(instruction, _WGMMA_SHAPES)
    shape = instruction.choice(_WGMMA_SHAPES)
    columns = int(shape[4:].partition("k")[0])

    def is_transposed(position: int) -> bool:
        return factor.bits == 16 and instruction.integer(position) != 0

    # These bypass the readers and writers, as a wgmma may accumulate onto one that is in flight.
    accumulators = [x.slot for x in instruction.vector(0) if isinstance(x, Register)]
    if len(accumulators) != columns // 2:
        raise ValueError(f"{columns} columns take {columns // 2} accumulator registers")
    if isinstance(instruction.operands[1], tuple):
        lefts = [instruction.reader(source, U32) for source in instruction.vector(1)]
        shared_left = None
    else:
        lefts, shared_left = [], _shared_operand(instruction, 1, 64, is_transposed(6))
    operands = [x.slot for x in instruction.vector(1) if lefts and isinstance(x, Register)]
    shared_right = _shared_operand(instruction, 2, columns, is_transposed(-1))
    accumulates = instruction.source(3, PRED)
    sign = instruction.integer(4) * instruction.integer(5) if factor.is_float else 1

    def run(block: Block, lanes: Lanes) -> None:
        registers = block.registers
        totals = np.array([registers[slot].view(total_type.dtype) for slot in accumulators])
        for warpgroup in _warpgroups(lanes):
            members = slice(warpgroup * WARPGROUP, (warpgroup + 1) * WARPGROUP)
            block.flights.check_fence(warpgroup, shape, accumulators, operands)
            agent, tick = _tensor_core(block, warpgroup), block.clocks.tick()
            if shared_left is None:
                left = _left_matrix(
                    np.array([read(registers)[members] for read in lefts]), factor.name
                )
            else:
                left = shared_left(block, warpgroup, agent).reshape(4, 16, -1)
            product = _accumulator_fragments(sign * left @ shared_right(block, warpgroup, agent).T)
            np.add(product, totals[:, members], out=product, where=accumulates(registers)[members])
            totals[:, members] = product
            block.flights.start(warpgroup, tick << AGENT_BITS | agent, accumulators, operands)
        for slot, values in zip(accumulators, totals):
            registers[slot] = values

    return _by_warpgroups(run)


@decodes("wgmma.fence", "sync aligned")
def _fence(instruction: Instruction) -> Gated:
    return _by_warpgroups(lambda block, lanes: block.flights.fence(_warpgroups(lanes)))


@decodes("wgmma.commit_group", "sync aligned")
def _commit(instruction: Instruction) -> Gated:
    return _by_warpgroups(commit_group("wgmma"))


@decodes("wgmma.wait_group", "sync aligned")
def _wait(instruction: Instruction) -> Gated:
    pending = groups_left_pending(instruction)

    def run(block: Block, lanes: Lanes) -> None:
        ticks = block.groups["wgmma"].finished(lanes, pending)
        agents = _tensor_core(block, 0) + lanes.threads // WARPGROUP
        block.clocks.observe(lanes.threads, agents, ticks)
        for warpgroup, tick in zip(_warpgroups(lanes), ticks[::WARPGROUP].tolist()):
            block.flights.finish(warpgroup, tick)

    return _by_warpgroups(run)
