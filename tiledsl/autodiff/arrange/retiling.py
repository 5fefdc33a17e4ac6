"""Changes the size of the tiles that one index steps through: a block's id, or a loop's counter.

That is right if the kernel uses the index only for the places of those tiles, treats each position
along them alike, and at most sums over them.
"""

from __future__ import annotations

import enum
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...ir.core import Constant, Kernel, Op, Value, number_of
from ...ir.dtypes import i32
from ...ir.folding import is_zero
from ...ir.ops.control import Loop, ends_early
from ...ir.ops.elementwise import ELEMENTWISE
from ...ir.ops.memory import Access
from ...ir.ops.tiles import combiner_kind
from ...ir.rewrite import Rewriter
from ...ir.types import TileType, Type, resized, unit_reshape_axes
from ..assumptions import Assumptions
from ..flow import WRITES
from ..reverse.carries import only_sums
from ..reverse.cotangents import least_of
from ..terms import Term


class Role(enum.Enum):
    WHOLE = enum.auto()
    """The value as it was."""
    PARTIAL = enum.auto()
    """The smaller tiles' values add up to it."""
    ORIGIN = enum.auto()
    """A linear function of where the tile starts."""
    COUNT = enum.auto()
    """A number of the tile's positions."""


Mode = Role | int
"""An int is the value's axis that the tiles lie along."""
Use = tuple[Value, Mode]
_LINEAR = {
    "add": (1, 1),
    "sub": (1, -1),
    "neg": (-1,),
    **dict.fromkeys(("cast", "broadcast", "reshape", "permute"), (1,)),
}


class _Recipe(NamedTuple):
    uses: Sequence[Use]
    drift: int = 0
    """For an integer: its weight on the tile's start, less that on the position in the tile.
    Only with none is it the same at any size."""


def tile_size(kernel: Kernel, index: Value) -> int | None:
    sizes = {_step_of(op, index) for op in kernel.users().get(index, ())} - {None}
    return sizes.pop() if len(sizes) == 1 else None


def _step_of(op: Op, index: Value) -> int | None:
    if op.kind == "tile_start" and op.operands[0] is index:
        return int(op["size"])
    others = [each for each in op.operands if each is not index]
    return number_of(others[0]) if op.kind == "mul" and len(others) == 1 else None


class _Proof:
    def __init__(self, kernel: Kernel, index: Value, size: int, *, merges: bool) -> None:
        self.index, self.size, self.merges = index, size, merges
        self.recipes: dict[Use, _Recipe | None] = {}
        self.loops = {v: op for op in kernel.find("for") for v in op.regions[0].arguments}
        self.moving, count = {index}, 0
        while count < (count := len(self.moving)):
            for op in kernel.body.walk():
                if op.reads(self.moving):
                    self.moving.update(
                        op.results, *(r.arguments[1:] for r in op.regions[: op.kind == "for"])
                    )

    def recipe(self, value: Value, mode: Mode) -> _Recipe | None:
        if (value, mode) not in self.recipes:
            self.recipes[value, mode] = _Recipe(())  # For now, in case a loop leads back here.
            self.recipes[value, mode] = next(filter(None, self._recipes(value, mode)), None)
        return self.recipes[value, mode]

    def made_of(
        self, operands: Sequence[Value], modes: Sequence[Mode], weights: Sequence[int] = ()
    ) -> _Recipe | None:
        """Without `weights`, no operand may drift."""
        uses = list(zip(operands, modes, strict=True))
        found = [recipe for use in uses if (recipe := self.recipe(*use))]
        if len(found) < len(uses) or (not weights and any(each.drift for each in found)):
            return None
        return _Recipe(uses, sum(each.drift * weight for each, weight in zip(found, weights)))

    def _recipes(self, value: Value, mode: Mode) -> Iterator[_Recipe | None]:
        op, is_moving = value.op, value in self.moving
        if mode is Role.WHOLE or (mode is Role.ORIGIN and not is_moving):
            # A smaller tile can still tell which of the old ones it is in.
            yield _Recipe(()) if not is_moving or (value.is_scalar and not self.merges) else None
        elif mode is Role.COUNT:
            yield self._count(value)
        elif mode is Role.ORIGIN:
            if op and _step_of(op, self.index) == self.size and self.index in op.operands:
                yield _Recipe((), 1)
            elif op and (weights := _weights(op)):
                yield self.made_of(op.operands, [mode] * len(op.operands), weights)
        elif mode is Role.PARTIAL and is_zero(value):
            yield _Recipe(())
        elif isinstance(mode, int) and value.shape[mode] != self.size:
            return
        elif value in self.loops or (op and op.kind in ("for", "if")):
            yield self._carried(value, mode)
        elif op and len(op.results) == 1:
            yield from self._along(op, mode) if isinstance(mode, int) else self._partial(op)

    def _carried(self, value: Value, mode: Mode) -> _Recipe | None:
        op = self.loops.get(value) or value.op
        assert op is not None
        if op.kind == "if":
            arms = [region.yielded[op.results.index(value)] for region in op.regions]
            return self.made_of([*arms, op.operands[0]], [mode, mode, Role.WHOLE])
        loop = Loop.of(op)
        if value is loop.counter or ends_early(op):
            return None
        if loop.counter is self.index:
            return _Recipe(()) if mode is Role.PARTIAL else None
        place = (loop.carries if value.op is None else op.results).index(value)
        sources = [loop.initial[place], loop.body.yielded[place], loop.carries[place]]
        return self.made_of([*sources, *loop.bounds], [mode] * 3 + [Role.WHOLE] * 3)

    def _count(self, value: Value) -> _Recipe | None:
        if isinstance(value, Constant):
            return _Recipe(()) if value.number == self.size and not self.merges else None
        if (op := value.made_by("overlap", "overhang")) and op["size"] == self.size:
            modes = [Role.ORIGIN, Role.WHOLE][: len(op.operands)]
            found = self.made_of(op.operands, modes, (1, 0))
            return _Recipe(found.uses) if found and found.drift == 1 else None
        if op := value.made_by("minimum", "select"):
            return self.made_of(
                op.operands, [Role.WHOLE, Role.COUNT, Role.COUNT][-len(op.operands) :]
            )
        return None

    def placed(self, op: Op, axis: int) -> _Recipe | None:
        """For an access whose tile moves along that axis of its own."""
        access = Access.of(op)
        along, rank = access.axes[axis], access.array.rank
        modes: list[Mode] = [Role.WHOLE] * len(access.place)
        modes[1 + along], modes[1 + rank + along] = Role.ORIGIN, Role.COUNT
        if along in access.skips:
            modes[1 + 2 * rank + list(access.skips).index(along)] = Role.COUNT
        others = (v for v, mode in zip(access.place, modes) if mode is Role.WHOLE)
        start = self.recipe(access.origins[along], Role.ORIGIN)
        if not start or start.drift != 1 or not self.moving.isdisjoint(others):
            return None
        modes += [axis if each.is_tile else Role.WHOLE for each in access.rest]
        found = self.made_of(op.operands, modes, [0])
        drifts = (
            recipe.drift
            for each in access.rest
            if each.is_tile and (recipe := self.recipe(each, axis))
        )
        return found if found and not any(drifts) else None

    def _along(self, op: Op, axis: int) -> Iterator[_Recipe | None]:
        whole, weights, source = Role.WHOLE, _weights(op), (op.operands or op.results)[0]
        if op.kind == "iota":
            yield _Recipe((), -1)
        elif op.kind == "load":
            yield self.placed(op, axis)
        elif op.kind == "mma":
            yield self.made_of(op.operands, [whole, axis, axis] if axis else [axis, whole, axis])
        elif op.kind == "permute":
            yield self.made_of(op.operands, [op["axes"][axis]], weights)
        elif op.kind == "reshape":
            back = unit_reshape_axes(op.result.shape, source.shape)
            yield self.made_of(op.operands, [back[axis]], weights) if back else None
        elif op.kind == "broadcast" and source.is_tile:
            yield self.made_of(op.operands, [whole if source.shape[axis] == 1 else axis], weights)
        elif op.kind == "fill_edge":
            yield self.made_of(
                op.operands, [axis, Role.COUNT if op["axis"] == axis else whole, whole]
            )
        elif (
            op.kind in (*ELEMENTWISE, "broadcast", "gather")
            or op.attributes.get("axis", axis) != axis
        ):
            scalar = Role.ORIGIN if weights else whole
            modes = [axis if each.is_tile else scalar for each in op.operands]
            is_fixed = not any(
                each.reads(self.moving) for inner in op.regions for each in inner.ops
            )
            yield self.made_of(op.operands, modes, weights) if is_fixed else None

    def _partial(self, op: Op) -> Iterator[_Recipe | None]:
        whole, part = Role.WHOLE, Role.PARTIAL
        if self.merges or not op.result.dtype.is_float:
            return
        choices: dict[str, list[list[Mode]]] = {
            **{kind: [[part]] for kind in ("cast", "neg", "reshape", "permute", "broadcast")},
            **{kind: [[part, part]] for kind in ("add", "sub")},
            "mul": [[part, whole], [whole, part]],
            "div": [[part, whole]],
            "select": [[whole, part, part]],
            "fill_edge": [[part, whole, part]],
            "mma": [[1, 0, part]],
        }
        if op.kind == "reduce" and combiner_kind(op) == "add":
            choices["reduce"] = [[op["axis"], whole], [part, whole]]
        yield from (self.made_of(op.operands, modes) for modes in choices.get(op.kind, ()))

    def written(self, op: Op) -> _Recipe | None:
        if op.kind not in ("store", "accumulate"):
            return None
        access = Access.of(op)
        found = next(
            filter(None, (self.placed(op, axis) for axis in range(len(access.axes)))), None
        )
        if found or op.kind == "store" or not self.moving.isdisjoint(access.place):
            return found
        return self.made_of(op.operands, [*[Role.WHOLE] * len(access.place), Role.PARTIAL])


def _weights(op: Op) -> Sequence[int]:
    """Of its operands, if it is linear in integers."""
    if not all(each.dtype.name in ("i32", "i64") for each in (*op.results, *op.operands[:1])):
        return ()
    if op.kind == "mul" and any(isinstance(each, Constant) for each in op.operands):
        return [number_of(each) or 0 for each in op.operands[::-1]]
    return _LINEAR.get(op.kind, ())


def retile(kernel: Kernel, index: Value, size: int, host: Assumptions) -> Kernel:
    """The kernel with tiles of `size`; or, where that cannot be proved right, as it is."""
    old = tile_size(kernel, index)
    if not old or old == size or max(old, size) % min(old, size):
        return kernel
    proof = _Proof(kernel, index, old, merges=size > old)
    holder = proof.loops.get(index) or index.op
    assert holder is not None
    loop, inside = holder if holder.kind == "for" else None, kernel.body
    roots: list[_Recipe | None] = []
    if loop:
        inside, carried = loop.regions[0], loop.regions[0].yielded
        if size > old or number_of(loop.operands[2]) != 1 or ends_early(loop):
            return kernel
        if not only_sums(kernel, loop):
            return kernel
        roots.append(proof.made_of(carried, [Role.PARTIAL] * len(carried)))
    writes = {op: proof.written(op) for op in inside.walk() if op.kind in WRITES}
    controls = [
        v
        for op in inside.walk()
        if op.kind in ("for", "if")
        for v in op.operands[: 3 if op.kind == "for" else 1]
    ]
    roots += [*writes.values(), proof.made_of(controls, [Role.WHOLE] * len(controls))]
    recipes: dict[Use, _Recipe] = {}
    for root in roots:
        if root is None:
            return kernel
        for use in (use for use in root.uses if use not in recipes):
            roots.append(found := proof.recipes[use])
            recipes[use] = found or root
    if size > old and not all(_stops_in_time(op, proof, holder, host) for op in writes):
        return kernel
    return _Retiler(kernel, proof, recipes, writes, holder, size).run()


def _stops_in_time(write: Op, proof: _Proof, blocks: Op, host: Assumptions) -> bool:
    """Whether a larger last tile writes nothing that the old grid did not reach."""
    end = host.term(blocks.operands[blocks.results.index(proof.index)]) * proof.size
    bounds = (
        each.made_by("overlap") for count in Access.of(write).counts for each in least_of(count)
    )
    return any(
        op
        and op.operands[0].op
        and _step_of(op.operands[0].op, proof.index) == proof.size
        and proof.index in op.operands[0].op.operands
        and host.grants(end >= op.operands[1])
        for op in bounds
    )


class _Retiler(Rewriter):
    """Makes each value as it was, and in each mode that is needed. The rest is pruned."""

    def __init__(
        self,
        kernel: Kernel,
        proof: _Proof,
        recipes: dict[Use, _Recipe],
        writes: dict[Op, _Recipe | None],
        holder: Op,
        size: int,
    ) -> None:
        super().__init__(kernel)
        self.proof, self.recipes, self.writes, self.holder, self.size = (
            proof,
            recipes,
            writes,
            holder,
            size,
        )
        self.made: dict[Use, Value] = {}
        self.modes: dict[Value, list[Mode]] = {}
        self.index: Value = proof.index
        for value, mode in recipes:
            is_plain = mode is Role.WHOLE or (mode is Role.ORIGIN and value not in proof.moving)
            if not is_plain and not (mode is Role.PARTIAL and is_zero(value)):
                self.modes.setdefault(value, []).append(mode)

    def get(self, value: Value, mode: Mode) -> Value:
        if mode is Role.COUNT and isinstance(value, Constant):
            return Constant(self.size, i32)
        return self.made.get((value, mode)) or self[value]

    def type_in(self, value: Value, mode: Mode) -> Type:
        if isinstance(mode, int):
            return TileType(value.dtype, resized(value.shape, mode, self.size))
        return value.type

    def scaled(self, count: Value) -> Value:
        term, old = Term(self.builder, count), self.proof.size
        return (term * (old // self.size) if self.size < old else term.cdiv(self.size // old)).value

    def step_by(self, index: Value) -> None:
        self.index, index.name = index, self.proof.index.name
        ratio = max(self.proof.size // self.size, 1)
        self.copies[self.proof.index] = (Term(self.builder, index) // ratio).value

    def rewrite(self, op: Op) -> Sequence[Value]:
        build = self.builder
        if op is self.holder and op.kind == "blocks":
            extents, axis = self.operands(op), op.results.index(self.proof.index)
            extents[axis] = self.scaled(extents[axis])
            ids = self.copy(op, extents)
            self.step_by(ids[axis])
            return [
                self[old] if old is self.proof.index else new for old, new in zip(op.results, ids)
            ]
        if op.kind in ("for", "if"):
            return self.control(op)
        if recipe := self.writes.get(op):
            return self.copy(op, [self.get(*use) for use in recipe.uses])
        for mode in self.modes.get(op.result, ()) if len(op.results) == 1 else ():
            uses, type = self.recipes[op.result, mode].uses, self.type_in(op.result, mode)
            operands, attributes = [self.get(*use) for use in uses], dict(op.attributes)
            if mode is Role.ORIGIN and not uses:
                made = (Term(build, self.index) * self.size).value
            elif op.regions:
                regions = [self.copy_region(region) for region in op.regions]
                build.location = op.location
                made = build.op(op.kind, operands, [type], regions, **attributes).result
            else:
                attributes |= {"size": self.size} if mode is Role.COUNT and attributes else {}
                made = build.value(op.kind, operands, type, **attributes)
            self.made[op.result, mode] = made
        return self.copy(op)

    def control(self, op: Op) -> Sequence[Value]:
        """A loop or a branch gets a result for each mode of each of its old ones."""
        build, is_loop = self.builder, op.kind == "for"
        olds = op.regions[0].arguments[1:] if is_loop else op.results
        slots: list[tuple[int, Mode]] = [(n, Role.WHOLE) for n in range(len(olds))]
        slots += [(n, mode) for n, old in enumerate(olds) for mode in self.modes.get(old, ())]
        operands = self.operands(op)[: 3 if is_loop else 1]
        if op is self.holder:
            slots = [(n, Role.PARTIAL) for n in range(len(olds))]
            operands[:2] = map(self.scaled, operands[:2])
        types, regions = [self.type_in(olds[n], mode) for n, mode in slots], []
        operands += [self.get(op.operands[3 + n], mode) for n, mode in slots if is_loop]
        for region in op.regions:
            counters = list(map(self.argument, region.arguments[:1]))
            carries = [
                Value(type, name=olds[n].name) for (n, _), type in zip(slots, types) if is_loop
            ]
            with build.region(*counters, *carries) as copy:
                self.note(olds, slots, carries)
                if op is self.holder:
                    self.copies.update(zip(olds, carries))
                    self.step_by(*counters)
                self.inline(region)
                build.finish([self.get(region.yielded[n], mode) for n, mode in slots])
            regions.append(copy)
        build.location = op.location
        results = build.op(op.kind, operands, types, regions, **op.attributes).results
        self.note(op.results, slots, results)
        return results[: len(olds)]

    def note(
        self, olds: Sequence[Value], slots: Sequence[tuple[int, Mode]], news: Sequence[Value]
    ) -> None:
        for (n, mode), new in zip(slots, news):
            if mode is Role.WHOLE:
                self.copies[olds[n]] = new
            else:
                self.made[olds[n], mode] = new
