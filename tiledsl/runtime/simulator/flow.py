"""Cuts the code into basic blocks, and ranks them so that diverged threads meet again.

The scheduler runs the threads of the lowest rank first. Ranks follow the control flow, with each
loop before what follows it, so threads that are ahead wait for the others to catch up.
"""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import pairwise

from .instruction import Step

Rank = tuple[float, ...]


@dataclass(slots=True)
class BasicBlock:
    """Steps that run one after another. Only the first can wait, and only the last can jump."""

    steps: list[Step]
    following: int
    # The rank of threads that leave for each successor.
    ranks: dict[int, Rank] = field(default_factory=dict)

    @property
    def successors(self) -> list[int]:
        last = self.steps[-1]
        if last.jump is None:
            return [self.following]
        return last.jump.targets + ([self.following] if last.guard else [])


def basic_blocks(steps: list[Step]) -> dict[int, BasicBlock]:
    """The basic blocks by their first step. Going to any other index ends the thread."""
    starts = {0, len(steps)}
    for index, step in enumerate(steps):
        if step.gate is not None:
            starts.add(index)
        if step.jump is not None:
            starts.update(step.jump.targets, [index + 1])
    blocks = {start: BasicBlock(steps[start:end], end) for start, end in pairwise(sorted(starts))}
    if blocks:
        _rank(blocks)
    return blocks


def _reverse_postorder(successors: dict[int, list[int]]) -> list[int]:
    finished, seen = [], {0}
    path = [(0, iter(successors[0]))]
    while path:
        unseen = next((start for start in path[-1][1] if start not in seen), None)
        if unseen is None:
            finished.append(path.pop()[0])
        else:
            seen.add(unseen)
            path.append((unseen, iter(successors[unseen])))
    return finished[::-1]


def _rank(blocks: dict[int, BasicBlock]) -> None:
    successors = {
        start: [successor for successor in block.successors if successor in blocks]
        for start, block in blocks.items()
    }
    order = {start: number for number, start in enumerate(_reverse_postorder(successors))}
    predecessors = defaultdict(list)
    for start in order:
        for successor in successors[start]:
            predecessors[successor].append(start)

    # The headers of the loops around each block, outermost first.
    loops: dict[int, Rank] = dict.fromkeys(order, ())
    for header in order:
        body: set[int] = set()
        frontier = list(predecessors[header])
        while frontier:
            start = frontier.pop()
            if start not in body and order[start] >= order[header]:
                body.add(start)
                frontier += predecessors[start] if start != header else []
        for start in body:
            loops[start] += (order[header],)

    for start in order:
        for successor in successors[start]:
            # Threads that go round a loop wait for those that are still in this trip.
            place = math.inf if order[successor] <= order[start] else order[successor]
            blocks[start].ranks[successor] = (*loops[successor], place)
