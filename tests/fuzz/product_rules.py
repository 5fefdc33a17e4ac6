"""Rules for matrix products, with the shapes and alignments that reach each way of doing them."""

from fuzz.flow_rules import counting, jump
from fuzz.index_rules import gathered, loaded
from fuzz.model_numbers import DTYPES, FP8, NAMES, STORAGE, accumulator
from fuzz.writer import require, rule

TENSOR_CORE_DTYPES = ["f16", "bf16"] * 3 + [*STORAGE, "i8", "u8"]
OPERAND_DTYPES = [*TENSOR_CORE_DTYPES, "f32", "f32", "f64", "f64", "i32", "i64"]


def form(w):
    """An operand dtype, and the sizes M, N and K."""
    if w.suits_hopper:
        rows, columns = w.pick([64, 64, 64, 128, 128, 96, 192]), w.pick([16, 32, 64, 64, 48, 128])
        require(rows * columns <= 2048 * w.options.get("num_warps", 6))
        return w.pick(TENSOR_CORE_DTYPES), rows, columns, w.pick([16, 32, 32, 64, 48, 128])
    dtype = w.pick(OPERAND_DTYPES)
    if dtype not in TENSOR_CORE_DTYPES or w.chance(0.1):
        return dtype, *(w.pick([1, 2, 3, 5, 8, 8, 16, 17, 24]) for _ in range(3))
    rows = w.pick([64, 64, 64, 128, 16, 32, 48, 96, 100, 5, 33, 1, 192])
    columns = w.pick([16, 32, 64, 64, 8, 24, 40, 100, 128, 7, 1])
    require(rows * columns <= 1536 * w.options.get("num_warps", 6))
    return dtype, rows, columns, w.pick([16, 16, 32, 32, 64, 8, 24, 48, 20, 5, 128])


def is_tidy(w):
    return w.chance(0.95 if w.suits_hopper else 0.7)


def details(w):
    return {"content": "wild" if w.chance(0.05) else "small", "is_tidy": is_tidy(w)}


def matrix(w, shape, dtype):
    """An expression for an operand: loaded or computed, and perhaps transposed."""
    if dtype != "tf32" and w.chance(0.12):
        return gathered(w, shape, dtype, **details(w))
    if w.chance(0.3):
        return f"{w.tile_of(shape[::-1], dtype, **details(w))}.T"
    t = w.tile_of(shape, dtype, **details(w))
    return computed(t, "+ 1", dtype) if w.chance(0.25) else t


def computed(t, operation, dtype):
    if dtype in STORAGE:
        return f"({t}.astype(tile.f32) {operation}).astype(tile.{dtype})"
    return f"({t} {operation})"


def accumulator_dtype(dtype):
    return NAMES[accumulator(DTYPES[dtype])]


def finish(w, t, dtype):
    """Often, store a product the way a GEMM does."""
    if w.chance(0.8):
        out = w.out(w.pick([dtype, dtype, t.dtype]), t.shape, is_tidy=is_tidy(w))
        w.write(f"{out}.store({t}{w.pick(['', '.fill(1)'])})")


@rule(4)
def product(w):
    dtype, m, n, k = form(w)
    a = matrix(w, (k,) if m == 1 and w.chance(0.5) else (m, k), dtype)
    other = w.pick(FP8 if dtype in FP8 else ["i8", "u8"] if dtype in ("i8", "u8") else [dtype])
    other = other if w.chance(0.3) else dtype
    b = matrix(w, (k,) if n == 1 and w.chance(0.5) else (k, n), other)
    if w.chance(0.5):
        t = w.assign(f"{a} @ {b}")
    else:
        shape = w.sample(f"{a} @ {b}").shape
        is_narrow = dtype == other and w.chance(0.2)
        acc = w.tile_of(shape, dtype if is_narrow else accumulator_dtype(dtype), **details(w))
        t = w.assign(f"tile.mma({a}, {b}, {acc})")
    finish(w, t, dtype)


@rule(3)
def batched_product(w):
    dtype, m, n, k = form(w)
    batch = w.pick([(2,), (2,), (3,), (1,), (4,), (2, 2), (2, 1)])
    require(m * n <= 4096 and k <= 64)
    others = w.pick([batch, batch, (), (1,), batch[-1:]])
    a, b = (matrix(w, x + y, dtype) for x, y in zip(w.shuffled([batch, others]), [(m, k), (k, n)]))
    acc = w.tile_of((*batch, m, n), accumulator_dtype(dtype), **details(w))
    finish(w, w.assign(w.pick([f"{a} @ {b}", f"tile.mma({a}, {b}, {acc})"])), dtype)


@rule(2)
def product_of_variable(w):
    t = w.any_tile(lambda t: t.ndim == 2 and t.level and max(t.shape) <= 128)
    dtype, size = w.pick([*TENSOR_CORE_DTYPES, *[t.dtype] * 4]), w.pick([8, 16, 24, 64])
    require(t.size * size <= (1 << 18 if dtype in TENSOR_CORE_DTYPES else 1 << 13))
    if w.chance(0.5):
        w.assign(f"{t}.astype(tile.{dtype}) @ {matrix(w, (t.shape[1], size), dtype)}")
    else:
        w.assign(f"{matrix(w, (size, t.shape[0]), dtype)} @ {t}.astype(tile.{dtype})")


def stream(w, dtype, size, depth, extent, side, out=None):
    """Tiles along a contraction of `extent`: a template that loads one, and their count.

    With `out`, their other axis follows that array's, as in a GEMM.
    """
    is_transposed, count = w.chance(0.3), w.random.randint(1, 2)
    step = -1 if side != is_transposed else 1
    across, place = w.extent(size, count), None if out else w.index(count)
    if out:
        axis = len(w.arguments[out].shape) - 2 + side
        across, place = w.arguments[out].shape[axis], f"tile.block_id({axis})"
    shape, extents = (size, depth)[::step], (across, extent)[::step]
    stored = dtype.replace("tf32", "f32")
    if w.chance(0.2):
        view = f"{w.input(stored, (2, *extents), **details(w))}[{w.index(2)}]"
    else:
        view = w.input(stored, extents, **details(w))
    if w.chance(0.1):
        other = w.input(stored, (2 * extents[0], extents[1]), **details(w))
        view = w.assign(f"{view} if {w.number()} % 2 else {other}[::2]", w.name("v"))
    if w.chance(0.1) and size <= 128:
        view, place = f"{view}[{':, ' * (step == -1)}{loaded(w, (size,), across)}]", "0"
    tiles = w.assign(f"{view}.partition({shape})", w.name("s"))
    text = f"{tiles}.load(({', '.join((place, '{0}')[::step])}))"
    if w.chance(0.2):
        shifts = (w.scalar_parameter("int", w.pick([0, 0, -8, 8, -3])) for _ in range(2))
        starts = f"{place} % 4 * {size} + {next(shifts)}", f"{{0}} * {depth} + {next(shifts)}"
        windows = [f"{start} : {start} + {n}" for start, n in zip(starts, (size, depth))]
        text = f"{w.assign(view, w.name('v'))}[{', '.join(windows[::step])}].load()"
    text += ".T" * is_transposed
    text += ".astype(tile.tf32)" * (dtype == "tf32")
    text = computed(text, "* 2", dtype) if w.chance(0.15) else text
    return text, f"{tiles}.count[{int(step == 1)}]"


def trips(w, count):
    ranges = [count] * 4 + [f"{count} - 1, -1, -1", f"0, {count}, 2", f"{count} + 1", "2"]
    return f"range({w.pick([*ranges, f'{w.number()} % 3, {count}'])})"


@rule(5)
def product_loop(w):
    dtype, m, n, k = form(w)
    extent, index = w.extent(k, w.random.randint(1, 5)), w.name("i")
    out = w.out(dtype, (m, n), is_tidy=is_tidy(w)) if w.chance(0.5) else None
    left, count = stream(w, dtype, m, k, extent, 0, out)
    rights = [stream(w, dtype, n, k, extent, 1, out)[0] for _ in range(1 + w.chance(0.2))]
    totals = [w.assign(f"tile.zeros({(m, n)}, tile.{accumulator_dtype(dtype)})") for _ in rights]
    with w.block(f"for {index} in {trips(w, count)}:", jumps=[]):
        w.samples[index], known = 0, len(w.tiles)
        w.numbers.append(index)
        a = w.assign(left.format(index))
        for total, right in zip(totals, rights):
            templates = ["tile.mma({0}, {1}, {2})"] * 4 + [
                "{2} + {0} @ {1}",
                "tile.mma({0}, {1}, -{2})",
            ]
            update = w.pick(templates).format(a, right.format(index), total)
            if w.depth == 1 and w.chance(0.1):
                with w.block(f"if {index} != 1:"):
                    w.write(
                        f"{total} = tile.mma({a}.fill(0), {right.format(index)}.fill(0), {total})"
                    )
            else:
                w.assign(update, total)
                w.tiles.pop()
        if w.chance(0.2):
            w.statements(1)
        w.keep_unread(known)
    if out:
        w.write(f"{out}.store({totals.pop()}{w.pick(['', '', ' * 2', ' + 1'])})")
    for total in totals:
        finish(w, w.assign(total), dtype)


@rule(4)
def jumping_product_loop(w):
    dtype, m, n, k = form(w)
    extent = w.extent(k, w.random.randint(2, 5))
    (left, count), (right, _) = stream(w, dtype, m, k, extent, 0), stream(w, dtype, n, k, extent, 1)
    total = w.assign(f"tile.zeros({(m, n)}, tile.{accumulator_dtype(dtype)})")
    flags = w.array("Tensor", "i32", (6,), content="small")
    bounds = w.pick([(0, count, 1), (0, count, 1), (f"{count} - 1", -1, -1), (0, count, 2)])

    def maybe_jump():
        tests = [f"{index} == {w.number()}", f"{index} % 2", f"{flags}[{index}] > 1", None]
        if w.chance(0.35):
            w.attempt(lambda w: jump(w, w.pick([*tests, f"tile.max({total}.fill(0)) > 60"])))

    with counting(w, bounds, may_unroll=w.chance(0.3)) as index:
        index, known = w.numbers[-1], len(w.tiles)
        maybe_jump()
        a, b = w.assign(left.format(index)), w.assign(right.format(index))
        maybe_jump()
        w.write(f"{total} = tile.mma({a}, {b}, {total})")
        maybe_jump()
        w.keep_unread(known)
    finish(w, w.assign(total), dtype)


@rule(2)
def chained_product_loop(w):
    """Attention's pattern, with a clip in place of the exponential."""
    dtype, m, n, k = form(w)
    require(not dtype.startswith("u") and m * k <= 1536 * w.options.get("num_warps", 6))
    extent, index, wide = w.extent(n, w.random.randint(1, 3)), w.name("i"), accumulator_dtype(dtype)
    query = w.assign(matrix(w, (m, k), dtype))
    keys, count = stream(w, dtype, k, n, extent, 0)
    values, _ = stream(w, dtype, k, n, extent, 1)
    total = w.assign(f"tile.zeros({(m, k)}, tile.{wide})")
    weight = w.assign(f"tile.zeros({(m, 1)}, tile.{wide})")
    with w.block(f"for {index} in {trips(w, count)}:", jumps=[]):
        w.samples[index] = 0
        scores = w.assign(f"{query}.fill(0) @ {keys.format(index)}")
        weights = w.assign(f"tile.clip({scores} - tile.max({scores}, 1, True), -9, -1)")
        w.assign(f"{weight} + tile.sum({weights}, 1, True)", weight)
        w.assign(
            f"tile.mma({weights}.astype(tile.{dtype}), {values.format(index)}, {total})", total
        )
    finish(w, w.assign(f"{total} - {weight}"), dtype)


def any_product(w):
    loops = [product_loop, product_loop, jumping_product_loop, jumping_product_loop]
    w.pick([product, batched_product, chained_product_loop, *loops])(w)
