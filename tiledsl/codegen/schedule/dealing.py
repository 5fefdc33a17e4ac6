"""Deals a grid's pieces to persistent blocks, so that all end together.

Blocks take the pieces in turn, a wave at a time. If the work is known to rise or fall along an
axis, the pieces are sorted first. If only memory knows it, the launch tapers: one round of blocks
takes half of the waves, the next a quarter, and so on. The hardware starts each where there is
room. A block for each piece would be as even, but starting one takes as long as several trips.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import repeat
from typing import NamedTuple

from ...ir.builder import Builder
from ...ir.core import Constant, Kernel, Value, number_of, slice_of
from ...ir.dtypes import i32, u32
from ...ir.ops.control import Loop
from ...ir.ops.memory import READS
from ...ir.types import TileType
from .grid import block_count, block_ids

WAVES_PER_SECTION = 4
"""More would even the work out better, but their operands would not stay in the L2 cache."""
_NARROW = 8
"""Sections of this many lines are as even if they make about two waves, and ask less of L2."""
_MOST_ROUNDS = 31


class Slope(NamedTuple):
    """An axis of the grid along which the work rises, as under a causal mask, or falls."""

    axis: int
    rises: bool


def _product_loops(kernel: Kernel) -> list[Loop]:
    return [Loop.of(op) for op in kernel.find("for") if any(o.kind == "mma" for o in op.walk())]


def has_unknown_work(kernel: Kernel) -> bool:
    """Whether each piece reads its number of trips from memory."""
    (blocks,) = kernel.find("blocks")
    bounds = slice_of([bound for loop in _product_loops(kernel) for bound in loop.bounds])
    loaded = [value for value in bounds if value.made_by(*READS, "find_piece")]
    return not slice_of(loaded).isdisjoint(blocks.results)


def find_slope(kernel: Kernel) -> Slope | None:
    """The last axis that moves one end of a loop and not the other, unless that may be held."""
    (blocks,) = kernel.find("blocks")
    slopes = []
    for loop in _product_loops(kernel):
        direction = -1 if (number_of(loop.step) or 0) < 0 else 1
        behind = _influences([(loop.stop, direction), (loop.start, -direction)])
        # A window grows for as long as its start is held at the array's.
        held = slice_of([v for v, sign in behind if sign < 0 and v.made_by("maximum")], READS)
        for axis, place in enumerate(blocks.results):
            rises, falls = (place, 1) in behind, (place, -1) in behind
            if rises != falls or place in held:
                slopes.append(Slope(axis, rises or not falls))
    return max(slopes, default=None)


def _influences(terms: list[tuple[Value, int]]) -> set[tuple[Value, int]]:
    """All that a sum is made of, each with 1 if it is likely to raise the sum, or else -1."""
    found = set(terms)
    for value, sign in terms:  # The list grows.
        # A bound that is loaded has no order, and sorting would only crowd the L2 cache.
        if (op := value.op) is None or op.kind in READS:
            continue
        signs = {"sub": (1, -1), "neg": (-1,), "select": (0, 1, 1)}.get(op.kind, repeat(1))
        fresh = {(operand, sign * own) for operand, own in zip(op.operands, signs) if own} - found
        found |= fresh
        terms += fresh
    return found


def own_turns(
    build: Builder, extents: Sequence[Value], workers: Value, tapers: bool
) -> list[Value]:
    """The start, the stop and the step of this block's loop over turns."""
    calculate, index = build.elementwise, TileType(i32)
    grid = [Constant(_MOST_ROUNDS, i32)] * tapers + [workers]
    *rounds, worker = build.op("blocks", grid, [index] * len(grid)).results
    count = block_count(build, extents)
    if not tapers:
        return [worker, count, workers]
    waves = calculate("add", calculate("floordiv", calculate("sub", count, 1), workers), 1)
    left = calculate("shr", waves, *rounds)
    later = calculate("shr", left, 1)
    start, stop = (calculate("mul", calculate("sub", waves, n), workers) for n in (left, later))
    stop = calculate("select", calculate("eq", later, 0), count, stop)
    return [calculate("add", start, worker), stop, workers]


def sorted_ids(
    build: Builder, turn: Value, extents: Sequence[Value], slope: Slope, workers: Value
) -> list[Value]:
    """The place of the piece to run at a turn.

    The grid is cut into sections of whole lines along the slope, and each is sorted by work. They
    rise and fall in turn, and the last falls. So two waves that follow each other are alike, and
    dealing them in opposite directions evens them out.
    """
    calculate = build.elementwise
    sizes = [build.cast(extent, u32) for extent in extents]
    count, workers = (build.cast(v, u32) for v in (block_count(build, extents), workers))
    length = sizes.pop(slope.axis)
    lines = calculate("floordiv", count, length)
    wanted = calculate("floordiv", count, calculate("mul", workers, WAVES_PER_SECTION))
    last_line = calculate("sub", lines, 1)
    width = calculate("add", calculate("floordiv", last_line, calculate("maximum", wanted, 1)), 1)
    width = calculate(
        "select", _suits_narrow(build, lines, length, workers), Constant(_NARROW, u32), width
    )

    number = _back_and_forth(build, build.cast(turn, u32), count, workers)
    section, within = _divmod(build, number, calculate("mul", width, length))
    first = calculate("mul", section, width)
    step, line = _divmod(build, within, calculate("minimum", calculate("sub", lines, first), width))
    falls = _has_parity(build, calculate("floordiv", last_line, width), section)
    from_end = calculate("sub", calculate("sub", length, 1), step)
    along = calculate("select", falls, *(from_end, step)[:: 1 if slope.rises else -1])
    ids = block_ids(build, calculate("add", first, line), sizes, grouped=False)
    ids.insert(slope.axis, build.cast(along, i32))
    return ids


def _suits_narrow(build: Builder, lines: Value, length: Value, workers: Value) -> Value:
    calculate = build.elementwise
    quarter_waves = calculate("floordiv", calculate("mul", length, 4 * _NARROW), workers)
    are_two_waves = calculate("lt", calculate("sub", quarter_waves, 7), 3)  # It is unsigned.
    return calculate("and", are_two_waves, calculate("eq", calculate("mod", lines, _NARROW), 0))


def _back_and_forth(build: Builder, turn: Value, count: Value, workers: Value) -> Value:
    """Every other wave is mirrored. The last, which may be short, is not."""
    calculate = build.elementwise
    wave, place = _divmod(build, turn, workers)
    last = calculate("floordiv", calculate("sub", count, 1), workers)
    opposite = calculate("sub", calculate("sub", workers, 1), place)
    mirrored = calculate("add", calculate("sub", turn, place), opposite)
    return calculate("select", _has_parity(build, last, wave), turn, mirrored)


def _divmod(build: Builder, dividend: Value, divisor: Value) -> tuple[Value, Value]:
    quotient, remainder = (build.elementwise(k, dividend, divisor) for k in ("floordiv", "mod"))
    return quotient, remainder


def _has_parity(build: Builder, number: Value, of: Value) -> Value:
    calculate = build.elementwise
    return calculate("eq", calculate("and", calculate("xor", number, of), 1), 0)
