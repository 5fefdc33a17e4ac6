"""What a block needs of a GPU, and so how many run at once."""

from __future__ import annotations

from ..codegen import program
from ..codegen.driver import Compilation
from ..codegen.layouts import round_up
from ..codegen.targets import KIB, WARP, Target
from ..codegen.toolchain import Assembly, find_ptxas

_WARPS_AND_BLOCKS = {
    "sm_75": (32, 16),
    "sm_86": (48, 16),
    "sm_89": (48, 24),
    "sm_120": (48, 24),
    "sm_120a": (48, 24),
}
_QUARTER_REGISTERS = 16384
"""An SM has four quarters, and a warp's registers lie in one of them."""
_RESERVED_AND_GRAIN = {"sm_75": (0, 256)}
"""The shared memory that the driver keeps for each block, and the unit in which it is given out."""
_GRIDS = {"persistent": "persistent: a block stays on its SM, and takes piece after piece"}


def _slots(target: Target) -> tuple[int, int]:
    return _WARPS_AND_BLOCKS.get(target.name, (64, 32))


def block_limits(target: Target, warps: int, registers: int, shared_bytes: int) -> dict[str, int]:
    """How many blocks each resource of an SM has room for."""
    warp_slots, block_slots = _slots(target)
    reserved, grain = _RESERVED_AND_GRAIN.get(target.name, (KIB, 128))
    taken = round_up(max(shared_bytes + reserved, 1), grain)
    return {
        "registers": 4 * (_QUARTER_REGISTERS // (WARP * round_up(registers, 8))) // warps,
        "shared memory": (target.shared_bytes + reserved) // taken,
        "warp slots": warp_slots // warps,
        "block slots": block_slots,
    }


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def assembly_of(compiled: Compilation) -> Assembly | None:
    return compiled.assembly if find_ptxas() else None


def resources(compiled: Compilation) -> dict[str, str]:
    kernel, target, assembly = compiled.scheduled, compiled.target, assembly_of(compiled)
    threads, shared_bytes = program.block_threads(kernel), kernel.attributes["shared_bytes"]
    warps, holders = threads // WARP, kernel.attributes["warps"]
    rows = {"Block": f"{counted(warps, 'warp')}, {threads} threads"}
    if warps > holders:
        rows["Block"] += f"; {holders} warps hold tiles, and {warps - holders} are the producer's"
    if (cluster := kernel.attributes.get("cluster", 1)) != 1:
        act_as_one = program.blocks_per_tile(kernel) > 1
        purpose = "hold each tile between them" if act_as_one else "share loads"
        rows["Cluster"] = f"{cluster} blocks, which {purpose}"
    if grid := _GRIDS.get(kernel.attributes.get("grid", "")):
        rows["Grid"] = grid + "; later rounds of blocks even out the work" * (
            "tapers" in kernel.attributes
        )
    rows["Shared memory"] = f"{shared_bytes:,} of {target.shared_bytes:,} bytes"
    if assembly is None:
        return rows | {"Registers": "unknown, as are spills and occupancy: ptxas was not found"}

    rows["Registers"] = f"{assembly.registers} a thread"
    if "setmaxnreg" in compiled.ptx:
        rows["Registers"] += " at launch; the producer then hands most of its own to the others"
    rows["Spills"] = f"{assembly.spilled_bytes:,} bytes" if assembly.spilled_bytes else "none"
    limits = block_limits(target, warps, assembly.registers, shared_bytes)
    blocks = min(limits.values())
    causes = " and ".join(name for name, room in limits.items() if room == blocks)
    rows["Occupancy"] = (
        f"{counted(blocks, 'block')} an SM, {blocks * warps} of {_slots(target)[0]} warps;"
        f" limited by {causes}"
    )
    return rows
