"""Rules for gather, scatter and atomics."""

import math

from fuzz.model_indexing import COMMUTING
from fuzz.model_numbers import DTYPES, FLOATS, INTEGERS, NAMES
from fuzz.writer import narrowed, own_view, require, rule

ATOMIC_DTYPES = [name for name in INTEGERS + FLOATS if DTYPES[name].itemsize > 1]
MOST_UPDATES = 256
"""For each warp. Many atomics are loops, which are slow to compile and to simulate."""


def along(shape, axis):
    return tuple(size if each == axis else 1 for each, size in enumerate(shape))


def run(w, shape, axis):
    """Distinct indices along one axis. Most are consecutive, and so may become vector accesses."""
    size, dtype = shape[axis], w.pick(["i64", "i64", "i32", "i32", "i16", "u32"])
    row = f"tile.iota({size}, tile.{dtype})"
    starts = [f"{size} * ({w.number()} % 2)", f"8 * ({w.number()} % 3)", "1", "4"]
    templates = ["{}"] * 3 + [f"{{}} + {start}" for start in starts]
    templates += ["{} - 8", "{} - 1", "{} * 2", "{} ^ 1", "{} ^ 4", f"{size - 1} - {{}}"]
    templates += [f"({{}} + {w.pick([1, 4, 8])}) % {size}", f"tile.minimum({{}}, {size // 2})"]
    return f"({w.pick(templates).format(row)}).reshape({along(shape, axis)})"


def indices(w, shape, extents):
    """A tuple of indices into a view of `extents`, which broadcast to `shape`."""
    if len(shape) == len(extents) and w.chance(0.8):
        items = [run(w, shape, axis) for axis in range(len(shape))]
        if len(shape) > 1 and w.chance(0.4):
            axis = w.random.randrange(len(shape))
            items[axis] = loaded(w, along(shape, axis), extents[axis])
    elif shape and w.chance(0.5):
        flat = f"(tile.iota({math.prod(shape)}).reshape({shape}) + {w.pick([0, 0, 8, -1])})"
        below = [max(math.prod(extents[axis + 1 :]), 1) for axis in range(len(extents))]
        items = [f"{flat} // {n} % {max(extent, 1)}" for n, extent in zip(below, extents)]
        items[0] = f"{flat} // {below[0]}" if len(extents) > 1 else flat
    else:
        items = [loaded(w, shape, extents[0])]
        items += [w.index(n or 1) if w.chance(0.5) else loaded(w, shape, n) for n in extents[1:]]
    return f"({', '.join(items)},)"


def loaded(w, shape, extent):
    dtype = w.pick(INTEGERS) if w.chance(0.5) else "i32"
    t = w.tile_of(shape, dtype)
    spread = f"({t}.astype(tile.i64) * 7 + tile.iota({math.prod(shape)}).reshape({shape}))"
    return w.pick([t, f"{spread} % {extent + 2} - 1", f"{spread} % {extent or 1}"])


def mask(w, shape):
    if w.chance(0.5):
        return ""
    options = [f"{w.number()} != 1"]
    if shape:
        axis = w.random.randrange(len(shape))
        row = f"tile.iota({shape[axis]}).reshape({along(shape, axis)})"
        options += [f"{row} < {shape[axis] // 2}", f"{row} <= 4 * {w.number()}", f"{row} % 3 != 0"]
    return f", mask={w.pick(options) if w.chance(0.6) else w.tile_of(shape, 'bool')}"


def extents_for(w, shape):
    if shape and w.chance(0.7):
        return [w.extent(size, w.random.randint(1, 2)) for size in shape]
    return [w.extent(math.prod(shape), 1), w.pick([1, 3, 8])][: w.random.randint(1, 2)]


def gather_from(w, view, shape):
    sample = w.sample(view)
    arguments = indices(w, shape, sample.shape) + mask(w, shape) + w.pad(NAMES[sample.dtype])
    return w.assign(f"{view}.gather({arguments})")


def gathered(w, shape, dtype, **details):
    extents = extents_for(w, shape)
    if w.chance(0.3):
        view = narrowed(w, w.input(dtype, (*extents, 3), **details), [*extents, 3], len(extents))
    else:
        view = w.input(dtype, tuple(extents), **details)
    return gather_from(w, view, shape)


@rule(6)
def gather(w):
    gathered(w, w.shape(), w.array_dtype())


def update(w, view, shape, operation, values=None):
    sample = w.sample(view)
    dtype = NAMES[sample.dtype]
    values = values or (w.tile_of(shape, dtype) if w.chance(0.8) else w.literal(dtype))
    if operation == "atomic_cas":
        values = f"{w.pick([w.literal(dtype), w.tile_of(shape, dtype)])}, {values}"
    return f"{view}.{operation}({indices(w, shape, sample.shape)}, {values}{mask(w, shape)})"


def commuting(dtype):
    return list(COMMUTING) if dtype in INTEGERS else ["add", "add", "max", "min"]


@rule(10)
def accesses_in_program_order(w):
    """Every kind of access, to memory that is the block's own."""
    known = [view for view in w.own_views + w.writable if w.sample(view).shape]
    if known and w.chance(0.4):
        view = w.pick(known)
        shape = w.shape(len(w.sample(view).shape))
    else:
        shape, dtype = w.shape(), w.pick([w.array_dtype(), w.pick(ATOMIC_DTYPES)])
        view = own_view(w, dtype, extents_for(w, shape), "small")
    dtype, rank = NAMES[w.sample(view).dtype], len(w.sample(view).shape)
    require(math.prod(shape) <= MOST_UPDATES * w.options.get("num_warps", 4))
    for _ in range(w.random.randint(1, 3)):
        kind = w.pick(["gather", "scatter", "scatter", "atomic", "atomic", "load", "store"])
        if kind == "gather":
            gather_from(w, view, shape)
        elif kind == "atomic" and dtype in ATOMIC_DTYPES:
            operation = w.pick([*commuting(dtype), "exchange", "cas"])
            text = update(w, view, shape, f"atomic_{operation}")
            w.assign(text) if w.chance(0.6) else w.write(text)
        elif kind == "load":
            w.assign(f"{view}.partition({w.shape(rank)}).load({(0,) * rank})")
        elif kind == "store" and rank == len(shape):
            w.write(f"{view}.partition({shape}).store({(0,) * rank}, {w.tile_of(shape, dtype)})")
        else:
            w.write(update(w, view, shape, "scatter"))


@rule(3)
def atomics_of_all_blocks(w):
    shape, dtype = w.shape(), w.pick(ATOMIC_DTYPES)
    require(math.prod(shape) <= MOST_UPDATES * w.options.get("num_warps", 4))
    operation, content, values = w.pick(commuting(dtype)), w.pick(["small", "wild"]), None
    if operation == "add" and dtype in FLOATS:
        # A sum that only grows by ones is exact in every order if it is exact in one.
        content, values = "poison", w.tile_of(shape, "bool")
    view = w.array("Mut", dtype, tuple(extents_for(w, shape)), content=content)
    w.write(update(w, view, shape, f"atomic_{operation}", values))
