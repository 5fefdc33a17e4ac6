"""Lowers the grid, loops, branches, asserts and prints."""

from __future__ import annotations

from collections.abc import Sequence

from ...ir.core import Op, Region, Value, number_of
from ...ir.dtypes import f32, i64
from ...ir.ops.control import Loop, ends_early
from ...ir.types import TensorType, dense_strides
from .. import program
from . import transfers
from .state import Emitter, Registers, lowers
from .transfers import Address
from .writer import Index, Register, Writer, literal


def _per_word(emitter: Emitter, value: Value) -> int:
    """Narrow elements cross a branch in whole words, or LLVM would give each a register."""
    count = {16: 2, 8: 4}.get(value.dtype.bits, 1)
    return 1 if _register_count(emitter, value) % count else count


def _register_count(emitter: Emitter, value: Value) -> int:
    return 2 if isinstance(value.type, TensorType) else emitter.layout(value).register_count


def _flat(emitter: Emitter, values: Sequence[Value]) -> Registers:
    words: Registers = []
    for value in values:
        count, registers = _per_word(emitter, value), emitter[value]
        for start in range(0, len(registers), count):
            run = registers[start : start + count]
            words += transfers.to_words(emitter.writer, run) if count > 1 else run
    return words


def _split(
    emitter: Emitter, registers: Registers, values: Sequence[Value]
) -> tuple[Registers, ...]:
    remaining, tiles = iter(registers), []
    for value in values:
        tile, count = list[Register](), _per_word(emitter, value)
        while len(tile) < _register_count(emitter, value):
            word = [next(remaining)]
            if count > 1:
                word = transfers.from_words(emitter.writer, word, value.dtype, count)
            tile += word
        tiles.append(tile)
    return tuple(tiles)


def _run(emitter: Emitter, region: Region, arguments: Sequence[Registers] = ()) -> Registers:
    emitter.emit(region, arguments)
    return _flat(emitter, region.yielded)


@lowers("blocks")
def _blocks(emitter: Emitter, op: Op) -> tuple[Registers, ...]:
    index = "clusterid" if emitter.blocks > 1 else "ctaid"
    return tuple(
        [emitter.writer.special(f"{index}.{name}")] for name in "xyz"[: len(op.results)][::-1]
    )


@lowers("if")
def _if(emitter: Emitter, op: Op) -> tuple[Registers, ...]:
    first, second = op.regions
    arms = [lambda: _run(emitter, first), lambda: _run(emitter, second)]
    return _split(emitter, emitter.writer.branch(emitter.scalar(op.operands[0]), arms), op.results)


@lowers("for")
def _for(emitter: Emitter, op: Op) -> tuple[Registers, ...]:
    writer, (body,) = emitter.writer, op.regions
    start, stop, step = map(emitter.index, Loop.of(op).bounds)
    known = number_of(Loop.of(op).step)
    # The step past the end may wrap; an i32 loop is proved not to. Such a loop decides before it
    # steps, against a stop that is one step nearer, and carries that decision last.
    may_wrap = op.operands[0].dtype is i64 and known not in (1, -1)

    def goes_on(state: Registers) -> Register:
        is_in_range = state[-1] if may_wrap else precedes(state[0], stop)
        return writer.both(is_in_range, *state[1 : 1 + ends_early(op)])

    def precedes(register: Register, end: Index) -> Register:
        index = emitter.index(register)
        if known:
            return index.compare("slt" if known > 0 else "sgt", end)
        rises = writer.both(step.compare("sgt", 0), index.compare("slt", end))
        return writer.binary(
            "or", rises, writer.both(step.compare("slt", 0), index.compare("sgt", end))
        )

    def trip(state: Registers) -> Registers:
        yielded = _run(emitter, body, _split(emitter, state, body.arguments))
        writer.locate(op.location)
        if may_wrap:
            return [(step + emitter.index(state[0])).register, *yielded, precedes(state[0], nearer)]
        return [writer.binary("add nsw", state[0], step.register), *yielded]

    first = [start.register, *_flat(emitter, Loop.of(op).initial)]
    if may_wrap:
        nearer = emitter.index(
            writer.call("i64", "llvm.ssub.sat.i64", stop.register, step.register)
        )
        first.append(precedes(start.register, stop))
    results = _split(emitter, writer.loop(first, goes_on, trip)[1:], op.results)
    return tuple(_detached(writer, *pair) for pair in zip(body.yielded, results))


def _detached(writer: Writer, tile: Value, registers: Registers) -> Registers:
    """Copies of a `detached` product's sums, which ptxas cannot merge with the originals.

    A vector store would put each sum in the same register bank as its right factor.
    """
    product = tile.made_by("mma")
    if not (product and "detached" in product.attributes and tile.dtype is f32):
        return registers
    text = "add.rn.f32 $0, #0, 0f80000000;"
    return [writer.asm(text, each, outputs=["float"], is_pure=True)[0] for each in registers]


def _string(writer: Writer, text: str) -> Register:
    name, data = writer.fresh("@__text"), text.encode(errors="replace") + b"\0"
    escaped = "".join(f"\\{byte:02X}" for byte in data)
    writer.declarations[name] = (
        f'{name} = private addrspace(1) constant [{len(data)} x i8] c"{escaped}"'
    )
    return Register("ptr", f"addrspacecast (ptr addrspace(1) {name} to ptr)")


@lowers("assert")
def _assert(emitter: Emitter, op: Op) -> None:
    writer, location = emitter.writer, op.location
    fails = writer.binary("xor", emitter.scalar(op.operands[0]), 1)
    with writer.when(writer.both(fails, emitter.thread.compare("eq", 0))):
        file = location.file.replace("\\", "/").rpartition("/")[2] if location else ""
        message, file_name, function = (
            _string(writer, s) for s in (op["text"][0], file, emitter.kernel.name)
        )
        line = literal(location.line if location else 0)
        writer.call("void", "__assertfail", message, file_name, line, function, literal(1, "i64"))


@lowers("print")
def _print(emitter: Emitter, op: Op) -> None:
    """Claims room in the launch's log, and writes the values there for the host to format."""
    writer, offsets = emitter.writer, program.record_offsets(op)
    log, is_first = emitter.index(Register("i64", "%log")), emitter.thread.compare("eq", 0)
    text = f"atom.global.add.u64 $0, [#0], {offsets[-1]};"
    claimed = writer.asm(text, log.register, outputs=[literal(0, "i64")], when=is_first)
    scratch = Address(emitter.shared + op["scratch"])
    transfers.store(writer, "shared", scratch, claimed, is_first)
    emitter.barrier()
    start = emitter.index(transfers.load(writer, "shared", scratch, i64, 1)[0])
    with writer.when(start.compare("slt", program.LOG_BYTES)):
        record, number = log + start + 8, emitter.ordinals[op]
        transfers.store(writer, "global", Address(record), [literal(number, "i64")], is_first)
        for value, offset in zip(op.operands, offsets):
            layout, shape = emitter.layout(value), value.shape
            strides = [stride * value.dtype.itemsize for stride in dense_strides(shape)]
            position = emitter.position(layout.threads, len(shape))
            own = sum((p.widened() * stride for p, stride in zip(position, strides)), record)
            is_owner, is_inside = emitter.is_owner(layout), emitter.bounds(layout, shape)
            for at, (register,) in transfers.runs(layout, len(shape), None, 1):
                address = Address(own, offset + sum(a * stride for a, stride in zip(at, strides)))
                when = writer.both(is_owner, is_inside(at))
                transfers.store(writer, "global", address, [emitter[value][register]], when)
