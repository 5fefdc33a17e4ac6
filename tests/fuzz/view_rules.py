"""Rules for loads and stores of tiles."""

import numpy as np
from fuzz.cases import SameAs
from fuzz.model_numbers import DTYPES, level
from fuzz.model_views import block_view
from fuzz.writer import narrowed, own_view, partner, require, rule


@rule(3)
def load(w):
    w.load(w.shape(), w.array_dtype())


@rule(4)
def load_like(w):
    dtype = w.array_dtype()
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


@rule(3)
def load_from_narrowed_view(w):
    shape, dtype = w.shape(w.random.randint(1, 3)), w.array_dtype()
    extents = [w.extent(size, 2) for size in shape] + [3] * w.random.randint(0, 1)
    view = narrowed(w, w.array("Tensor", dtype, tuple(extents)), extents, len(shape))
    index = "".join(f"{w.pick(['0', w.index(2)])}, " for _ in shape)
    w.assign(f"{view}.partition({shape}).load(({index}){w.pad(dtype)})")


@rule(2)
def load_scalar(w):
    dtype = w.array_dtype()
    array = w.array("Tensor", dtype, (3, 4), content="small")
    name = w.assign(f"{array}[{w.index(3)}, {w.index(4)}]")
    if isinstance(w.samples[name], int):
        w.numbers.append(name)


@rule(2)
def store(w):
    t = w.any_tile()
    dtype = w.pick([name for name in DTYPES if t.level <= level(DTYPES[name])])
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
    t = w.any_tile(lambda t: t.ndim and t.dtype != "tf32")
    extents = [w.extent(size, w.random.randint(1, 2)) for size in t.shape]
    view = own_view(w, t.dtype, extents)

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


@rule(1)
def two_views_of_a_pointer(w):
    """Program order holds between them, though they lay the same memory out differently."""
    t = w.tile(lambda t: t.ndim)
    block = "0"
    for axis, count in enumerate(w.grid):
        block = f"({block}) * {count} + tile.block_id({axis})"
    room = 2 * t.size + 16
    pointer = f"{w.pointer(t.dtype, room * int(np.prod(w.grid)), 'small')} + ({block}) * {room}"
    shifted = f"tile.view({pointer} + {w.pick([0, 1, 16])}, {t.shape[::-1]})"
    steps = [f"tile.view({pointer}, {t.shape}).store({t})", f"{shifted}.T.store({t})", None, None]
    for step in w.shuffled(steps):
        w.write(step) if step else w.assign(f"{shifted}.load()")
