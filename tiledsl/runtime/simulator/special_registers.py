"""The values of the special registers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from .reports import BlockIndex
from .values import WARP, Array


@dataclass(frozen=True, slots=True)
class Geometry:
    grid: BlockIndex
    threads: int
    dynamic_shared_bytes: int
    cluster: int
    """The blocks of a cluster, which lie along x."""

    @property
    def padded_threads(self) -> int:
        """A block's part of a register's array: whole warps."""
        return -(-self.threads // WARP) * WARP


_Formula = Callable[[Array, BlockIndex, Geometry], Array | int]

_FORMULAS: dict[str, _Formula] = {
    "%tid.x": lambda thread, block, geometry: thread,
    "%tid.y": lambda thread, block, geometry: 0,
    "%tid.z": lambda thread, block, geometry: 0,
    "%ntid.x": lambda thread, block, geometry: geometry.threads,
    "%ntid.y": lambda thread, block, geometry: 1,
    "%ntid.z": lambda thread, block, geometry: 1,
    "%ctaid.x": lambda thread, block, geometry: block[0],
    "%ctaid.y": lambda thread, block, geometry: block[1],
    "%ctaid.z": lambda thread, block, geometry: block[2],
    "%nctaid.x": lambda thread, block, geometry: geometry.grid[0],
    "%nctaid.y": lambda thread, block, geometry: geometry.grid[1],
    "%nctaid.z": lambda thread, block, geometry: geometry.grid[2],
    "%clusterid.x": lambda thread, block, geometry: block[0] // geometry.cluster,
    "%clusterid.y": lambda thread, block, geometry: block[1],
    "%clusterid.z": lambda thread, block, geometry: block[2],
    "%nclusterid.x": lambda thread, block, geometry: geometry.grid[0] // geometry.cluster,
    "%cluster_ctarank": lambda thread, block, geometry: block[0] % geometry.cluster,
    "%cluster_nctarank": lambda thread, block, geometry: geometry.cluster,
    "%laneid": lambda thread, block, geometry: thread % WARP,
    "%warpid": lambda thread, block, geometry: thread // WARP,
    "%lanemask_eq": lambda thread, block, geometry: 1 << thread % WARP,
    "%lanemask_lt": lambda thread, block, geometry: (1 << thread % WARP) - 1,
    "%lanemask_le": lambda thread, block, geometry: (2 << thread % WARP) - 1,
    "%lanemask_ge": lambda thread, block, geometry: -(1 << thread % WARP),
    "%lanemask_gt": lambda thread, block, geometry: -(2 << thread % WARP),
    "%dynamic_smem_size": lambda thread, block, geometry: geometry.dynamic_shared_bytes,
    "WARP_SZ": lambda thread, block, geometry: WARP,
}


def is_special(name: str) -> bool:
    return name in _FORMULAS


def special_value(name: str, block: BlockIndex, geometry: Geometry) -> Array:
    thread = np.tile(np.arange(geometry.padded_threads), geometry.cluster)
    return np.full_like(thread, _FORMULAS[name](thread, block, geometry)).astype(np.uint32)
