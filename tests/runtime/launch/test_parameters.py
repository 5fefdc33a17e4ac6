"""Tuples, lists of arrays, scalars on the device, and offsets there."""

import numpy as np
import pytest
from support import assert_equal, poison, whole
from support.host import counting_long_launches
from support.parameter_kernels import (
    Line,
    add_segment,
    descend,
    on_line,
    row_sums,
    scale,
    segments_of,
)

import tiledsl as tile
from tiledsl.device import asarray, full, zeros
from tiledsl.runtime.devices.cuda import MOST_TABLES


def test_tuples(anywhere):
    x = asarray(whole(10))
    for line, expected in [
        (Line(2.0, None), 2 * x.numpy()),
        (Line(3.0, None), 3 * x.numpy()),
        ((0.5, x, 2), x.numpy() ** 2 / 2 + x.numpy()),
        (Line(full((), 4.0), None), 4 * x.numpy()),
    ]:
        a, b = zeros(10), zeros(10)
        assert on_line((a.partition((4,)), b.partition((4,))), x, line) == (a, b)
        assert_equal([a.numpy(), b.numpy()], [expected, -expected])


def test_tuples_of_any_length_and_depth(cpu):
    @tile.entry
    def total(out: tile.Out, groups: tuple[tuple[tile.Tensor, ...], ...], by: tuple[int] | None):
        sums = [sum(x.load_like(out) for x in group) for group in groups]
        out.store(sum(n * t for n, t in enumerate(sums, 1)) * (1 if by is None else by[0]))

    def run(groups, by=None):
        return total(tile.partition(poison(1), (1,)), groups, by)[0]

    a, b = np.ones(1), np.full(1, 10)
    assert [run(()), run(((a, b),)), run(((), (a,))), run([[a], [b]], (2,))] == [0, 11, 2, 42]


def test_bad_tuples_are_refused(cpu):
    class Other(Line.__base__):
        _fields = "bias", "slope", "power"

    x = poison(4)
    outs = tile.partition(poison(4), (4,)), tile.partition(poison(4), (4,))
    for arguments, message in [
        ((outs[0], x, Line(1, None)), "`outs` must be a tuple, not Partitioned"),
        ((outs, x, (1, None)), "`line` must have 3 items, not 2"),
        ((outs, x, Other((1, None, 1))), "`line` must have the fields slope, bias, power"),
        ((outs, x, Line("a", None)), "`line.slope` must be a number"),
        (((outs[0], x), x, Line(1, None)), "`outs.1` is a tile.Out"),
    ]:
        with pytest.raises(tile.LaunchError, match=message):
            on_line(*arguments)


def test_a_graph_reads_scalars_and_offsets_when_it_runs(anywhere):
    x, scaled, out = full(10, 1.0), zeros(10), zeros(10)
    by, offsets = full((), 2.0), asarray(np.array([0, 0, 10]))

    def step():
        scale(scaled.partition((4,)), x, by)
        add_segment(out.partition((4,), offsets), scaled)

    graph = tile.lazy(step).graph()
    for value, cuts in (3, [0, 4, 10]), (5, [0, 9, 10]):
        by[...], offsets[...] = value, np.array(cuts)
        graph.launch()
        assert_equal(out.numpy(), value + segments_of(cuts, 10, 0))


def test_a_scalar_on_the_device_is_converted_as_a_number_would_be(device):
    @tile.entry
    def put(out: tile.Mut, a: float, b: int, c: tile.f16, d: bool):
        assert isinstance(a, float) and isinstance(b, int) and c.dtype == tile.f16
        out[0], out[1], out[2], out[3] = a, b * 2**32, c, 1 if d else 0

    out = np.zeros(4)
    put[1](out, np.array(3, np.int8), np.array(-7, np.int32), np.array(0.1), np.array(True))
    assert out.tolist() == [3, -7 * 2**32, np.float16(0.1), 1]
    for b, message in (np.array(1.5), "may not fit i64"), (np.ones(1, int), "array of no axes"):
        with pytest.raises(tile.LaunchError, match=message):
            put[1](out, 1, b, 1, True)


def test_offsets_that_the_host_cannot_read_reach_nothing_outside(any_gpu):
    room = zeros(30)
    for cuts in [9, 2, 40, -5, 3], [2**62, -(2**63), 2**63 - 1], [-8, 100]:
        add_segment(room[10:20].partition((4,), asarray(np.array(cuts))), full(10, 1.0))
    assert room.numpy().tolist() == [0] * 10 + [1] * 10 + [0] * 10


@pytest.mark.parametrize("sizes", [[64, 8, 200], [1, 0, 67, 3]])
def test_lists(device, sizes):
    params, grads = ([whole(n, seed=seed + n) for n in sizes] for seed in (0, 1))
    grads[0] = np.repeat(grads[0], sizes[0] % 2 + 1)[:: sizes[0] % 2 + 1]
    expected = [p - 2 * g for p, g in zip(params, grads)]
    descend[len(sizes)](params, grads, 2.0)
    assert_equal(np.concatenate(params), np.concatenate(expected))


def test_the_arrays_of_a_list_may_differ_in_strides(device):
    @tile.entry
    def corners(out: tile.Out, xs: list[tile.Tensor], scalars: list[tile.Mut]):
        i = tile.block_id(0) - 4
        out.store(xs[i].partition((2, 4)).load((0, 0), pad=-1)[None])
        if i >= 0:
            scalars[i].store(scalars[i].load() + xs[-1][0, 1])

    base = np.arange(64, dtype=np.float32).reshape(8, 8)
    xs, scalars = [base[::-1, 1:], base.T, base[2:3, :3]], [np.array(1.0), np.array(2.0)]
    out = corners(tile.partition(poison((8, 2, 4)), (1, 2, 4)), xs, scalars)
    last, outside = [[16, 17, 18, -1], [-1] * 4], np.full((2, 4), -1)
    inside = [xs[0][:2, :4], xs[1][:2, :4], last]
    assert_equal(out, [outside, *inside, *inside, outside])
    assert scalars == [18, 19]


def test_an_array_of_a_list_broadcasts(device):
    @tile.entry
    def total(out: tile.Out, xs: list[tile.Tensor]):
        acc = tile.zeros(out.shape)
        for i in range(len(xs)):
            acc += xs[i].load_like(out, pad=0)
        out.store(acc)

    xs = [whole((4, 8)), whole((1, 8), seed=1), whole((4, 1), seed=2)]
    assert_equal(total(tile.partition(poison((4, 8)), (2, 8)), xs), xs[0] + xs[1] + xs[2])


def test_aligned_lists_move_in_vectors():
    def ptx(*sizes):
        arrays = [tile.spec(n, tile.f32) for n in sizes]
        return descend[1].compile(arrays, arrays, 1.0, 1024)

    assert "st.global.v4" in ptx(4096, 8).ptx and ptx(4096, 8) is ptx(400, 12, 5000)
    assert "of params: vectors of 4, 16 bytes at a time" in ptx(4096, 8).explain()
    assert "choose an array of grads: reads its address" in ptx(4096, 8).explain()


def test_bad_lists_are_refused_before_anything_is_written(cpu):
    a, b, g = np.zeros(8, np.float32), np.zeros(8, np.float32), np.ones(8, np.float32)
    for params, grads, message in [
        ([], [], "`params` is empty"),
        (a, [g], "`params` must be a list of arrays, not ndarray"),
        ([a, 1], [g, g], r"`params\[1\]` must be a NumPy array"),
        ([a, b], [g, np.ones(8)], r"`grads\[1\]` is f64 of rank 1, but"),
        ([a, b], [g, g[None]], r"`grads\[1\]` is f32 of rank 2, but"),
        ([a, b, a[4:]], [g] * 3, r"`params\[2\]` is written, but shares memory with `params\[0\]`"),
        ([a, b], [g, b[7:]], r"`params\[1\]` is written, but shares memory with `grads\[1\]`"),
        ([a, b], [g], "assert"),
    ]:
        with pytest.raises(tile.LaunchError, match=message):
            descend[2](params, grads, 1.0)
    assert not a.any() and not b.any()
    descend[2]([a[::2], a[1::2]], [g, g], 1.0)
    assert (a == -1).all()


def test_mistakes_with_a_list_say_what_to_write(cpu):
    @tile.entry
    def kernel(xs: list[tile.Tensor], use: tile.Const[object]):
        use(xs)

    @tile.entry
    def of_outs(outs: list[tile.Out]):
        pass

    for use, message in [
        (lambda xs: xs[1:], "takes one integer"),
        (lambda xs: list(xs), r"write `for i in range\(len\(xs\)\)`.*tuple\[tile.Tensor, \.\.\.\]"),
        (list, "is known only at run time"),
        (lambda xs: tile.exp(xs), r"take a view with \[i\]"),
        (lambda xs: xs[0].partition((1,)).store((0,), 1), "is read-only"),
    ]:
        with pytest.raises(tile.CompileError, match=message):
            kernel[1]([poison(1)], use)
    with pytest.raises(tile.CompileError, match=r"annotate `outs` tuple\[X, \.\.\.\]"):
        of_outs[1]([])


def test_a_list_and_a_record_answer_as_in_python(cpu):
    @tile.entry
    def kernel(out: tile.Mut, xs: list[tile.Tensor] | None, line: Line):
        out[0], out[1] = len(xs) if xs else -1, isinstance(xs, list)
        out[2] = (line if line.slope > 0 else line._replace(slope=7.0)).slope

    out = np.zeros(3)
    for xs, slope, expected in ([out[:0]], 2, [1, 1, 2]), (None, -2, [-1, 0, 7]):
        kernel[1](out, xs, Line(slope, None))
        assert out.tolist() == expected


def test_plans_follow_every_argument(any_gpu):
    params, ones, twos = ([full(n, value) for n in (4, 70)] for value in (0.0, 1.0, 2.0))
    rates, launch = [full((), 1.0), full((), 10.0)], descend[2]
    calls = [(ones, 1.0), (twos, 1.0), (ones, rates[0]), (ones, 3.0), (ones, rates[1])]
    for grads, rate in calls * 2:
        launch(params, grads, rate)
    with counting_long_launches() as long:
        for grads, rate in calls[:2]:
            launch(list(params), grads, rate)
        assert long.call_count == 0
    assert (np.concatenate([p.numpy() for p in params]) == -37).all()
    with pytest.raises(tile.LaunchError, match=r"shares memory with `rate`"):
        launch(params, ones, params[1][4])

    for columns in 3, 5, 3, 5:
        assert row_sums(zeros(4).partition((4,)), full((4, columns), 1.0)).numpy()[0] == columns
    for cuts in [0, 3, 8], [0, 6, 8]:
        out = add_segment(zeros(8).partition((4,), asarray(np.array(cuts))), zeros(8))
        assert_equal(out.numpy(), segments_of(cuts, 8, 0))


def test_lists_that_are_bound_lazy_or_in_a_graph(anywhere):
    params, grads = [zeros(4), zeros(9)], [full(4, 1.0), full(9, 1.0)]
    kept = list(params)
    bound, graph = descend[2].bind(params, grads, 1.0), descend[2].lazy(params, grads, 10.0).graph()
    params[0] = grads[1] = None
    for _ in range(2):
        bound()
        graph.launch()
    with tile.Stream():
        descend[2].lazy(kept, [tile.lazy(full, 4, 1.0), full(9, 1.0)], 100.0).sync()
    assert (np.concatenate([p.numpy() for p in kept]) == -122).all()


def test_a_graph_and_a_bound_launch_keep_their_tables(any_gpu):
    params, grads = [zeros(4)], [full(4, 1.0)]
    bound, graph = descend[1].bind(params, grads, 1.0), descend[1].lazy(params, grads, 1.0).graph()
    others = [zeros(4) for _ in range(MOST_TABLES + 1)]
    for other in others:
        descend[1].bind([other], grads, 1.0)
    bound()
    graph.launch()
    assert (params[0].numpy() == -2).all() and not any(other.numpy().any() for other in others)


def test_pytorch_tensors_in_lists_and_graphs(torch):
    params = [torch.zeros(n, device="cuda") for n in range(1, 900, 3)]
    grads, rate = [torch.ones_like(p) for p in params], torch.tensor(1.0, device="cuda")
    versions = [p._version for p in params]
    for _ in range(3):
        descend[300](params, grads, rate)
    assert all(p._version > old + 1 for p, old in zip(params, versions))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        descend[300](params, grads, rate)
        descend[300](params[::-1], grads[::-1], rate)  # Its tables are made during the capture.
    rate.fill_(10)
    graph.replay()
    assert (torch.cat(params) == -23).all()
