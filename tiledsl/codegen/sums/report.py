"""What `explain()` says of a launch's sums."""

from __future__ import annotations

import math

from ..journal import Remark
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


def amend(planner: SumPlanner, arrangement: Arrangement, remarks: list[Remark]) -> list[Remark]:
    """The scheduler's remarks, and those on sums. No user can choose a workspace's dtype."""
    scheme, grid, workers, *_ = arrangement
    with_copies = (each.parameter for each in scheme.sums if not each.in_place)
    copied = {op.location for place in with_copies for op in planner.adds[place]}
    found = [r for r in remarks if r.location not in copied or r.missed != "a store by TMA"]
    for each in scheme.sums:
        if each.method == "update":
            reason = "a block may add to an element twice, and its total cannot stay in registers"
            remedy = "add smaller tiles, to a place that changes only with the block"
            location = planner.location(each.parameter)
            found.append(Remark(location, "storing each block's total once", reason, remedy))
    if planner.lacks_blocks(workers, grid):
        limited = (each for each in scheme.sums if each.copies(workers) < each.copies(grid))
        reason = (
            f"blocks that may add to one place need copies of the sum, and within"
            f" {MOST_BYTES // MIB} MiB only {math.prod(workers):,} can have one"
        )
        remedy = "index the sum by tile.block_id along more axes, or set the option ordered=False"
        missed = f"running {math.prod(grid):,} blocks side by side"
        found += [Remark(planner.location(e.parameter), missed, reason, remedy) for e in limited]
    return found
