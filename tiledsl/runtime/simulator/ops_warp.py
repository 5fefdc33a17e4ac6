"""Exchanges of registers inside a warp. None of them orders memory."""

from __future__ import annotations

from typing import Any

import numpy as np

from .block import Block
from .instruction import Gated, Instruction, Reader, Run, decodes
from .operands import GARBAGE_BYTE
from .values import PRED, S32, U32, WARP, Array, Lanes

_GARBAGE = np.uint32(GARBAGE_BYTE * 0x01010101)

_REDUCTIONS: dict[str, Any] = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def _among(members: Reader, run: Run) -> Gated:
    return Gated(lambda block, lanes: block.converged(lanes, members(block.registers)), run)


def _ballot(votes: Array) -> Array:
    """For each thread, the votes of its warp as bits."""
    return np.packbits(votes, bitorder="little").view(np.uint32).repeat(WARP)


@decodes("shfl.sync", "up down bfly idx")
def _shuffle(instruction: Instruction) -> Gated:
    mode = instruction.choice("up down bfly idx")
    writes = [instruction.writer(*pair) for pair in zip(instruction.vector(0), (U32, PRED))]
    read_values = instruction.source(1, U32)
    read_operand, read_control = instruction.source(2, S32), instruction.source(3, S32)

    def run(block: Block, lanes: Lanes) -> None:
        registers = block.registers
        thread = np.arange(block.size, dtype=np.int32)
        lane, operand, control = thread & 31, read_operand(registers) & 31, read_control(registers)
        segment = control >> 8 & 31
        bound = lane & segment | control & 31 & ~segment
        if mode == "up":
            source = lane - operand
        elif mode == "down":
            source = lane + operand
        elif mode == "bfly":
            source = lane ^ operand
        else:
            source = lane & segment | operand & ~segment
        in_range = source >= bound if mode == "up" else source <= bound
        values = read_values(registers)
        if not lanes.everyone:
            values = np.where(lanes.mask, values, _GARBAGE)
        shuffled = values.take(thread + (source - lane) * in_range)
        for write, result in zip(writes, (shuffled, in_range)):
            write(registers, lanes, result)

    return _among(instruction.source(4, U32), run)


@decodes("vote.sync", "all any uni ballot")
def _vote(instruction: Instruction) -> Gated:
    mode = instruction.choice("all any uni ballot")
    write = instruction.destination(0, instruction.type)
    votes, members = instruction.source(1, PRED), instruction.source(2, U32)

    def run(block: Block, lanes: Lanes) -> None:
        voters = _ballot(lanes.mask) & members(block.registers)
        ayes = _ballot(votes(block.registers)) & voters
        every, some = ayes == voters, ayes != 0
        outcomes = {"ballot": ayes, "all": every, "any": some, "uni": every | ~some}
        write(block.registers, lanes, outcomes[mode])

    return _among(members, run)


@decodes("redux.sync", " ".join(_REDUCTIONS), only="integers")
def _reduce(instruction: Instruction) -> Gated:
    type_, function = instruction.type, _REDUCTIONS[instruction.choice(" ".join(_REDUCTIONS))]
    write, read = instruction.destination(0, type_), instruction.source(1, type_)
    members = instruction.source(2, U32)

    def run(block: Block, lanes: Lanes) -> None:
        values, result = read(block.registers), np.zeros(block.size, type_.dtype)
        teams = np.arange(block.size) // WARP << WARP | members(block.registers)
        for _, team in lanes.split_by(teams):
            result[team.index] = function.reduce(values[team.index], dtype=type_.dtype)
        write(block.registers, lanes, result)

    return _among(members, run)


@decodes("elect.sync")
def _elect(instruction: Instruction) -> Gated:
    lane_operand, flag_operand = instruction.vector(0)
    write_lane = instruction.writer(lane_operand, U32)
    write_flag = instruction.writer(flag_operand, PRED)
    members = instruction.source(1, U32)

    def run(block: Block, lanes: Lanes) -> None:
        candidates = _ballot(lanes.mask) & members(block.registers)
        lowest = np.bitwise_count(~candidates & candidates - 1).astype(np.uint32)
        write_lane(block.registers, lanes, lowest)
        write_flag(block.registers, lanes, np.arange(block.size) % WARP == lowest)

    return _among(members, run)


@decodes("activemask")
def _active_mask(instruction: Instruction) -> Run:
    write = instruction.destination(0, U32)
    return lambda block, lanes: write(block.registers, lanes, _ballot(lanes.mask))
