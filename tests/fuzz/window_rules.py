"""Rules for windows, for views of chosen rows or of other shapes, and for choices of views."""

import itertools
import math

from fuzz.flow_rules import condition, counting
from fuzz.index_rules import ATOMIC_DTYPES, MOST_UPDATES, commuting, indices, loaded, mask
from fuzz.model_numbers import NAMES, STORAGE
from fuzz.writer import narrowed, own_view, require, rule


def windows(w, shape):
    """A subscript of windows. Each start has a parameter in it, so that none is a constant."""
    items = []
    for size in shape:
        first = w.scalar_parameter("int", w.pick([0, 0, 0, 0, 1, 4, -1, -3, -8]))
        if w.chance(0.6):
            first = f"{first} * 16 + {w.index(2)} % 4 * {size} + {w.pick([0, 0, -1, 1, -2, 5])}"
        step = w.pick([1] * 6 + [2, -1]) if w.chance(0.95) else w.step()
        start = w.assign(f"{first} + {(size - 1) * (step == -1)}", w.name("n"))
        items.append(f"{start} : {start} + {size} * {step}" + f" : {step}" * (step != 1))
    return ", ".join(items)


def extents_around(w, shape):
    return [w.extent(size, w.random.randint(1, 2)) for size in shape]


def with_rows(w, view, shape):
    """`view` with one axis, or each of two, indexed by a tile."""
    extents = w.sample(view).shape
    require(len(extents) > 1)
    for axis in w.shuffled(range(len(extents)))[: w.pick([1, 1, 1, 2])]:
        count = w.pick([shape[axis], shape[axis], 5])
        require(count <= 128)  # A run-time index into the rows compares every pair.
        view = f"{view}[{':, ' * axis}{loaded(w, (count,), extents[axis])}]"
    return view


def varied(w, view, shape):
    """A view of the same rank."""
    if w.chance(0.3):
        view = with_rows(w, view, shape)
    if w.chance(0.3):
        view = narrowed(w, view, w.sample(view).shape, len(shape))
    if w.chance(0.15):
        before = ":, " * w.random.randint(0, len(shape))
        view = f"{view}[{before}None][{before}{w.index(1)}]"
    return f"{view}.transpose({w.shuffled(range(len(shape)))})" if w.chance(0.1) else view


def read(w, view, shape):
    dtype = NAMES[w.sample(view).dtype]
    if w.chance(0.3):
        index = "".join(f"{w.pick(['0', w.index(2)])}, " for _ in shape)
        return w.assign(f"{view}.partition({shape}).load(({index}){w.pad(dtype)})")
    if w.chance(0.15) and dtype not in (*STORAGE, "bool"):
        return w.assign(f"{view}[{windows(w, shape)}] - {w.tile_of(shape, dtype)}")
    return w.assign(f"{view}[{windows(w, shape)}].load({w.pad(dtype)[2:]})")


def write(w, view, shape):
    dtype = NAMES[w.sample(view).dtype]
    kind, t = w.pick(["=", "=", "-=", "*=", "copy", "atomic", "atomic"]), w.tile_of(shape, dtype)
    if kind == "copy":
        w.write(f"{view}[{windows(w, shape)}] = {view}[{windows(w, shape)}]")
    elif kind != "atomic":
        require(kind == "=" or dtype not in (*STORAGE, "bool"))
        w.write(f"{view}[{windows(w, shape)}] {kind} {t}")
    else:
        require(dtype in ATOMIC_DTYPES)
        require(math.prod(shape) <= MOST_UPDATES * w.options.get("num_warps", 4))
        operation = w.pick([*commuting(dtype), "exchange", "cas"])
        values = f"{w.literal(dtype)}, " * (operation == "cas") + t + mask(w, shape)
        if w.chance(0.6):
            text = f"{view}[{windows(w, shape)}].atomic_{operation}({values})"
        else:
            index = "".join(f"{w.pick(['0', w.index(2)])}, " for _ in shape)
            text = f"{view}.partition({shape}).atomic_{operation}(({index}), {values})"
        w.assign(text) if w.chance(0.5) else w.write(text)


def long_shape(w):
    return w.shape(w.pick([1, 2, 2, 3]))


@rule(5)
def load_window(w):
    shape = long_shape(w)
    view = w.input(w.array_dtype(), tuple(extents_around(w, shape)))
    read(w, varied(w, view, shape), shape)


@rule(4)
def stencil(w):
    """Slices of a load, in place of which the compiler makes other loads."""
    shape, dtype = w.shape(w.pick([1, 2, 2])), w.dtype()
    halo = [w.pick([0, 1, 1, 2, 5]) for _ in shape]
    extents = tuple(w.extent(size, 2) if w.chance(0.3) else 2 * size for size in shape)
    is_own = w.chance(0.25)
    view = own_view(w, dtype, extents, "small") if is_own else w.input(dtype, extents)
    starts = [
        w.assign(f"({w.scalar_parameter('int', 0)} + {w.index(2)} % 4) * {size} - {h}", w.name("n"))
        for size, h in zip(shape, halo)
    ]
    key = ", ".join(f"{i} : {i} + {size + 2 * h}" for i, size, h in zip(starts, shape, halo))
    t = w.assign(f"{view}[{key}].load({w.pad(dtype)[2:]})")
    if w.chance(0.3):
        t = w.assign(w.pick(["{}.astype(tile.f32)", "{}.fill(1)", "{0} != {0}[:1]"]).format(t))
    if is_own:
        write(w, view, shape)
    for _ in range(w.random.randint(1, 3)):
        firsts = [w.random.randint(0, 2 * h) for h in halo]
        w.assign(f"{t}[{', '.join(f'{n}:{n + size}' for n, size in zip(firsts, shape))}]")


@rule(6)
def windows_in_program_order(w):
    if w.writable and w.chance(0.25):
        view = w.pick(w.writable)
        shape = w.sample(view).shape
        require(shape and all(shape) and None not in w.arguments[view].piece)
        if w.chance(0.5):
            w.write(f"{view}[...] = {w.tile_of(shape, NAMES[w.sample(view).dtype])}")
    else:
        shape, dtype = long_shape(w), w.pick([w.array_dtype(), w.pick(ATOMIC_DTYPES)])
        view = own_view(w, dtype, extents_around(w, shape), "small")
    for _ in range(w.random.randint(1, 3)):
        part = view if view in w.writable else varied(w, view, shape)
        w.pick([read, write, write])(w, part, shape)


@rule(2)
def subscripts_of_tiles(w):
    shape, dtype = long_shape(w), w.array_dtype()
    view = own_view(w, dtype, extents_around(w, shape), "small")
    require(math.prod(shape) <= MOST_UPDATES * w.options.get("num_warps", 4))
    for _ in range(w.random.randint(1, 2)):
        elements = f"{view}[{indices(w, shape, w.sample(view).shape)}]"
        w.assign(elements) if w.chance(0.5) else w.write(f"{elements} = {w.tile_of(shape, dtype)}")


@rule(2)
def reshaped(w):
    """The host checks it even where no block gets to it, so its sizes are the array's own."""
    factors = [w.pick([1, 2, 3, 4, 8]) for _ in range(4)]

    def grouped():
        cuts = [0, *sorted(w.random.randint(0, 4) for _ in range(w.random.randint(0, 2))), 4]
        return [math.prod(factors[a:b]) for a, b in itertools.pairwise(cuts)]

    view, new = w.array("Tensor", w.array_dtype(), tuple(grouped())), grouped()
    sizes = [w.scalar_parameter("int", n) if w.chance(0.3) else n for n in new]
    if w.chance(0.5):
        sizes[w.random.randrange(len(new))] = -1
    read(w, f"{view}.reshape(({', '.join(map(str, sizes))},))", w.shape(len(new)))


def some_views(w, shape, count):
    """Variables for views of one dtype and rank, and whether they can be written."""
    dtype, is_own = w.pick([w.array_dtype(), w.pick(ATOMIC_DTYPES)]), w.chance(0.5)

    def new():
        extents = extents_around(w, shape)
        if is_own:
            return own_view(w, dtype, extents, "small")
        if w.chance(0.3):
            return narrowed(w, w.input(dtype, (*extents, 3)), [*extents, 3], len(shape))
        return w.input(dtype, tuple(extents))

    views = [new()]
    views += [views[0] if w.chance(0.3) else new() for _ in range(count - 1)]
    return [w.assign(view, w.name("v")) for view in views], is_own


def smaller(w, view, shape):
    if w.chance(0.3):
        return w.pick([view, f"{view}.T"])
    return narrowed(w, view, w.sample(view).shape, len(shape))


@rule(4)
def chosen_view(w):
    shape, name = long_shape(w), w.name("v")
    views, is_own = some_views(w, shape, 2)
    form = w.pick(["view", "view", "window", "rows"][: 3 + (len(shape) > 1 and shape[0] <= 128)])
    for header, view in zip((f"if {condition(w)}:", "else:"), views):
        with w.block(header):
            view = smaller(w, view, shape)
            if form == "window":
                view = f"{view}[{windows(w, shape)}]"
            elif form == "rows":
                view = f"{view}[{loaded(w, shape[:1], w.sample(view).shape[0])}]"
            w.assign(view, name)
    if form == "window":
        w.assign(f"{name}.load({w.pad(NAMES[w.sample(name).dtype])[2:]})")
    w.pick([read, write][: 1 + is_own])(w, name, shape)


@rule(4)
def carried_view(w):
    shape = long_shape(w)
    views, is_own = some_views(w, shape, w.random.randint(1, 3))
    views = [w.assign(view, w.name("v")) for view in views]
    with counting(w, (0, f"{w.number()} % 4", 1)):
        known = len(w.tiles)
        w.pick([read, write][: 1 + is_own])(w, views[0], shape)
        w.keep_unread(known)
        later = [smaller(w, view, shape) for view in w.shuffled(views)]
        w.write(f"{', '.join(views)} = {', '.join(later)}")
    read(w, w.pick(views), shape)


@rule(1)
def carried_pointer(w):
    size, dtype, step = w.shape(1)[0], w.dtype(), w.pick([1, 4, 16])
    a, b = (w.assign(w.pointer(dtype, size + 64, "small"), w.name("v")) for _ in range(2))
    total = w.assign(f"tile.view({a} if {condition(w)} else {b} + {step}, ({size},)).load()")
    with counting(w, (0, f"{w.number()} % 4", 1)):
        w.write(f"{total} = tile.maximum({total}, tile.view({a}, ({size},)).load())")
        w.write(f"{a}, {b} = {w.pick([f'{b} + {step}, {a}', f'{a} + {step}, {b}'])}")
    w.assign(total)
