"""Rules for NumPy's names, for indexing a tile by tiles, and for `t.at`."""

import math
import string

import numpy as np
from fuzz.model_numbers import DTYPES, FLOATS, FP8, INTEGERS, STORAGE
from fuzz.model_numpy import FORMULAS, METHODS, ON_BITS, OPERATORS
from fuzz.writer import BOOL, FLOAT, INTEGER, partner, require, rule

ONLY_NUMPYS = {"split", "hstack", "vstack", "diagonal", "median", "trace", "linalg.norm"}
ONLY_NUMPYS |= {"isclose", "nan_to_num", "fabs", "rint", "copy", "amax", "amin"}
MOST_COMPARISONS = 1 << 13
"""Indexing by a tile compares every index with every place."""


def call(w, name, t, *arguments, is_numpys=False):
    """`tile.name(t, ...)`, `np.name(t, ...)` or `t.name(...)`."""
    rest = ", ".join(map(str, arguments))
    forms = [] if is_numpys or name in ONLY_NUMPYS else [f"tile.{name}({t}, {rest})"]
    forms += [f"np.{name}({t}, {rest})"] * hasattr(np, name.partition(".")[0])
    forms += [f"{t}.{name}({rest})"] * (name in METHODS)
    return w.pick(forms).replace(", )", ")")


def settled(text, t):
    """The model has no twin for what these functions make of integers."""
    return text if t.level == FLOAT else f"{text}.astype(tile.f32)"


def an_axis(w, t):
    return w.random.randrange(-t.ndim, t.ndim)


def small(w, most=256, wanted=lambda t: True):
    """A tile for what takes many instructions for each element."""
    if w.chance(0.5):
        return w.tile(lambda t: t.size <= most and t.ndim and wanted(t))
    shape = tuple(w.pick([1, 2, 3, 4, 5, 8, 16]) for _ in range(w.pick([1, 2, 2, 3])))
    require(math.prod(shape) <= most)
    require(wanted(t := w.load(shape, w.dtype())))
    return t


# Elementwise


@rule(3)
def named_operator(w):
    t = w.tile(lambda t: t.level != BOOL)
    names = [*OPERATORS, "logical_and", "logical_or", "logical_xor", "minimum", "copysign"]
    names += list(ON_BITS) if t.level == INTEGER else ["nextafter"] * 3
    name = w.pick(names)
    is_alike = name in (*ON_BITS, "nextafter")
    w.assign(call(w, name, t, partner(w, t, t.dtype if is_alike else None)))


@rule(3)
def named_unary(w):
    t = w.tile(lambda t: t.level != BOOL)
    names = "negative positive real conj square reciprocal relu sign signbit trunc isfinite round"
    names += " logical_not nan_to_num isclose clip copy"
    name = w.pick([*names.split(), *(["fabs", "rint"] if t.level == FLOAT else ["bitwise_invert"])])
    require(name != "nan_to_num" or t.dtype != "bf16")
    more = {"isclose": [partner(w, t, t.dtype), 0.25, 1]} if name == "isclose" else {"clip": [1, 3]}
    w.assign(call(w, name, t, *more.get(name, [])))


@rule(2)
def formula(w):
    t = small(w, 512, lambda t: t.level != BOOL)
    name = w.pick([*FORMULAS, "logaddexp", "softplus", "silu"])
    others = [partner(w, t, t.dtype)] if name in ("hypot", "logaddexp") else []
    w.keep(w.assign(settled(call(w, name, t, *others), t)))


def foreign_dtype(w):
    name = DTYPES[w.pick([*INTEGERS, "f16", "f32", "f64"])].name
    return w.pick([f"np.{name}", f"tile.{name}", repr(name), w.pick(["int", "float", "bool"])])


@rule(2)
def convert_by_other_names(w):
    t = w.tile()
    if w.chance(0.4):
        name = DTYPES[w.pick([*INTEGERS, "f16", "f32", "f64"])].name
        w.assign(f"{t} + np.{name}({w.pick(['2', w.number()])})")
    else:
        w.assign(w.pick(["{}.astype({})", "tile.astype({}, {})"]).format(t, foreign_dtype(w)))


@rule(3)
def bitcast_to_another_width(w):
    t = w.any_tile(lambda t: t.ndim and t.dtype != "tf32")
    dtype = w.pick([*INTEGERS, *FLOATS, *FP8])
    size, rest = divmod(t.shape[-1] * DTYPES[t.dtype].itemsize, DTYPES[dtype].itemsize)
    require(not rest and t.size // t.shape[-1] * size <= 2 * w.most_elements)
    w.assign(f"{t}.{w.pick(['bitcast', 'view'])}(tile.{dtype})")


@rule(3)
def round_at_random(w):
    t = w.any_tile(lambda t: t.level == FLOAT and t.size <= 1024)
    dtype = w.pick([*FLOATS, *STORAGE, "f16", "bf16", w.pick(INTEGERS), w.pick(INTEGERS)])
    if t.dtype not in STORAGE and w.chance(0.7):
        t = w.assign(f"{t} / {w.pick([3, 7, 3e4, 0.003])}")
    bits = f"tile.randint(5, tile.iota({t.size}).reshape({t.shape}))"
    bits = bits if t.size <= 128 else w.load(t.shape, "u32", content="wild")
    w.assign(f"{t}.astype(tile.{dtype}, random={w.pick([bits, bits, partner(w, t, 'u32')])})")


# New tiles, and moving elements


@rule(2)
def create_by_name(w):
    size, kind = w.shape(1)[0], w.pick(["arange", "linspace", "eye", "asarray", "like"])
    if kind == "like":
        t = w.tile()
        name = w.pick(["zeros_like", "ones_like", "empty_like", "full_like"])
        w.assign(call(w, name, t, *[w.literal(t.dtype)] * (name == "full_like")))
        return
    start, step = w.pick([0, 3, -5]), w.pick([1, 2, -3, 0.25])
    arguments = {
        "arange": f"{start}, {start + size * step}, {step}",
        "linspace": f"{start}, {start + (size - 1) * step}, {size}",
        "eye": f"{size}, {w.pick([1, 3, 8])}, k={w.pick([0, 1, -2])}",
        "asarray": [[w.random.randrange(9) for _ in range(3)] for _ in range(2)],
    }
    dtype = w.pick(["f16", "f32", "f64", *["i32", "i64"] * (kind != "linspace" and step != 0.25)])
    w.assign(f"{w.pick(['tile', 'np'])}.{kind}({arguments[kind]}, dtype=tile.{dtype})")


def moved(w, t, text):
    """`text`, which has the shape of `t`, with its elements moved about."""
    axis, other, k = an_axis(w, t), an_axis(w, t), w.pick([0, 0, 1, -1, 2])
    size, order = t.shape[axis], w.shuffled(range(t.ndim))
    shift = w.pick([1, -3, size + 2, w.number(), w.far_number() if w.chance(0.1) else 5])
    choices = {
        "ravel": [],
        "squeeze": [],
        "expand_dims": [w.pick([axis, (0, -1)])],
        w.pick(["transpose", "permute_dims"]): [order],
        "swapaxes": [axis, other],
        "moveaxis": w.pick([[axis, other], [order[:2], order[::-1][:2]]]),
        "broadcast_to": [(2, *t.shape)],
        "roll": w.pick([[shift, axis], [shift, axis], [shift], [(1, 2), (axis, other)]]),
        "repeat": w.pick([[2, axis], [3], [[(n + 1) % 3 for n in range(min(size, 8))], axis]]),
        "tile": [w.pick([2, (2, 1), (1, 1, 3)])],
        "pad": [w.pick([1, (0, 2), tuple((a % 2, 2 - a % 3) for a in order)])],
    }
    if t.ndim > 1:
        choices |= {"tril": [k], "triu": [k], "matrix_transpose": [], "diagonal": [k, *order[:2]]}
    if t.ndim == 2 or (t.ndim == 1 and size <= 33):
        choices["diag"] = [k]
    name = w.pick([*choices, "roll", "roll"])
    require(name != "roll" or t.size * size <= MOST_COMPARISONS)
    require(name != "roll" or len(choices[name]) > 1 or t.size**2 <= MOST_COMPARISONS)
    require(name != "repeat" or isinstance(choices[name][0], int) or size <= 8)
    text = call(w, name, text, *choices[name])
    require(0 < w.sample(text).size <= 2 * w.most_elements and w.sample(text).ndim <= 4)
    return text


@rule(8)
def move(w):
    t = w.any_tile(lambda t: t.ndim and t.dtype != "tf32")
    w.assign(moved(w, t, t))


@rule(2)
def move_python_floats(w):
    """They keep their digits until they meet an f64."""
    t = small(w, 512, lambda t: t.level != FLOAT)
    text = f"({t} * 0.1)"
    text = moved(w, t, text) if w.chance(0.7) else f"{text}[{subscript(w, t)}]"
    w.keep(w.assign(f"{text}.astype(tile.f64)"))


@rule(3)
def split_or_join_by_name(w):
    t = w.tile(lambda t: t.ndim and t.size <= w.most_elements)
    axis, name = an_axis(w, t), w.pick(["split", "unstack", "diff", "concat", "stack", "spread"])
    size, other = t.shape[axis], w.tile_of(t.shape, t.dtype)
    if name == "split":
        require(size > 1)
        cuts = w.pick([[w.random.randrange(1, size)], 2 if size % 2 == 0 else [-1]])
        w.assign(call(w, name, t, cuts, axis))
    elif name == "unstack":
        require(1 < size <= 4)
        w.assign(call(w, name, t, f"axis={axis}"))
    elif name == "diff":
        require(size > 2)
        w.assign(call(w, name, t, w.pick([1, 1, 2]), axis))
    elif name == "concat":
        name = w.pick(["concat", "concatenate"])
        w.assign(call(w, name, f"({t}, {other})", f"axis={w.pick([axis, None])}"))
    elif name == "stack":
        w.assign(call(w, w.pick(["hstack", "vstack"]), f"({other}, {t})"))
    elif t.ndim == 1 and size <= 33:
        w.assign(call(w, "meshgrid", t, other, f"indexing={w.pick(['xy', 'ij'])!r}"))
    else:
        w.assign(call(w, "broadcast_arrays", partner(w, t), t))


# Indexing by tiles


def index_tile(w, shape, size):
    """Most of its indices are inside an axis of `size`. Some count from its end, or are missing."""
    t = w.tile_of(shape, w.pick(INTEGERS))
    spread = f"({t}.astype(tile.i64) * 3 + tile.iota({math.prod(shape)}).reshape({shape}))"
    return w.pick([t, f"{spread} % {size}", f"{spread} % {2 * size + 2} - {size + 1}"])


def subscript(w, t, *, is_advanced=True):
    shape = tuple(w.pick([1, 2, 3, 4, 8]) for _ in range(w.pick([1, 1, 2])))
    require(t.size * math.prod(shape) <= MOST_COMPARISONS)
    indexed = w.shuffled(range(t.ndim))[: w.pick([1, 1, 2, 3]) * is_advanced]

    def item(axis, size):
        if axis not in indexed:
            start, step = w.random.randrange(size), w.pick([1, 2, 3, -1, -2])
            return w.pick([":", ":", ":", f"{start}::{step}", f":{start + 1}", start, w.number()])
        if w.chance(0.25):
            return [w.random.randrange(-size, size) for _ in range(shape[-1])]
        return index_tile(w, tuple(1 if w.chance(0.2) else n for n in shape), size)

    items = [str(item(*pair)) for pair in enumerate(t.shape)]
    if w.chance(0.15):
        items.insert(w.random.randint(0, t.ndim), "None")
    return ", ".join(items) + ","


@rule(5)
def index_by_tiles(w):
    t = w.any_tile(lambda t: t.ndim and t.size <= 1024) if w.chance(0.5) else small(w)
    axis, kind = an_axis(w, t), w.pick(["subscript", "subscript", "take", "take_along_axis"])
    shape, count = list(t.shape), w.pick([1, 3, 8])
    require(t.size * count <= MOST_COMPARISONS and t.dtype != "tf32")
    if kind == "subscript":
        require(w.assign(f"{t}[{subscript(w, t)}]").ndim <= 4)
    elif kind == "take":
        w.assign(call(w, kind, t, index_tile(w, (count,), t.shape[axis]), w.pick([axis, None])))
    else:
        shape[axis] = count
        w.assign(call(w, kind, t, index_tile(w, tuple(shape), t.shape[axis]), axis))


@rule(6)
def change(w):
    t = small(w)
    operation, value = w.pick(["set", "add"] if t.level else ["set"]), w.literal(t.dtype)
    if w.chance(0.2):
        axis = w.random.randrange(t.ndim)
        key = ":, " * axis + w.tile_of(t.shape[axis:][: w.pick([1, 2, 3])], "bool")
    else:
        key = subscript(w, t, is_advanced=w.chance(0.6))
        if w.chance(0.7):
            value = partner(w, w.sample(f"{t}[{key}]"), t.dtype)
    w.assign(f"{t}.at[{key}].{operation}({value})")


@rule(3)
def search(w):
    t, name = small(w, 128, lambda t: t.level), w.pick(["searchsorted", "isin", "bincount"])
    row = w.tile_of((w.pick([1, 3, 8, 33]),), t.dtype)
    if name == "searchsorted":
        w.assign(call(w, name, f"tile.sort({row}, 0, False)", t, repr(w.pick(["left", "right"]))))
    elif name == "isin":
        w.assign(call(w, name, t, row, f"invert={w.chance(0.3)}"))
    else:
        require(t.level == INTEGER)
        weights = [w.tile_of(t.shape, w.dtype())] if w.chance(0.5) else []
        w.assign(call(w, name, t, *weights, f"minlength={w.pick([1, 3, 5, 32])}"))


# Along an axis


@rule(4)
def reduce_by_name(w):
    t = w.tile(lambda t: t.ndim)
    name = w.pick(["sum", "prod", "max", "min", "any", "all", "count_nonzero", "argmax", "argmin"])
    name = f"a{name}" if name in ("max", "min") and w.chance(0.2) else name
    more = []
    if name in ("sum", "prod", "max", "min") and t.level and w.chance(0.5):
        more = [f"initial={w.pick([0, 1, 3])}", f"where={partner(w, t, 'bool')}"][: w.pick([1, 2])]
    axis, keepdims = w.pick([an_axis(w, t), None]), f"keepdims={w.chance(0.5)}"
    w.assign(call(w, name, t, axis, keepdims, *more, is_numpys=bool(more)))


@rule(2)
def scan_by_name(w):
    t = w.tile(lambda t: t.ndim)
    name = w.pick(["cumsum", "cumprod", "cumulative_sum", "cumulative_sum", "cumulative_prod"])
    more = [f"include_initial={w.chance(0.7)}"] * ("_" in name)
    w.assign(call(w, name, t, f"axis={an_axis(w, t)}", *more))


@rule(4)
def statistic(w):
    t = w.tile(lambda t: t.ndim and t.size <= 1024)
    name = w.pick(["var", "std", "logsumexp", "softmax", "median", "linalg.norm"])
    axis = an_axis(w, t) if name == "linalg.norm" or w.chance(0.8) else None
    more = [] if name == "softmax" else [f"keepdims={w.chance(0.5)}"]
    more += [f"ddof={w.pick([0, 1])}"] * (name in ("var", "std"))
    more += [f"ord={w.pick(['1', '2', 'np.inf'])}"] * (name == "linalg.norm")
    w.keep(w.assign(settled(call(w, name, t, f"axis={axis}", *more), t)))


@rule(4)
def contract(w):
    a = small(w, 512, lambda t: t.level and t.ndim <= 3)
    name = w.pick(["einsum", "einsum", "einsum", "tensordot", "vecdot", "dot", "outer", "trace"])
    axis, size = w.random.randrange(a.ndim), w.pick([1, 3, 8])
    if name == "einsum":
        w.assign(einsum(w, a))
    elif name == "tensordot":
        w.assign(call(w, name, a, w.tile_of((size, a.shape[axis]), a.dtype), ([axis], [1])))
    elif name == "vecdot":
        w.assign(call(w, name, a, w.tile_of(a.shape, a.dtype), f"axis={axis}"))
    elif name == "trace":
        require(a.ndim > 1 and min(a.shape) > 1)
        w.assign(call(w, name, a, w.pick([0, 1, -1]), *w.shuffled(range(a.ndim))[:2]))
    else:
        shape = w.pick([a.shape[-1:], (a.shape[-1], size), (2, a.shape[-1], size)])
        name = "matmul" if name == "dot" and a.ndim == len(shape) == 2 and w.chance(0.5) else name
        w.assign(call(w, name, a, w.tile_of((size,) if name == "outer" else shape, a.dtype)))


def einsum(w, a):
    sizes = dict(zip(string.ascii_lowercase, (*a.shape, w.pick([2, 3, 8]), w.pick([1, 4]))))
    words, operands = ["".join(sizes)[: a.ndim]], [a]
    for _ in range(w.pick([0, 1, 1, 1, 2])):
        words.append("".join(w.shuffled(sizes)[: w.random.randint(1, 3)]))
        operands.append(w.tile_of(tuple(sizes[letter] for letter in words[-1]), a.dtype))
    letters = w.shuffled(sorted(set("".join(words))))
    output = "".join(letters[: w.random.randrange(len(letters))])
    require(math.prod(sizes[letter] for letter in letters) <= 4096)
    return call(w, "einsum", repr(f"{','.join(words)}->{output}"), *operands)
