"""Where a gradient goes: through views, broadcasting, gathers, sums and ragged outputs."""

import numpy as np
import pytest
from support import poison
from support.gradients import check_gradient, out, randoms

import tiledsl as tile
from tiledsl import Const, Mut, Out, Sum, Tensor, block_id

torch = pytest.importorskip("torch")
F = torch.nn.functional


@tile.entry
def product(y: Out, a: Tensor, b: Tensor):
    y.store(tile.sin(a.load_like(y)) * b.load_like(y))


@pytest.mark.parametrize("shape", [(5, 9), (9,), (1, 9), (5, 1), (1, 1), (1,), ()], ids=str)
def test_an_input_that_is_broadcast_gets_the_sum(device, shape):
    check_gradient(product, lambda a, b: a.sin() * b, [out((5, 9), (2, 4))], randoms((5, 9), shape))


@pytest.mark.parametrize("shape", [(0, 9), (5, 0), (1, 1)], ids=str)
def test_arrays_of_no_element_or_one(device, shape):
    inputs = randoms(shape, shape[1:])
    check_gradient(product, lambda a, b: a.sin() * b, [out(shape, (2, 4))], inputs)


@tile.entry
def viewed(y: Out, x: Tensor, view: Const):
    y.store(view(x).load_like(y) ** 2)


VIEWS = {
    "slice": lambda x: x[1:5, 2:],
    "row": lambda x: x[2],
    "one row repeated": lambda x: x[2:3],
    "transposed": lambda x: x.T,
    "steps": lambda x: x[::2, 1::3],
    "new axis": lambda x: x[:, None, 3],
    "split": lambda x: x.reshape(6, 2, 4)[1:, 1],
    "steps of steps": lambda x: x[1:, ::2][::2, 1:],
}


@pytest.mark.parametrize("stride", [1, 2, -1])
@pytest.mark.parametrize("name", VIEWS)
def test_what_is_never_read_gets_zero(device, name, stride):
    view, x = VIEWS[name], randoms((6, 16))[0][:, ::stride][:, :8]
    shape = np.broadcast_shapes(view(x).shape, (3, 1) if "row" in name else (1, 1))
    check_gradient(viewed, lambda x: (view(x) ** 2).expand(shape), [out(shape, (2, 4))], [x], view)


@tile.entry
def pairs(y: Out, x: Tensor):
    own = x.view_like(y)
    both = tile.cat([own[::2, ::2].load() ** 2, own[1::2, 1::2].load() ** 3], 1)
    y.store(both.reshape(4, 2).repeat(2, 1))


@pytest.mark.parametrize("step", [1, 2])
@pytest.mark.parametrize("shape", [(1, 4), (8, 1), (1, 1), (8, 4)])
def test_steps_along_an_axis_that_is_broadcast(device, shape, step):
    def formula(x):
        x = x.expand(8, 4)
        both = torch.cat([x[::2, ::2] ** 2, x[1::2, 1::2] ** 3], 1)
        return both.view(8, 2).repeat_interleave(2, 1)

    x = randoms((shape[0], shape[1] * step))[0][:, ::step]
    check_gradient(pairs, formula, [out((8, 4), (4, 4))], [x])


@tile.entry
def by_way_of(y: Out, scratch: Out, x: Tensor):
    scratch.store(x.load_like(y) ** 2)
    y.store(scratch[::2].load().repeat(2, 0))


def test_scratch_that_is_not_dense_and_has_no_cotangent(device):
    def formula(x):
        return x[::2].repeat_interleave(2, 0) ** 2, x**2

    for scratch in np.zeros((4, 4)).T, np.zeros((4, 64))[:, :4]:
        outs = [out((4, 4), (4, 4)), tile.partition(scratch, (4, 4))]
        check_gradient(by_way_of, formula, outs, randoms((4, 4)), unused=[1])


@tile.entry
def flattened(y: Out, x: Tensor, rows: Tensor):
    """With `rows`, only the device knows the view's shape."""
    part = x.T if rows.ndim == 0 else x.T[: rows[0]]
    y.store(part.reshape(-1).load_like(y) ** 2 + x[1, 2])


@pytest.mark.parametrize("rows", [np.array(4), np.array([4])], ids=["host", "device"])
def test_a_reshape_that_only_the_inputs_own_strides_allow(device, rows):
    x = randoms((4, 3))[0].T
    check_gradient(flattened, lambda x, _: x.T.flatten() ** 2 + x[1, 2], [out(12, (8,))], [x, rows])


def test_a_reshape_that_only_the_outputs_own_strides_allow(device):
    @tile.entry
    def kernel(y: Out, x: Tensor):
        y.T.reshape(-1)[:12].store(x[:12].load() ** 2)

    y = tile.partition(np.empty((4, 3)).T, (None, None))
    check_gradient(kernel, lambda x: x.view(4, 3).T ** 2, [y], randoms(12))


def test_a_reshape_that_no_dense_array_allows_is_refused(cpu):
    x = randoms((4, 6))[0][:, :5]  # Every other column is a run only with the sixth.
    _, pullback = tile.vjp(viewed, "x")(out(12, (8,)), x, lambda x: x[:, ::2].reshape(-1))
    with pytest.raises(tile.LaunchError, match="cannot follow a reshape of `x`"):
        pullback(np.ones(12))


@tile.entry
def blur(y: Out, x: Tensor, w: Tensor):
    (i, j), (H, W) = y.origin, y.shape
    total = tile.zeros((H, W), y.dtype)
    for a in range(3):
        for b in range(3):
            total += x[i + a - 1 : i + a - 1 + H, j + b - 1 : j + b - 1 + W].load(pad=0) * w[a, b]
    y.store(total)


def test_windows_that_overlap_and_overhang(device):
    def formula(x, w):
        return F.conv2d(x[None, None], w[None, None], padding=1)[0, 0]

    check_gradient(blur, formula, [out((7, 10), (4, 4))], randoms((7, 10), (3, 3)))


@tile.entry
def halves(y: Out, x: Tensor):
    i, half = block_id(0), y.shape[1]
    y.store(x[i, :half].load() * tile.sin(x[i, half : 2 * half].load()))


def test_loads_side_by_side_make_one_store(device):
    given = [out((3, 8), (1, 8))], randoms((3, 16))
    check_gradient(halves, lambda x: x[:, :8] * x[:, 8:].sin(), *given)
    (backward,) = tile.vjp(halves, "x").compile(*given[0], *given[1]).backward
    assert "accumulate" not in backward.ir


@tile.entry
def embedding(y: Out, table: Tensor, ids: Tensor):
    rows = ids.partition(y.shape[:1]).load((block_id(0),))
    y.store(table.gather((rows[:, None], tile.iota(y.shape[1])), pad=0) ** 2)


def test_a_gather_adds_for_each_repeat(device):
    ids = np.array([2, 0, 2, 9, 2, 4, 0])

    def formula(table, ids):
        return table[ids.clamp(max=4)] ** 2 * (ids < 5)[:, None]

    check_gradient(embedding, formula, [out((7, 6), (4, 8))], [*randoms((5, 6)), ids])


@tile.entry
def picked_first(y: Out, x: Tensor, ids: Tensor):
    rows = y.origin[0] + tile.iota(y.shape[0])
    picked, chunks = x[rows, ids.load_like(y)], x.partition((y.shape[0], 4))
    total = tile.zeros(y.shape, y.dtype)
    for j in range(chunks.count[1]):
        total += tile.sin(chunks.load((block_id(0), j))).sum(1)
    y.store(total * picked)


def test_one_element_of_each_row_joins_the_rows_own_stores(device):
    given = [out((5,), (2,))], [*randoms((5, 10)), np.array([0, 9, 3, 4, 4])]
    check_gradient(picked_first, lambda x, i: x.sin().sum(1) * x[range(5), i], *given)
    (backward,) = tile.vjp(picked_first, "x").compile(*given[0], *given[1]).backward
    assert "accumulate" not in backward.ir


@tile.entry
def picked_in_a_branch(y: Out, x: Tensor, ids: Tensor, z: float):
    rows = y.origin[0] + tile.iota(y.shape[0])
    chunks, total = x.partition((y.shape[0], 4)), tile.zeros(y.shape, y.dtype)
    for j in range(chunks.count[1]):
        total += tile.exp(chunks.load((block_id(0), j))).sum(1)
    size = tile.log(total)
    loss = size - x[rows, ids.load_like(y)]
    if z != 0:
        loss += z * size**2
    y.store(loss)


def test_a_branch_that_moves_ahead_takes_all_that_it_reads(device):
    def formula(x, ids):
        return x.logsumexp(1) - x[range(5), ids] + 0.5 * x.logsumexp(1) ** 2

    inputs = [*randoms((5, 10)), np.array([0, 9, 3, 4, 4])]
    check_gradient(picked_in_a_branch, formula, [out((5,), (2,))], inputs, 0.5)


@tile.entry
def chosen(y: Out, a: Tensor, b: Tensor):
    source = a if block_id(0) % 2 else b
    y.store(source.partition(y.shape).load((block_id(0),)) ** 2)


@pytest.mark.parametrize("wrt", [["a", "b"], ["b"]], ids=str)
def test_a_view_that_a_branch_chooses(device, wrt):
    def formula(a, b):
        return torch.where(torch.arange(7) // 2 % 2 == 1, a, b) ** 2

    check_gradient(chosen, formula, [out((7,), (2,))], randoms((7,), (7,)), wrt=wrt)


@tile.entry
def statistics(y: Out, places: Out, columns: Sum, total: Sum, x: Tensor):
    t = x.load_like(y)
    y.store(tile.exp(t))
    places.store(tile.argmax(t, 1, keepdims=True))
    columns.view_like(y).add((t * t).sum(0))
    total.add(tile.sin(t).sum())


@pytest.mark.parametrize("unused", [(), (0,), (0, 2), (0, 2, 3)], ids=str)
def test_outs_and_sums_with_and_without_cotangents(device, unused):
    def formula(x):
        return x.exp(), x.argmax(1, True), (x * x).sum(0), x.sin().sum()

    outs = (
        out((5, 6), (2, 8)),
        out((5, 1), (2, 1), tile.i64),
        poison(6, tile.f64),
        poison((), tile.f64),
    )
    check_gradient(statistics, formula, outs, randoms((5, 6)), unused=unused)


@tile.entry
def binned(sums: Sum, x: Tensor, bins: Tensor):
    t, at = (each.partition((4,)).load((block_id(0),)) for each in (x, bins))
    sums[::2].scatter_add((at,), t * t)


def test_a_scatter_into_a_view_of_a_sum(device):
    def formula(x, bins):
        return torch.zeros(6, dtype=x.dtype).index_add(0, 2 * bins, x * x)

    inputs = [*randoms((7,)), np.array([0, 2, 2, 1, 0, 2, 2])]
    check_gradient(binned[2], formula, [poison(6, tile.f64)], inputs)


@tile.entry
def overwritten(y: Out, x: Tensor):
    t = x.load_like(y)
    y.store(t * t)
    y[:, 1:3].store(tile.sin(t[:, :2]))
    y[:, 2:3].store(7.0)
    y += t
    y.store(y.load() * t)


def test_an_output_that_is_written_again_and_read(device):
    def formula(x):
        first = torch.cat([x[:, :1] ** 2, x[:, :1].sin(), x[:, :1] * 0 + 7, x[:, 3:] ** 2], 1)
        return (first + x) * x

    check_gradient(overwritten, formula, [out((5, 6), (2, 8))], randoms((5, 6)))


@tile.entry
def in_two_passes(y: Out, x: Tensor):
    xs, ys, total = (
        x.view_like(y).partition((2, 4)),
        y.partition((2, 4)),
        tile.zeros((2, 1), y.dtype),
    )
    for j in range(xs.count[1]):
        ys.store((0, j), e := tile.exp(xs.load((0, j))))
        total += e.sum(1, keepdims=True)
    for j in range(xs.count[1]):
        ys.store((0, j), ys.load((0, j)) / total)


def test_an_output_as_scratch_in_loops(device):
    check_gradient(
        in_two_passes, lambda x: x.softmax(1), [out((5, 10), (2, None))], randoms((5, 10))
    )


@tile.entry
def interleaved(y: Out, x: Tensor):
    t = x.partition((2, 4)).load((block_id(0), 0))
    y[:, ::2].store(t * t)
    y[:, 1::2].store(tile.sin(t))


def test_an_output_with_steps_and_a_strided_cotangent(device):
    (x,), dy = randoms((5, 4)), randoms((8, 5))[0].T
    _, pullback = tile.vjp(interleaved, "x")(out((5, 8), (2, 8)), x)
    np.testing.assert_allclose(pullback(dy)[0], 2 * x * dy[:, ::2] + np.cos(x) * dy[:, 1::2])


@tile.entry
def with_running_scale(y: Out, x: Tensor, scales: Mut):
    t, own = x.load_like(y), scales.partition((1,))
    scale = own.load((block_id(0),))
    own.store((block_id(0),), tile.stop_gradient(abs(t).max()))
    y.store(t * scale)


def test_state_that_the_kernel_changes_is_saved(device):
    (x,), scales = randoms((4,)), np.array([2.0, 3.0])
    _, pullback = tile.vjp(with_running_scale, "x")(out((4,), (2,)), x, scales)
    assert pullback(np.ones(4))[0].tolist() == [2, 2, 3, 3]
    assert scales.tolist() == abs(x).reshape(2, 2).max(1).tolist()


@tile.entry
def experts(y: Out, x: Tensor, w: Tensor):
    rows, columns = y.shape
    xs, ws = (
        x[y.origin[0] : y.origin[0] + rows].partition((rows, 4)),
        w[y.segment].partition((4, columns)),
    )
    acc = tile.zeros(y.shape, y.dtype)
    for k in range(ws.count[0]):
        acc = tile.mma(xs.load((0, k)), ws.load((k, block_id(1))), acc)
    y.store(tile.tanh(acc))


def test_a_ragged_output(device):
    offsets = np.array([0, 5, 5, 6, 11])

    def formula(x, w):
        return torch.cat([x[a:b] @ own for a, b, own in zip(offsets, offsets[1:], w)]).tanh()

    y = tile.partition(poison((11, 6), tile.f64), (4, 4), offsets=offsets)
    check_gradient(experts, formula, [y], randoms((11, 7), (4, 7, 6)))


@tile.entry
def from_anywhere(y: Out, x: Tensor, ends: Tensor):
    i = block_id(0)
    y.store(x[ends[i, 0] : ends[i, 1]].load_like(y) ** 2)


def test_a_view_that_broadcasts_in_some_blocks_only(device):
    def formula(x, ends):
        return torch.stack([(x[a:b] ** 2).expand(4) for a, b in ends])

    inputs = [*randoms((8,)), np.array([[1, 5], [2, 3], [4, 8]])]
    check_gradient(from_anywhere, formula, [out((3, 4), (1, 4))], inputs)
