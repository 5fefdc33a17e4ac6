"""A producer that runs TMA loads and copies ahead, and consumers that wait for them.

The body goes inside a loop over blocks, and is copied twice. In the producer a fetch becomes a
load into a ring's next slot, every other effect is dropped, and pruning leaves just the address
arithmetic. In the consumer it becomes a wait for that slot. Rings count on through all loops, so
short and empty ones need no special case.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile

from ....ir.core import Kernel, Op, Region, Value
from ....ir.dtypes import i32
from ....ir.ops.effects import Effect
from ....ir.ops.kinds import KINDS, operands_named
from ....ir.ops.scheduled import COPIED, FETCHES, GATHERED, is_copied_by_producer
from ....ir.ops.tiles import is_asynchronous
from ....ir.rewrite import Rewriter
from ....ir.types import RingType, TileType
from ... import buffers
from ...engines import engine_of
from ..context import PassContext
from ..dealing import find_slope, has_unknown_work, own_turns, sorted_ids
from ..grid import block_ids
from .dependences import first_parts
from .multicast import paired_axis
from .stages import passing_fetches

_SLOT = TileType(i32)
_BY_TMA = "tma_load", ("axes", "box", "part", "skipping", "multicast", "rows", "streamed")
_BY_COPIES = {"fetch": ("produce_copy", COPIED), "fetch_gathered": ("produce_gathered", GATHERED)}
"""The producer's op for each fetch, and the attributes that it keeps."""


def specialise_warps(kernel: Kernel, context: PassContext) -> Kernel:
    """Makes the kernel persistent, with a producer and consumers."""
    return _WarpSpecialiser(kernel, *context.stages).run()


@dataclass(eq=False)
class _Stream:
    """Fetches that the same mmas use, and that therefore share a ring."""

    fetches: list[Op]
    region: Region
    users: list[Op]
    """The ops of `region` that hold those mmas."""
    ring: Value
    allocations: dict[Op, Value]
    """For each fetch."""
    cover: Op | None
    """For fetches that threads load from: the product under which their slot is released."""

    @functools.cached_property
    def last_fetch(self) -> Op:
        return max(self.fetches, key=self.region.ops.index)


def _ops_using(region: Region, values: set[Value]) -> list[Op]:
    return [op for op in region.ops if op.reads(values)]


def _span(region: Region, fetches: list[Op], users: list[Op]) -> set[Op]:
    """The ops from a stream's first fetch to its last use."""
    return set(region.ops[min(map(region.ops.index, fetches)) : region.ops.index(users[-1]) + 1])


def _forms(fetches: list[Op]) -> list[tuple[object, ...]]:
    """What a ring depends on."""
    return [
        (op.result.type, is_copied_by_producer(op), "multicast" in op.attributes) for op in fetches
    ]


def _next_product(region: Region, op: Op) -> Op | None:
    """The first asynchronous one after `op`, unless a loop comes between."""
    later = region.ops[region.ops.index(op) + 1 :]
    return next(filter(is_asynchronous, takewhile(lambda each: each.kind != "for", later)), None)


class _WarpSpecialiser(Rewriter):
    def __init__(self, kernel: Kernel, stages: int, block_stages: int) -> None:
        super().__init__(kernel)
        self.stages, self.block_stages = stages, block_stages
        self.users, self.firsts = kernel.users(), first_parts(kernel)
        self.streams: list[_Stream] = []
        self.is_producer = False

    def run(self) -> Kernel:
        if not self.kernel.find(*FETCHES):
            return self.kernel
        build, body = self.builder, self.kernel.body
        (blocks,) = self.kernel.find("blocks")
        # What lasts for the whole launch stays outside the loop over blocks.
        lasting = [operands_named(op, "buffer")[0].op for op in self.kernel.find("tma_store")]
        preamble = body.ops[: body.ops.index(blocks)]
        once = preamble + [op for op in body.ops if op in lasting and op not in preamble]
        each_block = [op for op in body.ops if op not in (*once, blocks)]
        self.visit(once)
        self.open_streams(self.operands(blocks))

        workers = Value(TileType(i32), name="workers")
        build.scopes[0].region.arguments.append(workers)
        extents, regions, slope = self.operands(blocks), [], find_slope(self.kernel)
        tapers = has_unknown_work(self.kernel)
        turns = own_turns(build, extents, workers, tapers)
        for self.is_producer in (True, False):
            with build.region() as region:
                with build.region(Value(_SLOT, name="block")) as trip:
                    (number,) = trip.arguments
                    ids = (
                        sorted_ids(build, number, extents, slope, workers)
                        if slope
                        else block_ids(build, number, extents, grouped=True)
                    )
                    self.copies.update(zip(blocks.results, ids))
                    self.visit(each_block)
                build.location = blocks.location
                build.op("for", turns, regions=[trip])
            regions.append(region)
        build.op("warp_specialise", regions=regions)
        kernel = self.finish()
        kernel.attributes["grid"] = "persistent"
        kernel.attributes |= {"tapers": True} if tapers else {}
        return kernel

    def open_streams(self, extents: list[Value]) -> None:
        groups = [
            (each, region) for region in self.kernel.regions() for each in self.groups(region)
        ]
        looped = [_forms(each) for each, region in groups if region is not self.kernel.body]
        passing = passing_fetches(self.kernel)
        guests = [each for each, _ in groups if passing.issuperset(each) and _forms(each) in looped]
        for fetches, region in sorted(groups, key=lambda group: group[0] in guests):
            users = _ops_using(region, set(map(self.whole, fetches)))
            if twin := self.find_twin(fetches, _span(region, fetches, users)):
                ring, allocations = twin.ring, dict(zip(fetches, twin.allocations.values()))
            else:
                ring, allocations = self.open_ring(fetches, region, extents)
            # Such a release needs a fence, which costs nothing while the tensor cores work.
            is_loaded = all(op.kind == "shared_load" for op in self.users[fetches[0].result])
            cover = _next_product(region, users[-1]) if is_loaded else None
            self.streams.append(_Stream(fetches, region, users, ring, allocations, cover))

    def find_twin(self, fetches: list[Op], span: set[Op]) -> _Stream | None:
        """A stream of another loop, whose ring these can go on with."""
        if not all(map(self.may_share, fetches)):
            return None
        top = self.kernel.body

        def is_open(other: _Stream) -> bool:
            if other.region is top and fetches[0] in top.ops:
                return not span.isdisjoint(_span(top, other.fetches, other.users))
            return fetches[0] in other.region.walk()

        open_rings = {stream.ring for stream in self.streams if is_open(stream)}
        for stream in self.streams:
            is_free = stream.region is not top and stream.ring not in open_rings
            are_alike = _forms(stream.fetches) == _forms(fetches)
            if is_free and are_alike and all(map(self.may_share, stream.fetches)):
                return stream
        return None

    def may_share(self, fetch: Op) -> bool:
        """An issuer, where there is one, takes a ring for itself."""
        users = self.users[fetch.result]
        return all(op.kind == "mma" and not engine_of(op).uses_tensor_memory for op in users)

    def open_ring(
        self, fetches: list[Op], region: Region, extents: list[Value]
    ) -> tuple[Value, dict[Op, Value]]:
        build, allocations = self.builder, dict[Op, Value]()
        slots = self.block_stages if region is self.kernel.body else self.stages
        slots = 1 if "late" in fetches[0].attributes else slots
        for fetch in fetches:
            build.location, shared = fetch.location, allocations.get(self.firsts[fetch])
            allocations[fetch] = shared or build.value("alloc", [], fetch.result.type, slots=slots)
        pairs_up = []
        if any("multicast" in fetch.attributes for fetch in fetches):
            odd = build.elementwise("and", extents[paired_axis(len(extents))], 1)
            pairs_up.append(build.elementwise("eq", odd, 0))
        copies = sum(map(is_copied_by_producer, fetches))
        details = {"copies": copies} if copies else {}
        return build.value("ring", pairs_up, RingType(slots), **details), allocations

    def groups(self, region: Region) -> list[list[Op]]:
        """A vector joins the factors that are awaited last before it, and needs no ring itself."""
        groups: dict[tuple[Op, ...], list[Op]] = {}
        fetches = [op for op in region.ops if op.kind in FETCHES]
        vectors = [op for op in fetches if buffers.is_row(buffers.type_of(op.result))]
        for op in fetches:
            if op not in vectors:
                groups.setdefault(tuple(self.users[self.whole(op)]), []).append(op)

        def first_use(fetch: Op) -> int:
            return region.ops.index(_ops_using(region, {self.whole(fetch)})[0])

        hosts = sorted(groups.values(), key=lambda group: first_use(group[0])) if vectors else []
        for op in vectors:
            earlier = [group for group in hosts if first_use(group[0]) < first_use(op)]
            (earlier or hosts[:1])[-1].append(op)
        return list(groups.values())

    def whole(self, fetch: Op) -> Value:
        """The buffer that products take: the fetch's own, or a stack that it is part of."""
        return self.users[fetch.result][0].result if "part" in fetch.attributes else fetch.result

    def rewrite(self, op: Op) -> Sequence[Value]:
        return self.produce(op) if self.is_producer else self.consume(op)

    def produce(self, op: Op) -> Sequence[Value]:
        build = self.builder
        for stream in self.streams:
            if op is stream.last_fetch:
                by_tma = {
                    each
                    for fetch, each in stream.allocations.items()
                    if not is_copied_by_producer(fetch)
                }
                size = sum(buffers.type_of(allocation).nbytes for allocation in by_tma)
                slot = build.op("reserve", [stream.ring], [_SLOT], bytes=size).result
                # TMA starts first, since the addresses of copies take long to work out.
                for fetch in sorted(stream.fetches, key=is_copied_by_producer):
                    allocation = stream.allocations[fetch]
                    buffer = build.value("slot", [allocation, slot], allocation.type)
                    build.location = fetch.location
                    operands = [*self.operands(fetch), buffer, stream.ring, slot]
                    kind, kept = _BY_COPIES[fetch.kind] if is_copied_by_producer(fetch) else _BY_TMA
                    details = {k: v for k, v in fetch.attributes.items() if k in kept}
                    build.op(kind, operands, **details)
        return [] if KINDS[op.kind].effect is Effect.WRITES else self.copy(op)

    def consume(self, op: Op) -> Sequence[Value]:
        build = self.builder
        if op.kind in (*FETCHES, "stack"):
            return []
        for stream in self.streams:
            if op is stream.users[0]:
                slot = build.op("acquire", [stream.ring], [_SLOT]).result
                for fetch, allocation in stream.allocations.items():
                    self.copies[self.whole(fetch)] = build.value(
                        "slot", [allocation, slot], allocation.type
                    )
        results = self.copy(op)
        self.release(stream for stream in self.streams if op is stream.cover)
        self.release(s for s in self.streams if op is s.users[-1] and s.cover is None)
        return results

    def release(self, streams: Iterable[_Stream]) -> None:
        for stream in streams:
            self.builder.op("release", [stream.ring])
