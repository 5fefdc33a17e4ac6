"""Warns of a kernel that is valid, but that loses a result."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..ir.ops.arrays import parameters_behind, parameters_reached
from ..ir.ops.effects import Effect
from ..ir.ops.kinds import KINDS
from ..ir.ops.memory import READS, WRITES
from ..ir.ops.sums import ADDS
from .context import builder, trace
from .host_values import is_stand_in, leaves
from .iterators import Iterator as KernelIterator
from .scopes import Frame
from .sums import Sum
from .tiles import Tile
from .views import Mut, Out, Partition, Tensor


def note_binding(frame: Frame, name: str, value: Any) -> None:
    """Call it before `name` gets `value`."""
    usage, old = trace().usage, frame.peek(name)
    if isinstance(old, Out | Mut | Sum) and isinstance(value, Tile | int | float):
        usage.rebound.append((old, name, builder().location))
        usage.unread[frame, name] = usage.rebound[-1]
    for leaf in leaves(value) if isinstance(value, tuple | dict) else (value,):
        view = leaf._view if isinstance(leaf, Partition) else leaf
        if isinstance(view, Out | Mut | Sum):
            for parameter in parameters_behind(view._array):
                usage.names.setdefault(parameter, set()).add(name)


def warn_of_lost_writes(frame: Frame, arguments: dict[str, Any]) -> None:
    """Of each writable view that is never written, or whose name gets a value in its place."""
    state, usage = trace(), trace().usage
    ops = list(state.builder.scopes[0].region.walk())
    read, written = (
        parameters_reached(op for op in ops if op.kind in of) for of in (READS, WRITES + ADDS)
    )
    # An `Out` is also the way to read a piece, in a kernel whose result lies elsewhere.
    idle = {
        view._array: view
        for view in arguments.values()
        if isinstance(view, Out | Mut | Sum)
        and view._array not in written
        and not (isinstance(view, Out) and view._array in read and written)
    }
    if not idle and not usage.unread:
        return
    skipped = _skipped_names()
    idle = {
        array: view
        for array, view in idle.items()
        if skipped.isdisjoint(usage.names.get(array, ()))
    }
    for rebinding in usage.rebound:
        view, name, location = rebinding
        is_unread = any(rebinding is each for each in usage.unread.values())
        if view._array in idle or (is_unread and name not in skipped):
            advice = _how_to_write(view, name)
            state.warn(f"this only rebinds `{name}`, and writes nothing; use {advice}", location)
    places = {n.arg: n for n in ast.walk(frame.source.definition.args) if isinstance(n, ast.arg)}
    for array, view in idle.items():
        if not any(array is each._array for each, _, _ in usage.rebound):
            state.warn(
                f"`{view._name}` is a tile.{type(view).__name__}, but is never written; use"
                f" {_how_to_write(view, view._name)}, or annotate it tile.Tensor",
                frame.source.locate(places[view._name], None),
            )


def _how_to_write(view: Tensor, name: str) -> str:
    if isinstance(view, Out):
        return f"{name}.store(...)"
    if isinstance(view, Sum):
        return f"{name}.partition(shape).add(index, ...)"
    return f"{name}[index] = ... or {name}.partition(shape).store(index, ...)"


def _skipped_names() -> set[str]:
    """The names that are read in code which this trace's constants leave out."""
    usage = trace().usage
    bodies = (each.body for each in usage.definitions)
    statements = (node for body in bodies for node in (body if isinstance(body, list) else [body]))
    return {
        node.id
        for statement in statements
        for node in ast.walk(statement)
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and node not in usage.read
    }


@contextmanager
def discarding(node: ast.expr) -> Iterator[list[Any]]:
    """Around an expression that is a statement. Append its value to the list."""
    state, results = trace(), list[Any]()
    regions = {scope.region for scope in (state.builder.scopes[0], state.builder.scopes[-1])}
    starts = {region: len(region.ops) for region in regions}
    before = state.usage.skips, state.usage.shared_writes
    yield results
    if not (kind := _kind_of_result(node, results[0])):
        return
    added = (
        op for region, start in starts.items() for each in region.ops[start:] for op in each.walk()
    )
    has_effect = any(KINDS[op.kind].effect is Effect.WRITES for op in added)
    if not has_effect and before == (state.usage.skips, state.usage.shared_writes):
        state.warn(kind)


def _kind_of_result(node: ast.expr, value: Any) -> str | None:
    """The warning for throwing `value` away, if it is something that a kernel computes."""
    if isinstance(value, KernelIterator):
        return "nothing goes over this iterator, so its code never runs; write a `for` statement"
    if isinstance(node, ast.Attribute | ast.Name) and (callable(value) or is_stand_in(value)):
        return f"`{ast.unparse(node)}` is not called; write {ast.unparse(node)}(...)"
    if not any(isinstance(leaf, Tile | Tensor | Partition) for leaf in leaves(value)):
        return None
    if isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.Eq):
        return "the result of this comparison is not used; assign with =, or check it with `assert`"
    return "the result of this is not used, and tiles never change in place; assign it, or store it"
