"""What the simulator reports, and how it says where."""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum

from tiledsl.errors import DeviceError, Location

BlockIndex = tuple[int, int, int]


class Kind(StrEnum):
    OUT_OF_BOUNDS = "out-of-bounds"
    MISALIGNED = "misaligned"
    UNINITIALISED = "uninitialised"
    RACE = "race"
    RACE_BETWEEN_BLOCKS = "race-between-blocks"
    RACE_BETWEEN_KERNELS = "race-between-kernels"
    IN_FLIGHT = "in-flight"
    MISSING_PROXY_FENCE = "missing-proxy-fence"
    MISSING_TCGEN05_FENCE = "missing-tcgen05-fence"
    DEADLOCK = "deadlock"
    UNKNOWN_INSTRUCTION = "unknown-instruction"
    FAILED_ASSERT = "failed-assert"
    INVALID = "invalid"


class SimulationError(DeviceError):
    """A fault in a simulated kernel."""

    def __init__(self, kind: Kind, message: str, location: Location | None = None) -> None:
        super().__init__(kind, message, location)
        self.kind = kind
        self.message = message
        self.location = location

    def __str__(self) -> str:
        prefix = f"{self.location}: " if self.location else ""
        return f"{prefix}{self.kind}: {self.message}"


@dataclass(slots=True, eq=False)
class Site:
    """An instruction's place in the PTX, and in the source that it was compiled from."""

    line: int
    text: str
    location: Location | None

    def __str__(self) -> str:
        text = " ".join(self.text.split())
        if len(text) > 160:
            text = f"{text[:100]} ... {text[-50:]}"
        description = f"PTX line {self.line}: {text}"
        location, relation = self.location, "from"
        while location is not None:
            description += f"\n    {relation} {location}"
            location, relation = location.caller, "called from"
        return description

    def error(self, kind: Kind, message: str) -> SimulationError:
        return SimulationError(kind, f"{message}\n  at {self}", self.location)


@dataclass(frozen=True, slots=True)
class Party:
    """One side of a fault: who did what, and where."""

    block: BlockIndex
    agent: str
    site: Site

    def __str__(self) -> str:
        return f"block {self.block}, {self.agent}, {self.site}"


class Fault(Exception):
    """A fault of the running instruction. The scheduler adds the place and raises the report."""

    def __init__(self, kind: Kind, message: str, thread: int, earlier: Party | None = None) -> None:
        super().__init__(message)
        self.kind = kind
        self.message = message
        self.thread = int(thread)
        self.earlier = earlier

    def report(self, block: BlockIndex, site: Site) -> SimulationError:
        message = f"{self.message}\n  at {Party(block, f'thread {self.thread}', site)}"
        if self.earlier is not None:
            message += f"\n  after {self.earlier}"
        return SimulationError(self.kind, message, site.location)


class Unsupported(Exception):
    """A form of an instruction that the simulator does not know."""
