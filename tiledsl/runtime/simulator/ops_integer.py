"""Integer arithmetic, logic and bit manipulation."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from .block import Block
from .instruction import Instruction, Run, decodes
from .reports import Unsupported
from .values import PRED, S32, TYPES, U32, UNSIGNED, Array, Lanes, Type, bits_of

_UNARY: dict[str, Callable[[Array], Array]] = {
    "neg": np.negative,
    "abs": np.abs,
    "not": np.invert,
    "cnot": lambda a: (a == 0).astype(a.dtype),
}

_BINARY: dict[str, Callable[[Array, Array], Array]] = {
    "add": np.add,
    "sub": np.subtract,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "rem": np.fmod,
    "div": lambda a, b: (a - np.fmod(a, b)) // b,
}

_REVERSED_BYTES = np.array([int(f"{byte:08b}"[::-1], 2) for byte in range(256)], np.uint8)


@decodes(" ".join(_UNARY), only="integers")
def _unary(instruction: Instruction) -> Run:
    return instruction.compute(_UNARY[instruction.name], instruction.type, instruction.type)


@decodes(" ".join(_BINARY), only="integers")
def _binary(instruction: Instruction) -> Run:
    return instruction.compute(_BINARY[instruction.name], *[instruction.type] * 3)


@decodes("min.relu max.relu", only="integers")
def _rectified(instruction: Instruction) -> Run:
    pick = _BINARY[instruction.name]
    return instruction.compute(lambda a, b: np.maximum(pick(a, b), 0), *[instruction.type] * 3)


@decodes("add.sat sub.sat", only="integers")
def _saturating(instruction: Instruction) -> Run:
    function = _BINARY[instruction.name]

    def saturating(a: Array, b: Array) -> Array:
        return function(a.astype(np.int64), b).clip(-(2**31), 2**31 - 1).astype(np.int32)

    return instruction.compute(saturating, S32, S32, S32)


def _widened(type_: Type) -> Type:
    return TYPES[f"{type_.name[0]}{2 * type_.bits}"]


def _high_product_64(a: Array, b: Array) -> Array:
    left, right, low = bits_of(a), bits_of(b), 0xFFFFFFFF
    middle = (left >> 32) * (right & low) + ((left & low) * (right & low) >> 32)
    other_middle = (left & low) * (right >> 32) + (middle & low)
    high = (left >> 32) * (right >> 32) + (middle >> 32) + (other_middle >> 32)
    # As unsigned, a negative factor is 2**64 too large.
    signed: Array = high.view(a.dtype) - b * (a < 0) - a * (b < 0)
    return signed


def _product(instruction: Instruction) -> tuple[Callable[[Array, Array], Array], Type]:
    type_, part = instruction.type, instruction.choice("lo hi wide")
    if part == "lo":
        return np.multiply, type_
    if type_.bits == 64:
        if part == "wide":
            raise Unsupported
        return _high_product_64, type_
    wide = _widened(type_)
    if part == "wide":
        return lambda a, b: a.astype(wide.dtype) * b, wide
    return lambda a, b: (a.astype(wide.dtype) * b >> type_.bits).astype(type_.dtype), type_


@decodes("mul", "lo hi wide", only="integers")
def _mul(instruction: Instruction) -> Run:
    multiply, result = _product(instruction)
    return instruction.compute(multiply, result, instruction.type, instruction.type)


@decodes("mad", "lo hi wide", only="integers")
def _mad(instruction: Instruction) -> Run:
    (multiply, result), type_ = _product(instruction), instruction.type
    return instruction.compute(lambda a, b, c: multiply(a, b) + c, result, type_, type_, result)


@decodes("add.cc sub.cc mad.lo.cc mad.hi.cc addc subc madc", "cc lo hi", only="integers")
def _with_carry(instruction: Instruction) -> Run:
    type_, name = instruction.type, instruction.name
    flag = instruction.slots.special("the carry flag", bits=1)
    read_carry, write_carry = instruction.reader(flag, PRED), instruction.writer(flag, PRED)
    write = instruction.destination(0, type_)
    reads = [instruction.reader(operand, type_) for operand in instruction.operands[1:]]
    multiply = _product(instruction)[0] if name.startswith("mad") else None
    takes_carry, gives_carry = name.endswith("c"), instruction.has("cc")

    def run(block: Block, lanes: Lanes) -> None:
        registers = block.registers
        *factors, last = [read(registers) for read in reads]
        a, b = bits_of(multiply(*factors) if multiply else factors[0]), bits_of(last)
        carry = read_carry(registers) & takes_carry
        if name.startswith("sub"):
            result, carry = a - b - carry, (a < b) | (carry & (a == b))
        else:
            result = a + b + carry
            carry = (result < a) | (carry & (result == a))
        write(registers, lanes, result)
        if gives_carry:
            write_carry(registers, lanes, carry)

    return run


@decodes("shl shr", only="integers")
def _shift(instruction: Instruction) -> Run:
    type_ = instruction.type
    shift = np.left_shift if instruction.name == "shl" else np.right_shift
    limit = np.uint32(type_.bits)
    return instruction.compute(
        lambda a, count: shift(a, np.minimum(count, limit).astype(type_.dtype)), type_, type_, U32
    )


def _joined(low: Array, high: Array) -> Array:
    joined: Array = high.astype(np.uint64) << 32 | low
    return joined


@decodes("shf", "l r wrap clamp", only="integers")
def _funnel_shift(instruction: Instruction) -> Run:
    goes_left, wraps = instruction.has("l"), instruction.has("wrap")

    def shift(low: Array, high: Array, count: Array) -> Array:
        count = count & 31 if wraps else np.minimum(count, 32)
        return (_joined(low, high) >> (32 - count if goes_left else count)).astype(np.uint32)

    return instruction.compute(shift, U32, U32, U32, U32)


@decodes("prmt", only="integers")
def _permute_bytes(instruction: Instruction) -> Run:
    nibbles = np.array([0, 4, 8, 12], np.uint32)

    def permute(low: Array, high: Array, control: Array) -> Array:
        selectors = control[:, None] >> nibbles
        picked = (_joined(low, high)[:, None] >> (selectors & 7) * 8).astype(np.int8)
        return np.where(selectors & 8, picked >> 7, picked).view(np.uint32).reshape(-1)

    return instruction.compute(permute, U32, U32, U32, U32)


@decodes("lop3", only="integers")
def _lookup_logic(instruction: Instruction) -> Run:
    table = instruction.integer(4)

    def look_up(a: Array, b: Array, c: Array, _: Array) -> Array:
        result = np.zeros_like(a)
        for row in range(8):
            if table >> row & 1:
                result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        return result

    return instruction.compute(look_up, U32, U32, U32, U32, U32)


def _low_bits(count: Array) -> Array:
    mask: Array = ~(~np.zeros_like(count) << count)
    return mask


@decodes("bfe", only="integers")
def _extract_field(instruction: Instruction) -> Run:
    type_ = instruction.type

    def extract(a: Array, start: Array, length: Array) -> Array:
        start = np.minimum(start & 0xFF, type_.bits).astype(a.dtype)
        length = np.minimum(length & 0xFF, type_.bits).astype(a.dtype)
        # Shifting to the top and back extends the field as its type asks.
        spare = type_.bits - length
        field: Array = a >> start << spare >> spare
        return field

    return instruction.compute(extract, type_, type_, U32, U32)


@decodes("bfi", only="integers")
def _insert_field(instruction: Instruction) -> Run:
    type_ = instruction.type

    def insert(field: Array, base: Array, start: Array, length: Array) -> Array:
        start = (start & 0xFF).astype(base.dtype)
        mask = _low_bits((length & 0xFF).astype(base.dtype)) << start
        result: Array = base & ~mask | field << start & mask
        return result

    return instruction.compute(insert, type_, type_, type_, U32, U32)


@decodes("szext", "wrap clamp", only="integers")
def _extend(instruction: Instruction) -> Run:
    type_, wraps = instruction.type, instruction.has("wrap")

    def extend(a: Array, length: Array) -> Array:
        spare = (32 - (length & 31 if wraps else np.minimum(length, 32))).astype(a.dtype)
        extended: Array = a << spare >> spare
        return extended

    return instruction.compute(extend, type_, type_, U32)


def _bit_length(a: Array) -> Array:
    for power in range((8 * a.itemsize).bit_length() - 1):
        a = a | a >> (1 << power)
    return np.bitwise_count(a).astype(np.uint32)


@decodes("popc clz", only="integers")
def _count_bits(instruction: Instruction) -> Run:
    type_ = instruction.type
    if instruction.name == "popc":
        return instruction.compute(lambda a: np.bitwise_count(a).astype(np.uint32), U32, type_)
    return instruction.compute(lambda a: type_.bits - _bit_length(a), U32, type_)


@decodes("bfind", "shiftamt", only="integers")
def _find_top_bit(instruction: Instruction) -> Run:
    type_, from_top = instruction.type, instruction.has("shiftamt")

    def find(a: Array) -> Array:
        length = _bit_length(bits_of(np.where(a < 0, ~a, a)))
        return np.where(from_top & (length > 0), type_.bits - length, length - 1)

    return instruction.compute(find, U32, type_)


@decodes("brev", only="integers")
def _reverse_bits(instruction: Instruction) -> Run:
    type_ = UNSIGNED[instruction.type.bits]
    return instruction.compute(
        lambda a: _REVERSED_BYTES[a.byteswap().view(np.uint8)].view(a.dtype), type_, type_
    )
