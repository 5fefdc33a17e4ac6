"""A kernel for each kind of parameter that is more than one array or one number."""

import itertools
from typing import NamedTuple

import numpy as np

import tiledsl as tile


class Line(NamedTuple):
    slope: float
    bias: tile.Tensor | None
    power: tile.Const[int] = 1


@tile.entry
def on_line(outs: tuple[tile.Out, tile.Out], x: tile.Tensor, line: Line):
    up, down = outs
    t = x.load_like(up) ** line.power * line.slope
    t = t if line.bias is None else t + line.bias.load_like(up)
    up.store(t)
    down.store(-t)


@tile.entry
def scale(out: tile.Out, x: tile.Tensor, by: float):
    out.store(x.load_like(out) * by)


@tile.entry
def descend(params: list[tile.Mut], grads: list[tile.Tensor], rate: float, n: tile.Const[int] = 64):
    assert len(params) == len(grads)
    p, g = (each[tile.block_id(0)].partition((n,)) for each in (params, grads))
    for j in range(p.count[0]):
        p.store((j,), p.load((j,)) - rate * g.load((j,)))


@tile.entry
def row_sums(out: tile.Out, x: tile.Tensor):
    rows = x.partition((out.shape[0], tile.static(x.shape[1])))
    out.store(rows.load((tile.block_id(0), 0)).sum(axis=1))


@tile.entry
def add_segment(out: tile.Out, x: tile.Tensor):
    out.store(x.load_like(out) + out.segment)


def segments_of(offsets, rows, outside):
    """Each row's segment."""
    segments = np.full(rows, outside, np.float32)
    for segment, (start, stop) in enumerate(itertools.pairwise(offsets)):
        segments[start:stop] = segment
    return segments
