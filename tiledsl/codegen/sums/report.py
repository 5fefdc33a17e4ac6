"""What `explain()` says of a launch's sums."""

from __future__ import annotations

import math

from ..advice import Miss, Remark, Remedy
from ..layouts import ceil_div
from .planning import MIB, MOST_BYTES, Arrangement, SumPlanner

_METHODS = {
    "store": "by plain stores",
    "update": "by loading, adding and storing",
    "atomic": "by atomics, in any order",
}


def describe(planner: SumPlanner, arrangement: Arrangement) -> dict[str, str]:
    scheme, grid, workers, parts, _ = arrangement
    rows = {}
    if scheme.looped:
        most = math.prod(ceil_div(grid[axis], workers[axis] or 1) for axis in scheme.looped)
        rows["Blocks"] = f"{workers} for the grid {grid}: each does the work of up to {most:,}"
    for each, part in zip(scheme.sums, parts):
        how = _METHODS[each.method]
        how += "" if each.is_covered(grid, part.shape[1:]) else ", after a kernel has cleared it"
        if each.in_place:
            text = f"made in place, {how}"
        else:
            copies = f"{part.shape[0]:,} cop{'y' if part.shape[0] == 1 else 'ies'} in {part.dtype}"
            text = f"a workspace of {part.nbytes:,} bytes, with {copies}, is filled {how}"
            text += "; another kernel merges it"
        rows[f"Sum `{planner.parameters[each.parameter].name}`"] = text
    return rows


def remarks(planner: SumPlanner, arrangement: Arrangement) -> list[Remark]:
    """Their shares of the time are guesses."""
    scheme, grid, workers, *_ = arrangement
    found = []
    for each in scheme.sums:
        if each.method == "update":
            reason = "a block may add to an element twice, and its total cannot stay in registers"
            location = planner.location(each.parameter)
            found.append(Remark(location, Miss.ONE_STORE, reason, (Remedy.FIXED_PLACE,), 0.25))
    if planner.lacks_blocks(workers, grid):
        limited = (each for each in scheme.sums if each.copies(workers) < each.copies(grid))
        reason = (
            f"blocks that may add to one place need copies of the sum, and within"
            f" {MOST_BYTES // MIB} MiB only {math.prod(workers):,} of {math.prod(grid):,}"
            " can have one"
        )
        remark = Remark(None, Miss.ALL_BLOCKS, reason, (Remedy.INDEX_BY_BLOCK, Remedy.UNORDERED), 1)
        found += [remark._replace(location=planner.location(each.parameter)) for each in limited]
    return found
