"""Lowers casts. Each rounds once, and those to integers and to fp8 saturate."""

from __future__ import annotations

from collections.abc import Callable

from ...ir.core import Constant, Op
from ...ir.dtypes import (
    TF32_SPARE_BITS,
    DType,
    bf16,
    f8e5m2,
    f16,
    f32,
    float_format,
    i32,
    i64,
    largest,
    tf32,
    u32,
)
from .state import Emitter, Registers, constant, llvm_type, lowers
from .writer import Index, Register, Writer, literal

SUFFIXES = {"half": "f16", "bfloat": "bf16", "float": "f32", "double": "f64"}
_F32_MANTISSA_BITS = 23


def once_each(rows: list[tuple[Register, ...]], compute: Callable[..., Register]) -> Registers:
    """Broadcasting repeats operands, and so results."""
    results = {row: compute(*row) for row in dict.fromkeys(rows)}
    return [results[row] for row in rows]


def _in_pairs(
    writer: Writer, values: Registers, convert: Callable[[tuple[Register, Register]], Register]
) -> Registers:
    """Two are converted at once."""
    distinct = list(dict.fromkeys(values))
    pairs = zip(distinct[::2], distinct[1::2] + distinct[-1:])
    results = dict(
        zip(distinct, (each for pair in pairs for each in writer.elements(convert(pair))))
    )
    return [results[register] for register in values]


def narrowed(writer: Writer, floats: Registers, dtype: DType) -> Registers:
    """f32s as f16 or bf16."""
    type = f"<2 x {llvm_type(dtype)}>"
    return _in_pairs(
        writer, floats, lambda pair: writer.convert("fptrunc", writer.vector(pair), type)
    )


def widened(writer: Writer, value: Register) -> Register:
    """An f16 or a bf16 as f32. LLVM would first move the upper bf16 of a word down."""
    if value not in writer.halves:
        return writer.convert("fpext", value, "float")
    word, is_upper = writer.halves[value]
    bits = writer.binary("and", word, -1 << 16) if is_upper else writer.binary("shl", word, 16)
    return writer.convert("bitcast", bits, "float")


def cast(emitter: Emitter, registers: Registers, source: DType, result: DType) -> Registers:
    writer = emitter.writer

    def each(convert: Callable[[Register], Register]) -> Registers:
        return once_each([(register,) for register in registers], convert)

    if source is result:
        return registers
    if source is tf32:
        return cast(emitter, registers, f32, result)
    if source.is_fp8:
        return cast(emitter, each(lambda r: _from_fp8(writer, r, source)), f16, result)
    if source.is_float and source.bits < 32:
        return cast(emitter, each(lambda r: widened(writer, r)), f32, result)
    if (
        source.is_integer
        and (source.bits, result) == (8, bf16)
        and emitter.target.has_narrow_floats
    ):
        return _in_pairs(writer, registers, lambda pair: _bytes_to_bf16(writer, pair, source))
    if source is not f32 and (result is bf16 or result.is_storage):
        return cast(emitter, each(lambda r: _round_to_odd(writer, r, source)), f32, result)
    if result is tf32 and emitter.target.has_narrow_floats:
        text = "cvt.rn.tf32.f32 $0, #0;"
        return each(lambda r: writer.asm(text, r, outputs=["float"], is_pure=True)[0])
    if result is tf32:
        return each(lambda r: _to_tf32(writer, r))
    if result.is_fp8 and emitter.target.has_narrow_floats:
        return _in_pairs(writer, registers, lambda pair: _to_fp8_by_hardware(writer, pair, result))
    if result.is_fp8:
        return each(lambda r: _to_fp8(writer, r, result))
    if source is f32 and result.is_float and result.bits < 32:
        return narrowed(writer, registers, result)
    return each(lambda r: _convert(writer, r, source, result))


def _bytes_to_bf16(writer: Writer, pair: tuple[Register, Register], source: DType) -> Register:
    """Seven bits fit the mantissa of 128, and the eighth doubles it. A conversion is far slower."""
    both = writer.convert("zext", writer.convert("bitcast", writer.vector(pair), "i16"), "i32")
    (halves,) = writer.asm("prmt.b32 $0, #0, 0, 0x4140;", both, outputs=["i32"], is_pure=True)

    def in_128(mask: int) -> Register:
        text = f"lop3.b32 $0, #0, {mask * 0x1_0001}, 0x43004300, 234;"
        (word,) = writer.asm(text, halves, outputs=["i32"], is_pure=True)
        return writer.convert("bitcast", word, "<2 x bfloat>")

    low, top = in_128(0x7F), in_128(0x80)
    if source.kind != "signed":
        top = writer.binary("fsub", writer.vector([constant(Constant(256, bf16))] * 2), top)
    return writer.binary("fsub", low, top)


def _bits(writer: Writer, value: Register) -> Index:
    return Index(writer, writer.convert("bitcast", value, "i32"))


def _without_low_bits(bits: Index, count: int) -> Index:
    """A shift to the right that rounds to nearest even."""
    return (bits + ((1 << count - 1) - 1) + (bits // (1 << count) & 1)) // (1 << count)


def _to_tf32(writer: Writer, value: Register) -> Register:
    rounded = _without_low_bits(_bits(writer, value), TF32_SPARE_BITS) * (1 << TF32_SPARE_BITS)
    result = writer.convert("bitcast", rounded.register, "float")
    return writer.select(writer.binary("fcmp uno", value, value), _f32(float("nan")), result)


def _f32(number: float) -> Register:
    return constant(Constant(number, f32))


def _from_fp8(writer: Writer, value: Register, source: DType) -> Register:
    """The f16 of the same value. An e5m2 is just its top byte."""
    bits = Index(writer, writer.convert("zext", value, "i16"))
    if source is f8e5m2:
        return writer.convert("bitcast", (bits * 256).register, "half")
    moved = (bits & 0x7F) * 128 | (bits & 0x80) * 256
    scaled = writer.binary(
        "fmul", writer.convert("bitcast", moved.register, "half"), constant(Constant(256, f16))
    )
    return writer.select(
        (bits & 0x7F).compare("eq", 0x7F), constant(Constant(float("nan"), f16)), scaled
    )


def _to_fp8(writer: Writer, value: Register, result: DType) -> Register:
    limits = float_format(result)
    mantissa_bits, least_exponent = int(limits.nmant), int(limits.minexp)
    size = writer.call("float", "llvm.fabs.f32", value)
    size = writer.call("float", "llvm.minnum.f32", size, _f32(largest(result)))
    rebased = _bits(writer, size) - (126 + least_exponent << _F32_MANTISSA_BITS)
    normal = _without_low_bits(rebased, _F32_MANTISSA_BITS - mantissa_bits)
    # Adding this leaves a subnormal's rounded digits at the bottom of the sum.
    lever = _f32(2.0 ** (_F32_MANTISSA_BITS + least_exponent - mantissa_bits))
    subnormal = _bits(writer, writer.binary("fadd", size, lever)) - _bits(writer, lever)
    is_small = writer.binary("fcmp olt", size, _f32(2.0**least_exponent))
    code = writer.select(is_small, subnormal.register, normal.register)
    code = writer.select(writer.binary("fcmp uno", value, value), literal(0x7F), code)
    return writer.convert(
        "trunc", (_bits(writer, value) // (1 << 24) & 0x80 | Index(writer, code)).register, "i8"
    )


def _to_fp8_by_hardware(writer: Writer, pair: tuple[Register, Register], result: DType) -> Register:
    text = f"cvt.rn.satfinite.{result.name.removeprefix('f8')}x2.f32 $0, #1, #0;"
    (both,) = writer.asm(text, *pair, outputs=["i16"], is_pure=True)
    return writer.convert("bitcast", both, "<2 x i8>")


def _convert(writer: Writer, value: Register, source: DType, result: DType) -> Register:
    type, widens = llvm_type(result), result.bits > source.bits
    if result.kind == "bool":
        zero = constant(Constant(0, source))
        return writer.binary("fcmp une" if source.is_float else "icmp ne", value, zero)
    if source.is_float and result.is_float:
        return writer.convert("fpext" if widens else "fptrunc", value, type)
    if source is f32 and result.bits <= 32:
        return _truncated(writer, value, result)
    if source.is_float:
        sign = "s" if result.kind == "signed" else "u"
        return writer.call(type, f"llvm.fpto{sign}i.sat.{type}.{SUFFIXES[value.type]}", value)
    if result.is_float:
        return writer.convert("sitofp" if source.kind == "signed" else "uitofp", value, type)
    extension = "sext" if source.kind == "signed" else "zext"
    return writer.convert(extension if widens else "trunc", value, type)


def _truncated(writer: Writer, value: Register, result: DType) -> Register:
    """The instruction saturates, and gives 0 for NaN. LLVM's own would test for all that again."""
    text = f"cvt.rzi.{'u32' if result is u32 else 's32'}.f32 $0, #0;"
    whole = Index(writer, writer.asm(text, value, outputs=["i32"], is_pure=True)[0])
    if result.bits < 32:
        whole = whole.at_least(result.limits[0]).at_most(result.limits[1])
    return writer.convert("trunc", whole.register, llvm_type(result))


def _round_to_odd(writer: Writer, value: Register, source: DType) -> Register:
    """An f32 that rounds to the narrow float nearest `value`. The nearest f32 would round twice."""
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
    results = cast(emitter, emitter[source], source.dtype, op.result.dtype)
    if (source.dtype, op.result.dtype) == (i32, i64):
        emitter.offsets.widened.update(zip(results, emitter[source]))
    return results
