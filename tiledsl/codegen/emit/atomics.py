"""Lowers atomic updates, of global memory and of a tally in shared memory."""

from __future__ import annotations

from ...ir.core import Op
from ...ir.dtypes import DType, bf16, f32, f64
from ...ir.ops.indexed import Indexing, elementwise_kind
from .. import layouts
from ..access_facts import VECTOR_BYTES
from . import arithmetic, transfers
from .indexed import accessed_runs
from .state import Emitter, Registers, llvm_type, lowers
from .transfers import Address
from .writer import Register, literal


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
    if operation in ("max", "min") and dtype in (f32, f64) and op.result not in emitter.users:
        return _extreme_by_bits(emitter, op)
    olds = []
    for (register,), address, when in accessed_runs(emitter, op, longest=1):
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
    for run, address, when in accessed_runs(
        emitter, op, max(most // dtype.itemsize * dtype.is_float, 1)
    ):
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


def _changing(emitter: Emitter, op: Op) -> list[tuple[Register, Address, Register]]:
    """Each value of an extreme, its address, and whether it may win. Loads are far cheaper."""
    writer, dtype, (values,), updates = emitter.writer, op.result.dtype, Indexing.of(op).values, []
    test = "fcmp uge" if op["operation"] == "max" else "fcmp ule"
    for run, (base, start), when in accessed_runs(emitter, op):
        seen = transfers.load(
            writer, "relaxed.gpu.global", Address(base, start), dtype, len(run), when
        )
        for place, (register, old) in enumerate(zip(run, seen)):
            value, address = (
                emitter[values][register],
                Address(base, start + place * dtype.itemsize),
            )
            updates.append((value, address, writer.both(when, writer.binary(test, value, old))))
    return updates


def _extreme_by_bits(emitter: Emitter, op: Op) -> Registers:
    """Positive floats order as signed integers do, and negative ones against unsigned ones.

    A NaN of one sign then always wins. One of the other sign loses, and has to be put back.
    """
    writer, bits = emitter.writer, op.result.dtype.bits
    word, is_max = f"i{bits}", op["operation"] == "max"
    forms = f"{op['operation']}.s{bits}", f"{'min' if is_max else 'max'}.u{bits}"
    nan, olds = literal((1 << bits - 1) - 1 if is_max else -1, word), []

    def is_nan(value: Register) -> Register:
        return writer.binary("fcmp uno", value, value)

    for value, address, when in _changing(emitter, op):
        old = literal(0, word)
        sent = writer.select(is_nan(value), nan, writer.convert("bitcast", value, word))
        for form, test in zip(forms, ("icmp sge", "icmp slt")):
            text = f"atom.relaxed.gpu.global.{form} $0, {address.operand(0)}, #1;"
            is_sent = writer.both(when, writer.binary(test, sent, 0))
            (old,) = writer.asm(text, address.base.register, sent, outputs=[old], when=is_sent)
        olds.append((address, writer.convert("bitcast", old, value.type)))
    for address, old in olds:  # Only now does a thread wait for the answers.
        text = f"red.relaxed.gpu.global.{forms[not is_max]} {address.operand(0)}, #1;"
        writer.asm(text, address.base.register, nan, when=is_nan(old))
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
