"""Chooses what the forward pass saves: what a loop makes, and what cannot be read again."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from ..ir.core import Kernel, Op, Value, number_of
from ..ir.dtypes import bf16, f32, i64
from ..ir.ops.arrays import parameters_behind, parameters_reached
from ..ir.ops.control import Loop
from ..ir.ops.memory import READS, Access
from ..ir.ops.tiles import combiner_kind
from ..ir.rewrite import Rewriter
from ..ir.types import TileType, without_units
from ..ir.verifier import is_launch_constant
from .buffers import Buffer, Index, Purpose, grid_of
from .flow import WRITES
from .reverse.arithmetic import BY_RESULT
from .terms import Term, surrogate

_STEPPED = "eq", "ne", "lt", "le", "minimum", "maximum", "floor", "ceil", "round", "abs", "fmod"


class Saves(NamedTuple):
    buffers: dict[Value, Buffer]
    """For each value of the forward kernel that could be saved."""
    stores: dict[Value, Op]
    """For each that an output holds already."""


def may_change(read: Op, written: Collection[Value]) -> bool:
    """Whether a later kernel may find other values there. An address may be that of anything."""
    return any(each in written or each.op for each in parameters_behind(read.operands[0]))


class _Walker(Rewriter):
    """Knows the indices that tell one run of an op from the others, if the host can count them."""

    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.loops: list[Op] = []

    def copy(
        self, op: Op, operands: Sequence[Value] | None = None, **changes: object
    ) -> list[Value]:
        self.loops += [op] * (op.kind == "for")
        results = super().copy(op, operands, **changes)
        del self.loops[len(self.loops) - (op.kind == "for") :]
        return results

    def indices(self) -> list[Index] | None:
        build, indices = self.builder, grid_of(self)
        for op in self.loops:
            loop = Loop.of(op)
            step = number_of(loop.step) or 0
            if step < 1 or op.attributes or not is_launch_constant(self.kernel.body, loop.bounds):
                return None
            counter, start, stop = (
                Term(build, self[each]).astype(i64) for each in (loop.counter, *loop.bounds[:2])
            )
            trips = (stop - start).maximum(0).cdiv(step)
            indices.append(Index(((counter - start) // step).value, trips.value))
        return indices

    def numbers(self) -> list[Value]:
        return [index.value for index in self.indices() or ()]


class Reader(_Walker):
    """Gives the kernel with a load in place of each value that could be saved.

    The reverse pass prunes the loads that it does not need, and only the others are stored.
    """

    def __init__(
        self, kernel: Kernel, outputs: Collection[Value], consumed: Collection[Value]
    ) -> None:
        super().__init__(kernel)
        self.saves, self.users = Saves({}, {}), kernel.users()
        self.written = parameters_reached(kernel.find(*WRITES))
        self.plain_outputs = set(outputs) - set(consumed)
        self.is_narrow = all(each.dtype.bits <= 16 for each in outputs if each.dtype.is_float)
        self.dear: set[Value] = set()
        """What depends on a loop's result."""

    def rewrite(self, op: Op) -> Sequence[Value]:
        self.keep(op, results := self.copy(op))
        is_dear = not self.loops and (op.kind == "for" or op.reads(self.dear))
        self.dear.update(op.results if is_dear else ())
        if is_dear and (store := self.store_of(op)):
            self.saves.stores[op.result] = store
            return [self.standing_in(self.reread(store, op.result), results[0])]
        is_lost = op.kind in (*READS, "atomic") and may_change(op, self.written)
        # An extreme is found again, since its rule needs it to equal an element that is recomputed.
        is_total = op.kind == "for" or (op.kind == "reduce" and combiner_kind(op) == "add")
        if not (is_lost or (is_dear and is_total)) or (indices := self.indices()) is None:
            return results
        for place, (old, new) in enumerate(zip(op.results, results)):
            # An integer may be an edge or an offset, which facts can follow only through its ops.
            if is_lost or new.is_tile or new.dtype.is_float:
                dtype = bf16 if self.may_round(old) else None
                buffer = self.saves.buffers[old] = Buffer(
                    self.builder, new, indices, Purpose.SAVED, dtype
                )
                loaded = buffer.load(self.builder, self.numbers())
                (results := list(results))[place] = self.standing_in(loaded, new)
        return results

    def standing_in(self, loaded: Value, value: Value) -> Value:
        loaded.name = value.name
        return surrogate(self.builder, [loaded], [value])[0] if value.dtype.is_float else loaded

    def store_of(self, op: Op) -> Op | None:
        """Where all that is made of an op's result goes, if that spares its rule an operand."""
        if op.kind not in BY_RESULT or op.operands[0] not in self.dear:
            return None
        (user, *others), region = self.users[op.result], self.kernel.parents()[op]
        while (
            not others
            and user.kind in ("cast", "reshape")
            and user.result.dtype.bits >= 16
            and user.result.dtype.is_float
        ):
            user, *others = self.users[user.result]
        if (
            others
            or user.kind != "store"
            or user not in region.ops
            or len(Access.of(user).rest) > 1
        ):
            return None
        is_ready = all(self.is_made(each) for each in Access.of(user).place)
        return user if is_ready and user.operands[0] in self.plain_outputs else None

    def is_made(self, value: Value) -> bool:
        """Copies it now if it comes later, and is only arithmetic on scalars."""
        op = value.op
        if op is not None and value not in self.copies:
            if (
                op.regions
                or op.kind in (*READS, "atomic")
                or not all(map(self.is_made, op.operands))
            ):
                return False
            self.keep(op, self.copy(op))
        return True

    def reread(self, store: Op, value: Value) -> Value:
        build, access = self.builder, Access.of(store)
        type = TileType(access.array.dtype, access.rest[0].shape)
        tile = build.value("load", [self[each] for each in access.place], type, **access.attributes)
        return build.cast(build.reshape(tile, value.shape), value.dtype)

    def may_round(self, value: Value) -> bool:
        """A sum of products of bf16 may, as in PyTorch, unless a choice or a total follows."""
        loop = value.made_by("for")
        product = loop and loop.regions[0].yielded[loop.results.index(value)].made_by("mma")
        if not (
            self.is_narrow and product and (product.operands[0].dtype, value.dtype) == (bf16, f32)
        ):
            return False
        pending = [value]
        for each in pending:
            for op in self.users.get(each, ()):
                is_exact = op.kind in (*_STEPPED, "reduce", "scan", "yield", "for")
                if is_exact or not all(v.dtype.is_float for v in op.results):
                    return False
                pending += [result for result in op.results if result not in pending]
        return len(without_units(value.shape)) == 2


class Writer(_Walker):
    """Gives the forward kernel, without its rules, and with a store of each value that is saved."""

    def __init__(self, kernel: Kernel, buffers: dict[Value, Buffer]) -> None:
        super().__init__(kernel)
        self.buffers = buffers

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op.kind == "with_gradient":
            return self.operands(op)[: len(op.results)]
        results = self.copy(op)
        for old, new in zip(op.results, results):
            if old in self.buffers:
                self.buffers[old].store(self.builder, self.numbers(), new)
        return results
