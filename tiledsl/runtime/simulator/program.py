"""A PTX module that is ready to launch."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from random import Random

import numpy as np

from tiledsl.errors import LaunchError

# Importing these registers their decoders.
from . import (  # noqa: F401
    ops_cluster,
    ops_control,
    ops_convert,
    ops_float,
    ops_integer,
    ops_matrix,
    ops_memory,
    ops_sync,
    ops_tcgen05,
    ops_tensor_memory,
    ops_tma,
    ops_warp,
)
from .barriers import Flags
from .block import Block
from .clocks import FENCED, SIGNALLED, Clocks
from .cluster import Cluster
from .flow import basic_blocks
from .instruction import decode
from .linker import Linked
from .memory import Buffer, Memory
from .reports import BlockIndex, Kind, SimulationError
from .schedule import Schedule
from .scheduler import Scheduler, run_together
from .special_registers import Geometry, is_special, special_value
from .syntax import parse

_MOST_THREADS = 1024
_MOST_BLOCKS = 8
_DEFAULT_SCHEDULE = Schedule()


class Program:
    """A module with one entry, parsed and decoded once for any number of launches."""

    def __init__(self, ptx: str, needs_tcgen05_fences: bool = True) -> None:
        """Without those fences, tensor memory may change hands as any other memory does."""
        self._needs_tcgen05_fences = needs_tcgen05_fences
        self._linked = linked = Linked(parse(ptx))
        self.name = linked.entry.name
        ops_memory.relax_first_guesses(linked.instructions)
        self._code = basic_blocks([decode(instruction) for instruction in linked.instructions])
        # Each plane of the clocks slows every barrier.
        words = {word for instruction in linked.instructions for word in instruction.words}
        self._planes = 1 + len(FENCED) * bool(words & {"wgmma", "bulk"})
        if "tcgen05" in words:
            self._planes = 1 + SIGNALLED

    def launch(
        self,
        *,
        grid: tuple[int, int, int],
        threads: int,
        shared_bytes: int,
        parameters: Sequence[bytes],
        buffers: Sequence[Buffer],
        schedule: Schedule = _DEFAULT_SCHEDULE,
        is_dependent: bool = False,
    ) -> None:
        """Runs the clusters one after another, and raises `SimulationError` at the first fault.

        A dependent launch starts while the kernel before it may still be running.
        """
        self._check_threads(threads)
        linked, count = self._linked, self._cluster_size(grid)
        geometry = Geometry(grid, threads, shared_bytes, count)
        size = count * geometry.padded_threads
        ranks, own_numbers = np.divmod(np.arange(size), geometry.padded_threads)
        clocks = Clocks(size, self._planes, self._needs_tcgen05_fences)
        memory = Memory(
            [*buffers, *self._own_buffers(parameters)], clocks, buffers if is_dependent else ()
        )
        flags, random = Flags(clocks), Random(schedule.seed)
        initial_registers = linked.slots.initial_registers(size)

        def start(index: BlockIndex, cluster: Cluster) -> Scheduler:
            registers = initial_registers.copy()
            for name, register in linked.slots.specials.items():
                if is_special(name):
                    registers[register.slot] = special_value(name, index, geometry)
            live = (ranks == index[0] % count) & (own_numbers < threads)
            own = memory.for_block(linked.shared_bytes(shared_bytes), linked.local_bytes, size)
            cluster.add(block := Block(index, cluster, registers, live, clocks, own, flags))
            return Scheduler(self._code, block, schedule, random)

        # A GPU raises no floating-point exceptions, and inactive threads compute on garbage.
        with np.errstate(all="ignore"):
            for z, y, x in itertools.product(*map(range, grid[:0:-1]), range(0, grid[0], count)):
                clocks.start_cluster()
                flags.start_cluster()
                cluster = Cluster(clocks, size)
                run_together([start((x + rank, y, z), cluster) for rank in range(count)])
                if is_dependent and not all(b.memory.has_waited.any() for b in cluster.blocks):
                    problem = "a block ends without waiting for the earlier kernel"
                    raise SimulationError(Kind.RACE_BETWEEN_KERNELS, problem, clocks.site.location)

    def _cluster_size(self, grid: BlockIndex) -> int:
        count, *others = self._linked.entry.tunings.get("reqnctapercluster", [1])
        if math.prod(others) > 1 or count > _MOST_BLOCKS or grid[0] % count:
            raise LaunchError(f"{self.name} cannot run the grid {grid} in clusters of {count}")
        return count

    def _check_threads(self, threads: int) -> None:
        tunings = self._linked.entry.tunings
        most = min(math.prod(tunings.get("maxntid", [_MOST_THREADS])), _MOST_THREADS)
        required = math.prod(tunings.get("reqntid", [threads]))
        if threads != required:
            raise LaunchError(f"{self.name} takes exactly {required} threads, not {threads}")
        if not 1 <= threads <= most:
            raise LaunchError(f"{self.name} takes 1 to {most} threads, not {threads}")

    def _own_buffers(self, parameters: Sequence[bytes]) -> list[Buffer]:
        """The parameters, and a fresh copy of the module's variables."""
        declared = self._linked.parameters
        if len(parameters) != len(declared):
            raise LaunchError(f"{self.name} has {len(declared)} parameters, not {len(parameters)}")
        buffers = []
        for place, value in zip(declared, parameters):
            if len(value) < place.size:
                raise LaunchError(f"{place.name} takes {place.size} bytes, not {len(value)}")
            data = np.frombuffer(value, np.uint8, place.size)
            buffers.append(Buffer(place.name, place.address, data, writable=False))
        for place in self._linked.variables:
            data = np.frombuffer(bytearray(place.initial.ljust(place.size, b"\0")), np.uint8)
            buffers.append(Buffer(place.name, place.address, data, place.writable))
        return buffers
