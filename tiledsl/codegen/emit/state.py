"""What lowerings share: the emitted form of each IR value, and the thread's place in the block."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

from ...ir.core import Constant, Kernel, Op, Region, Value
from ...ir.dtypes import DType
from ...ir.types import Digit, Layout, Shape
from .. import layouts, program
from ..targets import WARP, WARPGROUP, Options, Target
from .offsets import Offsets
from .writer import TRUE, Index, Register, Writer, literal

Registers = list[Register]
Lowering = TypeVar("Lowering", bound=Callable[..., Any])
LOWERINGS: dict[str, Callable[[Emitter, Op], Any]] = {}
_FLOATS = {"f16": "half", "bf16": "bfloat", "f32": "float", "f64": "double", "tf32": "float"}


def lowers(*kinds: str) -> Callable[[Lowering], Lowering]:
    """A lowering returns the emitted form of its op's result, or a tuple of those."""

    def register(lowering: Lowering) -> Lowering:
        LOWERINGS.update(dict.fromkeys(kinds, lowering))
        return lowering

    return register


def llvm_type(dtype: DType) -> str:
    return _FLOATS.get(dtype.name, f"i{dtype.bits}")


def constant(value: Constant) -> Register:
    type, bits = llvm_type(value.dtype), int.from_bytes(value.data.tobytes(), "little", signed=True)
    if value.dtype.name in _FLOATS:
        return Register(type, f"bitcast (i{value.dtype.bits} {bits} to {type})")
    return Register(type, ("false", "true")[bits]) if type == "i1" else literal(bits, type)


class GlobalView(NamedTuple):
    address: Index
    extents: list[Index]
    strides: list[Index]


class Emitter:
    """A tile is emitted as this thread's registers, a buffer as its address in shared memory."""

    def __init__(self, kernel: Kernel, target: Target, options: Options) -> None:
        self.kernel, self.target, self.options = kernel, target, options
        self.writer = Writer(options.line_info)
        self.offsets = Offsets(self.writer)
        self.values: dict[Value, Any] = {}
        self.words_in_flight: dict[Value, Registers] = {}
        """The registers that the product behind a value reads until it has been waited for."""
        self.threads = WARP * kernel.attributes["warps"]
        self.tensor_maps = program.tensor_maps(kernel)
        self.has_producer = bool(kernel.find("warp_specialise"))
        self.producer_copies = bool(kernel.find("produce_copy", "produce_gathered"))
        self.has_products = bool(kernel.find("mma"))
        self.read_only_space = "global" if kernel.find("wait_for_earlier") else "global.nc"
        """A non-coherent load is outside the memory model, and may move above that wait."""
        self.blocks = program.blocks_per_tile(kernel)
        self.thread = self.local_thread = self.index(self.writer.special("tid.x"))
        """A layout's thread number, which runs through all the blocks that hold a tile."""
        if self.blocks > 1:
            # The remainder tells LLVM how small the rank is.
            rank = self.index(self.writer.special("cluster.ctarank")) % self.blocks
            self.thread = rank * (self.threads // self.blocks) + self.local_thread
        self.cluster_reduction: Any = None
        self.tensor_memory: Any = None
        has_groups = kernel.find("wait_mma", "warp_specialise")
        self.group_start = self.first_of(WARPGROUP) if has_groups else self.thread
        self.shared = self.index(Register("i32", "ptrtoint (ptr addrspace(3) @__shared to i32)"))

    @functools.cached_property
    def ordinals(self) -> dict[Op, int]:
        """The place of each op among those of its kind."""
        counters: dict[str, Iterator[int]] = collections.defaultdict(itertools.count)
        return {op: next(counters[op.kind]) for op in self.kernel.body.walk()}

    @functools.cached_property
    def users(self) -> dict[Value, list[Op]]:
        return self.kernel.users()

    @functools.cached_property
    def regions(self) -> dict[Op, Region]:
        return self.kernel.parents()

    def __getitem__(self, value: Value) -> Any:
        return [constant(value)] if isinstance(value, Constant) else self.values[value]

    def emit(self, region: Region, arguments: Sequence[Any] = ()) -> list[Any]:
        self.values.update(zip(region.arguments, arguments))
        for op in region.ops:
            if op.kind != "yield":
                self.writer.locate(op.location)
                results = LOWERINGS[op.kind](self, op)
                self.values.update(
                    zip(op.results, results if type(results) is tuple else [results])
                )
        return [self[value] for value in region.yielded]

    def index(self, source: Register | Value | Index | int) -> Index:
        if isinstance(source, Index):
            return source
        if isinstance(source, Value):
            return Index(self.writer, self.scalar(source))
        return Index(self.writer, literal(source) if isinstance(source, int) else source)

    def scalar(self, value: Value) -> Register:
        (register,) = self[value]
        return register  # type: ignore[no-any-return]

    def layout(self, value: Value) -> Layout:
        return value.layout if value.shape else layouts.single(self.threads)

    def spread(self, value: Value, like: Value) -> Registers:
        """The registers of `value`, which may be a scalar, for each register of `like`."""
        registers: Registers = self[value]
        return registers if value.shape else registers * self.layout(like).register_count

    def position(self, digits: Sequence[Digit], rank: int) -> list[Index]:
        """Where this thread's first element lies."""
        return [self.index(each) for each in layouts.coordinates(digits, self.thread, rank)]

    def first_of(self, group: int) -> Index:
        """The first thread of this thread's warp or warpgroup.

        The shuffle shows ptxas that a warp agrees on it, so it can use uniform registers.
        """
        operands = literal(-1), (self.thread & -group).register, literal(0), literal(WARP - 1)
        return self.index(self.writer.call("i32", "llvm.nvvm.shfl.sync.idx.i32", *operands))

    def digit(self, place: int, digit: Digit) -> Index:
        return self.thread // place % digit.size

    def is_first(self, placed: Iterable[tuple[int, Digit]]) -> Register:
        return self.writer.both(*(self.digit(*pair).compare("eq", 0) for pair in placed))

    @contextlib.contextmanager
    def one_producer(self) -> Iterator[None]:
        """For what a producer does once, however many threads it has."""
        if not self.producer_copies:
            yield
            return
        # Only from this form does ptxas see that one thread runs it.
        with self.writer.when(
            self.local_thread.compare("eq", WARP * self.kernel.attributes["warps"])
        ):
            yield

    def is_first_lane(self) -> Register:
        return (self.thread % WARP).compare("eq", 0)

    def is_owner(self, layout: Layout) -> Register:
        """True in one of the threads that hold the same elements."""
        return self.is_first(
            p for p in layouts.lanes_and_warps(layout.threads) if p[1].axis is None
        )

    def bounds(self, layout: Layout, limits: Sequence[Index | int]) -> Callable[[Shape], Register]:
        """A test of whether this thread's element, at a register's offset, is below `limits`."""
        rank = len(limits)
        reach = layouts.table(layout.threads, rank).max(axis=0).tolist() if rank else []
        position = self.position(layout.threads, rank)
        # Comparing what is left with literals saves an addition for each register.
        remaining = [self.index(limit) - start for limit, start in zip(limits, position)]
        known: dict[tuple[int, int], Register] = {}

        def along(axis: int, offset: int) -> Register:
            if isinstance(limit := limits[axis], int) and reach[axis] + offset < limit:
                return TRUE
            if (axis, offset) not in known:
                known[axis, offset] = remaining[axis].compare("sgt", offset)
            return known[axis, offset]

        return lambda offsets: self.writer.both(*(along(*pair) for pair in enumerate(offsets)))

    def barrier(self) -> None:
        if self.blocks > 1:
            self.sync_cluster()
        else:
            self.writer.asm(f"bar.sync 1, {self.threads};" if self.has_producer else "bar.sync 0;")

    def sync_warp(self) -> None:
        self.writer.asm("bar.warp.sync -1;")

    def sync_cluster(self) -> None:
        self.writer.asm("barrier.cluster.arrive; barrier.cluster.wait;")

    def wait_for_mbarrier(self, barrier: Register, parity: Index, order: str = "") -> None:
        test = f"mbarrier.try_wait.parity{order}.shared::cta.b64 p, [#0], #1;"
        self.writer.asm(f"{{ .reg .pred p; W: {test} @!p bra W; }}", barrier, parity.register)

    def in_block(self, address: Register, rank: Register) -> Register:
        """The same place in the shared memory of the cluster's block number `rank`."""
        text = "mapa.shared::cluster.u32 $0, #0, #1;"
        return self.writer.asm(text, address, rank, outputs=["i32"], is_pure=True)[0]

    def fence_proxy(self) -> None:
        self.writer.asm("fence.proxy.async.shared::cta;")

    def fence_tensors(self, side: Literal["before", "after"]) -> None:
        """Tensor memory changes hands with one of these on each side of a barrier."""
        self.writer.asm(f"tcgen05.fence::{side}_thread_sync;")

    def commit_products(self, barrier: Register) -> None:
        """Arrives once all the products that this thread has issued have ended."""
        text = "tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [#0];"
        self.writer.asm(text, barrier)
