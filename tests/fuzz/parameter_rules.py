"""Rules for `tile.static`, lists of arrays and ragged outputs.

The writer itself passes parameters in tuples, and numbers as arrays.
"""

from fuzz.product_rules import accumulator_dtype, details, form
from fuzz.writer import require, rule


@rule(3)
def static_sizes(w):
    shape, dtype = w.shape(w.pick([1, 2])), w.array_dtype()
    view = w.array("Tensor", dtype, shape)
    sizes = [f"tile.static({view}.shape[{axis}])" for axis in range(len(shape))]
    given = w.scalar_parameter("int", shape[0], is_on_host=True)
    sizes[0] = w.pick([sizes[0], f"tile.static(tile.cdiv({given}, 4) * 4)"])
    piece = w.pick([f"({', '.join(sizes)},)", f"tile.static({view}.shape)"])
    w.assign(f"{view}.partition({piece}).load({(0,) * len(shape)})")


@rule(1)
def static_count(w):
    count, index = w.scalar_parameter("int", w.random.randrange(4), is_on_host=True), w.name("i")
    total = w.assign("tile.iota(2)")
    with w.block(f"for {index} in tile.static_range(tile.static({count})):", jumps=[]):
        w.write(f"{total} = {total} * 3 + tile.iota({index} + 1).sum() + {count}")
    w.assign(total)


@rule(2)
def scalar_of_a_dtype(w):
    t, dtype = w.tile(), w.dtype()
    w.assign(f"{t} + {w.scalar_parameter(f'tile.{dtype}', eval(w.literal(dtype)))}")


@rule(2)
def loop_over_list(w):
    shape, dtype, index = w.shape(w.pick([0, 1, 1, 2])), w.dtype(), w.name("i")
    shapes = [tuple(w.extent(n, w.pick([1, 1, 2])) for n in shape) for _ in range(w.pick([1, 3]))]
    arrays, total = (
        w.list_of("Tensor", dtype, shapes),
        w.assign(f"tile.zeros({shape}, tile.{dtype})"),
    )
    bounds = w.pick(["len({0})", "-len({0}), 0", "-1, len({0}) + 1"]).format(arrays)
    with w.block(f"for {index} in range({bounds}):", jumps=[]):
        load = f"{arrays}[{index}].partition({shape}).load({(0,) * len(shape)}, pad=0)"
        w.write(f"{total} = {total} + {load}")
    w.assign(total)


def store_segment(w):
    """A piece that spans its segment."""
    size, dtype, index = w.pick([1, 3, 16, 64]), w.dtype(), w.name("i")
    out = w.out(dtype, (None, *w.shape(1)))
    shape = (size, *w.arguments[out].piece[1:])
    source = w.array("Tensor", dtype, w.arguments[out].shape)
    place = f"({index}, {'0, ' * (len(shape) - 1)})"
    with w.block(f"for {index} in range({out}.partition({shape}).count[0]):", jumps=[]):
        t = f"{source}.view_like({out}).partition({shape}).load({place})"
        w.write(f"{out}.partition({shape}).store({place}, {t})")


def segment_product(w):
    """Each segment of the rows is multiplied by a matrix of its own."""
    dtype, _, n, k = form(w)
    m, stored, index = w.ragged.size, dtype.replace("tf32", "f32"), w.name("i")
    require(len(w.grid) <= 2 and m * n <= 1536 * w.options.get("num_warps", 6))
    out, depth = (
        w.out(stored, (m, n), is_tidy=details(w)["is_tidy"]),
        w.extent(k, w.pick([1, 2, 3])),
    )
    rows, columns = w.arguments[out].shape
    x = w.array("Tensor", stored, (rows, depth), **details(w))
    weights = w.array("Tensor", stored, (len(w.ragged.offsets) - 1, depth, columns), **details(w))
    total = w.assign(f"tile.zeros({(m, n)}, tile.{accumulator_dtype(dtype)})")
    with w.block(f"for {index} in range({-(-depth // k)}):", jumps=[]):
        left = f"{x}[{out}.origin[0] :].partition({(m, k)}).load((0, {index}))"
        right = f"{weights}[{out}.segment].partition({(k, n)}).load(({index}, tile.block_id(1)))"
        factors = ", ".join(f"{each}.astype(tile.{dtype})" for each in (left, right))
        w.write(f"{total} = tile.mma({factors}, {total})")
    w.write(f"{out}.store({total})")


def ragged_opening(w):
    (store_segment if w.ragged.size is None else segment_product)(w)
