"""Ragged partitions."""

import itertools

import numpy as np
import pytest
from support import assert_equal, poison, whole
from support.parameter_kernels import add_segment, segments_of

import tiledsl as tile


@pytest.mark.parametrize("size", [1, 4, 7])
def test_each_row_is_written_by_its_segment(device, size):
    generator = np.random.default_rng(size)
    cases = [[], [3], [0, 20], [5, 5, 5], [0, 0, 4, 8, 8, 20, 20]]
    cases += [np.sort(generator.integers(0, 21, generator.integers(2, 12))) for _ in range(4)]
    x = whole((20, 5))
    for offsets in cases:
        out = tile.partition(poison(x.shape), (size, 4), offsets=np.array(offsets, np.int32))
        assert_equal(add_segment(out, x), x + segments_of(offsets, 20, np.nan)[:, None])


def test_positions_past_the_segment_are_missing(device):
    @tile.entry
    def centre(out: tile.Out, place: tile.Out, x: tile.Tensor):
        t, (start, stop) = x.load_like(out), out.segment_range
        out.store(t - t.max())
        place.store(100 * start + stop + 0.5 * out.origin[0])

    x, offsets = np.arange(9, dtype=np.float32), np.array([0, 2, 8], np.uint8)
    outs = [tile.partition(poison(9), (4,), offsets=offsets) for _ in range(2)]
    out, place = centre(*outs, x)
    assert_equal(out, [-1, 0, -3, -2, -1, 0, -1, 0, np.nan])
    assert_equal(place, [2, 2, 209, 209, 209, 209, 211, 211, np.nan])


def test_a_piece_may_be_a_whole_segment(device):
    @tile.entry
    def running(out: tile.Out, x: tile.Tensor):
        source, target, total = x.view_like(out).partition((4,)), out.partition((4,)), 0.0
        for j in range(target.count[0]):
            t = source.load((j,))
            target.store((j,), t.cumsum(0) + total)
            total += t.sum()

    x = np.ones(12, np.float32)
    running(tile.partition(x, (None,), offsets=np.array([1, 3, 3, 12])), x)
    assert x.tolist() == [1, 1, 2, *range(1, 10)]


@tile.entry
def experts(y: tile.Out, x: tile.Tensor, w: tile.Tensor):
    assert x.shape[1] == w.shape[1]
    (BM, BN), (i, j) = y.shape, y.origin
    acc = tile.zeros((BM, BN))
    for k in range(0, x.shape[1], 64):
        left, right = x[i : i + BM, k : k + 64], w[y.segment, k : k + 64, j : j + BN]
        acc = tile.mma(left.load(), right.load(), acc)
    y.store(acc)


@pytest.mark.parametrize("dtype", [tile.f32, tile.bf16])
def test_experts(device, dtype):
    offsets = np.array([1, 4, 4, 4, 132, 149, 281, 282])
    x, w = whole((290, 64), tile.bf16, limit=2), whole((7, 64, 136), tile.bf16, seed=1, limit=1)
    expected = poison((290, 136))
    for g, (a, b) in enumerate(itertools.pairwise(offsets)):
        expected[a:b] = x[a:b].astype(np.float32) @ w[g].astype(np.float32)
    out = tile.partition(poison((290, 136), dtype), (64, 64), offsets=offsets)
    assert_equal(experts(out, x, w), expected)
    with pytest.raises(tile.LaunchError, match="assert"):  # The host still checks it.
        experts(out, x[:, :32], w)


def test_experts_take_the_fast_paths():
    y, x, w = (tile.spec(s, tile.bf16) for s in [(999, 512), (999, 256), (8, 256, 512)])
    report = experts.compile(y.partition((128, 256), tile.spec(9, tile.i32)), x, w).explain()
    assert "Fast paths not taken\n  none" in report and "wgmma" in report


def test_many_experts_under_load(torch):
    """Persistent blocks walk the offsets in both directions, and neighbours share no row."""
    for groups, piece in (3, (128, 256)), (300, (128, 128)), (2000, (64, 64)):
        cuts = torch.randint(20_000, (groups + 1,)).sort().values
        x, w = (
            torch.randint(-1, 2, s).cuda().bfloat16() for s in [(20_000, 128), (groups, 128, 520)]
        )
        expected = torch.full((20_000, 520), 999.0).cuda().bfloat16()
        for g, (a, b) in enumerate(itertools.pairwise(cuts.tolist())):
            expected[a:b] = x[a:b] @ w[g]
        for _ in range(10):
            y = tile.partition(torch.full_like(expected, 999), piece, offsets=cuts.cuda())
            assert torch.equal(experts(y, x, w), expected)


@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        ([0, 5, 3], "must not fall, but has 5 and then 3"),
        ([-1, 5], "runs from -1 to 5, outside the 8 rows"),
        ([0, 9], "runs from 0 to 9, outside the 8 rows"),
        ([0.0, 8.0], "must be integers along one axis"),
        ([[0, 8]], "must be integers along one axis"),
    ],
)
def test_bad_offsets_are_refused_before_anything_is_written(device, offsets, message):
    out = np.zeros(8, np.float32)
    with pytest.raises(tile.LaunchError, match=f"`out.offsets` {message}"):
        add_segment(tile.partition(out, (4,), offsets=np.array(offsets)), np.ones(8, np.float32))
    assert not out.any()


def test_mistakes_in_a_ragged_launch(cpu):
    @tile.entry
    def two(a: tile.Out, b: tile.Out):
        a.store(1)
        b.store(2)

    offsets, x = np.array([0, 8]), poison(8)

    def ragged(rows=8, piece=(4,), by=offsets):
        return tile.partition(poison(rows), piece, offsets=by)

    for launch, message in [
        (lambda: two(ragged(), tile.partition(x, (4,))), "by the same offsets as `a`"),
        (lambda: two(ragged(), ragged(by=offsets.copy())), "by the same offsets as `a`"),
        (lambda: two(ragged(), ragged(rows=7)), "needs as many rows"),
        (lambda: two(ragged(), ragged(piece=(5,))), "needs as many rows"),
        (lambda: add_segment[3](ragged(), x), "launch without"),
        (lambda: add_segment(ragged(piece=None), x), "pieces need a shape"),
        (lambda: add_segment(ragged(by=[0, 8]), x), "`out.offsets` must be a NumPy array"),
        (lambda: add_segment(ragged(), ragged()), "pass the array without a partition"),
        (
            lambda: add_segment(tile.partition(offsets, (1,), offsets=offsets), offsets.copy()),
            "shares memory",
        ),
    ]:
        with pytest.raises(tile.LaunchError, match=message):
            launch()
    with pytest.raises(tile.CompileError, match=r"has no segments; pass tile.partition"):
        add_segment(tile.partition(poison(8), (4,)), x)
