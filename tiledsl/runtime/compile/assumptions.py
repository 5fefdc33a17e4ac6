"""What a variant's code takes for granted, as statements about the ops of its IR.

A variant that was made for one call serves another if today's analyses prove each statement for it.
An exported file holds the IR that the statements speak of, and names each op by its place there. So
the analyses may come to prove more, but a fact that is in a file must keep its meaning.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import Any

from ...codegen.access_facts import AccessFacts
from ...codegen.facts import Edges, FactAnalysis, Facts
from ...ir.core import Kernel, Op
from ...ir.ops.arrays import array_name
from ...ir.ops.indexed import INDEXED

Assumptions = dict[str, Any]

_STATED = ("accesses", "narrow", "small_grid", "aliases")
_STATED_OF_ACCESSES = ("contiguous", "vector", "whole_vectors", "boxed", "row_boxed")
_HINTS = "split_lines", "streamed"
"""Facts that change only the code's speed. A fact that is in no list has to be equal."""


def state(generic: FactAnalysis, edges: Edges, trimmed: FactAnalysis, facts: Facts) -> Assumptions:
    """`whole` and the `equal`s name ops of `generic`, and the others name ops of `trimmed`."""
    places = _places(generic.kernel) | _places(trimmed.kernel)
    overlaps, count = [places[op] for op in generic.overlaps], len(generic.overlaps)
    return {
        "whole": [place for place, twin in zip(overlaps, edges) if twin is None],
        "equal_overlaps": _pairs(overlaps, edges[:count]),
        "equal_extents": _pairs([places[op] for op in generic.clips], edges[count:]),
        "accesses": [
            {"op": places[op], "other": _others(access, _STATED_OF_ACCESSES)}
            | {name: getattr(access, name) for name in _STATED_OF_ACCESSES}
            for op, access in zip(trimmed.accesses, facts.accesses)
        ],
        "narrow": sorted(places[trimmed.narrowable[number]] for number in facts.narrow),
        "small_grid": facts.small_grid,
        "aliases": [list(pair) for pair in facts.aliases],
        "other": _others(facts, _STATED),
    }


def breaches(
    assumed: Assumptions,
    generic: FactAnalysis,
    trimmed: FactAnalysis,
    arguments: Sequence[Any],
    grid: Sequence[int],
    aliases: tuple[tuple[int, int], ...],
) -> Iterator[str]:
    """Yields what the variant needs and the call lacks, in words."""
    ops, edges = list(generic.kernel.body.walk()), generic.edges(arguments)
    twins = dict(zip(generic.overlaps, edges))
    if any(twins[ops[place]] is not None for place in assumed["whole"]):
        yield "sizes that its tiles divide"
    ranges = generic.ranges(arguments)
    extents = [[ranges[ops[place].result].point for place in p] for p in assumed["equal_extents"]]
    if any(one is None or one != other for one, other in extents) or any(
        twins[ops[one]] != twins[ops[other]] for one, other in assumed["equal_overlaps"]
    ):
        yield "arrays of equal sizes"

    ops, facts = list(trimmed.kernel.body.walk()), trimmed.facts(arguments, grid, aliases)
    accesses = dict(zip(trimmed.accesses, facts.accesses))
    for access in assumed["accesses"]:
        op = ops[access["op"]]
        if need := _breach(access, op, accesses[op]):
            yield f"`{array_name(op.operands[0])}` {need}"
    narrow = {trimmed.narrowable[number] for number in facts.narrow}
    if not narrow.issuperset(ops[place] for place in assumed["narrow"]):
        yield "indices that fit 32 bits"
    if assumed["small_grid"] and not facts.small_grid:
        yield "a smaller grid"
    if any(list(pair) not in assumed["aliases"] for pair in aliases):
        yield "an output that is not also an input"
    if name := _unequal(assumed["other"], facts):
        yield f"another value of the fact `{name}`"


def strength(assumed: Assumptions) -> tuple[int, ...]:
    """Of the variants that fit a call, the one that assumes most is the fastest."""
    accesses = assumed["accesses"]
    return (
        len(assumed["whole"]),
        sum(access["boxed"] for access in accesses),
        sum(access.get("row_boxed", False) for access in accesses),
        sum(access["vector"] for access in accesses),
        sum(access["whole_vectors"] for access in accesses),
        len(assumed["equal_overlaps"]) + len(assumed["equal_extents"]),
        len(assumed["narrow"]),
        sum(len(access["other"]) for access in accesses),
        sum(len(assumed["other"].get(name, ())) for name in ("holding", "unsigned")),
        "small_arrays" in assumed["other"],
        assumed["small_grid"],
        -len(assumed["aliases"]),
    )


def _breach(assumed: dict[str, Any], op: Op, actual: AccessFacts) -> str | None:
    vector = assumed["vector"]
    takes_any_stride = op.kind in INDEXED and vector == 1
    if not takes_any_stride and assumed["contiguous"] not in (None, actual.contiguous):
        return "with a stride of 1 on the same axis"
    if actual.vector % vector:
        return f"aligned to {vector} elements"
    if vector > 1 and assumed["whole_vectors"] and not actual.whole_vectors:
        return f"to end on a multiple of {vector} elements"
    if assumed["boxed"] and not actual.boxed:
        return "laid out as TMA can take it"
    if assumed.get("row_boxed") and not (actual.row_boxed or actual.boxed):
        return "laid out as TMA can take its rows"
    name = _unequal(assumed["other"], actual)
    return name and f"with another value of the fact `{name}`"


def _others(facts: Facts | AccessFacts, stated: Sequence[str]) -> dict[str, Any]:
    """A fact that has its default assumes nothing."""
    return {
        name: _plain(value)
        for name, value in facts._asdict().items()
        if name not in (*stated, *_HINTS) and value != facts._field_defaults.get(name, ...)
    }


def _unequal(assumed: dict[str, Any], facts: Facts | AccessFacts) -> str | None:
    actual = facts._asdict()

    def is_met(name: str) -> bool:
        if isinstance(fact := actual[name], frozenset):  # A set may have more than was assumed.
            return fact.issuperset(assumed[name])
        return bool(_plain(fact) == assumed[name])

    return next((name for name in assumed if name not in actual or not is_met(name)), None)


def _plain(fact: Any) -> Any:
    return json.loads(json.dumps(fact, default=sorted))


def _pairs(places: Sequence[int], twins: Edges) -> list[list[int]]:
    # Strict, so that a new kind of edge cannot go unstated.
    pairs = ([p, places[twin]] for p, twin in zip(places, twins, strict=True) if twin is not None)
    return [[one, other] for one, other in pairs if one != other]


def _places(kernel: Kernel) -> dict[Op, int]:
    return {op: place for place, op in enumerate(kernel.body.walk())}
