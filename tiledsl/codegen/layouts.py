"""Making layouts, and following them through ops that change a tile's shape."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..ir.types import Digit, Layout, Shape, regrouping
from .targets import WARP

ROW, COLUMN = 0, 1
LONGEST_RUN = 16
Table = np.ndarray[Any, np.dtype[np.int64]]


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b


def power_of_two(at_least: int, most: int) -> int:
    return min(1 << (at_least - 1).bit_length(), most)


def divisors(n: int) -> list[int]:
    return [d for d in range(1, n + 1) if n % d == 0]


def _merged(digits: Iterable[Digit]) -> tuple[Digit, ...]:
    merged: list[Digit] = []
    for size, axis, stride in digits:
        stride = 0 if axis is None else stride
        if size == 1:
            continue
        if merged and merged[-1].axis == axis and merged[-1].size * merged[-1].stride == stride:
            merged[-1] = merged[-1]._replace(size=merged[-1].size * size)
        else:
            merged.append(Digit(size, axis, stride))
    return tuple(merged)


def layout(threads: Iterable[Digit], registers: Iterable[Digit]) -> Layout:
    """The normal form, in which layouts with the same order of registers compare equal."""
    return Layout(_merged(threads), _merged(d for d in registers if d.axis is not None))


def single(threads: int) -> Layout:
    """One element, which every thread holds."""
    return layout([Digit(threads, None, 0)], [])


def splits_at_warp(threads_below: int) -> bool:
    """Whether a thread digit may end here: lanes and warps must each be whole digits."""
    return WARP % threads_below == 0 or threads_below % WARP == 0


def lanes_and_warps(digits: Sequence[Digit]) -> list[tuple[int, Digit]]:
    """Thread digits with their place values, cut so that none spans both lanes and warps."""
    placed, place = [], 1
    for size, axis, stride in digits:
        if place < WARP < place * size:
            low = WARP // place
            placed.append((place, Digit(low, axis, stride)))
            place, size, stride = WARP, size // low, stride * low
        placed.append((place, Digit(size, axis, stride)))
        place *= size
    return placed


def coordinates(digits: Sequence[Digit], number: Any, rank: int) -> list[Any]:
    """Where a thread or register number lies: an int, an array of them, or an emitted integer."""
    result, place = [0] * rank, 1
    for size, axis, stride in digits:
        if axis is not None:
            result[axis] = result[axis] + number // place % size * stride
        place *= size
    return result


@functools.lru_cache(maxsize=4096)
def table(digits: tuple[Digit, ...], rank: int) -> Table:
    """The coordinates of every thread or register number, one a row."""
    numbers = np.arange(math.prod(digit.size for digit in digits))
    columns = [numbers * 0 + column for column in coordinates(digits, numbers, rank)]
    return np.array(columns, np.int64).reshape(rank, len(numbers)).T


@functools.lru_cache(maxsize=4096)
def register_places(layout: Layout, rank: int) -> dict[Shape, int]:
    """The register at each offset from a thread's first element, in register order."""
    return {tuple(row): n for n, row in enumerate(table(layout.registers, rank).tolist())}


def run_length(layout: Layout, axis: int | None) -> int:
    """How many neighbours along `axis` a thread holds."""
    run = 1
    for digit in sorted(layout.registers, key=lambda digit: digit.stride):
        if digit.axis == axis and digit.stride == run:
            run *= digit.size
    return run


def is_replicated(layout: Layout) -> bool:
    return any(digit.axis is None for digit in layout.threads)


def renamed(source: Layout, axes: Mapping[int, int]) -> Layout:
    """The layout with new axis numbers. An axis that gets none is replicated."""

    def rename(digits: Iterable[Digit]) -> list[Digit]:
        return [d._replace(axis=None if d.axis is None else axes.get(d.axis)) for d in digits]

    return layout(rename(source.threads), rename(source.registers))


@functools.lru_cache(maxsize=4096)
def reduced(source: Layout, axis: int) -> Layout:
    axes = {d.axis for d in source.threads + source.registers if d.axis is not None}
    return renamed(source, {other: other for other in axes - {axis}})


@functools.lru_cache(maxsize=4096)
def projected(source: Layout, shape: Shape) -> Layout:
    """The layout in which an operand of `shape` broadcasts to `source` without moving."""
    return renamed(source, {axis: axis for axis, size in enumerate(shape) if size > 1})


def expanded(source: Layout, old: Shape, new: Shape) -> Layout:
    """One that `source` broadcasts to without moving. Spare threads take the new positions."""
    reach = {axis: 1 for axis in reversed(range(len(new))) if old[axis] < new[axis]}
    threads = []
    for digit in source.threads:
        for axis in reach if digit.axis is None else ():
            count = math.gcd(digit.size & -digit.size, new[axis] // reach[axis])
            threads.append(Digit(count, axis, reach[axis]))
            digit, reach[axis] = digit._replace(size=digit.size // count), reach[axis] * count
        threads.append(digit)
    added = (Digit(new[axis] // stride, axis, stride) for axis, stride in reach.items())
    return layout(threads, (*added, *source.registers))


def unreplicated(source: Layout) -> Layout:
    """The layout with its spare threads moved into the padding of the first axis."""
    threads, reach = [], source.extent(0)
    for digit in source.threads:
        threads.append(digit if digit.axis is not None else Digit(digit.size, 0, reach))
        reach *= digit.size if digit.axis is None else 1
    return layout(threads, source.registers)


@functools.lru_cache(maxsize=4096)
def stacked(part: Layout, axis: int, size: int, count: int) -> Layout | None:
    """The layout of `count` tiles of `size` along an axis, joined without moving."""
    if part.extent(axis) != size:
        return None
    return layout(part.threads, (*part.registers, Digit(count, axis, size)))


@functools.lru_cache(maxsize=4096)
def unstacked(whole: Layout, axis: int, size: int) -> Layout | None:
    """The layout of each piece of `size` along an axis, if threads hold the same part of each."""
    registers = [
        digit._replace(size=math.gcd(digit.size, ceil_div(size, digit.stride)))
        if digit.axis == axis
        else digit
        for digit in whole.registers
    ]
    part = layout(whole.threads, registers)
    reach = max(
        (d.size * d.stride for d in part.threads + part.registers if d.axis == axis), default=1
    )
    return part if part.extent(axis) == reach == size else None


def thinned(source: Layout, axis: int, step: int) -> Layout | None:
    """The layout of one position in each `step` along an axis, if threads hold such runs."""
    if not any(d.axis == axis and d.stride == 1 and d.size % step == 0 for d in source.registers):
        return None

    def thin(digit: Digit) -> Digit:
        if digit.axis != axis:
            return digit
        is_run = digit.stride == 1
        return (
            Digit(digit.size // step, axis, 1)
            if is_run
            else digit._replace(stride=digit.stride // step)
        )

    return layout(map(thin, source.threads), map(thin, source.registers))


def in_one_run(source: Layout, axis: int | None) -> Layout:
    """The layout in which each thread has as many positions along an axis, but as neighbours."""
    place = 1

    def placed(digit: Digit) -> Digit:
        nonlocal place
        if digit.axis != axis:
            return digit
        place *= digit.size
        return digit._replace(stride=place // digit.size)

    registers = list(map(placed, source.registers))
    return layout(map(placed, source.threads), registers)


def with_halo(source: Layout, extras: Sequence[int]) -> Layout:
    """Each of a thread's runs goes on for `extras` more positions, which other threads hold too."""
    registers = list(source.registers)
    for axis, extra in enumerate(extras):
        runs = (n for n, digit in enumerate(registers) if digit[1:] == (axis, 1))
        if (place := next(runs, None)) is None:
            registers.append(Digit(1 + extra, axis, 1))
        else:
            registers[place] = Digit(registers[place].size + extra, axis, 1)
    return layout(source.threads, registers)


def in_thread(source: Layout, axis: int, size: int) -> Layout | None:
    """The layout with another `size` along an axis that no threads share out."""
    if any(digit.axis == axis for digit in source.threads):
        return None
    others = (digit for digit in source.registers if digit.axis != axis)
    whole = Digit(size, axis, 1)
    is_first = bool(source.registers) and source.registers[0].axis == axis
    return layout(source.threads, (whole, *others) if is_first else (*others, whole))


@functools.lru_cache(maxsize=4096)
def reshaped(source: Layout, old: Shape, new: Shape) -> Layout | None:
    """The layout in which a reshape moves nothing, if there is one."""
    groups = {axis: group for group in regrouping(old, new) for axis in group[0]}

    def convert(digits: Iterable[Digit]) -> list[Digit] | None:
        converted = []
        for size, axis, stride in digits:
            if axis is None:
                converted.append(Digit(size, None, 0))
                continue
            if axis not in groups:  # Padding on an axis of size 1.
                return None
            before, after = groups[axis]
            if len(before) == len(after) == 1:
                converted.append(Digit(size, after[0], stride))
                continue
            if source.extent(axis) != old[axis]:
                return None
            stride *= math.prod(old[a] for a in before if a > axis)
            for target in reversed(after):
                if size > 1 and stride < new[target]:
                    part = min(size, new[target] // stride)
                    if new[target] % (stride * part) or size % part:
                        return None
                    converted.append(Digit(part, target, stride))
                    size, stride = size // part, stride * part
                if size > 1 and stride % new[target]:
                    return None
                stride //= new[target]
        return converted

    threads, registers = convert(source.threads), convert(source.registers)
    if threads is None or registers is None:
        return None
    result = layout(threads, registers)
    places = itertools.accumulate((digit.size for digit in result.threads), operator.mul)
    return result if all(map(splits_at_warp, places)) else None


@functools.lru_cache(maxsize=1024)
def blocked(
    shape: Shape, threads: int, fastest: int | None, vector: int, second: int | None = None
) -> Layout:
    """Runs of `vector` along the `fastest` axis, dealt out to neighbouring threads in turn.

    With a `second` axis, only eight neighbours go along the fastest, and the rest along that.
    """
    order = [
        a
        for a in sorted(range(len(shape)), key=lambda a: (a != fastest, a != second, -a))
        if shape[a] > 1
    ]
    runs = [vector if axis == fastest else 1 for axis in order]
    units = [ceil_div(shape[axis], run) for axis, run in zip(order, runs)]

    @functools.cache
    def deal(position: int, used: int) -> tuple[int, tuple[int, ...]]:
        """The fewest registers for the axes from `position` on, and their thread counts."""
        if position == len(order):
            return 1, ()
        best: tuple[int, tuple[int, ...]] | None = None
        # A warp should cover whole 128-byte lines, where the rows are that long.
        least = min(8, 1 << units[0].bit_length() - 1) if position == 0 else 1
        most = 8 if position == 0 and second is not None else threads
        for count in divisors(threads // used):
            if count < least or count > most or not splits_at_warp(used * count):
                continue
            registers, counts = deal(position + 1, used * count)
            registers *= ceil_div(units[position], count)
            # Of equal deals, take the widest that leaves no thread empty.
            if best is None or (registers, count > units[position]) <= (best[0], False):
                best = registers, (count, *counts)
        assert best is not None
        return best

    return _dealt(shape, threads, order, runs, deal(0, 1)[1])


def _dealt(
    shape: Shape, threads: int, order: Sequence[int], runs: Sequence[int], counts: Sequence[int]
) -> Layout:
    """Along each axis of `order`, a count of threads take runs in turn. Spare threads replicate."""
    thread_digits = [Digit(*digit) for digit in zip(counts, order, runs)]
    thread_digits.append(Digit(threads // math.prod(counts), None, 0))
    register_digits = [Digit(run, axis, 1) for axis, run in zip(order, runs)]
    for axis, run, count in zip(order, runs, counts):
        register_digits.append(Digit(ceil_div(shape[axis], run * count), axis, run * count))
    return layout(thread_digits, register_digits)


@functools.lru_cache(maxsize=4096)
def is_renaming(source: Layout, result: Layout) -> bool:
    """Whether each thread holds the same elements in both."""

    def ordered(digits: Sequence[Digit]) -> tuple[Digit, ...]:
        return _merged(sorted(digits, key=lambda digit: (digit.axis, digit.stride)))

    return source.threads == result.threads and ordered(source.registers) == ordered(
        result.registers
    )


def alternatives(shape: Shape, usual: Layout, fastest: int | None) -> list[Layout]:
    """The other ways to deal a tile to the same threads, in runs as long or half as long, that
    pad no more.

    Where a thread holds all of the fastest axes, it also gets runs along the next.
    """
    threads = math.prod(digit.size for digit in usual.threads)
    order = sorted(
        (a for a, size in enumerate(shape) if size > 1), key=lambda a: (a != fastest, -a)
    )
    if not order:
        return []
    longest = math.gcd(run_length(usual, order[0]), shape[order[0]], LONGEST_RUN)

    def deals(vector: int, position: int, used: int) -> Iterator[tuple[int, ...]]:
        if position == len(order):
            yield ()
            return
        units = ceil_div(shape[order[position]], 1 if position else vector)
        for count in reversed(divisors(threads // used)):
            if count < 2 * units and splits_at_warp(used * count):
                yield from ((count, *rest) for rest in deals(vector, position + 1, used * count))

    found = []
    vectors = [longest, longest // 2] if longest > 2 else [longest]
    for vector, counts in ((v, counts) for v in vectors for counts in deals(v, 0, 1)):
        runs = [vector] + [1] * len(order)
        found.append(_dealt(shape, threads, order, runs, counts))
        for whole in range(1, len(order)):
            if counts[whole - 1] > 1:
                break
            for most in 2, 4, LONGEST_RUN:
                runs[whole] = math.gcd(ceil_div(shape[order[whole]], counts[whole]), most)
                found.append(_dealt(shape, threads, order, runs, counts))
    return [
        each
        for each in dict.fromkeys(found)
        if each != usual and each.register_count <= usual.register_count
    ]


def stretched(shape: Shape, threads: int, axis: int, run: int, wanted: int) -> Layout:
    """Each warp holds an unbroken stretch along `axis`, in runs that its lanes take in turn.

    Warps go along the other axes for as long as that leaves a stretch shorter than `wanted`.
    """
    along, thread_digits, register_digits = threads // WARP, [], []
    for other in reversed([other for other in range(len(shape)) if other != axis]):
        count = 1
        while along % 2 == 0 and shape[other] % (2 * count) == 0 and shape[axis] < wanted * along:
            along, count = along // 2, 2 * count
        thread_digits.append(Digit(count, other, 1))
        register_digits.append(Digit(shape[other] // count, other, count))
    turns = ceil_div(shape[axis], along * WARP * run)
    return layout(
        [Digit(WARP, axis, run), Digit(along, axis, turns * WARP * run), *thread_digits],
        [Digit(run, axis, 1), Digit(turns, axis, WARP * run), *register_digits],
    )


def stretch(source: Layout, axis: int) -> int:
    """The length of each warp's part of `axis`, if that is as `stretched` makes it; else 0."""
    run = run_length(source, axis)
    length = WARP * math.prod(digit.size for digit in source.registers if digit.axis == axis)
    lanes, *warps = (digit for _, digit in lanes_and_warps(source.threads))
    is_beyond = all(digit.stride >= length for digit in warps if digit.axis == axis)
    is_unbroken = lanes == Digit(WARP, axis, run) and is_beyond and not is_replicated(source)
    return length if is_unbroken else 0


def fragment(shape: Shape, threads: int, warps: Shape, run: int = 2) -> Layout:
    """The tensor cores' layout of an accumulator, with `warps` down the rows and across.

    A left operand held in registers has the same layout, with one warp across and a word's
    elements in each `run`.
    """
    down, across = warps
    width = round_up(ceil_div(shape[COLUMN], across), 8 * run)
    thread_digits = [Digit(4, COLUMN, run), Digit(8, ROW, 1), Digit(down, ROW, 16)]
    thread_digits += [
        Digit(across, COLUMN, width),
        Digit(threads // WARP // down // across, None, 0),
    ]
    register_digits = [Digit(run, COLUMN, 1), Digit(2, ROW, 8)]
    register_digits.append(Digit(width // (4 * run), COLUMN, 4 * run))
    register_digits.append(Digit(ceil_div(shape[ROW], 16 * down), ROW, 16 * down))
    return layout(thread_digits, register_digits)


def outer_product(shape: Shape, threads: int, longest_run: int = 4) -> Layout:
    """An accumulator for plain multiply-adds: each thread's part is as square as can be."""

    def part(grid: tuple[int, int]) -> Shape:
        return tuple(ceil_div(size, count) for size, count in zip(shape, grid))

    grids = [
        (down, across)
        for across in divisors(threads)
        for down in divisors(threads // across)
        if splits_at_warp(across) and splits_at_warp(across * down)
    ]
    down, across = min(grids, key=lambda g: (math.prod(part(g)), sum(part(g)), math.prod(g), g))
    rows, columns = part((down, across))
    run = math.gcd(columns, longest_run)
    spare = Digit(threads // across // down, None, 0)
    lanes = [Digit(across, COLUMN, run), Digit(down, ROW, 1)]
    if across % 8 == down % 4 == 0:
        # Shared memory serves two quarters of a warp at once, if their lanes read in pairs.
        lanes = [Digit(2, ROW, 1), Digit(8, COLUMN, run), Digit(2, ROW, 2)]
        lanes += [Digit(across // 8, COLUMN, 8 * run), Digit(down // 4, ROW, 4)]
    return layout(
        [*lanes, spare],
        [
            Digit(run, COLUMN, 1),
            Digit(columns // run, COLUMN, run * across),
            Digit(rows, ROW, down),
        ],
    )
