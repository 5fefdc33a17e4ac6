"""The statements of random kernels.

To cover a new operation, add a rule here that writes it, and its meaning to the model.
"""

import math

import numpy as np
from fuzz.cases import SameAs
from fuzz.model_numbers import DTYPES, FLOATS, INTEGERS, Undefined
from fuzz.model_views import block_view
from fuzz.product_rules import any_product
from fuzz.writer import Writer, require, rule

BOOL, INTEGER, FLOAT = 0, 1, 2
APPROXIMATE = "exp exp2 expm1 log log2 log1p rsqrt sin cos tan sinh cosh tanh sigmoid erf"


def generate(random):
    """A case that the language defines, or None."""
    w = Writer(random)
    with np.errstate(all="ignore"):
        if w.suits_hopper:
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


def partner(w, t, dtype=None):
    """A tile that broadcasts with `t`."""
    shape = tuple(1 if w.chance(0.25) else size for size in t.shape)
    shape = shape[w.random.randint(0, t.ndim) :] if w.chance(0.25) else shape
    return w.tile_of(shape, dtype or (t.dtype if w.chance(0.7) else w.dtype()))


def operand(w, t, dtype=None):
    """A partner, or a Python number."""
    if t.level == BOOL or w.chance(0.7):
        return partner(w, t, dtype)
    if t.level == FLOAT and w.chance(0.3):
        return w.scalar_parameter("float", w.pick([0.5, -2.0, 0.3, 1e5]))
    return w.literal(t.dtype) if w.chance(0.7) or t.dtype == "u64" else f"({w.number()})"


def either_order(w, template, a, b):
    return template.format(*w.shuffled([a, b]))


def axes_of(w, t):
    axis = w.random.randrange(-t.ndim, t.ndim)
    return w.pick([axis, axis, axis, None, w.shuffled(range(t.ndim))[:2]])


# Views


@rule(3)
def load(w):
    w.load(w.shape(), w.dtype())


@rule(4)
def load_like(w):
    dtype = w.dtype()
    out = w.out(dtype, w.shape())
    shape = w.arguments[out].shape
    if w.chance(0.3):
        shape = tuple(1 if w.chance(0.3) else n for n in shape[w.random.randint(0, len(shape)) :])
    if w.chance(0.25):
        view = f"{w.array('Tensor', dtype, shape[::-1])}.T"
    elif shape and w.chance(0.25):
        view = f"{w.array('Tensor', dtype, (2, shape[0] + 3, *shape[1:]))}[{w.index(2)}, 3:]"
    else:
        view = w.array("Tensor", dtype, shape)
    t = w.assign(f"{view}.load_like({out}{w.pad(dtype)})")
    w.writable.append(out)
    w.write(f"{out}.store({t})")


@rule(2)
def load_in_place(w):
    t = w.tile()
    out, alias = w.out(t.dtype, t.shape), w.name("x")
    w.parameters[alias], w.arguments[alias] = "tile.Tensor", SameAs(out)
    data = w.arguments[out].build()[1]
    w.samples[alias] = block_view(data, np.zeros(data.shape), None, ())
    w.writable.append(out)
    if w.chance(0.5):
        w.write(f"{out}.store({t})")
    w.assign(f"{alias}.load_like({out})")
    w.write(f"{out}.store({w.tile_of(t.shape, t.dtype)})")


def narrowed(w, view, extents, rank):
    """`view` with its axes reordered, sliced, and all but `rank` of them indexed."""
    order = w.shuffled(range(len(extents)))
    if w.chance(0.4):
        view, extents = f"{view}.permute({order})", [extents[axis] for axis in order]

    def bounds(extent):
        start = w.pick(["", "", "1", "8", None]) or (w.number() if w.chance(0.3) else "")
        stop = w.pick(["", "", str(extent + 2), str(extent * 3 // 4)])
        return f"{start}:{f'{extent} - {w.number()}' if w.chance(0.2) else stop}"

    items = [bounds(n) if a in order[:rank] else w.index(n) for a, n in enumerate(extents)]
    return f"{view}[{', '.join(items)}]"


@rule(3)
def load_from_narrowed_view(w):
    shape, dtype = w.shape(w.random.randint(1, 3)), w.dtype()
    extents = [w.extent(size, 2) for size in shape] + [3] * w.random.randint(0, 1)
    view = narrowed(w, w.array("Tensor", dtype, tuple(extents)), extents, len(shape))
    index = "".join(f"{w.pick(['0', w.index(2)])}, " for _ in shape)
    w.assign(f"{view}.partition({shape}).load(({index}){w.pad(dtype)})")


@rule(2)
def load_scalar(w):
    dtype = w.dtype()
    array = w.array("Tensor", dtype, (3, 4), content="small")
    name = w.assign(f"{array}[{w.index(3)}, {w.index(4)}]")
    if isinstance(w.samples[name], int):
        w.numbers.append(name)


@rule(2)
def store(w):
    t = w.tile()
    dtype = w.pick([name for name in DTYPES if t.level <= (name != "bool") + (name in FLOATS)])
    out = w.out(dtype, t.shape)
    w.writable.append(out)
    w.write(f"{out}.store({t})")


@rule(3)
def revisit_out(w):
    require(w.writable)
    out = w.pick(w.writable)
    array = w.arguments[out]
    for _ in range(w.random.randint(1, 2)):
        if w.chance(0.5):
            w.assign(f"{out}{w.pick(['', '.T'])}.load({w.pad(array.dtype)[2:]})")
        else:
            w.write(f"{out}.store({w.tile_of(array.piece, array.dtype)})")


@rule(3)
def store_then_load(w):
    """Through a block's own part of a `Mut`, or through a slab."""
    t = w.tile(lambda t: t.ndim)
    extents = [w.extent(size, w.random.randint(1, 2)) for size in t.shape]
    blocks = "".join(f"tile.block_id({axis}), " for axis in range(len(w.grid)))
    if w.chance(0.5):
        view = f"{w.array('Mut', t.dtype, (*w.grid, *extents))}[{blocks}:]"
    else:
        piece = (1,) * len(w.grid) + (None,) * t.ndim
        view = f"{w.array('Out', t.dtype, (*w.grid, *extents), piece)}[{'0, ' * len(w.grid)}:]"
    view = w.assign(narrowed(w, view, extents, t.ndim) if w.chance(0.3) else view, w.name("v"))

    def index():
        return "".join(f"{w.pick(['0', '0', w.index(2)])}, " for _ in extents)

    w.write(f"{view}.partition({t.shape}).store(({index()}), {t})")
    if w.chance(0.3):
        w.write(f"{view}[{index()}] = {w.literal(t.dtype)}")
    if w.chance(0.8):
        shape = w.pick([t.shape, w.shape(t.ndim)])
        w.assign(f"{view}.partition({shape}).load(({index()}){w.pad(t.dtype)})")
    if w.chance(0.3):
        w.write(f"{view}.partition({t.shape}).store(({index()}), {partner(w, t, t.dtype)})")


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
    t = w.tile()
    arms = either_order(w, "{}, {}", t, w.pick([partner(w, t), w.literal(t.dtype)]))
    w.assign(f"tile.where({partner(w, t, 'bool')}, {arms})")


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
    t, dtype = w.tile(), w.dtype()
    same_width = DTYPES[dtype].itemsize == DTYPES[t.dtype].itemsize and "bool" not in (
        dtype,
        t.dtype,
    )
    w.assign(f"{t}.{'bitcast' if same_width and w.chance(0.5) else 'astype'}(tile.{dtype})")


@rule(2)
def fill(w):
    t = w.tile()
    w.assign(f"{t}.fill({w.literal(t.dtype)})")


# Shapes


@rule(5)
def reshape(w):
    t = w.tile()
    sizes, left = [], t.size
    for _ in range(w.random.randint(0, 3)):
        sizes.append(w.pick([d for d in range(1, left + 1) if left % d == 0]))
        left //= sizes[-1]
    w.assign(f"{t}.reshape({w.shuffled([*sizes, left])})")


@rule(4)
def permute(w):
    t = w.tile(lambda t: t.ndim > 1)
    w.assign(w.pick([f"{t}.T", f"{t}.permute({w.shuffled(range(t.ndim))})"]))


@rule(2)
def broadcast(w):
    t = w.tile(lambda t: t.ndim < 4)
    axis, size = w.random.randint(0, t.ndim), w.pick([2, 3, 5, 8, 32])
    require(t.size * size <= 2 * w.most_elements)
    shape = (*t.shape[:axis], size, *t.shape[axis:])
    w.assign(f"{t}[{':, ' * axis}None].broadcast({shape})")


@rule(3)
def cat(w):
    t = w.tile(lambda t: t.ndim and t.size <= w.most_elements)
    axis, parts = w.random.randrange(t.ndim), [t]
    for _ in range(w.random.randint(1, 2)):
        size = w.pick([t.shape[axis], w.random.randint(1, t.shape[axis])])
        parts.append(w.tile_of((*t.shape[:axis], size, *t.shape[axis + 1 :]), t.dtype))
    w.assign(f"tile.cat(({', '.join(w.shuffled(parts))}), {axis})")


@rule(2)
def stack(w):
    t = w.tile(lambda t: t.ndim < 4 and t.size <= w.most_elements)
    parts = [t] + [w.tile_of(t.shape, t.dtype) for _ in range(w.random.randint(1, 2))]
    w.assign(f"tile.stack(({', '.join(parts)}), {w.random.randint(0, t.ndim)})")


@rule(2)
def flip(w):
    t = w.tile(lambda t: t.ndim)
    w.assign(f"tile.flip({t}, {axes_of(w, t)})")


@rule(4)
def subscript(w):
    def item(size):
        start = w.random.randrange(size)
        stop, step = w.random.randint(start + 1, size), w.pick([2, 3, -1, -2])
        half = w.pick([f"{size // 2}:", f":{size // 2 or 1}"])
        return w.pick([":", ":", half, f"{start}:{stop}", f"{start}::{step}", f"::{step}", start])

    t = w.tile(lambda t: t.ndim)
    w.assign(f"{t}[{', '.join(str(item(size)) for size in t.shape)}]")


# Reductions and scans


@rule(8)
def reduce_builtin(w):
    t = w.tile(lambda t: t.ndim)
    name = w.pick(["sum", "sum", "sum", "max", "max", "min", "mean", "prod", "any", "all"])
    result = w.assign(f"tile.{name}({t}, {axes_of(w, t)}, {w.chance(0.5)})")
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


# Control flow


@rule(2)
def number(w):
    templates = ["{} + {}", "{} - {}", "{} * {}", "min({}, {})", "max({}, {})"]
    templates += ["({} - {}) // 2", "({} - 2 * ({})) % 3", "abs({} - {})"]
    w.numbers.append(w.assign(w.pick(templates).format(w.number(), w.number()), w.name("n")))


@rule(2)
def large_number(w):
    """Integers near the limits of i32, which the compiler must not narrow."""
    limit = w.pick([1 << 31, -(1 << 31), 1 << 32, 1 << 30]) + w.random.randint(-3, 3)
    large = w.pick([f"({limit})", w.scalar_parameter("int", limit)])
    value = f"({large} {w.pick('+-*')} {w.number()} % 4)"
    use = w.pick(["tile", "index", "loop"])
    if use == "tile":
        row = f"(tile.iota({w.pick([3, 8, 40])}) {w.pick('+-*')} {value})"
        w.assign(f"{row} {w.pick(['// 3', '% 1000', '< 5', '* 2', '+ 1'])}")
    elif use == "index":
        view, size = w.array("Tensor", w.dtype(), (9,)), w.pick([1, 2, 4])
        index = w.pick([value, f"{value} - {large}", f"{value} % 3"])
        w.assign(f"{view}.partition(({size},)).load(({index},), pad=1)")
    else:
        total, index = w.assign("tile.iota(2)"), w.name("i")
        with w.block(f"for {index} in range({value}, {value} + 4, {w.pick([1, 3, 1 << 30])}):"):
            w.write(f"{total} = {total} + {index}")
        w.assign(total)


def condition(w):
    if w.chance(0.25):
        t = w.tile(lambda t: t.level != BOOL)
        text = f"tile.max({t}.fill(0)) > 3"
        bool(w.sample(text))
        return text
    text = f"{w.number()} {w.pick(['<', '==', '!=', '>='])} {w.random.randint(0, 2)}"
    return f"{text} {w.pick(['and', 'or', 'and not'])} {w.number()} > 0" if w.chance(0.2) else text


@rule(4)
def branch(w):
    t, name, test = w.tile(), w.name("t"), condition(w)
    has_else = w.chance(0.6)
    if not has_else:
        w.write(f"{name} = {t}")
    for header in (f"if {test}:", "else:")[: 1 + has_else]:
        with w.block(header):
            known = len(w.tiles)
            w.statements(w.random.randint(0, 2))
            result = w.assign(w.tile_of(t.shape, t.dtype), name)
            w.tiles.pop()
            w.keep_unread(known)
    w.tiles.append(result)


@rule(1)
def early_return(w):
    require(w.depth == 0 and w.tiles)
    test = condition(w)
    with w.block(f"if {test}:"):
        w.keep(w.tile())
        w.write("return")


@rule(6)
def loop(w):
    firsts = [w.tile() for _ in range(w.random.randint(1, 2))]
    # Only gaps that are the same in every trip may be carried, so none come from another carry.
    steady = [partner(w, t, t.dtype) if w.chance(0.3) else None for t in firsts]
    carried = [w.assign(t) for t in firsts]
    stop, index = f"{w.number()} % 4", w.name("i")
    ranges = ["3", "0", stop, f"{stop} + 1", f"1, {stop} + 3, 2", f"{stop}, -1, -1", "4, 0, -3"]
    ranges.append(f"{stop}, 2, {w.number()} % 2 * 2 - 1")
    with w.block(f"for {index} in range({w.pick(ranges)}):"):
        w.samples[index], known = 0, len(w.tiles)
        w.numbers.append(index)
        w.statements(w.random.randint(0, 3))
        for t, outer in zip(carried, steady):
            term = outer or f"{w.tile_of(t.shape, t.dtype)}.fill({w.literal(t.dtype)})"
            templates = ["{0} + {1}", "tile.maximum({0}, {1})", "{1}.broadcast({2})"]
            w.write(f"{t} = {w.pick(templates).format(t, term, t.shape)}")
        w.keep_unread(known)
    for t in carried:
        w.assign(t)
