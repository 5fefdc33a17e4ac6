"""What the syntax tree alone says about a function: which names are whose."""

from __future__ import annotations

import ast
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .source import Definition

Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp


class Names(NamedTuple):
    local: frozenset[str]
    shared: frozenset[str]
    """The local ones that an expression or a nested function may assign."""


def own_nodes(nodes: Sequence[ast.AST], *opaque: type[ast.AST]) -> Iterator[ast.AST]:
    """Every node in order, except inside `opaque` nodes and the parts with their own scope."""
    pending = list(reversed(nodes))
    while pending:
        yield (node := pending.pop())
        if isinstance(node, Definition):
            pending.append(node.args)
        elif isinstance(node, ast.comprehension):
            pending += *reversed(node.ifs), node.iter
        elif not isinstance(node, opaque):
            pending += reversed(list(ast.iter_child_nodes(node)))


def assigned_names(nodes: Sequence[ast.AST]) -> list[str]:
    names = [
        node.id if isinstance(node, ast.Name) else node.name
        for node in own_nodes(nodes)
        if isinstance(node, ast.FunctionDef)
        or (isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))
    ]
    return list(dict.fromkeys(names))


def subscripted_targets(nodes: Sequence[ast.AST]) -> list[str]:
    """Each `a` of an assignment to `a[i]`."""
    return [
        node.value.id
        for node in own_nodes(nodes)
        if isinstance(node, ast.Subscript)
        and isinstance(node.ctx, ast.Store)
        and isinstance(node.value, ast.Name)
    ]


@functools.lru_cache(maxsize=4096)
def names_of(scope: Definition | Comprehension) -> Names:
    if isinstance(scope, Comprehension):
        targets = frozenset(assigned_names([clause.target for clause in scope.generators]))
        return Names(targets, targets)
    body: Sequence[ast.AST] = scope.body if isinstance(scope.body, list) else [scope.body]
    spec, own = scope.args, list(own_nodes(body))
    parameters = *spec.posonlyargs, *spec.args, spec.vararg, *spec.kwonlyargs, spec.kwarg
    local = {*(each.arg for each in parameters if each), *assigned_names(body)}
    local -= {name for n in own if isinstance(n, ast.Global | ast.Nonlocal) for name in n.names}
    shared = {n.target.id for n in own if isinstance(n, ast.NamedExpr)}
    shared |= {name for n in ast.walk(scope) if isinstance(n, ast.Nonlocal) for name in n.names}
    return Names(frozenset(local), frozenset(local & shared))


def always_jumps(body: Sequence[ast.stmt]) -> bool:
    if body and isinstance(last := body[-1], ast.If):
        return always_jumps(last.body) and always_jumps(last.orelse)
    return bool(body) and isinstance(body[-1], ast.Return | ast.Break | ast.Continue)


@functools.lru_cache(maxsize=4096)
def exits(loop: ast.For | ast.While) -> tuple[bool, bool]:
    """Whether a loop has a `break` of its own, and whether it has a `return`."""
    breaks = any(isinstance(n, ast.Break) for n in own_nodes(loop.body, ast.For, ast.While))
    return breaks, any(isinstance(n, ast.Return) for n in own_nodes(loop.body))
