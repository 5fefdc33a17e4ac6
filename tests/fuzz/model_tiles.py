"""An eager NumPy model of tiles, which shares no code with the compiler.

A kernel's text runs as plain Python, with `language` standing in for the `tile` module.
"""

import functools
import math
import operator
import types

import numpy as np
from fuzz.model_numbers import (
    BOOL,
    DTYPES,
    F32,
    F64,
    I64,
    TF32,
    Undefined,
    always_fits,
    cast,
    finite_size,
    is_float,
    is_fp8,
    join,
    level,
    quantum,
    rounded_at_random,
    ulps,
)

language = types.SimpleNamespace(**DTYPES, Out=None, Mut=None, Tensor=None, precise=False)
language.Pointer, language.static_range = dict.fromkeys(DTYPES.values()), range
language.static = lambda n: n
LOOSE = "loose"
"""Among the axes of a gap: the language says which positions it has, but not what it lies along."""
MAY_FUSE = 5e-324
"""The slack of a product that is right as it stands, but that a later sum may take unrounded."""


def provides(name, *, method=False):
    def register(function):
        setattr(language, name, function)
        if method:
            setattr(Tile, name, function)
        return function

    return register


class Tile:
    """`slack` bounds how far a device may be from `values`: 0 is exact, and infinity is unknown.

    A position that is unknown may also be missing.
    Each of `gaps` is the axes that it lies along, and a mask that is true where it does not lie.
    """

    twin = None
    """For an f32 that no operand asked for: the same computation in f64."""

    def __init__(self, values, gaps=(), slack=0.0):
        self.values = np.asarray(values)
        self.shape, self.ndim, self.dtype = self.values.shape, self.values.ndim, self.values.dtype
        self.size, self.slack = self.values.size, np.broadcast_to(slack, self.shape)
        merged = {}
        for axes, mask in gaps:
            along = {LOOSE, *range(self.ndim)} if LOOSE in axes else axes
            long = frozenset(axis for axis in along if axis == LOOSE or self.shape[axis] > 1)
            merged[long] = merged.get(long, True) & np.broadcast_to(mask, self.shape)
        self.gaps = list(merged.items())

    @property
    def present(self):
        return all_of([mask for _, mask in self.gaps], self.shape)

    @property
    def T(self):
        return permute(self, range(self.ndim)[::-1])

    def moved(self, move, destinations):
        """`move` rearranges an array, and `destinations` gives the new axes of an old one."""
        gaps = [
            (axes if LOOSE in axes else {n for a in axes for n in destinations(a)}, move(mask))
            for axes, mask in self.gaps
        ]
        return Tile(move(self.values), gaps, move(self.slack))

    def astype(self, dtype, random=None):
        dtype = np.dtype(dtype)
        if random is not None:
            return positionwise(lambda x, bits: rounded_at_random(x, dtype, bits), [self, random])
        if self.twin is not None:
            return (
                self.twin
                if dtype == F64
                else Tile(self.values, self.gaps, self.slack).astype(dtype)
            )
        if dtype == self.dtype:
            return self
        return Tile(cast(self.values, dtype), self.gaps, unknown_where(self.slack > 0))

    def bitcast(self, dtype):
        # The sign of a zero and the bits of a NaN are not modelled.
        is_open = is_float(self.dtype) & ~(np.abs(cast(self.values, F64)) > 0)
        slack = unknown_where(is_open | (self.slack > 0))
        values = np.array(self.values, order="C").view(dtype)
        if values.shape == self.shape:
            return Tile(values, self.gaps, slack)

        def by_bytes(array):
            return np.repeat(array, self.dtype.itemsize, -1).reshape(*values.shape, -1)

        return loosely(values, by_bytes(self.present).all(-1), by_bytes(slack).max(-1))

    def fill(self, value):
        values = np.where(self.present, self.values, as_tile(value, self.dtype).values)
        return Tile(values.astype(self.dtype), (), np.where(self.present, self.slack, 0))

    def __getitem__(self, key):
        items = key if isinstance(key, tuple) else (key,)
        items = tuple(int(item) if isinstance(item, Tile) else item for item in items)
        for axis, (place, item) in enumerate(p for p in enumerate(items) if p[1] is not None):
            if isinstance(item, int) and not -self.shape[axis] <= item < self.shape[axis]:
                gaps = [(axes, mask) for axes, mask in self.gaps if axis not in axes]
                is_open = any(LOOSE in axes for axes, _ in self.gaps)
                gaps = [(axes, mask) for axes, mask in gaps if LOOSE not in axes]
                zeros = Tile(np.zeros(self.shape, self.dtype), gaps, unknown_where(is_open))
                return zeros[(*items[:place], 0, *items[place + 1 :])]
        old, new, destinations = 0, 0, {}
        for item in (*items, *[slice(None)] * self.ndim):
            destinations[old] = [] if isinstance(item, int) else [new]
            old, new = old + (item is not None), new + (not isinstance(item, int))
        return self.moved(lambda array: array[(*items, ...)], destinations.get)

    def _known(self):
        if self.gaps or self.slack.any():
            raise Undefined("a condition or an index must be known")
        return self.values

    def __bool__(self):
        return bool(self._known())

    def __int__(self):
        return int(self._known())

    def __pow__(self, exponent):
        return functools.reduce(operator.mul, [self] * exponent)

    def __matmul__(self, other):
        return language.matmul(self, other)


def loosely(values, present, slack):
    return Tile(values, [] if np.all(present) else [({LOOSE}, present)], slack)


def all_of(masks, shape):
    return functools.reduce(operator.and_, masks, np.ones(shape, bool))


def unknown_where(mask):
    return np.where(mask, np.inf, 0.0)


def dtype_of(operand):
    return operand.dtype if isinstance(operand, Tile) else np.asarray(operand).dtype


def promote(*operands):
    dtype = functools.reduce(join, [o.dtype for o in operands if isinstance(o, Tile)], BOOL)
    highest = max(level(dtype_of(operand)) for operand in operands)
    return dtype if highest == level(dtype) else (BOOL, I64, F32)[highest]


def as_tile(operand, dtype):
    return (operand if isinstance(operand, Tile) else Tile(operand)).astype(dtype)


def positionwise(function, tiles, slack_of=None):
    shape = np.broadcast_shapes(*(tile.shape for tile in tiles))
    tiles = [broadcast(tile, shape) for tile in tiles]
    inputs = [tile.values for tile in tiles]
    values = np.asarray(function(*inputs))
    slack = slack_of(values, *inputs) if slack_of else 0.0
    slack = np.where(sum(tile.slack for tile in tiles) > 0, np.inf, slack)
    return Tile(values, [gap for tile in tiles for gap in tile.gaps], slack)


def with_twin(result, operands, again):
    floats = [o for o in operands if isinstance(o, Tile) and is_float(o.dtype)]
    if result.dtype == F32 and all(tile.twin is not None for tile in floats):
        result.twin = again(*(as_tile(operand, F64) for operand in operands))
    return result


def _in_python(exact, operands, dtype):
    """Integers of any size, which then wrap, or saturate if they are only chosen between."""
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max

    def one(a, b):
        result = exact(int(a), int(b))
        return (
            min(max(result, low), high)
            if exact in (min, max)
            else (result - low) % (high - low + 1) + low
        )

    tiles = [o if isinstance(o, Tile) else Tile(o) for o in operands]
    return positionwise(np.vectorize(one, otypes=[dtype]), tiles)


def elementwise(function, slack_of=None, *, floats=False, compares=False, exact=None):
    """`slack_of(result, *operands)` is asked only about floats, and `exact` about Python's ints."""

    def apply(*operands):
        dtype = promote(*operands)
        if any(is_fp8(dtype_of(operand)) for operand in operands):
            raise Undefined("fp8 has no arithmetic")
        dtype = F32 if dtype == TF32 or (floats and not is_float(dtype)) else dtype
        tiles = [as_tile(o, dtype) if isinstance(o, Tile) else o for o in operands]
        is_narrow = is_float(dtype) and dtype.itemsize < 4
        working = F32 if is_narrow else dtype
        if compares and not any(isinstance(o, Tile) and is_float(o.dtype) for o in operands):
            return positionwise(function, [o if isinstance(o, Tile) else Tile(o) for o in operands])
        if exact and dtype.kind in "iu" and not all(isinstance(o, Tile) for o in operands):
            return _in_python(exact, operands, dtype)

        def rounded(*inputs):
            return function(*inputs) if compares else cast(function(*inputs), dtype)

        tiles = [as_tile(tile, working) for tile in tiles]
        result = positionwise(rounded, tiles, slack_of if is_float(dtype) else None)
        return with_twin(result, operands, apply)

    return apply


def _product_slack(result, a, b):
    is_exact = always_fits(finite_size(a) * finite_size(b), quantum(a) * quantum(b), result.dtype)
    return np.where(is_exact | language.precise, 0, MAY_FUSE)


def _zero_divisor_slack(result, a, b):
    return unknown_where((b == 0) & (a != 0))


def _fma_slack(result, a, b, c):
    size = finite_size(a) * finite_size(b) + finite_size(c)
    is_exact = always_fits(size, np.minimum(quantum(a) * quantum(b), quantum(c)), F64)
    return np.where(is_exact, 0, ulps(2, size, result.dtype))


def _fma(a, b, c):
    return a.astype(F64) * b + c if is_float(a.dtype) else a * b + c


def approximate(function, error, *, may_flush=False):
    """`error(*operands)` is the most that f32 and f64 results may be off, in ulps."""

    def in_f64(*inputs):
        return function(*(values.astype(F64) for values in inputs))

    def slack_of(result, *inputs):
        wide, size = in_f64(*inputs), finite_size(in_f64(*inputs))
        # NumPy's own f64 functions are off by an ulp or two.
        count = {2: 1, 4: error(*inputs), 8: error(*inputs) + 2}[result.dtype.itemsize]
        flushes = may_flush or (result.dtype != F64 and not language.precise)
        flushed = float(np.finfo(inputs[0].dtype).tiny) * flushes
        signed_zero = (inputs[0] == 0) & (np.isinf(wide) | (len(inputs) > 1))
        return ulps(count, size, result.dtype) + flushed + unknown_where(signed_zero)

    return elementwise(in_f64, slack_of, floats=True)


def exp_error(x):
    """The fast exp rounds x * log2(e) first."""
    return 3 + (0 if language.precise or x.dtype == F64 else np.minimum(finite_size(x), 200))


_OPERATORS = {
    "add": elementwise(np.add),
    "sub": elementwise(np.subtract),
    "mul": elementwise(np.multiply, _product_slack),
    "truediv": elementwise(np.divide, _zero_divisor_slack, floats=True),
    "floordiv": elementwise(np.floor_divide, _zero_divisor_slack, exact=lambda a, b: b and a // b),
    "mod": elementwise(np.mod, exact=lambda a, b: b and a % b),
    "and": elementwise(np.bitwise_and),
    "or": elementwise(np.bitwise_or),
    "xor": elementwise(np.bitwise_xor),
    "lshift": elementwise(np.left_shift, exact=lambda a, b: a << b if 0 <= b < 64 else 0),
    "rshift": elementwise(np.right_shift, exact=lambda a, b: a >> (b if b >= 0 else 64)),
    "neg": elementwise(np.negative),
    "abs": elementwise(np.abs),
    "invert": elementwise(np.invert),
    **{
        n: elementwise(getattr(operator, n), compares=True)
        for n in ["eq", "ne", "lt", "le", "gt", "ge"]
    },
}
for _name, _apply in _OPERATORS.items():
    setattr(Tile, f"__{_name}__", _apply)
    setattr(Tile, f"__r{_name}__", lambda a, b, apply=_apply: apply(b, a))

_ULPS = {"expm1": 2, "log": 2, "log2": 2, "log1p": 2, "sin": 2, "cos": 2, "tan": 4, "exp2": 3}
_ULPS |= {"sinh": 3, "cosh": 3, "tanh": 3}
vars(language).update(
    {name: approximate(getattr(np, name), lambda x, n=n: n) for name, n in _ULPS.items()},
    exp=approximate(np.exp, exp_error),
    sigmoid=approximate(lambda x: 1 / (1 + np.exp(-x)), lambda x: exp_error(x) + 2, may_flush=True),
    rsqrt=approximate(lambda x: 1 / np.sqrt(x), lambda x: 3),
    erf=approximate(np.vectorize(math.erf, otypes=[F64]), lambda x: 3),
    pow=approximate(np.power, lambda a, b: 4),
    atan2=approximate(np.arctan2, lambda a, b: 3),
    sqrt=elementwise(np.sqrt, floats=True),
    abs=abs,
    minimum=elementwise(np.minimum, exact=min),
    maximum=elementwise(np.maximum, exact=max),
    fmod=elementwise(np.fmod, exact=lambda a, b: b and abs(a) % abs(b) * (1 if a > 0 else -1)),
    fma=elementwise(_fma, _fma_slack),
    floor=elementwise(lambda x: np.floor(x) if is_float(x.dtype) else x),
    ceil=elementwise(lambda x: np.ceil(x) if is_float(x.dtype) else x),
    round=elementwise(lambda x: np.rint(x) if is_float(x.dtype) else x),
    isnan=elementwise(np.isnan, compares=True),
    isinf=elementwise(np.isinf, compares=True),
    clip=lambda x, low, high: language.minimum(language.maximum(x, low), high),
    cdiv=lambda a, b: a // b + (a % b != 0),
    full=lambda shape, value, dtype: broadcast(as_tile(value, dtype), shape),
    zeros=lambda shape, dtype: language.full(shape, 0, dtype),
    iota=lambda n, dtype=I64: Tile(cast(np.arange(n), dtype)),
    stack=lambda tiles, axis: cat([t[(*[slice(None)] * axis, None)] for t in tiles], axis),
    flip=lambda t, axis: t.moved(lambda array: np.flip(array, axis), lambda a: [a]),
)


@provides("where")
def where(condition, a, b):
    dtype = promote(a, b)
    operands = [as_tile(condition, BOOL), as_tile(a, dtype), as_tile(b, dtype)]
    result = positionwise(lambda *inputs: np.where(*inputs).astype(dtype), operands)
    return with_twin(result, [a, b], functools.partial(where, condition))


@provides("broadcast", method=True)
def broadcast(t, shape):
    return t.moved(lambda array: np.broadcast_to(array, shape), lambda a: [a + len(shape) - t.ndim])


@provides("permute", method=True)
def permute(t, axes):
    return t.moved(lambda array: array.transpose(axes), lambda a: [list(axes).index(a)])


@provides("reshape", method=True)
def reshape(t, shape):
    """A gap spreads over the new axes between the nearest cuts that both shapes make."""
    old, new = (np.cumprod((1, *sizes)).tolist() for sizes in (t.shape, shape))
    cuts = set(old) & set(new)

    def destinations(axis):
        low = max(cut for cut in cuts if cut <= old[axis])
        high = min(cut for cut in cuts if cut >= old[axis + 1])
        return [a for a in range(len(shape)) if low <= new[a] and new[a + 1] <= high]

    return t.moved(lambda array: array.reshape(shape), destinations)


@provides("cat")
def cat(tiles, axis):
    tiles = [tile.astype(promote(*tiles)) for tile in tiles]
    gaps = []
    for axes in {axes | {axis} for tile in tiles for axes, _ in tile.gaps}:
        masks = [all_of([m for a, m in t.gaps if a | {axis} == axes], t.shape) for t in tiles]
        gaps.append((axes, np.concatenate(masks, axis)))
    values = np.concatenate([tile.values for tile in tiles], axis).astype(tiles[0].dtype)
    return Tile(values, gaps, np.concatenate([tile.slack for tile in tiles], axis))


INLINE_PTX = {
    "mad.lo.s32 $0, $1, $2, $3;": ("i32 i32 i32", "i32", lambda a, b, c: a * b + c),
    "max.s16 $0, $1, $2;": ("i16 i16", "i16", np.maximum),
    "sub.u64 $0, $2, $1;": ("u64 u64", "u64", lambda a, b: b - a),
    "add.rn.f64 $0, $1, $1;": ("f64", "f64", lambda a: a + a),
    "mul.rn.f32 $0, $1, $2;": ("f32 f32", "f32", np.multiply),
    "cvt.f32.f16 $0, $1;": ("f16", "f32", lambda a: a),
    "cvt.rn.bf16.f32 $0, $1;": ("f32", "bf16", lambda a: a),
    "setp.lt.s32 $0, $1, $2;": ("i32 i32", "bool", np.less),
    "selp.b32 $0, $1, $2, $3;": ("u32 u32 bool", "u32", lambda a, b, c: np.where(c, a, b)),
    "{ .reg .b32 r; not.b32 r, $1; and.b32 $0, r, $2; }": ("u32 u32", "u32", lambda a, b: ~a & b),
    "mov.b32 $0, $1; add.s32 $0, $0, $2;": ("i32 i32", "i32", np.add),
}
"""The dtypes of the operands, that of the result, and the meaning."""


@provides("inline_ptx")
def inline_ptx(text, *operands, dtype):
    return positionwise(lambda *inputs: cast(INLINE_PTX[text][2](*inputs), dtype), operands)
