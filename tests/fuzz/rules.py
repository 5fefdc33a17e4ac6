"""The statements of random kernels.

To cover a new operation, add a rule here that writes it, and its meaning to the model.
"""

import math

import numpy as np
from fuzz import flow_rules, index_rules, numpy_rules, view_rules, window_rules  # noqa: F401
from fuzz.model_numbers import DTYPES, INTEGERS, STORAGE, Undefined
from fuzz.model_tiles import INLINE_PTX
from fuzz.parameter_rules import ragged_opening
from fuzz.product_rules import any_product
from fuzz.writer import BOOL, FLOAT, INTEGER, Writer, partner, require, rule

APPROXIMATE = "exp exp2 expm1 log log2 log1p rsqrt sin cos tan sinh cosh tanh sigmoid erf"


def generate(random):
    """A case that the language defines, or None."""
    w = Writer(random)
    with np.errstate(all="ignore"):
        if w.ragged and (w.suits_hopper or not w.ragged.size or w.chance(0.3)):
            any(w.attempt(ragged_opening) for _ in range(4))
        elif w.suits_hopper:
            w.statements(random.randint(0, 1))
            any(w.attempt(any_product) for _ in range(4))
        w.statements(random.randint(0, 2) if w.suits_hopper else random.randint(1, 8))
        w.keep_unread()
    if not w.lines:
        return None
    case = w.case()
    try:
        case.expected()
    except Undefined:
        return None
    return case


def operand(w, t, dtype=None):
    """A partner, or a Python number."""
    if t.level == BOOL or w.chance(0.7):
        return partner(w, t, dtype)
    if t.level == FLOAT and w.chance(0.3):
        return w.scalar_parameter("float", w.pick([0.5, -2.0, 0.3, 1e5]))
    if t.level == INTEGER and w.chance(0.3):
        return w.far_number()
    return w.literal(t.dtype) if w.chance(0.7) else f"({w.number()})"


def either_order(w, template, a, b):
    return template.format(*w.shuffled([a, b]))


def axes_of(w, t):
    axis = w.random.randrange(-t.ndim, t.ndim)
    return w.pick([axis, axis, axis, None, w.shuffled(range(t.ndim))[:2]])


# Elementwise


@rule(2)
def create(w):
    dtype, shape = w.dtype(), w.shape()
    if w.chance(0.6):
        w.assign(f"tile.iota({math.prod(shape)}, tile.{dtype}).reshape({shape})")
    else:
        w.assign(f"tile.full({shape}, {w.pick([w.literal(dtype), w.number()])}, tile.{dtype})")


@rule(9)
def arithmetic(w):
    t = w.tile(lambda t: t.level != BOOL)
    templates = [f"{{}} {symbol} {{}}" for symbol in ["+", "+", "-", "-", "*", "*", "/", "//", "%"]]
    templates += [f"tile.{name}({{}}, {{}})" for name in ("minimum", "maximum", "fmod")]
    w.assign(either_order(w, w.pick(templates), t, operand(w, t)))


@rule(3)
def bitwise(w):
    t = w.tile(lambda t: t.level != FLOAT)
    symbol = w.pick(["&", "|", "^", *(["<<", ">>"] if t.level else ["+", "*"])])
    other = operand(w, t, w.pick([t.dtype, w.pick(INTEGERS)]))
    w.assign(either_order(w, f"{{}} {symbol} {{}}", t, other))


@rule(3)
def compare(w):
    t = w.tile()
    symbol = w.pick(["<", "<=", ">", ">=", "==", "!="])
    w.assign(either_order(w, f"{{}} {symbol} {{}}", t, operand(w, t)))


@rule(3)
def unary(w):
    t = w.tile()
    templates = ["~{}"] if t.level != FLOAT else ["tile.isnan({})", "tile.isinf({})"]
    if t.level != BOOL:
        templates += ["-{}", "abs({})", "{} ** 2", "tile.sqrt({})"]
        templates += ["tile.floor({})", "tile.ceil({})", "tile.round({})"]
    w.assign(w.pick(templates).format(t))


@rule(2)
def ternary(w):
    t = w.tile(lambda t: t.level != BOOL)
    if w.chance(0.5):
        w.assign(f"tile.fma({t}, {partner(w, t, t.dtype)}, {partner(w, t, t.dtype)})")
    else:
        w.assign(f"tile.clip({t}, {operand(w, t, t.dtype)}, {operand(w, t, t.dtype)})")


@rule(3)
def where(w):
    t = w.any_tile()
    arms = either_order(w, "{}, {}", t, w.pick([partner(w, t), w.literal(t.dtype)]))
    w.assign(f"tile.where({partner(w, t, 'bool')}, {arms})")


@rule(2)
def python_floats_in_f64(w):
    t = w.tile(lambda t: t.level != FLOAT)
    a, b = (w.pick(["0.1", "2e50", "(-1e-60)", w.scalar_parameter("float", 0.3)]) for _ in "ab")
    require(t.ndim or a != b)  # That `where` would be a plain constant.
    formula = w.pick([f"tile.where({t}, {a}, {b})", f"({t} * {a})", f"tile.maximum({t} / 3, {b})"])
    w.keep(w.assign(w.pick([f"{formula}.astype(tile.f64)", f"{formula} * {partner(w, t, 'f64')}"])))


@rule(2)
def approximate(w):
    t = w.tile(lambda t: t.level != BOOL and t.size <= 512)
    if t.level == FLOAT and w.chance(0.15):
        result = w.assign(f"tile.{w.pick(['pow', 'atan2'])}({t}, {partner(w, t, t.dtype)})")
    else:
        result = w.assign(f"tile.{w.pick(APPROXIMATE.split())}({t})")
    w.keep(result)


@rule(5)
def convert(w):
    t, dtype = w.any_tile(), w.pick(STORAGE) if w.chance(0.3) else w.dtype()
    same_width = DTYPES[dtype].itemsize == DTYPES[t.dtype].itemsize
    may_bitcast = same_width and not {dtype, t.dtype} & {"bool", "tf32"}
    w.assign(f"{t}.{'bitcast' if may_bitcast and w.chance(0.5) else 'astype'}(tile.{dtype})")


@rule(1)
def arithmetic_on_tf32(w):
    t = w.tile()
    template = w.pick(["{} + {}", "{} < {}", "tile.maximum({}, {})", "{} // {}", "{} % {}"])
    w.assign(either_order(w, template, f"{t}.astype(tile.tf32)", operand(w, t, "tf32")))


@rule(2)
def inline_ptx(w):
    t, text = w.tile(lambda t: t.size <= 1024), w.pick(list(INLINE_PTX))
    require(w.target != "sm_75" or "bf16" not in text)
    dtypes, result, _ = INLINE_PTX[text]
    operands = ", ".join(partner(w, t, dtype) for dtype in dtypes.split())
    w.assign(f"tile.inline_ptx({text!r}, {operands}, dtype=tile.{result})")


@rule(2)
def random_numbers(w):
    shape, name = w.shape(), w.pick(["rand", "randint", "randn"])
    require(math.prod(shape) <= 512)
    seed = w.pick(["7", "-3", w.number(), w.scalar_parameter("int", w.random.getrandbits(63))])
    start = w.pick(["0", "1", f"4 * {w.number()}", str((1 << 34) - 6)])
    offsets = f"tile.iota({math.prod(shape)}).reshape({shape}) + {start}"
    offsets = w.tile_of(shape, w.pick(INTEGERS)) if w.chance(0.4) else offsets
    w.assign(f"tile.{name}({seed}, {offsets})")


@rule(2)
def fill(w):
    t = w.any_tile()
    w.assign(f"{t}.fill({w.literal(t.dtype)})")


# Shapes


@rule(5)
def reshape(w):
    t = w.any_tile()
    sizes, left = [], t.size
    for _ in range(w.random.randint(0, 3)):
        sizes.append(w.pick([d for d in range(1, left + 1) if left % d == 0]))
        left //= sizes[-1]
    w.assign(f"{t}.reshape({w.shuffled([*sizes, left])})")


@rule(4)
def permute(w):
    t = w.any_tile(lambda t: t.ndim > 1)
    w.assign(w.pick([f"{t}.T", f"{t}.permute({w.shuffled(range(t.ndim))})"]))


@rule(2)
def broadcast(w):
    t = w.any_tile(lambda t: t.ndim < 4)
    axis, size = w.random.randint(0, t.ndim), w.pick([2, 3, 5, 8, 32])
    require(t.size * size <= 2 * w.most_elements)
    shape = (*t.shape[:axis], size, *t.shape[axis:])
    w.assign(f"{t}[{':, ' * axis}None].broadcast({shape})")


@rule(3)
def cat(w):
    t = w.any_tile(lambda t: t.ndim and t.size <= w.most_elements)
    axis, parts = w.random.randrange(t.ndim), [t]
    for _ in range(w.random.randint(1, 2)):
        size = w.pick([t.shape[axis], w.random.randint(1, t.shape[axis])])
        parts.append(w.tile_of((*t.shape[:axis], size, *t.shape[axis + 1 :]), t.dtype))
    w.assign(f"tile.cat(({', '.join(w.shuffled(parts))}), {axis})")


@rule(2)
def stack(w):
    t = w.any_tile(lambda t: t.ndim < 4 and t.size <= w.most_elements)
    parts = [t] + [w.tile_of(t.shape, t.dtype) for _ in range(w.random.randint(1, 2))]
    w.assign(f"tile.stack(({', '.join(parts)}), {w.random.randint(0, t.ndim)})")


@rule(2)
def flip(w):
    t = w.any_tile(lambda t: t.ndim)
    w.assign(f"tile.flip({t}, {axes_of(w, t)})")


@rule(4)
def subscript(w):
    def item(size):
        start = w.random.randrange(size)
        stop, step = w.random.randint(start + 1, size), w.pick([2, 3, -1, -2])
        half = w.pick([f"{size // 2}:", f":{size // 2 or 1}"])
        return w.pick([":", ":", half, f"{start}:{stop}", f"{start}::{step}", f"::{step}", start])

    t = w.any_tile(lambda t: t.ndim)
    w.assign(f"{t}[{', '.join(str(item(size)) for size in t.shape)}]")


@rule(3)
def subscript_at_run_time(w):
    t = w.any_tile(lambda t: t.ndim)

    def item(size):
        if w.chance(0.2):
            return f"tile.argmax({w.any_tile(lambda t: t.ndim)}.fill(0)) % {size + 1}"
        start = w.pick([0, -1, size - 1, -size, w.random.randrange(size)])
        return f"{w.scalar_parameter('int', start)} + {w.number()}"

    axes = w.shuffled(range(t.ndim))[: w.pick([1, 1, 2])]
    w.assign(f"{t}[{', '.join(item(n) if a in axes else ':' for a, n in enumerate(t.shape))}]")


@rule(4)
def split_and_join(w):
    """Equal parts, which may stay in the registers that hold them."""
    t = w.any_tile(lambda t: t.ndim and t.size <= 2 * w.most_elements)
    axis, count = w.random.randrange(t.ndim), w.pick([2, 2, 2, 3, 4])
    size, is_interleaved = t.shape[axis] // count, w.chance(0.3)
    require(size * count == t.shape[axis])
    parts = []
    for n in w.shuffled(range(count))[: w.pick([count, count, 2])]:
        item = f"{n}::{count}" if is_interleaved else f"{n * size}:{(n + 1) * size}"
        parts.append(w.assign(f"{t}[{':, ' * axis}{item}]"))
    if t.level and t.dtype not in STORAGE and w.chance(0.5):
        parts[0] = f"{parts[0]} - {parts[1]}"
    name = w.pick(["cat", "cat", "stack"])
    place = w.pick([axis, w.random.randrange(t.ndim + (name == "stack"))])
    w.assign(f"tile.{name}(({', '.join(parts)}), {place})")


# Reductions and scans


@rule(8)
def reduce_builtin(w):
    t = w.tile(lambda t: t.ndim)
    name = w.pick(["sum", "sum", "sum", "max", "max", "min", "mean", "prod", "any", "all"])
    settled = ".astype(tile.f32)" if name == "mean" and t.level != FLOAT else ""
    result = w.assign(f"tile.{name}({t}, {axes_of(w, t)}, {w.chance(0.5)}){settled}")
    if result.ndim == t.ndim and result.level and result.is_exact and w.chance(0.5):
        w.assign(f"{t} - {result}")


@rule(3)
def scan_builtin(w):
    t = w.tile(lambda t: t.ndim)
    name = w.pick(["cumsum", "cumsum", "cumprod"])
    w.assign(f"tile.{name}({t}, {w.random.randrange(-t.ndim, t.ndim)}, {w.chance(0.4)})")


@rule(3)
def reduce_by_function(w):
    t = w.tile(lambda t: t.ndim)
    options = [(t, "0", "tile.maximum(abs(a), abs(b))")] if t.level == FLOAT else []
    if t.level != FLOAT:
        zero, other = "0" if t.level else "False", partner(w, t, w.pick(INTEGERS))
        options += [(t, zero, body) for body in ("a ^ b", "a | b", "a + b")]
        options.append((f"({t}, {other})", f"({zero}, 1)", "(a[0] ^ b[0], a[1] * b[1])"))
    operands, identity, body = w.pick(options)
    axes, keepdims = axes_of(w, t), w.chance(0.5)
    w.assign(f"tile.reduce({operands}, {axes}, {identity}, lambda a, b: {body}, {keepdims})")


@rule(4)
def scan_by_function(w):
    """None of these functions is commutative."""
    t = w.tile(lambda t: t.ndim and t.level != BOOL)
    operands, identity = t, "0"
    body = w.pick(["tile.where(b != 0, b, a)", "tile.where(a != 0, a, b)"])
    if t.level == INTEGER and w.chance(0.6):
        operands, identity = f"({t} | 1, {partner(w, t, t.dtype)})", "(1, 0)"
        body = "(a[0] * b[0], a[1] * b[0] + b[1])"
    elif w.chance(0.3):
        operands, identity = f"({partner(w, t, 'bool')}, {t})", "(False, 0)"
        body = "(a[0] | b[0], tile.where(b[0] | (b[1] != 0), b[1], a[1]))"
    axis, reverse = w.random.randrange(t.ndim), w.chance(0.4)
    w.assign(f"tile.scan({operands}, {axis}, {identity}, lambda a, b: {body}, {reverse})")


# Order


@rule(4)
def first_extreme(w):
    t = w.any_tile(lambda t: t.ndim)
    axis = w.pick([None, *range(-t.ndim, t.ndim)])
    w.assign(f"tile.{w.pick(['argmax', 'argmin'])}({t}, {axis}, {w.chance(0.5)})")


@rule(4)
def sort(w):
    t = w.any_tile(lambda t: t.ndim and t.size <= min(w.most_elements, 1024))
    axis, name = w.random.randrange(-t.ndim, t.ndim), w.pick(["sort", "argsort", "topk"])
    if name == "topk":
        size = t.shape[axis]
        w.assign(f"tile.topk({t}, {w.pick([1, size, w.random.randint(1, size)])}, {axis})")
    else:
        w.assign(f"tile.{name}({t}, {axis}, {w.chance(0.5)})")
