"""The state spaces as ranges of bytes, with checks of bounds and alignment."""

from __future__ import annotations

import bisect
import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from .clocks import Clocks
from .operands import GARBAGE_BYTE
from .reports import Fault, Kind
from .shadow import Access, Manner, Shadow
from .values import Array

# Shared addresses do not start at zero, so that code which forgets the base is caught.
SHARED_AT = 1024

# Generic addresses of what is not a buffer, far above any real pointer.
WINDOW_BITS = 56
PARAMETERS_AT = 0x70 << WINDOW_BITS
VARIABLES_AT = 0x71 << WINDOW_BITS
WINDOWS = {"shared": 0x72 << WINDOW_BITS, "local": 0x73 << WINDOW_BITS}


@dataclass(frozen=True, eq=False)
class Buffer:
    """A range of global memory that starts at `address`, and is read and written in place.

    `valid` has a bool for each byte of `data`. Touching a byte where it is false is out of bounds.
    """

    name: str
    address: int
    data: Array
    writable: bool
    valid: Array | None = None

    def __post_init__(self) -> None:
        data, valid = self.data, self.valid
        if data.dtype != np.uint8 or data.ndim != 1 or not data.flags.c_contiguous:
            raise ValueError(f"the data of {self.name} must be a contiguous 1-D uint8 array")
        if valid is not None and (valid.dtype != bool or valid.shape != data.shape):
            raise ValueError(f"`valid` must have one bool for each byte of {self.name}")


def _pieces(data: Array, size: int) -> Array:
    """A view whose element `i` is the `size` bytes from byte `i` on."""
    dtype = f"u{size}" if size in (1, 2, 4, 8) else f"V{size}"
    return np.ndarray((len(data) - size + 1,), dtype, data, strides=(1,))


def check_alignment(addresses: Array, alignment: int, threads: Array) -> None:
    if int(np.bitwise_or.reduce(addresses)) % alignment:
        row = int((addresses % alignment).argmax())
        message = f"address {int(addresses[row]):#x} is not a multiple of {alignment}"
        raise Fault(Kind.MISALIGNED, message, threads[row])


class Region:
    """A buffer while a kernel runs. Without `clocks`, it is not checked for races."""

    def __init__(self, buffer: Buffer, clocks: Clocks | None, is_shared: bool = False) -> None:
        self.name = buffer.name
        self.address = buffer.address
        self.end = buffer.address + len(buffer.data)
        self.data = buffer.data
        self.is_shared = is_shared
        self._writable = buffer.writable
        self._valid = None if buffer.valid is None else np.ascontiguousarray(buffer.valid)
        self._shadow = None
        if clocks is not None and buffer.writable:
            space = "shared" if is_shared else "global"
            self._shadow = Shadow(self.name, space, self.address, len(self.data), clocks)
        self._in_mbarrier: Array | None = None

    def hold_mbarrier(self, offset: int, is_live: bool) -> None:
        """Only mbarrier instructions may touch its bytes."""
        if self._in_mbarrier is None:
            self._in_mbarrier = np.zeros(len(self.data), bool)
        self._in_mbarrier[offset : offset + 8] = is_live

    def load(self, access: Access, manner: Manner = "plain") -> Array:
        offsets = self._offsets(access, "read")
        if self._shadow is not None:
            self._shadow.read(access, self.is_shared, manner)
        loaded: Array = _pieces(self.data, access.size)[offsets]
        return loaded

    def store(self, access: Access, values: Array) -> None:
        offsets = self._offsets(access, "write")
        pieces = _pieces(self.data, access.size)
        before, values = pieces[offsets], values.view(pieces.dtype).reshape(-1)
        pieces[offsets] = values
        if self._shadow is not None:
            self._shadow.write(access, before, values, pieces[offsets])

    def update(self, access: Access, combine: Callable[[Array, Array], Array]) -> Array:
        """Applies `combine(old values, rows)` atomically, and returns the old values."""
        offsets = self._offsets(access, "write")
        if self._shadow is not None:
            self._shadow.update(access, self.is_shared)
        pieces = _pieces(self.data, access.size)
        # Accesses to one address take turns, in the order of their threads.
        order = offsets.argsort(kind="stable")
        turns = np.arange(len(order)) - offsets[order].searchsorted(offsets[order])
        old = np.empty(len(order), pieces.dtype)
        for turn in range(int(turns.max()) + 1):
            rows = order[turns == turn]
            old[rows] = pieces[offsets[rows]]
            pieces[offsets[rows]] = combine(old[rows], rows).view(pieces.dtype)
        return old

    def _offsets(self, access: Access, verb: str) -> Array:
        offsets = access.addresses - self.address
        last = len(self.data) - access.size
        # As unsigned, a negative offset is a large one.
        if int(offsets.view(np.uint64).max()) > last:
            outside = (offsets < 0) | (offsets > last)
            raise self._fault(access, outside, verb, f"which has {len(self.data)} bytes")
        if self._valid is not None:
            valid = _pieces(self._valid, access.size)[offsets].view(bool)
            if not valid.all():
                in_hole = ~valid.reshape(-1, access.size).all(axis=1)
                raise self._fault(access, in_hole, verb, "in a gap between its elements")
        if self._in_mbarrier is not None:
            held = _pieces(self._in_mbarrier, access.size)[offsets].view(bool)
            if np.count_nonzero(held):
                in_mbarrier = held.reshape(-1, access.size).any(axis=1)
                raise self._fault(access, in_mbarrier, verb, "where an mbarrier lies")
        if verb == "write" and not self._writable:
            raise self._fault(access, offsets >= 0, verb, "which is read-only")
        return offsets

    def _fault(self, access: Access, faulty: Array, verb: str, problem: str) -> Fault:
        row = int(faulty.argmax())
        address = int(access.addresses[row])
        place = f"offset {address - self.address} of {self.name}, {problem}"
        if abs(address - self.address) >> 40:
            place = f"address {address % (1 << 64):#x}, which is in no buffer"
        message = f"{verb} of {access.size} bytes at {place}"
        return Fault(Kind.OUT_OF_BOUNDS, message, access.threads[row])


# A region, the accesses that fall in it, and their rows among all those of the instruction.
Share = tuple[Region, Access, Array | slice]


class Memory:
    """All the memory that a block can address."""

    def __init__(
        self, buffers: Sequence[Buffer], clocks: Clocks, contested: Sequence[Buffer] = ()
    ) -> None:
        """An earlier kernel may be using the `contested` buffers, until a thread has waited."""
        self._clocks, self._contested = clocks, {buffer.address for buffer in contested}
        self.has_waited = np.zeros(0, bool)
        nothing = Buffer("the null pointer", 0, np.zeros(0, np.uint8), writable=False)
        ordered = sorted([nothing, *buffers], key=lambda buffer: (buffer.address, len(buffer.data)))
        self._regions = [Region(buffer, clocks) for buffer in ordered]
        self._starts = [region.address for region in self._regions]
        self.shared = self._local = self._regions[0]
        self._local_bytes = 0

    def for_block(self, shared_bytes: int, local_bytes: int, threads: int) -> Memory:
        """The same global memory, with fresh shared and local memory."""
        own = copy.copy(self)
        shared = np.full(shared_bytes, GARBAGE_BYTE, np.uint8)
        own.shared = Region(Buffer("shared memory", SHARED_AT, shared, True), self._clocks, True)
        local = np.full(local_bytes * threads, GARBAGE_BYTE, np.uint8)
        own._local = Region(Buffer("local memory", 0, local, True), None)
        own._local_bytes, own.has_waited = local_bytes, np.zeros(threads, bool)
        return own

    def load(self, space: str, access: Access, manner: Manner = "plain") -> Array:
        """The bytes of each access, as one row each."""
        loaded = np.empty((len(access.addresses), access.size), np.uint8)
        for region, part, rows in self.locate(space, access):
            loaded[rows] = region.load(part, manner).view(np.uint8).reshape(-1, access.size)
        return loaded

    def load_padded(self, access: Access, lengths: Array) -> Array:
        """Loads only the first `lengths` bytes of each global access. The others are zero."""
        if (lengths == access.size).all():
            return self.load("global", access)
        loaded = np.zeros((len(lengths), access.size), np.uint8)
        for length in np.unique(lengths[lengths > 0]).tolist():
            rows = lengths == length
            loaded[rows, :length] = self.load("global", access.select(rows)._replace(size=length))
        return loaded

    def store(self, space: str, access: Access, values: Array) -> None:
        """Stores one contiguous row of `values` for each access."""
        for region, part, rows in self.locate(space, access):
            region.store(part, values[rows])

    def string_at(self, address: int) -> str:
        region = self._nearest(address)
        text = region.data[address - region.address :].tobytes()
        return text.partition(b"\0")[0].decode(errors="replace")

    def locate(self, space: str, access: Access) -> list[Share]:
        shares = self._locate(space, access)
        for region, part, _ in shares if space not in ("shared", "local") else ():
            if region.address in self._contested and not self.has_waited[part.threads].all():
                early = part.threads[self.has_waited[part.threads].argmin()]
                problem = "touches global memory before it has waited for the earlier kernel"
                raise Fault(Kind.RACE_BETWEEN_KERNELS, problem, int(early))
        return shares

    def _locate(self, space: str, access: Access) -> list[Share]:
        if space == "shared":
            return [(self.shared, access, slice(None))]
        if space == "local":
            return [(self._local, self._in_frames(access), slice(None))]
        addresses = access.addresses
        lowest, highest = int(addresses.min()), int(addresses.max())
        region = self._nearest(lowest)
        if region.address <= lowest and highest < region.end:
            return [(region, access, slice(None))]

        shares: list[Share] = []
        remaining = np.ones(len(addresses), bool)
        for name, window in WINDOWS.items() if space == "generic" else ():
            rows = np.flatnonzero(addresses >> WINDOW_BITS == window >> WINDOW_BITS)
            if len(rows):
                part = access.select(rows)._replace(addresses=addresses[rows] - window)
                shares.append((*self.locate(name, part)[0][:2], rows))
                remaining[rows] = False
        while remaining.any():
            row = int(remaining.argmax())
            region = self._nearest(int(addresses[row]))
            inside = remaining & (addresses >= region.address) & (addresses < region.end)
            inside[row] = True  # so that the region reports it if it is out of bounds
            shares.append((region, access.select(inside), np.flatnonzero(inside)))
            remaining &= ~inside
        return shares

    def _nearest(self, address: int) -> Region:
        after = max(bisect.bisect_right(self._starts, address), 1)
        below = self._regions[after - 1]
        if after < len(self._starts) and self._starts[after] - address <= address - below.end:
            return self._regions[after]
        return below

    def _in_frames(self, access: Access) -> Access:
        """Moves local addresses into the frame of each thread."""
        outside = (access.addresses < 0) | (access.addresses > self._local_bytes - access.size)
        if outside.any():
            row = int(outside.argmax())
            message = (
                f"access to {access.size} bytes at offset {access.addresses[row]} of local memory, "
                f"which has {self._local_bytes} bytes"
            )
            raise Fault(Kind.OUT_OF_BOUNDS, message, access.threads[row])
        return access._replace(addresses=access.addresses + access.threads * self._local_bytes)
