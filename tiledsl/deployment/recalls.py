"""Recognises exported code that an earlier release got wrong, so that it is never run."""

from __future__ import annotations

import re
from itertools import pairwise

REVISION = 1
"""Each exported variant records it, and one that does not has 0. A new recall raises it."""

_WARP_BARRIER = "bar.warp.sync"
_STEPS_OF_A_TMA_STORE = "cp.async.bulk.wait_group.read", "fence.proxy.async"
_LANDMARKS = "|".join(map(re.escape, (_WARP_BARRIER, *_STEPS_OF_A_TMA_STORE, "ld.shared", "$L__")))


def fault_in(ptx: str, revision: int) -> str | None:
    if revision < 1 and _refills_without_fence(ptx):
        return "a race, in which TMA can refill shared memory before it has been read"
    if revision < 1 and _keeps_a_factor_in_registers(ptx):
        return "a wgmma that ptxas can give the wrong registers"
    return None


def _refills_without_fence(ptx: str) -> bool:
    """Beside TMA loads, a warp met only within a TMA store, or after its loads from a ring."""
    if not re.search(r"cp\.async\.bulk\.tensor\.\dd\.shared", ptx):
        return False
    return any(
        step == _WARP_BARRIER and before not in _STEPS_OF_A_TMA_STORE
        for before, step in pairwise(re.findall(_LANDMARKS, ptx))
    )


def _keeps_a_factor_in_registers(ptx: str) -> bool:
    """Whether a wgmma reads a register that is set only once, in an earlier basic block."""
    factors, settings = list[tuple[int, str]](), dict[str, list[tuple[int, str | None]]]()
    for number, block in enumerate(ptx.split("\n$L__BB")):
        for words in re.findall(r"wgmma\.mma_async.*?\}, \{(.*?)\}", block):
            factors += [(number, word) for word in words.split(", ")]
        for word, source in re.findall(r"(?m)^\s+[\w.]+\s+(%r\d+), (?:(%r\d+);)?", block):
            settings.setdefault(word, []).append((number, source or None))
    while factors:
        number, word = factors.pop()
        if len(found := settings.pop(word, [])) == 1:
            ((place, source),) = found
            if place != number:
                return True
            factors += [(number, source)] if source else []
    return False
