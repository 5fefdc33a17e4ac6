"""The rules for branches, and for loops whose trips may be undone in any order."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

from ...ir.builder import Builder, Scope
from ...ir.core import Op, Region, Value
from ...ir.ops.control import Loop
from ...ir.ops.gradients import cotangent_type
from ..terms import zeros
from .cotangents import Cotangent, Zeros

Given = Sequence[Cotangent | None]
"""For each result of an op."""
Found = dict[Value, Cotangent]
"""For the values of the forward kernel that a region reads, and that are defined outside it."""


class Sweeper(Protocol):
    builder: Builder

    def __getitem__(self, value: Value) -> Value: ...

    def argument(self, old: Value) -> Value: ...

    def inline(self, region: Region) -> list[Value]: ...

    def replay(self, region: Region, arguments: Sequence[Value]) -> list[Value]: ...

    def sweep(self, region: Region, given: Given) -> Found: ...


def undo_branch(sweeper: Sweeper, op: Op, given: Given) -> Found:
    build, scopes, arms = sweeper.builder, [Scope(Region()), Scope(Region())], list[Found]()
    for scope, region in zip(scopes, op.regions):
        with build.inside(scope):
            sweeper.inline(region)
            arms.append({v: g.outliving() for v, g in sweeper.sweep(region, given).items()})
    shared = {
        value: [m for m in g.masks if all(m in arm.get(value, g).masks for arm in arms)]
        for value, g in (arms[0] | arms[1]).items()
    }
    for scope, arm in zip(scopes, arms):
        with build.inside(scope):
            build.finish(
                [
                    arm[value].but_for(kept)
                    if value in arm
                    else zeros(build, cotangent_type(value))
                    for value, kept in shared.items()
                ]
            )
    build.location, types = op.location, list(map(cotangent_type, shared))
    branch = build.op("if", [sweeper[op.operands[0]]], types, [scope.region for scope in scopes])
    return {
        value: Cotangent(build, tile, zeros=Zeros.MASKS).masked(kept)
        for (value, kept), tile in zip(shared.items(), branch.results)
    }


def close_loop(
    build: Builder,
    scope: Scope,
    op: Op,
    operands: Sequence[Value],
    yielded: Sequence[Value],
    found: Found,
    **attributes: bool,
) -> tuple[list[Value], Found]:
    """Ends a loop that also sums what each trip has `found`. Gives its other results too."""
    totals = [Value(cotangent_type(value), name=value.name and f"d{value.name}") for value in found]
    scope.region.arguments += totals
    with build.inside(scope):
        build.location, terms = op.location, [g.outliving() for g in found.values()]
        sums = [build.elementwise("add", total, g.tile) for total, g in zip(totals, terms)]
        build.finish([*yielded, *sums])
    operands = [*operands, *(zeros(build, cotangent_type(value)) for value in found)]
    types = [each.type for each in operands[3:]]
    results = build.op("for", operands, types, [scope.region], **attributes).results
    summed = zip(found, terms, results[len(yielded) :])
    return results[: len(yielded)], {value: replace(g, tile=tile) for value, g, tile in summed}


def undo_sums(sweeper: Sweeper, op: Op, given: Given) -> list[tuple[Value, Cotangent]]:
    """The loop runs forward again, since its other carried values may be needed."""
    build, loop = sweeper.builder, Loop.of(op)
    operands = [sweeper[each] for each in op.operands]
    scope = Scope(Region(list(map(sweeper.argument, loop.body.arguments))))
    with build.inside(scope):
        yielded = sweeper.inline(loop.body)
        found = {v: g for v, g in sweeper.sweep(loop.body, given).items() if v not in loop.carries}
    _, found = close_loop(build, scope, op, operands, yielded, found, **op.attributes)
    return [*found.items(), *((first, g) for first, g in zip(loop.initial, given) if g)]
