"""Lowers gather, scatter and atomics."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from ...ir.core import Op, Value
from ...ir.dtypes import DType, bf16
from ...ir.ops.indexed import Indexing, elementwise_kind
from ...ir.ops.memory import accessed_tile
from ...ir.types import Shape
from .. import layouts
from ..access_facts import VECTOR_BYTES
from . import arithmetic, transfers
from .state import Emitter, Registers, llvm_type, lowers
from .transfers import Address
from .writer import Index, Register, literal


def indexed_runs(
    emitter: Emitter, op: Op, tile: Value, axis: int | None, length: int
) -> Iterator[tuple[Shape, list[int], Address, Register]]:
    """Each run of a thread's registers: its offsets, those registers, its address and its mask."""
    array, mask, indices, _ = Indexing.of(op)
    memory, itemsize, unit = emitter[array], array.dtype.itemsize, op.attributes.get("unit_axis")
    masks, places = emitter.spread(mask, tile), [emitter.spread(index, tile) for index in indices]
    # The indices that vary least are added first, so that addresses share their partial sums.
    order = sorted(range(array.rank), key=lambda a: 0 if a == unit else len(set(places[a])))

    is_small = "small_arrays" in emitter.kernel.attributes

    @functools.cache
    def moved(start: Index, array_axis: int, index: Register) -> Index:
        stride = 1 if array_axis == unit else memory.strides[array_axis]
        if is_small:  # The sum fits wherever the mask is true, so its terms may wrap.
            return start + emitter.index(index).narrowed() * emitter.index(stride).narrowed()
        return start + emitter.index(index).widened() * (stride * itemsize)

    @functools.cache
    def address(end: Index) -> Index:
        return memory.address + end.widened() * itemsize if is_small else end

    origin = emitter.index(0) if is_small else memory.address
    for offsets, run in transfers.runs(emitter.layout(tile), tile.rank, axis, length):
        end, further = origin, 0
        for array_axis in order:
            index = places[array_axis][run[0]]
            if array_axis == unit:
                index, further = emitter.offsets.split(index)
            end = moved(end, array_axis, index)
        yield offsets, run, Address(address(end), further * itemsize), masks[run[0]]


def _runs(
    emitter: Emitter, op: Op, longest: int = 0
) -> Iterator[tuple[list[int], Address, Register]]:
    """Each run of a thread's registers, its address, and whether it is accessed."""
    layout = emitter.layout(tile := accessed_tile(op))
    is_inside = emitter.bounds(layout, tile.shape)
    is_owner = [] if op.kind == "gather" else [emitter.is_owner(layout)]
    length = transfers.run_length(layout, op["contiguous"], op["vector"], longest)
    for offsets, run, address, mask in indexed_runs(emitter, op, tile, op["contiguous"], length):
        yield run, address, emitter.writer.both(*is_owner, is_inside(offsets), mask)


@lowers("gather")
def _gather(emitter: Emitter, op: Op) -> Registers:
    space, loaded = emitter.read_only_space if op["read_only"] else "global", dict[int, Register]()
    for run, address, when in _runs(emitter, op):
        elements = transfers.load(
            emitter.writer,
            space,
            address,
            op.result.dtype,
            len(run),
            when,
            op.attributes.get("fill", 0),
        )
        loaded.update(zip(run, elements))
    return [loaded[register] for register in range(len(loaded))]


@lowers("scatter")
def _scatter(emitter: Emitter, op: Op) -> None:
    registers = emitter[op.operands[-1]]
    for run, address, when in _runs(emitter, op):
        # Plain stores to one place would be a race; of relaxed ones, one wins.
        elements = [registers[register] for register in run]
        transfers.store(emitter.writer, "relaxed.gpu.global", address, elements, when)


def _instruction(emitter: Emitter, operation: str, dtype: DType) -> str | None:
    """What follows `atom.global`, if the hardware has this operation."""
    bits = dtype.bits
    if operation == "cas" or (operation == "exchange" and bits > 16):
        return f"{operation[:4]}.b{bits}"
    if dtype.is_float:
        if operation != "add" or (dtype is bf16 and not emitter.target.has_narrow_floats):
            return None
        return f"add.noftz.{dtype}" if bits == 16 else f"add.{dtype}"
    if bits == 16:
        return None
    sign = "s" if dtype.kind == "signed" and operation in ("max", "min") else "u"
    return f"{operation}.{sign if operation in ('add', 'max', 'min') else 'b'}{bits}"


@lowers("atomic")
def _atomic(emitter: Emitter, op: Op) -> Registers:
    writer, dtype, operation = emitter.writer, op.result.dtype, op["operation"]
    instruction, type = _instruction(emitter, operation, dtype), llvm_type(dtype)
    word = f"i{dtype.bits}"
    carrier = type if dtype.is_float and operation == "add" and dtype.bits > 16 else word
    if instruction and operation not in ("exchange", "cas") and op.result not in emitter.users:
        return _reduce_in_memory(emitter, op, instruction)
    olds = []
    for (register,), address, when in _runs(emitter, op, longest=1):
        values = [emitter[value][register] for value in Indexing.of(op).values]
        if instruction is None:
            old = _swap_until_done(
                emitter, op, (address.base + address.offset).register, values[0], when
            )
        else:
            # PTX lists what is expected before what replaces it.
            words = [writer.convert("bitcast", value, carrier) for value in reversed(values)]
            listed = ", ".join(f"#{number + 1}" for number in range(len(words)))
            text = f"atom.relaxed.gpu.global.{instruction} $0, {address.operand(0)}, {listed};"
            zero = Register(carrier, "zeroinitializer")
            (old,) = writer.asm(text, address.base.register, *words, outputs=[zero], when=when)
        olds.append(writer.convert("bitcast", old, type))
    return olds


def _reduce_in_memory(emitter: Emitter, op: Op, instruction: str) -> Registers:
    """Updates whose old values go unused do not wait for an answer, and floats go in vectors."""
    writer, dtype, (values,) = emitter.writer, op.result.dtype, Indexing.of(op).values
    most = VECTOR_BYTES if emitter.target.has_vector_atomics and dtype.bits <= 32 else 4
    for run, address, when in _runs(emitter, op, max(most // dtype.itemsize * dtype.is_float, 1)):
        words = transfers.to_words(writer, [emitter[values][register] for register in run])
        if dtype.bits == 64:
            words = [writer.convert("bitcast", emitter[values][run[0]], "i64")]
        form = instruction + "x2" * (dtype.bits == 16 and len(run) > 1)
        source = "#1"
        if len(words) > 1:
            operation, _, type = form.rpartition(".")
            form, source = (
                f"{operation}.v{len(words)}.{type}",
                transfers.listed("#", range(1, len(words) + 1)),
            )
        text = f"red.relaxed.gpu.global.{form} {address.operand(0)}, {source};"
        writer.asm(text, address.base.register, *words, when=when)
    return []


@lowers("tally")
def _tally(emitter: Emitter, op: Op) -> Registers:
    writer, (mask, indices, values, identity), totals = emitter.writer, op.operands, op.result
    base, itemsize = emitter.shared + op["scratch"], totals.dtype.itemsize
    length = transfers.run_length(totals.layout, 0, VECTOR_BYTES // itemsize)
    own = base + emitter.position(totals.layout.threads, 1)[0] * itemsize
    runs = [
        (Address(own, at * itemsize), run)
        for (at,), run in transfers.runs(totals.layout, 1, 0, length)
    ]
    for address, _ in runs:
        transfers.store(
            writer, "shared", address, emitter[identity] * length, emitter.is_owner(totals.layout)
        )
    emitter.barrier()
    text = (
        f"red.relaxed.cta.shared.{_instruction(emitter, op['operation'], totals.dtype)} [#0], #1;"
    )
    is_owner, is_inside = (
        emitter.is_owner(values.layout),
        emitter.bounds(values.layout, values.shape),
    )
    columns = (emitter.spread(operand, values) for operand in (mask, indices, values))
    for at, is_sent, index, value in zip(
        layouts.register_places(values.layout, values.rank), *columns
    ):
        bin = base + emitter.index(index) * itemsize
        writer.asm(text, bin.register, value, when=writer.both(is_owner, is_inside(at), is_sent))
    emitter.barrier()
    loaded: dict[int, Register] = {}
    for address, run in runs:
        loaded.update(zip(run, transfers.load(writer, "shared", address, totals.dtype, length)))
    return [loaded[register] for register in range(len(loaded))]


def _swap_until_done(
    emitter: Emitter, op: Op, address: Register, value: Register, when: Register
) -> Register:
    """Any update, as a compare-and-swap that is tried again with what it found."""
    writer, dtype, operation = emitter.writer, op.result.dtype, op["operation"]
    word = f"i{dtype.bits}"

    def attempt(state: Registers) -> Registers:
        guess, new = state[1], value
        if operation != "exchange":
            old, kind = (
                writer.convert("bitcast", guess, value.type),
                elementwise_kind(operation),
            )
            (new,) = arithmetic.compute(writer, kind, dtype, [(old, value)], precise=True)
        text = f"atom.relaxed.gpu.global.cas.b{dtype.bits} $0, [#0], #1, #2;"
        (found,) = writer.asm(
            text, address, guess, writer.convert("bitcast", new, word), outputs=[word]
        )
        return [writer.binary("icmp ne", found, guess), found]

    old = writer.loop([when, literal(0, word)], lambda state: state[0], attempt)[1]
    emitter.sync_warp()  # Lanes leave the loop at different times.
    return old
