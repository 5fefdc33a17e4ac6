"""Moves, conversions, comparisons and selection."""

from __future__ import annotations

from collections.abc import Callable

import ml_dtypes
import numpy as np

from .block import Block
from .instruction import Instruction, Run, decodes
from .memory import PARAMETERS_AT, WINDOWS
from .reports import Unsupported
from .rounding import flush_subnormals, round_to, saturate, to_tf32, two_sum
from .values import F32, PRED, TYPES, UNSIGNED, Array, Lanes, Type, bits_of

_TO_INTEGRAL: dict[str, Callable[[Array], Array]] = {
    "rni": np.rint,
    "rzi": np.trunc,
    "rmi": np.floor,
    "rpi": np.ceil,
}

_COMPARISONS: dict[str, Callable[[Array, Array], Array]] = {
    "eq": np.equal,
    "ne": lambda a, b: (a < b) | (a > b),
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "lo": np.less,
    "ls": np.less_equal,
    "hi": np.greater,
    "hs": np.greater_equal,
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": np.not_equal,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: ~(np.isnan(a) | np.isnan(b)),
    "nan": lambda a, b: np.isnan(a) | np.isnan(b),
}
_COMPARISON_NAMES = " ".join(_COMPARISONS)

_CONNECTIVES: dict[str, Callable[[Array, Array], Array]] = {
    "and": np.logical_and,
    "or": np.logical_or,
    "xor": np.logical_xor,
}


@decodes("mov")
def _move(instruction: Instruction) -> Run:
    type_, targets, sources = instruction.type, instruction.vector(0), instruction.vector(1)
    if len(targets) == len(sources) == 1:
        read, write = instruction.reader(sources[0], type_), instruction.writer(targets[0], type_)
        return lambda block, lanes: write(block.registers, lanes, read(block.registers))

    source_type, target_type = (UNSIGNED[type_.bits // len(side)] for side in (sources, targets))
    reads = [instruction.reader(source, source_type) for source in sources]
    writes = [instruction.writer(target, target_type) for target in targets]

    def regroup(block: Block, lanes: Lanes) -> None:
        whole = np.array([read(block.registers) for read in reads]).T.copy()
        for write_part, part in zip(writes, whole.view(target_type.dtype).T.copy()):
            write_part(block.registers, lanes, part)

    return regroup


@decodes("cvta", "to global shared local const param")
def _convert_address(instruction: Instruction) -> Run:
    type_ = instruction.type
    if instruction.has("param") and not instruction.has("to"):  # It may have been held in 32 bits.
        return instruction.compute(lambda address: address | PARAMETERS_AT, type_, type_)
    window = WINDOWS.get(instruction.choice("global shared local const param"), 0)
    shift = (-window if instruction.has("to") else window) % (1 << type_.bits)
    return instruction.compute(lambda address: address + shift, type_, type_)


def _integer_to_integer(result: Type, source: Type, saturates: bool) -> Callable[[Array], Array]:
    if not saturates:
        return lambda x: x.astype(result.dtype)
    ours, theirs = np.iinfo(result.dtype), np.iinfo(source.dtype)
    low, high = max(ours.min, theirs.min), min(ours.max, theirs.max)
    return lambda x: x.clip(low, high).astype(result.dtype)


def _float_to_integer(instruction: Instruction, result: Type) -> Callable[[Array], Array]:
    to_integral = _TO_INTEGRAL[instruction.choice(" ".join(_TO_INTEGRAL))]
    limits, scalar = np.iinfo(result.dtype), result.dtype.type
    # NaN gives zero, except that 64-bit sources and results give only the top bit.
    is_wide = 64 in (result.bits, instruction.type.bits)
    for_nan = np.array(is_wide << result.bits - 1, UNSIGNED[result.bits].dtype).view(result.dtype)
    flushes = instruction.has("ftz")

    def convert(x: Array) -> Array:
        whole = to_integral((flush_subnormals(x) if flushes else x).astype(np.float64))
        converted = np.maximum(whole, limits.min).astype(result.dtype)
        converted[whole >= float(limits.max)] = scalar(limits.max)
        converted[np.isnan(whole)] = for_nan
        return converted

    return convert


def _to_float(instruction: Instruction, result: Type, source: Type) -> Callable[[Array], Array]:
    mode = instruction.choice("rn rz rm rp", "rn")
    to_integral = _TO_INTEGRAL.get(instruction.choice(" ".join(_TO_INTEGRAL), ""))
    flushes, saturates, rectifies, stays_finite = (
        instruction.has(word) for word in ("ftz", "sat", "relu", "satfinite")
    )
    is_direct = mode == "rn" and source.is_float and source.bits <= 32 and F32 in (source, result)
    largest = (bits_of(np.array([np.inf], result.dtype)) - 1).view(result.dtype)

    def convert(x: Array) -> Array:
        if flushes and source is F32:
            x = flush_subnormals(x)
        if to_integral is not None:
            y = to_integral(x.astype(np.float64)).astype(result.dtype)
        elif is_direct:
            y = x.astype(result.dtype)
        elif source.bits == 64 and not source.is_float:
            high, low = (x >> 32).astype(np.float64) * 2.0**32, (x & 0xFFFFFFFF).astype(np.float64)
            y = round_to(result.dtype, mode, *two_sum(high, low))
        else:
            y = round_to(result.dtype, mode, x.astype(np.float64))
        if flushes and result is F32:
            y = flush_subnormals(y)
        if rectifies:
            y = np.maximum(y, np.zeros_like(y))
        if stays_finite:
            y = np.minimum(np.maximum(y, -largest), largest)
        return saturate(y) if saturates else y

    return convert


def _to_fp8(result: Type) -> Callable[[Array], Array]:
    """PTX has only the form that rounds to nearest and saturates."""
    largest = float(ml_dtypes.finfo(result.dtype).max)
    return lambda x: x.clip(-largest, largest).astype(result.dtype)


@decodes("cvt", "rn rz rm rp rni rzi rmi rpi ftz sat relu satfinite")
def _convert(instruction: Instruction) -> Run:
    result, source = instruction.types
    if result.is_packed:
        if source is not F32:
            raise Unsupported
        half = TYPES[result.name.removesuffix("x2")]
        convert = _to_fp8(half) if half.bits == 8 else _to_float(instruction, half, source)
        return instruction.compute(
            lambda high, low: convert(np.array([low, high]).T.reshape(-1)), result, F32, F32
        )
    if result.name == "tf32":
        if source is not F32 or not instruction.has("rn"):
            raise Unsupported
        convert = to_tf32
    elif result.is_float:
        convert = _to_float(instruction, result, source)
    elif source.is_float:
        convert = _float_to_integer(instruction, result)
    else:
        convert = _integer_to_integer(result, source, instruction.has("sat"))
    return instruction.compute(convert, result, source)


def _comparison(instruction: Instruction) -> Callable[[Array, Array], Array]:
    name = instruction.choice(_COMPARISON_NAMES)
    compare = _COMPARISONS["neu" if name == "ne" and not instruction.type.is_float else name]
    if instruction.has("ftz"):
        return lambda a, b: compare(flush_subnormals(a), flush_subnormals(b))
    return compare


@decodes("setp", f"{_COMPARISON_NAMES} and or xor ftz")
def _set_predicate(instruction: Instruction) -> Run:
    type_, compare = instruction.type, _comparison(instruction)
    connect = _CONNECTIVES.get(instruction.choice("and or xor", ""))
    if connect is None and len(instruction.vector(0)) == 1 and not type_.is_packed:
        return instruction.compute(compare, PRED, type_, type_)
    writes = [instruction.writer(target, PRED) for target in instruction.vector(0)]
    left, right = instruction.source(1, type_), instruction.source(2, type_)
    read_other = instruction.source(3, PRED) if connect else None

    def run(block: Block, lanes: Lanes) -> None:
        registers = block.registers
        outcome = compare(left(registers), right(registers))
        pair = outcome.reshape(-1, 2).T.copy() if type_.is_packed else np.array([outcome, ~outcome])
        if connect and read_other:
            pair = connect(pair, read_other(registers))
        for write, values in zip(writes, pair):
            write(registers, lanes, values)

    return run


@decodes("set", f"{_COMPARISON_NAMES} ftz")
def _set(instruction: Instruction) -> Run:
    (result, source), compare = instruction.types, _comparison(instruction)
    if result.is_float:
        true = bits_of(np.ones(1, result.dtype))
    else:
        true = ~np.zeros(1, UNSIGNED[result.bits // (1 + source.is_packed)].dtype)
    whole = UNSIGNED[result.bits]
    return instruction.compute(
        lambda a, b: (compare(a, b) * true).view(whole.dtype), whole, source, source
    )


@decodes("selp")
def _select(instruction: Instruction) -> Run:
    type_ = instruction.type

    def select(if_true: Array, if_false: Array, condition: Array) -> Array:
        return np.where(condition, if_true, if_false)

    return instruction.compute(select, type_, type_, type_, PRED)
