"""Lowers elementwise ops, a register at a time."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable

from ...ir.core import Constant, Op, number_of
from ...ir.dtypes import DType, bf16, f32
from ...ir.ops.elementwise import ARITHMETIC
from . import division
from .casts import SUFFIXES, narrowed, once_each, widened
from .state import Emitter, Registers, constant, llvm_type, lowers
from .writer import Register, Writer, literal

_FUSABLE = {"add": "fadd", "sub": "fsub", "mul": "fmul"}
_BITWISE = "and", "or", "xor"
_FLOAT_OPCODES = {
    "div": "fdiv",
    "eq": "fcmp oeq",
    "ne": "fcmp une",
    "lt": "fcmp olt",
    "le": "fcmp ole",
}
# Only these: LLVM ends the process when it meets one that NVPTX cannot lower, such as llvm.sin.
_FLOAT_INTRINSICS = {
    "abs": "fabs",
    "round": "roundeven",
    **{name: name for name in ("minimum", "maximum", "fma", "copysign", "floor", "ceil", "sqrt")},
}
_APPROXIMATE = {"exp": "ex2", "exp2": "ex2", "rcp": "rcp", "rsqrt": "rsqrt"}
_INTEGER_OPCODES = {
    "eq": "icmp eq",
    "ne": "icmp ne",
    **{n: n for n in ("add", "sub", "mul", "and", "or", "xor")},
}


@lowers(*ARITHMETIC)
def _arithmetic(emitter: Emitter, op: Op) -> Registers:
    dtype, precise = op.operands[0].dtype, emitter.options.precise
    rows = _rows(emitter, op)
    if op.kind == "fma" and dtype is bf16 and not emitter.target.has_bf16:
        sums = once_each(rows, lambda *row: _fma_to_odd(emitter.writer, *row))
        return narrowed(emitter.writer, sums, dtype)
    if dtype.bits == 16 and len(rows) % 2 == 0 and (paired := _in_pairs(emitter, op, rows)):
        return paired
    if op.kind in ("floordiv", "mod") and op.result.is_tile and (shift := _shift_for(op)):
        # LLVM finds this too, but takes long over each element.
        kind, operand = ("shr", shift) if op.kind == "floordiv" else ("and", (1 << shift) - 1)
        rows = [(dividend, literal(operand, dividend.type)) for dividend, _ in rows]
        return compute(emitter.writer, kind, dtype, rows, precise)
    counted = emitter.offsets.compute(op.kind, rows) if dtype.kind == "signed" else None
    return counted or compute(emitter.writer, op.kind, dtype, rows, precise)


def _shift_for(op: Op) -> int:
    """The logarithm of an integer divisor that is a literal power of two, or else 0."""
    divisor = int(number_of(op.operands[1]) or 0) if op.result.dtype.is_integer else 0
    return divisor.bit_length() - 1 if divisor > 0 and divisor.bit_count() == 1 else 0


def _in_pairs(emitter: Emitter, op: Op, rows: list[tuple[Register, ...]]) -> Registers | None:
    """One instruction works on two 16-bit elements, and rounds as f32 and a cast would."""
    writer, dtype = emitter.writer, op.operands[0].dtype
    if op.kind in ("minimum", "maximum") and dtype.is_float and emitter.target.has_bf16:
        name = f"llvm.{op.kind}.v2{SUFFIXES[rows[0][0].type]}"
        return _by_pairs(writer, rows, lambda a, b: writer.call(a.type, name, a, b))
    if op.kind not in (_FUSABLE if dtype.is_float else _BITWISE):
        return None
    if dtype is bf16 and not emitter.target.has_narrow_floats:
        return None
    masking = op.operands[0].made_by("and") if op.kind == "or" else None
    if masking:
        rows = [(*first, last) for first, (_, last) in zip(_rows(emitter, masking), rows)]

    def combine(*vectors: Register) -> Register:
        if not masking:
            return writer.binary(_FUSABLE.get(op.kind, op.kind), *vectors)
        # ptxas joins an `and` and an `or` only if no more than one has a constant.
        words = (writer.convert("bitcast", vector, "i32") for vector in vectors)
        (word,) = writer.asm("lop3.b32 $0, #0, #1, #2, 234;", *words, outputs=["i32"], is_pure=True)
        return writer.convert("bitcast", word, vectors[0].type)

    return _by_pairs(writer, rows, combine)


def _by_pairs(
    writer: Writer, rows: list[tuple[Register, ...]], combine: Callable[..., Register]
) -> Registers:
    @functools.cache
    def both(*pair: tuple[Register, ...]) -> Registers:
        return writer.elements(combine(*map(writer.vector, zip(*pair))))

    return [result for pair in zip(rows[::2], rows[1::2]) for result in both(*pair)]


def _fma_to_odd(writer: Writer, *operands: Register) -> Register:
    """An f32 that rounds to the bf16 nearest the exact result. LLVM's would round twice."""
    wide = [widened(writer, operand) for operand in operands]
    down, up = (writer.call("float", f"llvm.nvvm.fma.{mode}.f", *wide) for mode in ("rm", "rp"))
    is_odd = writer.convert("trunc", writer.convert("bitcast", down, "i32"), "i1")
    return writer.select(is_odd, down, up)


def _rows(emitter: Emitter, op: Op) -> list[tuple[Register, ...]]:
    return list(zip(*(emitter.spread(operand, op.result) for operand in op.operands)))


def compute(
    writer: Writer, kind: str, dtype: DType, rows: list[tuple[Register, ...]], precise: bool
) -> Registers:
    """An arithmetic op on each row of operands."""
    if not dtype.is_float:
        return once_each(rows, lambda *row: integer(writer, kind, dtype, *row))
    if kind == "div" and dtype is f32 and division.shares_divisors(rows):
        return division.divide(writer, rows)
    # An fma worked in f32 would round twice, which is harmless only for the simpler ops.
    if dtype.bits >= 32 or kind == "fma":
        return once_each(rows, lambda *row: floating(writer, kind, precise, *row))

    def in_f32(*row: Register) -> Register:
        return floating(writer, kind, precise, *(widened(writer, r) for r in row))

    results = once_each(rows, in_f32)
    return results if ARITHMETIC[kind].compares else narrowed(writer, results, dtype)


def floating(writer: Writer, kind: str, precise: bool, *operands: Register) -> Register:
    first, type = operands[0], operands[0].type
    if kind in _FUSABLE:
        return writer.binary(_FUSABLE[kind] + ("" if precise else " contract"), *operands)
    if kind in _FLOAT_OPCODES:
        return writer.binary(_FLOAT_OPCODES[kind], *operands)
    if kind == "neg":
        return writer.value(type, f"fneg {first}")
    if kind in _FLOAT_INTRINSICS:
        return writer.call(type, f"llvm.{_FLOAT_INTRINSICS[kind]}.{SUFFIXES[type]}", *operands)
    if kind in _APPROXIMATE and type == "float" and not precise:
        if kind == "exp":
            first = writer.binary(
                "fmul contract", first, constant(Constant(math.log2(math.e), f32))
            )
        # Flushing costs rsqrt its small inputs, but the others only results under 2^-126.
        instruction = f"{_APPROXIMATE[kind]}.approx{'' if kind == 'rsqrt' else '.ftz'}.f32"
        return writer.asm(f"{instruction} $0, #0;", first, outputs=[type], is_pure=True)[0]
    if kind == "rcp":
        return writer.binary("fdiv", Register(type, "1.0"), first)
    if kind == "rsqrt" and type == "float":
        return writer.call(type, "__nv_frsqrt_rn", first)
    return writer.call(type, f"__nv_{kind}{'f' if type == 'float' else ''}", *operands)


def integer(writer: Writer, kind: str, dtype: DType, *operands: Register) -> Register:
    a, b, sign = operands[0], operands[-1], "s" if dtype.kind == "signed" else "u"
    type = a.type
    if kind in _INTEGER_OPCODES:
        return writer.binary(_INTEGER_OPCODES[kind], a, b)
    if kind in ("lt", "le"):
        return writer.binary(f"icmp {sign}{kind}", a, b)
    if kind in ("minimum", "maximum"):
        return writer.call(type, f"llvm.{sign}{kind[:3]}.{type}", a, b)
    if kind == "not":
        return writer.binary("xor", a, -1)
    if kind == "neg":
        return writer.binary("sub", literal(0, type), a)
    if kind == "abs":
        return (
            a if sign == "u" else writer.call(type, f"llvm.abs.{type}", a, Register("i1", "false"))
        )
    if kind == "shr" and sign == "s":
        most = literal(dtype.bits - 1, type)
        return writer.binary("ashr", a, writer.call(type, f"llvm.umin.{type}", b, most))
    if kind in ("shl", "shr") and dtype.bits == 64:
        # LLVM turns the select below into one shift by the count's low 32 bits, which is wrong.
        count, opcode = (
            writer.call(type, "llvm.umin.i64", b, literal(64, type)),
            "shl" if kind == "shl" else "lshr",
        )
        half = writer.binary("lshr", count, 1)
        return writer.binary(
            opcode, writer.binary(opcode, a, half), writer.binary("sub", count, half)
        )
    if kind in ("shl", "shr"):
        shifted = writer.binary("shl" if kind == "shl" else "lshr", a, b)
        return writer.select(writer.binary("icmp ult", b, dtype.bits), shifted, literal(0, type))
    return _divide(writer, kind, sign, a, b)


def _divide(writer: Writer, kind: str, sign: str, a: Register, b: Register) -> Register:
    """As in NumPy: quotients floor, dividing by zero gives zero, and overflow wraps."""
    zero, one = literal(0, a.type), literal(1, a.type)
    by_zero = traps = writer.binary("icmp eq", b, 0)
    if sign == "s":
        negates = writer.binary("icmp eq", b, -1)
        traps = writer.binary("or", by_zero, negates)
    divisor = writer.select(traps, one, b)
    remainder = writer.binary(f"{sign}rem", a, divisor)
    if kind == "fmod" or (kind, sign) == ("mod", "u"):
        return remainder
    quotient = writer.binary(f"{sign}div", a, divisor)
    if sign == "s":
        differs = writer.binary("icmp slt", writer.binary("xor", remainder, b), 0)
        rounded_up = writer.both(writer.binary("icmp ne", remainder, 0), differs)
        if kind == "mod":
            return writer.binary("add", remainder, writer.select(rounded_up, b, zero))
        quotient = writer.binary("sub", quotient, writer.convert("zext", rounded_up, a.type))
        quotient = writer.select(negates, writer.binary("sub", zero, a), quotient)
    return writer.select(by_zero, zero, quotient)


@lowers("bitcast")
def _bitcast(emitter: Emitter, op: Op) -> Registers:
    type = llvm_type(op.result.dtype)
    return [emitter.writer.convert("bitcast", r, type) for r in emitter[op.operands[0]]]


@lowers("select")
def _select(emitter: Emitter, op: Op) -> Registers:
    writer, mask, rows = emitter.writer, op.operands[0], _rows(emitter, op)
    masks = [row[0] for row in rows]
    if op.result.dtype.bits == 16 and masks[::2] == masks[1::2]:
        pairs = (rows[n : n + 2] for n in range(0, len(rows), 2))
        return [
            each
            for (condition, *first), (_, *second) in pairs
            for each in writer.elements(
                writer.select(condition, *map(writer.vector, zip(first, second)))
            )
        ]
    is_compound = mask.is_tile and mask.made_by("and") and op.result.dtype is f32
    return once_each(rows, writer.select_once if is_compound else writer.select)


@lowers("inline_ptx")
def _inline_ptx(emitter: Emitter, op: Op) -> Registers:
    writer, type = emitter.writer, llvm_type(op.result.dtype)
    # LLVM reads a lone `$` as an operand, and ends the process if there is none.
    text = re.sub(r"\$(?!\d)", "$$", re.sub(r"\$0*(\d+)", r"$\1", op["text"]))
    text = re.sub(r'[^ -~]|["#\\]', lambda match: f"\\{ord(match[0]):02X}", text)

    def carrier(type: str) -> str:
        return "i16" if type in ("i8", "half", "bfloat") else type

    def run(*row: Register) -> Register:
        inputs = [
            writer.convert("zext" if r.type == "i8" else "bitcast", r, carrier(r.type)) for r in row
        ]
        (result,) = writer.asm(text, *inputs, outputs=[carrier(type)], is_pure=True)
        return writer.convert("trunc" if type == "i8" else "bitcast", result, type)

    return once_each(_rows(emitter, op) or [()], run)
