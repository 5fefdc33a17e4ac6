"""Each remedy that `explain()` can print is applied, and its remark goes."""

from functools import cache, partial

import numpy as np
import pytest
from support.catalogue import bf16, f32

import tiledsl as tile
from tiledsl.codegen.advice import Miss, Remedy
from tiledsl.inspection import resources
from tiledsl.inspection.code import Code
from tiledsl.inspection.remarks import misses, remarks

CURES = []
"""A miss, a remedy, what compiles a slow kernel, and the keywords that apply the remedy."""
HALVES, SQUARE, INDICES = tile.spec((64, 256), tile.f16), bf16(512, 512), tile.spec(512, tile.i32)
FLOATS, BYTES = f32(512, 512), tile.spec((512, 512), tile.i8)


def cure(missed, remedy, make, /, **change):
    CURES.append(pytest.param(missed, remedy, make, change, id=f"{missed.name}-{remedy.name}"))


@tile.entry
def storing(out: tile.Out, x: tile.Tensor, y: tile.Tensor, body: tile.Const[object]):
    out.store(body(x, y, out.shape))


def stored(body, x=HALVES, y=INDICES, out=None, piece=(16, 64), target="sm_90a", **options):
    out = tile.spec((512, 512), x.dtype) if out is None else out
    return storing.options(**options).compile(out.partition(piece), x, y, body, target=target)


@tile.entry
def updating(z: tile.Mut, x: tile.Tensor, y: tile.Tensor, body: tile.Const[object]):
    body(z, x, y)


def updated(body, z=FLOATS, x=FLOATS, y=INDICES, target="sm_90a"):
    return updating.compile(z, x, y, body, target=target)


def first(x, y, shape):
    return x.partition(shape).load((0, 0))


def halves(*shape):
    return np.empty(shape, np.float16)


# Narrow accesses


def from_a_loaded_place(x, y, shape, scale=1):
    start = scale * y[0]
    return x[0 : shape[0], start : start + shape[1]].load()


def gathered(x, y, shape, order=lambda i: i):
    return x.gather((tile.iota(shape[0])[:, None], order(tile.iota(shape[1]))[None]))


copy, vectors = partial(stored, first, out=HALVES), partial(cure, Miss.VECTORS)
vectors(Remedy.ALIGN_ROWS, partial(copy, x=halves(64, 257)), x=HALVES)
vectors(Remedy.CONTIGUOUS, partial(copy, x=halves(64, 512)[:, ::2]), x=HALVES)
vectors(Remedy.WIDEN_TILE, partial(copy, piece=(64, 15)), piece=(64, 16))
vectors(
    Remedy.ALIGN_PLACE,
    partial(stored, body=from_a_loaded_place),
    body=partial(from_a_loaded_place, scale=16),
)
vectors(
    Remedy.COUNTING_INDICES,
    partial(stored, body=partial(gathered, order=lambda i: i ^ 1)),
    body=gathered,
)

# Loads that are not ahead


def worked(t):
    """A loop with no more than a sum is left for ptxas to unroll."""
    return t * t.max()


def summed(x, y, shape, chases=False, checks=False):
    xs, total, at = x.partition(shape), tile.zeros(shape), 0
    for i in range(y.shape[0]):
        if checks:
            assert i < xs.count[0]
        total += worked(xs.load((at if chases else i, 0), pad=0))
        at = y[at].fill(0)
    return total


def breaking(x, y, shape):
    total = tile.zeros(shape)
    for i in range(y.shape[0]):
        total += worked(x.partition(shape).load((i, 0), pad=0))
        if y[i] == 0:
            break
    return total


def spread(x, y, shape):
    total = tile.zeros(shape)
    for i in range(x.shape[0]):
        total = total * total + x[i, 0 : shape[1]].load(pad=0)
    return total


def every_other(x, y, shape, is_inside=True):
    xs, total = x.partition(shape), tile.zeros(shape)
    for i in range(xs.count[0]):
        before = xs.load((i, 0), pad=0)
        if i % 2:
            total += xs.load((i, 0), pad=0) if is_inside else before
    return total


def doubling(z, x, y, in_place=True):
    for i in range(x.shape[0]):
        z[i, 0:256].store(2 * (z if in_place else x)[i, 0:256].load())


loop, ahead = partial(stored, body=summed, piece=(4, 64)), partial(cure, Miss.AHEAD)
ahead(Remedy.PLAIN_RANGE, partial(loop, body=breaking), body=summed)
ahead(Remedy.PLACE_FROM_INDEX, partial(loop, body=partial(summed, chases=True)), body=summed)
ahead(Remedy.ASSERT_OUTSIDE, partial(loop, body=partial(summed, checks=True)), body=summed)
ahead(Remedy.UNSET_STAGES, partial(loop, stages=1), stages=None)
ahead(
    Remedy.SMALLER_TILES, partial(loop, body=spread, piece=(28, 256), num_warps=1), piece=(8, 256)
)
ahead(Remedy.ALIGN_ROWS, partial(loop, x=bf16(64, 2049), piece=(1, 2048)), x=bf16(64, 2048))
ahead(
    Remedy.LOAD_BEFORE_BRANCH,
    partial(loop, body=every_other),
    body=partial(every_other, is_inside=False),
)
ahead(Remedy.OTHER_ARRAY, partial(updated, body=doubling), body=partial(doubling, in_place=False))

# Products


def product(x, y, shape, k=32, left=None, right=None, pad=None, dtype=tile.f32):
    xs, ys, total = x.partition((shape[0], k)), y.partition((k, shape[1])), tile.zeros(shape, dtype)
    for i in range(xs.count[1]):
        a, b = xs.load((0, i), pad=pad), ys.load((i, 0), pad=pad)
        total = tile.mma(left(a) if left else a, right(b) if right else b, total)
    return total


def with_(**keywords):
    return partial(product, **keywords)


def to(dtype):
    return lambda t: t.astype(dtype)


gemm = partial(stored, body=product, x=SQUARE, y=SQUARE, out=SQUARE, piece=(64, 64))
cure(
    Miss.TENSOR_CORES,
    Remedy.NARROW_FACTORS,
    partial(gemm, x=FLOATS, y=FLOATS, piece=(32, 16), body=with_(k=8)),
    body=with_(k=8, left=to(tile.tf32), right=to(tile.tf32)),
)
cure(
    Miss.TENSOR_CORES,
    Remedy.SUM_IN_32_BITS,
    partial(gemm, piece=(32, 16), body=with_(k=8, dtype=tile.f64)),
    body=with_(k=8),
)
cure(
    Miss.TENSOR_CORES,
    Remedy.LARGER_PRODUCT,
    partial(gemm, piece=(8, 8), body=with_(k=8)),
    piece=(16, 16),
)
cure(Miss.WGMMA, Remedy.TALLER_TILES, partial(gemm, piece=(32, 64)), piece=(64, 64))
cure(Miss.WGMMA, Remedy.UNSET_WARPS, partial(gemm, num_warps=2), num_warps=None)
cure(
    Miss.TCGEN05,
    Remedy.TALLER_TILES,
    partial(gemm, piece=(32, 64), target="sm_100a"),
    piece=(64, 64),
)
cure(
    Miss.TCGEN05,
    Remedy.SMALLER_TILES,
    partial(gemm, piece=(384, 256), target="sm_100a"),
    piece=(128, 256),
)
cure(
    Miss.STAGES,
    Remedy.UNSET_STAGES,
    partial(gemm, x=HALVES, y=HALVES, piece=(16, 16), target="sm_75", stages=3),
    stages=None,
)
cure(
    Miss.STAGES,
    Remedy.SMALLER_TILES,
    partial(gemm, piece=(128, 128), body=with_(k=256)),
    body=product,
)
small = partial(gemm, target="sm_86")
cure(Miss.STAGES, Remedy.SMALLER_TILES, partial(small, body=with_(k=256)), body=product)
ahead(Remedy.UNSET_STAGES, partial(small, stages=1), stages=None)


def in_turn(x, y, shape, depths=(256, 240, 224, 208)):
    return sum(product(x, y, shape, k) for k in depths)


cure(
    Miss.PRODUCER,
    Remedy.SMALLER_TILES,
    partial(gemm, body=in_turn),
    body=partial(in_turn, depths=(32,) * 4),
)
cure(
    Miss.WHOLE_TILES,
    Remedy.SMALLER_TILES,
    partial(gemm, body=with_(k=512), piece=(64, 64), target="sm_86"),
    body=product,
)


def placed(x, y, shape, place):
    xs, total = x.partition(shape), tile.zeros(shape)
    for i in range(xs.count[0]):
        total = tile.mma(xs.load((0, i), pad=0), xs.load((place(y), i), pad=0), total)
    return total


def of_a_view(x, y, shape, view):
    return product(view(x), view(y), shape)


tma = partial(cure, Miss.TMA)
tma(Remedy.WHOLE_DEPTH, partial(gemm, body=with_(k=24)), body=product)
tma(
    Remedy.SCALAR_PLACES,
    partial(gemm, y=INDICES, body=partial(placed, place=lambda y: y[0:2].load().max())),
    body=partial(placed, place=lambda y: max(y[0], y[1])),
)
# The producer would copy whole vectors nearly as cheaply, so these rows end inside one.
WIDE, EVEN_ROWS = halves(512, 64)[:, :61], halves(512, 64)[::2, :61]
tma(
    Remedy.PASS_VIEW,
    partial(gemm, x=WIDE, y=WIDE, body=partial(of_a_view, view=lambda x: x[::2])),
    body=product,
    x=EVEN_ROWS,
    y=EVEN_ROWS,
)
tma(
    Remedy.WHOLE_ROWS,
    partial(gemm, body=partial(of_a_view, view=lambda x: x[:, :253])),
    body=lambda x, y, shape: product(x, y, shape, k=64),
)


def transposed(x, y, shape, left=lambda t: 2 * t):
    return product(y.T, x.T, shape[::-1], left=left).T


def by_rows(x, y, shape):
    total = tile.zeros(shape)
    for i in range(x.shape[0]):
        rows = y[64 * i : 64 * i + 64].load(pad=0)[:, None]
        total = tile.mma(first(x, y, (64, 64)), x.gather((rows, tile.iota(shape[1])), pad=0), total)
    return total


def into_its_factor(z, x, y, in_place=True):
    z[0:64, 0:64].store(product(x, z if in_place else y, (64, 64)))


straight, doubled = partial(cure, Miss.STRAIGHT_COPY), with_(right=lambda t: 2 * t)
narrow = partial(gemm, piece=(64, 32))  # With more columns, the product would be transposed.
straight(Remedy.ALIGN_ROWS, partial(gemm, y=bf16(512, 511)), y=SQUARE)
straight(Remedy.CONTIGUOUS, partial(gemm, x=HALVES, y=halves(256, 512)[:, ::2]), y=halves(256, 256))
straight(
    Remedy.PAD_WITH_ZERO, partial(narrow, y=bf16(504, 512), body=with_(pad=1)), body=with_(pad=0)
)
straight(Remedy.PAD_WITH_ZERO, partial(narrow, x=bf16(512, 504)), body=with_(pad=0))
converted = partial(narrow, y=BYTES, body=with_(right=to(tile.bf16)))
straight(Remedy.STORE_CONVERTED, converted, y=SQUARE)
straight(Remedy.COMPUTED_ON_LEFT, converted, body=partial(transposed, left=to(tile.bf16)))
straight(Remedy.COMPUTED_ON_LEFT, partial(narrow, body=doubled), body=transposed)
straight(Remedy.FACTOR_AS_LOADED, partial(narrow, body=doubled), body=lambda *a: 2 * product(*a))
straight(
    Remedy.SUMMED_AXIS_CONTIGUOUS,
    partial(narrow, x=BYTES, y=BYTES, body=with_(dtype=tile.i32)),
    y=np.empty((512, 512), np.int8).T,
)
straight(
    Remedy.GATHER_LINES, partial(gemm, y=INDICES, piece=(64, 24), body=by_rows), piece=(64, 64)
)
straight(
    Remedy.OTHER_ARRAY,
    partial(updated, body=into_its_factor, z=SQUARE, x=SQUARE, y=SQUARE),
    body=partial(into_its_factor, in_place=False),
)


def chained(x, y, shape, any_step=False, watches=False, masks=None):
    q, total, seen = first(x, y, shape), tile.zeros(shape), tile.zeros(shape)
    for i in range(0, y.shape[0], y.shape[1] if any_step else 1):
        k, v = (each.partition((64, 64)).load((i, 0), pad=0) for each in (x, y))
        scores = q @ k.T
        if masks and masks(i):
            scores = tile.where(tile.iota(64) * tile.iota(64)[:, None] % 7 < i, scores, 0)
        total = tile.mma(scores.astype(tile.bf16), v, total)
        seen = seen + total if watches else seen
    return total + seen


cure(
    Miss.ROTATION,
    Remedy.PLAIN_RANGE,
    partial(gemm, body=partial(chained, any_step=True)),
    body=chained,
)
cure(
    Miss.ROTATION,
    Remedy.SUM_AFTER_LOOP,
    partial(gemm, body=partial(chained, watches=True)),
    body=chained,
)
cure(
    Miss.UNMASKED_TRIPS,
    Remedy.BRANCH_ON_INDEX,
    partial(gemm, body=partial(chained, masks=lambda i: True)),
    body=partial(chained, masks=lambda i: i < 7),
)
cure(
    Miss.NO_RELAYOUT,
    Remedy.ROWS_FOR_EACH_WARP,
    partial(gemm, body=chained, piece=(16, 64), num_warps=4),
    piece=(64, 64),
)


def one_product(x, y, shape):
    return first(x, y, (shape[0], 16)) @ first(y, x, (16, shape[1]))


def with_gaps(x, y, shape):
    return one_product(x, y, shape) + x.gather((tile.iota(64), 0), tile.iota(64) % 2 == 0)


def in_each_trip(z, x, y, loops=True):
    for i in range(x.shape[0]) if loops else [0]:
        z.partition((64, 64)).store((i, 0), one_product(x[i:], y, (64, 64)))


once, by_tma = partial(gemm, body=one_product), partial(cure, Miss.TMA_STORE)
by_tma(Remedy.STORE_WHOLE_ROWS, partial(once, out=bf16(512, 510)), out=SQUARE)
by_tma(Remedy.FILL_WARPS, partial(once, piece=(40, 128)), piece=(64, 64))
by_tma(Remedy.FILL_FIRST, partial(once, body=with_gaps), body=lambda *a: with_gaps(*a).fill(0))
by_tma(
    Remedy.STORE_ONCE,
    partial(updated, body=in_each_trip, z=SQUARE, x=SQUARE, y=SQUARE),
    body=partial(in_each_trip, loops=False),
)

# Relayouts and shuffles


def in_parts(z, x, y, is_joined=True):
    parts = x[0:16, 0:24].load(), x[16:32, 0:40].load()
    if is_joined:
        z[0:16, 0:64].store(tile.cat(parts, axis=1))
    else:
        z[0:16, 0:24].store(parts[0])
        z[0:16, 24:64].store(parts[1])


def turning(x, y, shape, is_inside=True):
    t = first(x, y, shape)
    for _ in range(y.shape[0]):
        t = t * t + t.T if is_inside else t * t
    return t if is_inside else t + t.T


def scaled(x, y, shape, scales):
    total = tile.zeros(shape)
    for i in range(y.shape[0]):
        total = tile.mma(first(x, y, (64, 16)), first(x[i:], y, (16, 64)), total)
        total *= scales(x, i)
    return total


def row_totals(x, y, shape, is_inside=True):
    xs = x.partition((shape[0], 64))
    total = tile.zeros(shape if is_inside else (shape[0], 64))
    for i in range(xs.count[1]):
        t = xs.load((0, i), pad=0)
        total += t.sum(axis=1, keepdims=True) if is_inside else t
    return total.sum(axis=1, keepdims=True)


def online(x, y, shape, length):
    xs, top, total = x.partition((1, length)), tile.zeros(shape), tile.zeros((1, length))
    for i in range(xs.count[1]):
        t = xs.load((0, i), pad=0)
        top = tile.maximum(top, t.max(axis=1, keepdims=True))
        total += tile.exp(t - top)
    return total.sum(axis=1, keepdims=True)


relayout, shuffles = partial(cure, Miss.NO_RELAYOUT), partial(cure, Miss.NO_SHUFFLES)
relayout(
    Remedy.LOAD_PARTS, partial(updated, body=in_parts), body=partial(in_parts, is_joined=False)
)
relayout(
    Remedy.MOVE_OUTSIDE,
    partial(stored, body=turning, piece=(32, 32)),
    body=partial(turning, is_inside=False),
)
relayout(
    Remedy.LOAD_IN_SHAPE,
    partial(
        gemm, body=partial(scaled, scales=lambda x, i: x[i : i + 4, 0:64].load(pad=0).sum(axis=0))
    ),
    body=partial(scaled, scales=lambda x, i: x[i, 0:64].load(pad=0)),
)
shuffles(
    Remedy.REDUCE_AFTER_LOOP,
    partial(stored, body=row_totals, piece=(1, 1)),
    body=partial(row_totals, is_inside=False),
)
shuffles(
    Remedy.ONE_WARP, partial(stored, body=partial(online, length=1024), piece=(1, 1)), num_warps=1
)
shuffles(
    Remedy.LONGER_TILES,
    partial(stored, body=partial(online, length=32), piece=(1, 1), num_warps=1),
    body=partial(online, length=1024),
)

# Atomics


def counting(z, x, y, keeps=False, multiplies=False):
    old = z[0].atomic_add((y[0:512].load(),), 1)
    if keeps:
        z[1, 0:512].store(old)
    if multiplies:
        z[16:32, 0:16].store(one_product(x, x, (16, 16)))


def adding(z, x, y, place=lambda i: 0):
    for i in range(x.shape[0]):
        z.atomic_add((place(i), tile.iota(256)), x[i, 0:256].load())


def adding_once(z, x, y):
    z.atomic_add((0, tile.iota(256)), summed(x, y, (1, 256))[0])


def greatest(z, x, y):
    z.atomic_max((0, tile.iota(256)), x[0, 0:256].load().astype(z.dtype))


atomics, COUNTS = partial(cure, Miss.FEWER_ATOMICS), tile.spec((64, 512), tile.i32)
atomics(Remedy.DROP_OLD_VALUES, partial(updated, body=partial(counting, keeps=True)), body=counting)
atomics(Remedy.NATIVE_DTYPE, partial(updated, counting, z=tile.spec((64, 512), tile.i64)), z=COUNTS)
atomics(
    Remedy.PRODUCT_APART,
    partial(updated, body=partial(counting, multiplies=True), x=SQUARE),
    body=counting,
)
atomics(Remedy.UPDATE_AFTER_LOOP, partial(updated, body=adding), body=adding_once)
atomics(
    Remedy.OWN_OUTPUT,
    partial(updated, body=partial(adding, place=lambda i: i % 4)),
    body=lambda z, x, y: z[tile.block_id(0), 0:256].store(summed(x, y, (1, 256))[0]),
)
cure(Miss.NATIVE_ATOMICS, Remedy.NATIVE_DTYPE, partial(updated, greatest, z=HALVES), z=COUNTS)

# Large tiles


def centred(x, y, shape, multiplies=False):
    t = first(x, y, shape)
    return t - t.max() + (one_product(x, x, (16, 16)).max() if multiplies else 0)


row = partial(stored, body=centred, x=bf16(4, 1 << 18), out=bf16(4, 1 << 18), piece=(1, 20480))
cure(Miss.CLUSTER, Remedy.UNSET_WARPS, partial(row, num_warps=32), num_warps=None)
cure(Miss.CLUSTER, Remedy.SMALLER_TILES, partial(row, target="sm_80"), piece=(1, 1024))
cure(
    Miss.CLUSTER,
    Remedy.PRODUCT_APART,
    partial(row, body=partial(centred, multiplies=True)),
    body=centred,
)
cure(Miss.SMALL_BLOCKS, Remedy.SMALLER_TILES, partial(row, piece=(1, 163840)), piece=(1, 1024))
crowded = partial(row, x=f32(4, 1 << 18), piece=(1, 10240), num_warps=1)
cure(Miss.NO_SPILLS, Remedy.MORE_WARPS, crowded, num_warps=8)
cure(Miss.NO_SPILLS, Remedy.SMALLER_TILES, crowded, piece=(1, 1024))
cure(
    Miss.OVERLAPPING_WGMMAS,
    Remedy.SMALLER_TILES,
    partial(gemm, body=with_(k=16), piece=(256, 256), num_warps=16),
    piece=(256, 64),
)

# Sums


@tile.entry
def summing(total: tile.Sum, x: tile.Tensor, place: tile.Const[object]):
    for k in range(x.shape[0]):
        total.partition((8,)).add((place(k),), x[8 * k : 8 * k + 8].load())


def in_a_sum(place, size=64, **options):
    return summing[1000].options(**options).compile(f32(size), f32(size), place)


large_sum = partial(in_a_sum, place=lambda k: k, size=1 << 24)
SUMS = [
    (
        Miss.ONE_STORE,
        Remedy.FIXED_PLACE,
        partial(in_a_sum, place=lambda k: k // 2),
        {"place": lambda k: 0},
    ),
    (Miss.ALL_BLOCKS, Remedy.INDEX_BY_BLOCK, large_sum, {"place": lambda k: tile.block_id(0)}),
    (Miss.ALL_BLOCKS, Remedy.UNORDERED, large_sum, {"ordered": False}),
]


@cache
def code_of(compilation):
    return Code(compilation)


def found(find, compiled, missed):
    compilation = compiled._compilation
    return [each for each in find(compilation, code_of(compilation)) if each.missed is missed]


@pytest.mark.parametrize(("missed", "remedy", "make", "change"), CURES)
def test_a_remedy_makes_its_remark_go(missed, remedy, make, change, monkeypatch):
    if missed not in (Miss.NO_SPILLS, Miss.OVERLAPPING_WGMMAS):
        monkeypatch.setattr(resources, "find_ptxas", lambda: None)  # It would only take time.
    advised = [each for each in found(remarks, make(), missed) if remedy in each.remedies]
    assert advised and all(each.location.file == __file__ for each in advised)
    # Fewer shuffles are too cheap to mention. Any other miss is gone, and not just cheaper.
    leaves_some = remedy in (Remedy.ONE_WARP, Remedy.LONGER_TILES)
    assert not found(remarks if leaves_some else misses, make(**change), missed)


@pytest.mark.parametrize(("missed", "remedy", "make", "change"), SUMS)
def test_a_remedy_makes_a_sums_remark_go(missed, remedy, make, change):
    before, after = (" ".join(each.explain().split()) for each in (make(), make(**change)))
    assert missed in before and remedy in before and missed not in after
    assert Miss.AHEAD not in before


def test_every_miss_and_remedy_is_tried():
    missed, remedies, _, _ = zip(*(each.values for each in CURES), *SUMS)
    assert (set(missed), set(remedies)) == (set(Miss), set(Remedy))
