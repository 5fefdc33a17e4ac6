"""Branches, exits, failures, and the hints that have no effect on a result."""

from __future__ import annotations

from .block import Block
from .instruction import Instruction, Jump, Run, decodes
from .operands import Operand, Target
from .reports import Fault, Kind, Unsupported
from .values import S64, U32, Lanes


def _index(operand: Operand) -> int:
    if not isinstance(operand, Target):
        raise Unsupported
    return operand.index


@decodes("bra", "uni")
def _branch(instruction: Instruction) -> Jump:
    return Jump([_index(instruction.operands[0])])


@decodes("brx.idx", "uni")
def _branch_by_table(instruction: Instruction) -> Jump:
    return Jump([_index(label) for label in instruction.vector(1)], instruction.source(0, U32))


@decodes("exit")
def _exit(instruction: Instruction) -> Jump:
    return Jump([])


@decodes("trap")
def _trap(instruction: Instruction) -> Run:
    def run(block: Block, lanes: Lanes) -> None:
        raise Fault(Kind.FAILED_ASSERT, "the kernel trapped", lanes.first)

    return run


@decodes("__assertfail")
def _fail_assertion(instruction: Instruction) -> Run:
    places = [instruction.source(position, S64) for position in range(3)]

    def run(block: Block, lanes: Lanes) -> None:
        def argument(position: int, size: int) -> int:
            access = block.access(lanes, places[position](block.registers), size)
            return int.from_bytes(block.memory.load("local", access)[0].tobytes(), "little")

        text, file = (block.memory.string_at(argument(position, 8)) for position in (0, 1))
        raise Fault(Kind.FAILED_ASSERT, f"{text} ({file}:{argument(2, 4)})", lanes.first)

    return run


@decodes("griddepcontrol", "wait launch_dependents")
def _order_kernels(instruction: Instruction) -> Run:
    def wait(block: Block, lanes: Lanes) -> None:
        block.memory.has_waited[lanes.index] = True

    return wait if instruction.has("wait") else _hint(instruction)


@decodes("setmaxnreg", "inc dec sync aligned")
@decodes("prefetch", "tensormap param const global local L1 L2 L2::evict_last L2::evict_normal")
@decodes("createpolicy", "fractional L2::evict_first L2::evict_last L2::evict_normal")
@decodes("nanosleep")
def _hint(instruction: Instruction) -> Run:
    return lambda block, lanes: None
