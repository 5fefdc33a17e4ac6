"""Lowers elementwise ops, a register at a time."""

from __future__ import annotations

import math
from collections.abc import Callable

from ...ir.core import Constant, Op
from ...ir.dtypes import DType, bf16, f32
from ...ir.elementwise import ARITHMETIC
from .state import Emitter, Registers, constant, llvm_type, lowers
from .writer import Register, Writer, literal

_FUSABLE = {"add": "fadd", "sub": "fsub", "mul": "fmul"}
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
_APPROXIMATE = {"exp": "ex2", "exp2": "ex2", "rsqrt": "rsqrt"}
_INTEGER_OPCODES = {
    "eq": "icmp eq",
    "ne": "icmp ne",
    **{n: n for n in ("add", "sub", "mul", "and", "or", "xor")},
}
_SUFFIXES = {"half": "f16", "bfloat": "bf16", "float": "f32", "double": "f64"}


@lowers(*ARITHMETIC)
def _arithmetic(emitter: Emitter, op: Op) -> Registers:
    writer, dtype, precise = emitter.writer, op.operands[0].dtype, emitter.options.precise
    rows = list(zip(*(emitter.spread(operand, op.result) for operand in op.operands)))
    if not dtype.is_float:
        return _once_each(rows, lambda *row: integer(writer, op.kind, dtype, *row))
    # An fma worked in f32 would round twice, which is harmless only for the simpler ops.
    if dtype.bits >= 32 or op.kind == "fma":
        return _once_each(rows, lambda *row: floating(writer, op.kind, precise, *row))

    def widened(*row: Register) -> Register:
        return floating(
            writer, op.kind, precise, *(writer.convert("fpext", r, "float") for r in row)
        )

    results = _once_each(rows, widened)
    return results if ARITHMETIC[op.kind].compares else _narrowed(writer, results, op.result.dtype)


def _once_each(rows: list[tuple[Register, ...]], compute: Callable[..., Register]) -> Registers:
    """Broadcasting repeats operands, and so results."""
    results = {row: compute(*row) for row in dict.fromkeys(rows)}
    return [results[row] for row in rows]


def floating(writer: Writer, kind: str, precise: bool, *operands: Register) -> Register:
    first, type = operands[0], operands[0].type
    if kind in _FUSABLE:
        return writer.binary(_FUSABLE[kind] + ("" if precise else " contract"), *operands)
    if kind in _FLOAT_OPCODES:
        return writer.binary(_FLOAT_OPCODES[kind], *operands)
    if kind == "neg":
        return writer.value(type, f"fneg {first}")
    if kind in _FLOAT_INTRINSICS:
        return writer.call(type, f"llvm.{_FLOAT_INTRINSICS[kind]}.{_SUFFIXES[type]}", *operands)
    if kind in _APPROXIMATE and type == "float" and not precise:
        if kind == "exp":
            first = writer.binary(
                "fmul contract", first, constant(Constant(math.log2(math.e), f32))
            )
        # Flushing costs exp only results under 2^-126, but would cost rsqrt its small inputs.
        instruction = f"{_APPROXIMATE[kind]}.approx{'' if kind == 'rsqrt' else '.ftz'}.f32"
        return writer.asm(f"{instruction} $0, #0;", first, outputs=[type], is_pure=True)[0]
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


def _narrowed(writer: Writer, floats: Registers, dtype: DType) -> Registers:
    """Round f32s to a 16-bit type, in pairs, which take one instruction."""
    type, distinct = llvm_type(dtype), list(dict.fromkeys(floats))
    narrow: Registers = []
    for pair in zip(distinct[::2], distinct[1::2]):
        narrow += writer.elements(writer.convert("fptrunc", writer.vector(pair), f"<2 x {type}>"))
    narrow += [writer.convert("fptrunc", last, type) for last in distinct[len(narrow) :]]
    results = dict(zip(distinct, narrow))
    return [results[register] for register in floats]


def cast(writer: Writer, registers: Registers, source: DType, result: DType) -> Registers:
    if source is result:
        return registers
    if source.is_float and source.bits < 32:
        return cast(writer, [writer.convert("fpext", r, "float") for r in registers], f32, result)
    if source is f32 and result.is_float and result.bits < 32:
        return _narrowed(writer, registers, result)
    if result is bf16:
        return _narrowed(writer, [_round_to_odd(writer, r, source) for r in registers], result)
    return _once_each([(r,) for r in registers], lambda r: _convert(writer, r, source, result))


def _convert(writer: Writer, value: Register, source: DType, result: DType) -> Register:
    type, widens = llvm_type(result), result.bits > source.bits
    if result.kind == "bool":
        zero = constant(Constant(0, source))
        return writer.binary("fcmp une" if source.is_float else "icmp ne", value, zero)
    if source.is_float and result.is_float:
        return writer.convert("fpext" if widens else "fptrunc", value, type)
    if source.is_float:
        sign = "s" if result.kind == "signed" else "u"
        return writer.call(type, f"llvm.fpto{sign}i.sat.{type}.{_SUFFIXES[value.type]}", value)
    if result.is_float:
        return writer.convert("sitofp" if source.kind == "signed" else "uitofp", value, type)
    extension = "sext" if source.kind == "signed" else "zext"
    return writer.convert(extension if widens else "trunc", value, type)


def _round_to_odd(writer: Writer, value: Register, source: DType) -> Register:
    """An f32 that rounds to the bf16 nearest `value`. The nearest f32 would round twice."""
    if source.bits < 32:
        return _convert(writer, value, source, f32)
    name = source.name.replace("i", "s")
    (cut,) = writer.asm(f"cvt.rz.f32.{name} $0, #0;", value, outputs=["float"], is_pure=True)
    back = _convert(writer, cut, f32, source)
    inexact = writer.binary("fcmp one" if source.is_float else "icmp ne", back, value)
    bits = writer.convert("bitcast", cut, "i32")
    odd = writer.binary("or", bits, writer.convert("zext", inexact, "i32"))
    return writer.convert("bitcast", odd, "float")


@lowers("cast")
def _cast(emitter: Emitter, op: Op) -> Registers:
    (source,) = op.operands
    return cast(emitter.writer, emitter[source], source.dtype, op.result.dtype)


@lowers("bitcast")
def _bitcast(emitter: Emitter, op: Op) -> Registers:
    type = llvm_type(op.result.dtype)
    return [emitter.writer.convert("bitcast", r, type) for r in emitter[op.operands[0]]]


@lowers("select")
def _select(emitter: Emitter, op: Op) -> Registers:
    rows = list(zip(*(emitter.spread(operand, op.result) for operand in op.operands)))
    return _once_each(rows, emitter.writer.select)
