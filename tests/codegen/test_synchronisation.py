"""Take any one fence, wait, arrival or barrier out of our PTX, and the simulator must report it.

Where it does not, `SPARE` says why that step is not needed.
"""

import collections
import dataclasses
import re
from unittest import mock

import numpy as np
import pytest
from support import normal, poison, recurrences, whole
from support.blackwell import IS_WIDE, block_scaled

import tiledsl as tile
from tiledsl.kernels import movement, normalization, products
from tiledsl.runtime.simulator import Program, Schedule, SimulationError

STEP = re.compile(
    r"\{ \.reg \.pred p; W: (?P<wait>mbarrier\.try_wait).*\}"
    r"|(?:@!?%p\d+ )?\b(?P<other>bar\.(?:warp\.)?sync|barrier\.cluster\.\w+|fence\.\w+|membar"
    r"|griddepcontrol\.wait|tcgen05\.(?:fence::before|fence::after|wait::\w+|commit)"
    r"|(?:cp\.async\.)?mbarrier\.arrive|wgmma\.fence|(?:wgmma|cp\.async(?:\.bulk)?)\.(?:commit|wait)_\w+)[^;]*;"
)
ORDERING = {
    "uninitialised",
    "race",
    "race-between-blocks",
    "race-between-kernels",
    "in-flight",
    "missing-proxy-fence",
    "missing-tcgen05-fence",
    "deadlock",
    "invalid",
}
SCHEDULES = [Schedule("late"), Schedule("early"), Schedule("seeded", 7)]


@tile.entry
def fused(
    z: tile.Out, x: tile.Tensor, y: tile.Tensor, residual: tile.Tensor | None, BK: tile.Const[int]
):
    """With no residual, the left factor has a prologue. The right one may need a cast."""
    xs, ys = x.partition((z.shape[0], BK)), y.partition((BK, z.shape[1]))
    acc = tile.zeros(z.shape)
    for k in range(xs.count[1]):
        left = xs.load((tile.block_id(0), k))
        left = tile.maximum(left, 0) if residual is None else left
        acc = tile.mma(left, ys.load((k, tile.block_id(1))).astype(tile.f16), acc)
    z.store(acc if residual is None else acc + residual.load_like(z))


@tile.entry
def reuses_buffers(z: tile.Out, x: tile.Tensor):
    t = x.load_like(z)
    for _ in range(x.shape[0] // 32):
        t = tile.cumsum(t + t.T, axis=0) - tile.sum(t)
    z.store(t)


@tile.entry
def shifts_in_place(x: tile.Mut, size: tile.Const[int]):
    t = x[1:].partition((size,)).load((0,), pad=0)
    x.partition((size,)).store((0,), t)
    x.partition((size,)).store((0,), x[2:].partition((size,)).load((0,), pad=0))


@tile.entry
def sums_of_rows(total: tile.Mut, x: tile.Tensor, size: tile.Const[int]):
    rows, peak = x.partition((1, size)), 0.0
    for i in range(x.shape[0]):
        peak = tile.maximum(peak, tile.sum(rows.load((i, 0))))
    total[0] = peak


@tile.entry
def doubles_rows(z: tile.Mut, x: tile.Tensor):
    for i in range(x.shape[0]):
        z.partition((1, 4096)).store((i, 0), 2 * x.partition((1, 4096)).load((i, 0)))


@tile.entry
def prints_twice(x: tile.Tensor):
    for i in range(x.shape[0]):
        print(x.partition((1, 512)).load((i, 0)))


@tile.entry
def raises_peaks(peaks: tile.Mut, x: tile.Tensor):
    peaks.atomic_max((tile.iota(64) % 4,), x.partition((64,)).load((0,)))


@tile.entry
def routed(z: tile.Out, x: tile.Tensor, y: tile.Tensor, rows: tile.Tensor):
    """The left factor is gathered, and the right one is two pages."""
    xs, ys = (
        x[rows.partition((128,)).load((tile.block_id(0),))].partition((128, 32)),
        y.partition((16, 64)),
    )
    acc = tile.zeros(z.shape)
    for k in range(xs.count[1]):
        acc += xs.load((0, k), pad=0) @ tile.cat([ys.load((2 * k, 0)), ys.load((2 * k + 1, 0))])
    z.store(acc)


@tile.entry
def scatters(z: tile.Mut, x: tile.Tensor, y: tile.Tensor, rows: tile.Tensor):
    product = x.partition((128, 16)).load((tile.block_id(0), 0)) @ y[:16, :256].load()
    at = rows.partition((128,)).load((tile.block_id(0),))
    z.scatter((at[:, None], tile.iota(256)), product)


@tile.entry
def counts(bins: tile.Mut, x: tile.Tensor):
    for i in range(x.shape[0] // 512):
        bins.atomic_add((x.partition((512,)).load((i,)),), 1)


@tile.entry
def adds_products(z: tile.Mut, x: tile.Tensor, y: tile.Tensor):
    for k in range(x.shape[1] // 32):
        product = x.partition((64, 32)).load((0, k)) @ y.partition((32, 64)).load((k, 0))
        z.atomic_add((tile.iota(64)[:, None], tile.iota(64)), product)


@tile.entry
def rescales(z: tile.Out, x: tile.Tensor, y: tile.Tensor, scales: tile.Tensor):
    acc, i = tile.zeros(z.shape), tile.block_id(0)
    for k in range(x.shape[1] // 32):
        product = x.partition((64, 32)).load((i, k)) @ y.partition((32, 64)).load((k, 0))
        acc += product * scales.partition((1, 64)).load((k, 0))
    z.store(acc)


@tile.entry
def chains(z: tile.Out, x: tile.Tensor, y: tile.Tensor):
    acc, xs, ys = tile.zeros(z.shape), x.partition((64, 32)), y.partition((32, 64))
    for k in range(xs.count[1] // 2):
        for half in (2 * k, 2 * k + 1):
            acc = tile.mma(xs.load((tile.block_id(0), half)), ys.load((half, 0)), acc)
    z.store(acc)


def chained_gemm():
    own(chains, stages=2)(out((192, 64), (64, 64)), halves(192, 192), halves(192, 64))


def rescaled_gemm(order):
    z, scales = out((192, 64), (64, 64)), np.asarray(whole((3, 64)), order=order)
    return lambda: own(rescales, stages=2)(z, halves(192, 96), halves(96, 64), scales)


def added_gemm():
    own(adds_products, stages=2)[3](whole((64, 64)), halves(64, 96), halves(96, 64))


def routed_gemm():
    rows = np.arange(512)[::-1].copy()
    own(routed, stages=3)(out((512, 64), (128, 64)), halves(512, 128), halves(128, 64), rows)


def scattered_gemm():
    z, rows = poison((512, 256), tile.f16), np.arange(512)[::-1].copy()
    own(scatters, stages=1)[4](z, halves(512, 16), halves(16, 256), rows)


def own(kernel, **options):
    """A copy that shares no plan with other tests."""
    return tile.entry(kernel.__wrapped__, **options)


def out(shape, piece, dtype=tile.f16):
    return tile.partition(poison(shape, dtype), piece)


def halves(*shape):
    return whole(shape, tile.f16, limit=2)


def gemm(m, k, n, piece, **options):
    return lambda: own(products.gemm, **options)(out((m, n), piece), halves(m, k), halves(k, n))


def fused_gemm(k, rows=64, dtype=tile.f16, has_residual=False):
    x, y, z = halves(4 * rows, k), whole((k, 64), dtype), out((4 * rows, 64), (rows, 64))
    residual = halves(4 * rows, 64) if has_residual else None
    return lambda: own(fused, stages=2)(z, x, y, residual, 32)


def grouped_gemm():
    """Each segment's end cuts a piece, whose last strip of rows leaves by TMA one row at a time."""
    z = tile.partition(poison((200, 64), tile.f16), (64, 64), offsets=np.array([0, 100, 105, 200]))
    own(products.grouped_gemm, stages=2)(z, halves(200, 128), halves(3, 128, 64))


def attention():
    q, k = normal((1, 1, 384, 32), tile.f16), normal((1, 1, 120, 32), tile.f16, 1)
    own(products.flash_attention, stages=2)(out(q.shape, (1, 1, 64, 32)), q, k, k, 0.2, 32)


def recurrence():
    o, how = out((1, 192, 128), (1, None, 128)), (64, recurrences.PARTS, "values")
    own(recurrences.recurrence, stages=2)(o, *recurrences.inputs(1, 192, 64, 128), how)


def softmax(length, piece):
    return lambda: own(normalization.softmax)(
        out((2, length), (1, piece), tile.f32), normal((2, length))
    )


@tile.entry
def scaled(z: tile.Out, x: tile.Tensor, scales: tile.Tensor):
    acc, i = tile.zeros(z.shape), tile.block_id(0)
    for k in range(x.shape[1] // 128):
        left, right = (x.partition((n, 128)).load((i, k)) for n in z.shape)
        of_left, of_right = (scales.partition((n, 4)).load((i, k)) for n in z.shape)
        acc = tile.mma_scaled(left, of_left, right.T, of_right.T, acc)
    z.store(acc)


def scaled_gemm():
    arguments = (
        tile.partition(poison((640, 32)), (128, 32)),
        *block_scaled(640, 384, "mxfp8", 0)[:2],
    )
    scaled.options(stages=2)(*arguments)


# Rings go round, and each of the simulator's two persistent blocks takes several pieces.
CASES = {
    "reduction": ("sm_90a", softmax(4096, 4096)),
    "unaligned rows": ("sm_90a", softmax(4095, 4096)),
    "cluster": ("sm_90a", softmax(32768, 32768)),
    "cluster in a loop": ("sm_90a", lambda: sums_of_rows[1](normal(1), normal((3, 20480)), 20480)),
    "unaligned rows in a loop": ("sm_90a", lambda: doubles_rows[1](*normal((2, 2, 4095)))),
    "cluster in place": ("sm_90a", lambda: shifts_in_place[1](normal(40000), 40000)),
    "in place": ("sm_90a", lambda: shifts_in_place[1](normal(200), 200)),
    "transpose": (
        "sm_90a",
        lambda: own(movement.transpose)(out((64, 64), (64, 64)), halves(64, 64)),
    ),
    "reused buffers": (
        "sm_80",
        lambda: reuses_buffers(out((64, 64), (64, 64), tile.f32), normal((64, 64))),
    ),
    "print": ("sm_80", lambda: prints_twice[1](normal((2, 512)))),
    "swapped maximum": (
        "sm_80",
        lambda: raises_peaks[1](normal(4, tile.f16), normal(64, tile.f16)),
    ),
    "plain copies": ("sm_75", gemm(64, 192, 64, (64, 64))),
    "cp.async": ("sm_80", gemm(64, 256, 64, (64, 64))),
    "cp.async and wgmma": ("sm_90a", gemm(128, 316, 132, (128, 128))),
    "gathered and paged": ("sm_90a", routed_gemm),
    "scattered by warps": ("sm_90a", scattered_gemm),
    "added by TMA": ("sm_90a", added_gemm),
    "scales in the ring": ("sm_90a", rescaled_gemm("C")),
    "scales by cp.async": ("sm_80", rescaled_gemm("C")),
    "strided scales": ("sm_90a", rescaled_gemm("F")),
    "tally": ("sm_90a", lambda: counts[1](whole(200, tile.i32), whole(1024, tile.u8, limit=199))),
    "ring": ("sm_90a", gemm(256, 192, 256, (128, 128), stages=2)),
    "pairs": ("sm_90a", gemm(256, 168, 72, (64, 64), stages=2)),
    "chained products": ("sm_90a", chained_gemm),
    "ragged": ("sm_90a", grouped_gemm),
    "prologue": ("sm_90a", fused_gemm(128)),
    "prologue in pairs": ("sm_90a", fused_gemm(104)),
    "prologue and cast": ("sm_90a", fused_gemm(96, 128, tile.i8)),
    "residual": ("sm_90a", fused_gemm(64, has_residual=True)),
    "cast by cp.async": ("sm_80", fused_gemm(128, 64, tile.i8)),
    "attention": ("sm_90a", attention),
    "interleaved": ("sm_90a", recurrence),
    "issuer": ("sm_100a", gemm(320, 128, 16, (64, 16), stages=1)),
}
if IS_WIDE:
    CASES |= {
        "issuer and attention": ("sm_100a", attention),
        "cp.async and tcgen05": ("sm_100a", gemm(128, 316, 36, (128, 32))),
        "issuer and ragged": ("sm_100a", grouped_gemm),
        "prologue and tcgen05": ("sm_100a", fused_gemm(128, 128)),
        "gathered for tcgen05": ("sm_100a", routed_gemm),
        "scales for tcgen05": ("sm_100a", scaled_gemm),
        "TMA and mma.sync": ("sm_120a", gemm(256, 192, 256, (128, 128), stages=2)),
        "TMA and mma.sync in attention": ("sm_120a", attention),
    }

_INIT = {"fence.mbarrier_init 1": "the barrier that follows it releases the inits too"}
_EXIT = {"cp.async.wait_all 1": "the simulator finishes the copies of a thread that has exited"}
_WARP_BUFFER = {
    "bar.warp.sync 1": "the warp has not used its buffer before",
    "bar.warp.sync 4": "a barrier has followed the buffer's last use",
}
_ALLOCATION = dict.fromkeys(
    ["tcgen05.fence::before 1", "tcgen05.fence::after 1"],
    "the simulator orders an allocation only by the address that it writes",
)
_BY_LDMATRIX = "ldmatrix is one read by the whole warp"


def _with_issuer(fences, last_wait):
    last = "the commit for the last sums follows, and the consumers wait for that"
    own = {f"tcgen05.fence::after {n}": "the issuer fences after each of its waits" for n in fences}
    return _INIT | _ALLOCATION | own | {f"mbarrier.try_wait {last_wait}": last}


SPARE = {
    "unaligned rows": _WARP_BUFFER,
    "cluster": dict.fromkeys(
        ["bar.warp.sync 1", "bar.warp.sync 2"], "only a third reduction uses a slot again"
    )
    | {"griddepcontrol.wait 1": "a launch of so many waves is not a dependent one"},
    "cluster in place": _WARP_BUFFER,
    "swapped maximum": {
        f"bar.warp.sync {n}": "it only brings the lanes together again" for n in (1, 2, 3, 4)
    },
    "tally": {"bar.sync 1": "each thread clears the bins that it read last"},
    "ring": _INIT,
    "gathered and paged": _INIT | _EXIT,
    "strided scales": _INIT
    | _EXIT
    | {f"fence.proxy {n}": "only threads write and read this ring's vector" for n in (1, 2)},
    "scattered by warps": _INIT,
    "cast by cp.async": {"bar.warp.sync 1": _WARP_BUFFER["bar.warp.sync 1"]},
    "added by TMA": _INIT,
    "scales in the ring": _INIT,
    "pairs": _INIT,
    "chained products": _INIT | {"wgmma.fence 2": "only the product before it wrote its sum"},
    "ragged": _INIT,
    "prologue": _INIT,
    "prologue in pairs": _INIT,
    "prologue and cast": _INIT
    | dict.fromkeys(
        ["fence.proxy 2", "bar.warp.sync 1"],
        "the fence and barrier for the converted factor already follow these loads",
    ),
    "residual": _INIT
    | dict.fromkeys(
        ["mbarrier.try_wait 3", "mbarrier.arrive 3"], "only a loop of no trips runs it"
    ),
    "attention": _INIT
    | dict.fromkeys(
        ["wgmma.fence 3", "wgmma.fence 5"], "the first product's fence covers these registers"
    )
    | {"wgmma.fence 4": "the loop for the edge has one trip, so these registers are new"},
    "interleaved": _INIT
    | dict.fromkeys(["wgmma.fence 2", "wgmma.fence 3"], "these sums start in new registers")
    | dict.fromkeys(
        ["fence.proxy 4", "bar.warp.sync 1"],
        "the fence and barrier for the computed factor already follow these loads",
    )
    | {
        "wgmma.wait_group 1": "it only tells ptxas that no product is running",
        "bar.sync 9": "each warpgroup overwrites only the half that its own product read",
        "bar.warp.sync 2": "a barrier has followed the buffer's last use",
    },
    "issuer": _with_issuer((4, 5), 5),
    "issuer and ragged": _with_issuer((4, 5), 5),
    "issuer and attention": _with_issuer((9, 10), 14)
    | dict.fromkeys(
        [f"tcgen05.wait::{step}" for step in ("ld 1", "st 1", "st 3")]
        + [f"tcgen05.fence::before {n}" for n in (2, 4, 8)],
        "another load or store, with its own wait and fence, comes before the barrier",
    ),
    "cp.async and tcgen05": _ALLOCATION
    | {f"tcgen05.fence::after {n}": "no other thread has touched the sums yet" for n in (2, 3)}
    | {"bar.sync 3": "each thread has seen the whole product end"}
    | {"bar.sync 5": "the barrier of the store's relayout already follows the loads"},
    "prologue and tcgen05": _INIT
    | _ALLOCATION
    | {"bar.warp.sync 1": "the warp's tcgen05.st follows, and the block's barrier"},
    "gathered for tcgen05": _INIT
    | _EXIT
    | _ALLOCATION
    | {"tcgen05.fence::after 3": "the sums are loaded only after the last wait"},
    "scales for tcgen05": _INIT
    | _ALLOCATION
    | dict.fromkeys(
        ["tcgen05.wait::st 1", "tcgen05.fence::before 2"],
        "the other factor's scales follow, with their own wait and fence",
    ),
    "TMA and mma.sync": _INIT | {"bar.warp.sync 1": _BY_LDMATRIX},
    "TMA and mma.sync in attention": _INIT
    | {f"bar.warp.sync {n}": _BY_LDMATRIX for n in range(3, 8)}
    | {"fence.proxy 6": "the fence for the last trip's values already follows these loads"},
}
"""Steps are numbered by their kind, in the order of the text."""


def recorded(name):
    """The PTX of a case, and a function that runs any PTX on its arguments in every schedule."""
    target, launch = CASES[name]
    with (
        mock.patch.dict("os.environ", TILEDSL_DEVICE="sim", TILEDSL_TARGET=target),
        mock.patch("tiledsl.runtime.devices.sim.SimulatedGpu.load") as load,
    ):
        launch()
    arguments = load.return_value.launch.call_args.kwargs

    def run(ptx):
        program = Program(ptx)
        for schedule in SCHEDULES:
            buffers = [dataclasses.replace(b, data=b.data.copy()) for b in arguments["buffers"]]
            program.launch(**arguments | {"buffers": buffers, "schedule": schedule})

    return load.call_args.args[0].ptx, run


def steps(ptx):
    counts = collections.Counter()
    for step in STEP.finditer(ptx):
        kind = step["wait"] or step["other"]
        counts[kind] += 1
        yield f"{kind} {counts[kind]}", step


@pytest.mark.parametrize("name", CASES)
def test_every_deletion_is_reported_at_a_python_line(name):
    ptx, run = recorded(name)
    run(ptx)
    rest = re.sub(r"(?m)^\s*\.(file|loc).*", "", STEP.sub("", ptx))
    assert STEP.search(ptx) and not re.search(r"\bbar\b|fence|wait|arrive|commit|barrier\.c", rest)
    unreported = set()
    for label, step in steps(ptx):
        try:
            run(ptx[: step.start()] + ptx[step.end() :])
        except SimulationError as report:
            assert report.kind in ORDERING and re.search(r"\w\.py:\d+", str(report)), report
        else:
            unreported.add(label)
    assert unreported == set(SPARE.get(name, ()))


def test_a_slot_that_threads_have_read_is_released_through_a_proxy_fence():
    ptx, run = recorded("prologue")
    with pytest.raises(
        SimulationError, match=r"(?s)earlier read.*cp.async.bulk.*ld.shared"
    ) as error:
        run(ptx.replace("fence.proxy.async.shared::cta;", "", 1))
    assert error.value.kind == "missing-proxy-fence"


def test_the_ragged_case_sends_single_rows():
    assert len(re.findall(r"cp.async.bulk.tensor.2d.global", recorded("ragged")[0])) == 2
