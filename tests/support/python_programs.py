"""A kernel that runs a plain function, and the globals that such functions use."""

from typing import NamedTuple

import tiledsl as tile

SCALE = 10
SHAPE = [2, 3]


class Point(NamedTuple):
    x: int
    y: int


@tile.entry
def run(mem: tile.Mut, function: tile.Const[object], n: int, flag: bool):
    mem[3] = function(mem, n, flag)
