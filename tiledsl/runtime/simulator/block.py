"""The state of a running block."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from .barriers import Flags, Groups, NamedBarriers
from .clocks import Clocks
from .cluster import Cluster
from .flights import Flights
from .mbarriers import MBarriers
from .memory import Memory, check_alignment
from .reports import BlockIndex
from .shadow import Access
from .tensor_memory import TensorMemory
from .values import WARP, Array, Lanes, Registers


class Block:
    def __init__(
        self,
        index: BlockIndex,
        cluster: Cluster,
        registers: Registers,
        live: Array,
        clocks: Clocks,
        memory: Memory,
        flags: Flags,
    ) -> None:
        """Arrays have an element for each thread of the cluster. The block's own are `live`."""
        self.index = index
        self.cluster = cluster
        self.registers = registers
        self.live = live
        self.size = len(live)
        self.clocks = clocks
        self.memory = memory
        self.flags = flags
        self.barriers = NamedBarriers(clocks, live)
        self.mbarriers = MBarriers(clocks, memory.shared, len(cluster.blocks))
        self.tensor_memory = TensorMemory(clocks, int(live.argmax()))
        self.flights = Flights(clocks)
        self.groups: defaultdict[str, Groups] = defaultdict(lambda: Groups(len(live)))
        # The stamp of each thread's last bulk store, as a reader of shared memory.
        self.bulk_stores: dict[int, int] = {}
        # Set by whatever may let a waiting thread go on.
        self.has_news = False

    def access(self, lanes: Lanes, addresses: Array, size: int) -> Access:
        """An ordinary access by each of `lanes`, which must be aligned to its size."""
        addresses = addresses[lanes.index]
        check_alignment(addresses, size, lanes.threads)
        return Access(addresses, size, lanes.threads, lanes.threads, self.clocks.tick())

    def converged(self, lanes: Lanes, members: Array | None = None) -> Array:
        """The threads whose warp is all here, but for lanes that exited or are not `members`."""
        if lanes.everyone or lanes.whole_warps:
            return lanes.mask
        absent = np.packbits(self.live & ~lanes.mask, bitorder="little").view(np.uint32)
        absent = absent.repeat(WARP)
        ready: Array = (absent if members is None else absent & members) == 0
        return ready
