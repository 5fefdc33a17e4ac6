"""Lowers gather, scatter and atomics."""

from __future__ import annotations

from collections.abc import Iterator

from ...ir.core import Op
from ...ir.dtypes import DType, bf16
from ...ir.ops.indexed import Indexing
from ...ir.ops.memory import accessed_tile
from . import arithmetic, transfers
from .state import Emitter, Registers, llvm_type, lowers
from .transfers import Address
from .writer import Register, literal

_OPERATIONS = {"max": "maximum", "min": "minimum"}


def _runs(emitter: Emitter, op: Op) -> Iterator[tuple[list[int], Address, Register]]:
    """Each run of a thread's registers, its address, and whether it is accessed."""
    (array, mask, indices, _), tile = Indexing.of(op), accessed_tile(op)
    memory, layout, axis = emitter[array], emitter.layout(tile), op["contiguous"]
    masks, places = emitter.spread(mask, tile), [emitter.spread(index, tile) for index in indices]
    is_inside = emitter.bounds(layout, tile.shape)
    is_owner = [] if op.kind == "gather" else [emitter.is_owner(layout)]
    length = transfers.run_length(layout, axis, op["vector"])
    for offsets, run in transfers.runs(layout, tile.rank, axis, length):
        steps = (emitter.index(p[run[0]]).widened() * s for p, s in zip(places, memory.strides))
        address = Address(memory.address + sum(steps) * array.dtype.itemsize)
        yield run, address, emitter.writer.both(*is_owner, is_inside(offsets), masks[run[0]])


@lowers("gather")
def _gather(emitter: Emitter, op: Op) -> Registers:
    space, loaded = "global.nc" if op["read_only"] else "global", dict[int, Register]()
    for run, address, when in _runs(emitter, op):
        elements = transfers.load(emitter.writer, space, address, op.result.dtype, len(run), when)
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
    sign = "s" if dtype.kind == "signed" and operation in _OPERATIONS else "u"
    return f"{operation}.{sign if operation in ('add', *_OPERATIONS) else 'b'}{bits}"


@lowers("atomic")
def _atomic(emitter: Emitter, op: Op) -> Registers:
    writer, dtype, operation = emitter.writer, op.result.dtype, op["operation"]
    instruction, type = _instruction(emitter, operation, dtype), llvm_type(dtype)
    word = f"i{dtype.bits}"
    carrier = type if dtype.is_float and operation == "add" and dtype.bits > 16 else word
    olds = []
    for (register,), address, when in _runs(emitter, op):
        values = [emitter[value][register] for value in Indexing.of(op).values]
        if instruction is None:
            old = _swap_until_done(emitter, op, address.base.register, values[0], when)
        else:
            # PTX lists what is expected before what replaces it.
            words = [writer.convert("bitcast", value, carrier) for value in reversed(values)]
            listed = ", ".join(f"#{number + 1}" for number in range(len(words)))
            text = f"atom.relaxed.gpu.global.{instruction} $0, [#0], {listed};"
            zero = Register(carrier, "zeroinitializer")
            (old,) = writer.asm(text, address.base.register, *words, outputs=[zero], when=when)
        olds.append(writer.convert("bitcast", old, type))
    return olds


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
                _OPERATIONS.get(operation, operation),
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
