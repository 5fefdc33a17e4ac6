"""The GPUs that code can be generated for, and the options that steer it."""

from __future__ import annotations

import re
from dataclasses import dataclass, fields, replace

from ..errors import CompileError

KIB = 1024
WARP = 32
WARPGROUP = 128
REGISTER_FILE = 65536
_NEEDS_PTX_81 = re.compile(r"st\.async|red\.relaxed\S*\.v\d")


def registers_at_launch(threads: int) -> int:
    """What each thread starts with, when a producer's warpgroup joins those that hold tiles."""
    return REGISTER_FILE // (max(threads, 2 * WARPGROUP) + WARPGROUP) // 8 * 8


def registers_per_producer(copies: bool) -> int:
    return 72 if copies else 24


def registers_per_consumer(threads: int, copies: bool, kept: int = 0) -> int:
    """What each of the threads that hold tiles has, once the producer has given up its share.

    Each of the producer's threads has `kept`, if that is more than usual.
    """
    groups, kept = max(threads // WARPGROUP, 2), max(kept, registers_per_producer(copies))
    return (registers_at_launch(threads) * (groups + 1) - kept) // groups // 8 * 8


@dataclass(frozen=True)
class Target:
    name: str
    ptx_version: int
    """The lowest that serves, times ten, so that older drivers can load the PTX."""
    shared_bytes: int
    """The most shared memory that one block may have."""
    has_async_copies: bool = True
    """Whether it has `cp.async`."""
    has_bf16: bool = True
    """Whether it has instructions for bf16."""
    has_wide_mma: bool = True
    """Whether `mma.sync` takes 32 bytes of each row, not 16, and also takes bf16 and tf32."""
    has_wide_f64_mma: bool = False
    """Whether `mma.sync` takes 16 rows of f64, not 8."""
    has_warp_reductions: bool = True
    """Whether one instruction reduces a warp's 32-bit integers."""
    has_narrow_floats: bool = False
    """Whether it converts to fp8 and tf32, and adds to bf16 atomically, in one instruction."""
    has_vector_atomics: bool = False
    """Whether one instruction adds 16 bytes of floats to global memory."""
    has_fp8_mma: bool = False
    """Whether `mma.sync` is given fp8 as it is."""
    has_clusters: bool = False
    has_multicast: bool = False
    """Whether two blocks may share a TMA load. It is on only where it has been timed."""
    has_dependent_launch: bool = False
    """Whether a kernel may start under the one before it. It is on only where it has been run."""
    spills_scalars: bool = False
    """Whether ptxas may spill the scalars that a producer shares with its consumers."""
    engines: tuple[str, ...] = ("mma_sync", "fma")
    """The ways to multiply matrices, from the fastest. Each is a module of `engines/`."""
    tma_engines: tuple[str, ...] = ()
    """Those whose factors and results travel by TMA."""
    tma_when_alone: tuple[str, ...] = ()
    """Those whose factors do, if a block is so large that no other could fill its barriers."""
    scaled_engines: tuple[str, ...] = ()
    """Those that take block-scaled factors as they are."""

    @property
    def is_portable(self) -> bool:
        """Whether later GPUs can run its PTX. A letter at the end of the name says not."""
        return self.name[-1].isdecimal()

    def ptx_version_for(self, llvm: str) -> int:
        return max(self.ptx_version, 81 if _NEEDS_PTX_81.search(llvm) else 0)


TARGETS = {
    target.name: target
    for target in (
        Target(
            "sm_75",
            65,
            64 * KIB,
            has_async_copies=False,
            has_bf16=False,
            has_wide_mma=False,
            has_warp_reductions=False,
        ),
        Target("sm_80", 70, 163 * KIB, engines=("mma_sync", "mma_f64", "fma")),
        Target("sm_86", 71, 99 * KIB),
        Target("sm_89", 78, 99 * KIB),
        Target(
            "sm_90a",
            80,
            227 * KIB,
            has_narrow_floats=True,
            has_vector_atomics=True,
            has_clusters=True,
            has_multicast=True,
            has_dependent_launch=True,
            has_wide_f64_mma=True,
            engines=("wgmma", "mma_sync", "mma_f64", "fma"),
            tma_engines=("wgmma",),
            tma_when_alone=("fma", "mma_f64"),
        ),
        Target(
            "sm_100",
            86,
            227 * KIB,
            has_narrow_floats=True,
            has_vector_atomics=True,
            has_clusters=True,
            has_wide_f64_mma=True,
            engines=("mma_sync", "mma_f64", "fma"),
        ),
        Target(
            "sm_120",
            87,
            99 * KIB,
            has_narrow_floats=True,
            has_vector_atomics=True,
            has_clusters=True,
        ),
    )
}
UNTRIED_TARGETS = {
    target.name: target
    for target in (
        replace(
            TARGETS["sm_100"],
            name="sm_100a",
            ptx_version=87,
            spills_scalars=True,
            engines=("tcgen05", *TARGETS["sm_100"].engines),
            tma_engines=("tcgen05",),
            scaled_engines=("tcgen05",),
        ),
        replace(
            TARGETS["sm_120"],
            name="sm_120a",
            has_fp8_mma=True,
            spills_scalars=True,
            tma_engines=("mma_sync",),
            scaled_engines=("mma_sync",),
        ),
    )
}
"""No card has run their code, so a GPU gets one only if it is asked for by name."""
DEFAULT_TARGET = "sm_90a"


def find_target(name: str) -> Target:
    if (target := TARGETS.get(name) or UNTRIED_TARGETS.get(name)) is None:
        names = ", ".join(TARGETS | UNTRIED_TARGETS)
        raise CompileError(f"unknown target {name!r}; choose from {names}")
    return target


@dataclass(frozen=True)
class Options:
    num_warps: int | None = None
    """The warps that hold tiles. A producer's warps come on top."""
    stages: int | None = None
    """The most trips of a loop whose loads are in flight or waiting at once."""
    precise: bool = False
    line_info: bool = True
    ordered: bool = True
    """Whether the floats of a `tile.Sum` must be added in a fixed order."""

    def __post_init__(self) -> None:
        for name, most in (("num_warps", 32), ("stages", 16)):
            value = getattr(self, name)
            if value is not None and (type(value) is not int or not 1 <= value <= most):
                raise CompileError(f"option {name} must be from 1 to {most}, not {value!r}")
        for name in ("precise", "line_info", "ordered"):
            if type(getattr(self, name)) is not bool:
                raise CompileError(f"option {name} must be True or False")


OPTION_NAMES = tuple(field.name for field in fields(Options))
