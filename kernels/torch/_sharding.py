"""Runs an operator on each device's shards of `DTensor`s. Autograd then shards its gradient too."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from .._host.arguments import refuse
from ._splits import Arguments, rule_for

Axes = dict[str, int]
"""A tensor's axis for each label."""


def _axes(labels: str, rank: int) -> Axes:
    named = list(labels.lstrip("*"))
    leading = [f"*{n}" for n in range(rank - len(named))][::-1] if "*" in labels else []
    pairs = zip((leading + named)[::-1], range(rank - 1, -1, -1))
    return {label: axis for label, axis in pairs if label != "_"}


def _chosen_labels(tensors: dict[str, DTensor], axes: dict[str, Axes], mesh: Any) -> list[Any]:
    """For each axis of the mesh, one along which a tensor is already split, or else None.

    The largest tensor decides, since it costs most to move.
    """
    chosen: list[Any] = []
    for place in range(mesh.ndim):
        best, most = None, -1
        for name, x in tensors.items():
            for label, axis in axes[name].items():
                if x.placements[place] == Shard(axis) and x.numel() > most:
                    earlier = [mesh.size(n) for n, each in enumerate(chosen) if each == label]
                    counts, extents = [*earlier, mesh.size(place)], _extents(label, tensors, axes)
                    if _agree(label, tensors, axes) and _can_split(extents, counts):
                        best, most = label, x.numel()
        chosen.append(best)
    return chosen


def _extents(label: str, tensors: dict[str, DTensor], axes: dict[str, Axes]) -> list[int]:
    return [x.shape[axes[name][label]] for name, x in tensors.items() if label in axes[name]]


def _agree(label: str, tensors: dict[str, DTensor], axes: dict[str, Axes]) -> bool:
    """Shards of one element would broadcast, and hide a mistake. Only keys may have fewer heads."""
    others = {name: x for name, x in tensors.items() if label != "h" or name not in ("k", "v")}
    extents = _extents(label, others, axes)
    return all([extent in (1, max(extents)) for extent in extents])  # noqa: C419


def _can_split(extents: list[int], counts: list[int]) -> bool:
    """Extents that differ, as those of grouped heads do, must be split in the same proportions."""
    count, longest = math.prod(counts), max(extents)
    if all([extent == longest for extent in extents if extent != 1]) and len(counts) == 1:  # noqa: C419
        return -(-longest // count) * (count - 1) < longest  # No shard is empty.
    return longest > 1 and not any([extent % count for extent in extents if extent != 1])  # noqa: C419


def _placements(axes: Axes, labels: list[Any], otherwise: Callable[[], Any]) -> list[Any]:
    return [
        Replicate() if label is None else Shard(axes[label]) if label in axes else otherwise()
        for label in labels
    ]


def on_shards(name: str, call: Callable[..., Any], given: Arguments) -> Any:
    """`call(*given.values())`. A plain tensor is taken to be the same on every device."""
    mesh = next(x.device_mesh for x in given.values() if isinstance(x, DTensor))
    tensors = {key: _on(mesh, key, x) for key, x in given.items() if isinstance(x, Tensor)}
    rule, terms, results = rule_for(name, given)
    axes = {key: _axes(rule.get(key, ""), x.ndim) for key, x in tensors.items()}
    labels = _chosen_labels(tensors, axes, mesh)
    extents = {each: max(_extents(each, tensors, axes)) for each in labels if each is not None}
    summed = [n for n, each in enumerate(labels) if each and each[0] not in results[0]]

    local = dict(given)
    for key, x in tensors.items():
        own = {each: n for each, n in axes[key].items() if x.shape[n] > 1 or extents.get(each) == 1}
        x = x.redistribute(mesh, _placements(own, labels, Replicate))
        local[key] = x.to_local(grad_placements=_placements(own, labels, Partial))
        if key in terms and summed:
            local[key] = local[key] / math.prod([mesh.size(n) for n in summed])

    def whole(y: Tensor, result: str) -> DTensor:
        own, shape = _axes(result, y.ndim), list(y.shape)
        placements = _placements(own, labels, Partial)
        is_uneven = False
        for place, label in enumerate(labels):
            if label in own and extents[label] % mesh.size(place):
                shape[own[label]], is_uneven = extents[label], True
            elif label in own:
                shape[own[label]] *= mesh.size(place)
        if not is_uneven:
            return DTensor.from_local(y, mesh, placements)
        strides = tuple([math.prod(shape[axis + 1 :]) for axis in range(y.ndim)])
        return DTensor.from_local(
            y.contiguous(), mesh, placements, shape=torch.Size(shape), stride=strides
        )

    found = call(*local.values())
    if isinstance(found, Tensor):
        return whole(found, results[0])
    return tuple([whole(y, result) for y, result in zip(found, results)])


def _on(mesh: Any, name: str, x: Tensor) -> DTensor:
    if not isinstance(x, DTensor):  # Each device has drawn a seed of its own.
        return DTensor.from_local(x, mesh, [Replicate()] * mesh.ndim, run_check=name == "seed")
    if x.device_mesh != mesh:
        raise refuse(name, f"is on {x.device_mesh}, but an earlier argument is on {mesh}")
    return x
