"""Floating-point arithmetic. An `.approx` instruction gives the correctly rounded result."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from .instruction import Instruction, Run, decodes
from .reports import Unsupported
from .rounding import flush_subnormals, fused_multiply_add, round_to, saturate
from .values import F64, PRED, Array, bits_of

_ROUNDINGS = "rn rz rm rp"

_FUNCTIONS: dict[str, Callable[..., Array]] = {
    "div": np.divide,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
}


def _compute(instruction: Instruction, function: Callable[..., Array], arity: int) -> Run:
    """Applies `function` with the modifiers that act on its operands and its result."""
    flushes, saturates, rectifies = (instruction.has(word) for word in ("ftz", "sat", "relu"))

    def modified(*operands: Array) -> Array:
        if flushes:
            result = flush_subnormals(function(*map(flush_subnormals, operands)))
        else:
            result = function(*operands)
        if rectifies:
            result = np.maximum(result, np.zeros_like(result))
        return saturate(result) if saturates else result

    chosen = modified if flushes or saturates or rectifies else function
    result, source = instruction.types[0], instruction.type
    if source is result:
        return instruction.compute(chosen, result, *[source] * arity)

    # In mixed precision, such as add.f32.f16, the last operand has the type of the result.
    def widened(*operands: Array) -> Array:
        return chosen(*[operand.astype(result.dtype) for operand in operands])

    return instruction.compute(widened, result, *[source] * (arity - 1), result)


@decodes("add sub mul", f"{_ROUNDINGS} ftz sat", only="floats")
def _basic(instruction: Instruction) -> Run:
    name, mode = instruction.name, instruction.choice(_ROUNDINGS, "rn")
    if mode == "rn":
        return _compute(instruction, {"add": np.add, "sub": np.subtract}.get(name, np.multiply), 2)

    def directed(a: Array, b: Array) -> Array:
        if name == "mul":
            # Adding this zero keeps the sign of a zero product.
            return fused_multiply_add(a, b, np.full_like(a, 0.0 if mode == "rm" else -0.0), mode)
        return fused_multiply_add(a, np.ones_like(a), b if name == "add" else -b, mode)

    return _compute(instruction, directed, 2)


@decodes("fma mad", f"{_ROUNDINGS} ftz sat relu", only="floats")
def _fma(instruction: Instruction) -> Run:
    mode = instruction.choice(_ROUNDINGS)
    return _compute(instruction, lambda a, b, c: fused_multiply_add(a, b, c, mode), 3)


@decodes(" ".join(_FUNCTIONS), f"{_ROUNDINGS} approx full ftz", only="floats")
def _function(instruction: Instruction) -> Run:
    function, dtype = _FUNCTIONS[instruction.name], instruction.type.dtype
    mode = instruction.choice(_ROUNDINGS, "rn")
    if instruction.type is F64 and mode != "rn":
        raise Unsupported

    def rounded(*operands: Array) -> Array:
        return round_to(dtype, mode, function(*[x.astype(np.float64) for x in operands]))

    def approximate_quotient(a: Array, b: Array) -> Array:
        # It multiplies by a reciprocal, which is flushed to zero for so large a divisor.
        return np.where(abs(b) > 2.0**126, a * np.copysign(np.float32(0), b), a / b)

    if instruction.name != "div":
        return _compute(instruction, rounded, 1)
    return _compute(instruction, approximate_quotient if instruction.has("approx") else rounded, 2)


@decodes("neg abs", "ftz", only="floats")
def _sign(instruction: Instruction) -> Run:
    return _compute(instruction, np.negative if instruction.name == "neg" else np.abs, 1)


@decodes("copysign", only="floats")
def _copysign(instruction: Instruction) -> Run:
    return _compute(instruction, lambda sign, magnitude: np.copysign(magnitude, sign), 2)


@decodes("min max", "ftz NaN", only="floats")
def _extremum(instruction: Instruction) -> Run:
    is_min = instruction.name == "min"
    keeps_nan, ignores_nan = (np.minimum, np.fmin) if is_min else (np.maximum, np.fmax)
    pick = keeps_nan if instruction.has("NaN") else ignores_nan
    # Equal operands differ at most in the sign of a zero, and -0 is the lesser.
    break_tie = np.bitwise_or if is_min else np.bitwise_and

    def extremum(a: Array, b: Array, *more: Array) -> Array:
        result = np.where(a == b, break_tie(bits_of(a), bits_of(b)).view(a.dtype), pick(a, b))
        return extremum(result, *more) if more else result

    return _compute(instruction, extremum, max(len(instruction.operands) - 1, 2))


@decodes("testp", "finite infinite number notanumber normal subnormal", only="floats")
def _testp(instruction: Instruction) -> Run:
    smallest = np.finfo(instruction.type.dtype).smallest_normal
    tests: dict[str, Callable[[Array], Array]] = {
        "finite": np.isfinite,
        "infinite": np.isinf,
        "number": lambda x: ~np.isnan(x),
        "notanumber": np.isnan,
        "normal": lambda x: np.isfinite(x) & ((abs(x) >= smallest) | (x == 0)),
        "subnormal": lambda x: (abs(x) < smallest) & (x != 0),
    }
    return instruction.compute(tests[instruction.choice(" ".join(tests))], PRED, instruction.type)
