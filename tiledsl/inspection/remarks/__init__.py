"""Finds the fast paths that the code does not take, and ranks them by what that costs."""

from __future__ import annotations

import collections
from collections.abc import Iterable

from ...codegen.advice import Miss, Remark
from ...codegen.driver import Compilation
from ..code import Code
from ..estimates import WORTH_A_REMARK, Estimates
from ..resources import assembly_of
from . import atomics, capacity, exchanges, journalled, vectors, waits

WORTH_A_LINE = 0.1
"""The part of its kind's cost that a miss must have, unless it is worth a remark alone."""


def misses(compiled: Compilation, code: Code) -> list[Remark]:
    """However little they cost."""
    estimates = Estimates(code)
    found = [
        *journalled.confirmed(compiled.remarks, code, estimates),
        *vectors.narrow_accesses(code, estimates),
        *atomics.atomics(code, estimates),
        *waits.loads_not_ahead(code, estimates),
        *waits.copies_not_ahead(code, estimates),
        *waits.products_not_rotated(code, estimates),
        *exchanges.relayouts(code, estimates),
        *exchanges.stored_factors(code, estimates),
        *exchanges.reductions(code, estimates),
        *capacity.crowded_block(code),
    ]
    if assembly := assembly_of(compiled):
        found += capacity.short_of_registers(code, estimates, assembly)
    return _merged([remark for remark in found if remark.share > 0])


def remarks(compiled: Compilation, code: Code) -> list[Remark]:
    """The misses that matter, the dearest first."""
    found = misses(compiled, code)
    totals: dict[Miss, float] = collections.defaultdict(float)
    for remark in found:
        totals[remark.missed] += remark.share

    def matters(remark: Remark) -> bool:
        total = totals[remark.missed]
        return total >= WORTH_A_REMARK and remark.share >= min(WORTH_A_LINE * total, WORTH_A_REMARK)

    return ranked(filter(matters, found))


def ranked(found: Iterable[Remark]) -> list[Remark]:
    return sorted(found, key=lambda remark: -remark.share)


def _merged(found: list[Remark]) -> list[Remark]:
    """Unrolling and pipelining copy an op. Its remark has the dearest copy's words."""
    merged: dict[object, Remark] = {}
    for remark in ranked(found):
        key = remark.location, remark.missed, remark.remedies
        first = merged.get(key, remark._replace(share=0))
        merged[key] = first._replace(share=first.share + remark.share)
    return list(merged.values())
