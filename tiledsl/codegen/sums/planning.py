"""Chooses how a launch makes its sums, and lists the kernels that it then takes.

Nothing here depends on the GPU, so neither does the order in which copies are filled and merged.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ...errors import Location
from ...ir.analysis import places
from ...ir.analysis.symbols import as_scalar, concrete
from ...ir.core import Kernel
from ...ir.dtypes import DType, i64, u32
from ...ir.ops.sums import sums_of, wide_dtype
from ...ir.types import Shape
from ..layouts import ceil_div, round_up
from .lowering import Prepared, adds_to
from .merging import WIDEST, merging_kernel, merging_tile
from .promotion import largest_tile
from .scheme import Scheme, SumScheme

MIB = 1 << 20
FREE_SHARE, CHEAP_SHARE = 256, 32
"""Such a fraction of the bytes that a launch loads makes a workspace free, or cheap."""
CACHED_BYTES = 16 * MIB
"""A cheap workspace is also still in the L2 cache when it is merged."""
MOST_BYTES = 256 * MIB
"""Only a workspace with one copy of each sum is larger."""
MANY_BLOCKS = 768
"""More than this make no GPU busier, and are apt to leave a last wave half empty."""
ENOUGH_BLOCKS, BYTES_IN_FLIGHT = 512, 4 * MIB
"""This many blocks keep a GPU's memory nearly busy, and so do fewer that load this much at once."""
PROCESSORS, BLOCK_ELEMENTS = 128, 16384
"""A block uses one multiprocessor, unless it has larger tiles and no products, and so a cluster."""
SPREAD_BYTES, MOST_SPREAD = MIB, 32
"""Atomics on one address wait for each other, so a small sum has several copies for them too."""
ALIGNMENT = 256
MAIN, CLEAR = "main", "clear"


class Part(NamedTuple):
    """A dense array in the workspace."""

    offset: int
    dtype: DType
    shape: Shape

    @property
    def nbytes(self) -> int:
        return round_up(math.prod(self.shape) * self.dtype.itemsize, ALIGNMENT)


class Step(NamedTuple):
    """The launch of one ordinary kernel."""

    kernel: str
    """`MAIN`, `CLEAR`, or the number of the parameter whose copies it merges."""
    arguments: list[Any]
    """Each is the place of one of the call's own, a `Part` or a NumPy scalar."""


class Arrangement(NamedTuple):
    """A scheme, at the sizes of one launch."""

    scheme: Scheme
    grid: Shape
    workers: Shape
    """The grid that is launched."""
    copies: tuple[Part, ...]
    """Of each sum. There are none of one that is made in place."""
    steps: list[Step]

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.copies)


class SumPlanner:
    """For one kernel. `arguments` has a `Geometry` or a NumPy scalar for each parameter."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.parameters = kernel, kernel.body.arguments
        self.adds = {place: adds_to(kernel, place) for place in sums_of(kernel)}
        self.scattered = {
            place
            for place, adds in self.adds.items()
            if any(op.kind != "accumulate" for op in adds)
        }
        self.shared = {
            place: () if place in self.scattered else places.shared_axes(kernel, adds)
            for place, adds in self.adds.items()
        }
        self.prepared: Callable[[Shape], Prepared] = functools.cache(
            functools.partial(Prepared, kernel)
        )
        loaded = (op.result for op in kernel.find("load", "gather"))
        self.loaded = max(sum(math.prod(t.shape) * t.dtype.itemsize for t in loaded), 1)
        """The bytes of a block's loads, each counted once."""
        cluster = 1 if kernel.find("mma") else ceil_div(largest_tile(kernel), BLOCK_ELEMENTS)
        least = ceil_div(PROCESSORS, cluster)
        self.enough = min(max(BYTES_IN_FLIGHT // self.loaded, least), ENOUGH_BLOCKS)
        self.is_split_by_hand = not kernel.repeated().isdisjoint(kernel.find("mma"))
        """Its blocks already loop over products, so its grid is likely to suit the GPU."""

    def choose(self, arguments: Sequence[Any], grid: Shape, ordered: bool) -> Scheme:
        """Atomics are used where they must be, and where they may be and copies would be slow."""
        scheme, workers = self._with_atomics(self.scattered, arguments, grid)
        slow = {
            each.parameter
            for each in scheme.sums
            if not (ordered and self.parameters[each.parameter].dtype.is_float)
            and each.copies(grid) > 1
            and (each.method == "update" or self.lacks_blocks(workers, grid))
        }
        return self._with_atomics(self.scattered | slow, arguments, grid)[0] if slow else scheme

    def lacks_blocks(self, workers: Shape, grid: Shape) -> bool:
        return math.prod(workers) < min(self.enough, math.prod(grid))

    def _with_atomics(
        self, atomic: set[int], arguments: Sequence[Any], grid: Shape
    ) -> tuple[Scheme, Shape]:
        shared = {place: axes for place, axes in self.shared.items() if place not in atomic}
        axes = sorted({axis for own in shared.values() for axis in own})
        workers = self._workers(shared, axes, arguments, grid)
        # An axis that moves some sum's place goes outside those along which it can stay put.
        axes.sort(key=lambda axis: sum(axis in own for own in shared.values()))
        looped, sums = tuple(axis for axis in axes if workers[axis] < grid[axis]), []
        for place in self.adds:
            if place in atomic:
                each = SumScheme(place, (), "atomic")
            else:
                each = self.prepared(looped).without_atomics(place, shared[place])
            dtype, shape = self.parameters[place].dtype, arguments[place].shape
            copies = self._copies(each, shape, workers)
            in_place = copies == 1 and (each.method == "store" or dtype is wide_dtype(dtype))
            in_place &= not places.is_restrided(self.adds[place])
            merged_by = concrete(merging_tile(copies, shape))
            sums.append(each._replace(in_place=in_place, merged_by=merged_by))
        return Scheme(looped, tuple(sums)), workers

    def _copy_bytes(self, place: int, shape: Shape) -> int:
        return math.prod(shape) * wide_dtype(self.parameters[place].dtype).itemsize

    def _copies(self, each: SumScheme, shape: Shape, workers: Shape) -> int:
        if each.method != "atomic" or each.in_place:
            return each.copies(workers)
        room = SPREAD_BYTES // max(self._copy_bytes(each.parameter, shape), 1)
        return max(min(room, MOST_SPREAD, math.prod(workers) // MOST_SPREAD), 1)

    def _workers(
        self, shared: dict[int, Shape], axes: Sequence[int], arguments: Sequence[Any], grid: Shape
    ) -> Shape:
        """Halves the blocks along one of `axes` after another, while that is worth it."""

        def nbytes(workers: Shape) -> int:
            return sum(
                math.prod(workers[axis] for axis in own) * self._copy_bytes(n, arguments[n].shape)
                for n, own in shared.items()
            )

        def halved(axis: int) -> Shape:
            return (*workers[:axis], ceil_div(workers[axis], 2), *workers[axis + 1 :])

        def is_worth_halving(workers: Shape, blocks_left: int) -> bool:
            if self.is_split_by_hand or blocks_left < self.enough:
                return False
            share = FREE_SHARE if blocks_left >= 2 * self.enough else CHEAP_SHARE
            allowed = min(math.prod(grid) * self.loaded // share, CACHED_BYTES)
            return nbytes(workers) > allowed or math.prod(workers) > MANY_BLOCKS

        workers, alone = grid, tuple(1 if axis in axes else n for axis, n in enumerate(grid))
        if all(grid) and math.prod(alone) >= 2 * self.enough and not self.is_split_by_hand:
            return alone  # One copy needs no merge.
        while all(grid) and (choices := [halved(axis) for axis in axes if workers[axis] > 1]):
            fewer = min(choices, key=nbytes)
            if nbytes(workers) <= MOST_BYTES and not is_worth_halving(workers, math.prod(fewer)):
                break
            workers = fewer
        return workers

    def arrange(self, scheme: Scheme, arguments: Sequence[Any], grid: Shape) -> Arrangement | None:
        """None if the scheme, which was chosen for other sizes, cannot serve these."""
        shared = {each.parameter: each.shared for each in scheme.sums if each.method != "atomic"}
        workers = self._workers(shared, sorted(scheme.looped), arguments, grid)
        parts, cleared, end = {}, 0, 0
        before, after = list[Step](), list[Step]()
        # The copies that start as zeros come first, so that one kernel clears them all.
        for each in sorted(
            scheme.sums, key=lambda s: s.is_covered(grid, arguments[s.parameter].shape)
        ):
            place, shape = each.parameter, arguments[each.parameter].shape
            copies = self._copies(each, shape, workers) if all(grid) else 0
            most = MOST_BYTES // max(self._copy_bytes(place, shape), 1)
            if each.method != "atomic" and copies > (1 if each.in_place else max(most, 1)):
                return None
            wide = wide_dtype(self.parameters[place].dtype)
            parts[place] = part = Part(end, wide, (copies * (not each.in_place), *shape))
            end += part.nbytes
            is_covered = each.is_covered(grid, shape)
            cleared = cleared if is_covered else end
            if not (each.in_place and is_covered and copies):
                (before if each.in_place else after).append(Step(str(place), [place, part]))
        if words := cleared // u32.itemsize:
            before.append(Step(CLEAR, [Part(0, u32, (words,)), Part(0, u32, (0, words))]))
        added = [as_scalar(workers[axis], i64) for axis in scheme.looped]
        given = [parts[each.parameter] for each in scheme.sums if not each.in_place]
        main = Step(MAIN, [*range(len(arguments)), *added, *given])
        in_order = tuple(parts[each.parameter] for each in scheme.sums)
        return Arrangement(scheme, grid, workers, in_order, [*before, main, *after])

    def gives_up_order(self, scheme: Scheme) -> bool:
        """Whether it adds floats by atomics, though the kernel does not scatter them."""
        atomic = {each.parameter for each in scheme.sums if each.method == "atomic"}
        return any(self.parameters[place].dtype.is_float for place in atomic - self.scattered)

    def other_kernels(self, scheme: Scheme) -> list[str]:
        """All that a launch may need besides the main one."""
        has_workspace = not all(each.in_place for each in scheme.sums)
        return [*[CLEAR] * has_workspace, *map(str, self.adds)]

    def kernel_named(self, name: str, scheme: Scheme) -> Kernel:
        if name == MAIN:
            return self.prepared(scheme.looped).lowered(scheme.sums)
        if name == CLEAR:
            return merging_kernel("clear_sums", u32, (1, WIDEST), None)
        (each,) = (each for each in scheme.sums if each.parameter == int(name))
        dtype, location = self.parameters[each.parameter].dtype, self.location(each.parameter)
        return merging_kernel(f"{self.kernel.name}_merge", dtype, each.merged_by, location)

    def location(self, place: int) -> Location | None:
        """Of the first addition to a sum."""
        return next((op.location for op in self.adds[place]), None)
