"""A plan launches just what the ordinary way would, and leaves it every call that is refused."""

import random

import pytest
from support import library_calls
from support.host import counting_long_launches
from support.launch_log import without_plans
from support.sums import anew, column_sums

import tiledsl as tile
from tiledsl import kernels as K
from tiledsl.deployment.search import Search
from tiledsl.kernels import products
from tiledsl.runtime import plans

torch = pytest.importorskip("torch")


def assert_alike(log, function, *arguments):
    with without_plans():
        expected = log.outcome(function, *arguments)
    with counting_long_launches() as long:
        assert log.outcome(function, *arguments) == expected
    return not long.called and not issubclass(expected[0], Exception)


def new_tensor(shape, dtype):
    return torch.empty(shape, dtype=getattr(torch, dtype.numpy.name))


@pytest.mark.parametrize("name", library_calls.NAMES)
def test_a_host_function_needs_few_plans_for_any_number_of_rows(log, name):
    draw = random.Random(0)
    rows = [1, 1, 1, *(draw.randrange(513, 1024) for _ in range(40))]
    planned = [assert_alike(log, *library_calls.calls(n, new_tensor)[name]()) for n in rows]
    assert planned[2] and sum(planned[3:]) >= 32


def test_functions_of_many_launches_have_plans(log):
    def loss(x, weight, targets):
        options = {"chunk": 256, "label_smoothing": 0.0, "z_loss": 0.0, "return_loss": True}
        return K.linear_cross_entropy_backward(None, x, weight, targets, **options)

    def mlp(x, weight):
        return K.gated_linear_backward(x, x, weight, weight, x, x, down=weight)

    weight = new_tensor((256, 256), tile.bf16)
    for rows in (600, 600, 600, 616):
        x, targets = new_tensor((rows, 256), tile.bf16), new_tensor((rows,), tile.i64)
        planned = assert_alike(log, loss, x, weight, targets), assert_alike(log, mlp, x, weight)
    assert all(planned)


@pytest.mark.parametrize("name", ["add", "sum", "attention"])
@pytest.mark.parametrize("new", [new_tensor, tile.device.empty])
def test_each_backend_makes_each_kind_of_array(log, backend, name, new):
    planned = [assert_alike(log, *library_calls.calls(n, new)[name]()) for n in range(129, 137)]
    assert planned[-1]


@pytest.mark.parametrize("first", [5, 2**63 - 1, 2**63, 2**64 - 1])
def test_a_plan_takes_no_integer_of_another_range(log, backend, first):
    """A bound that cannot apply is dropped, so nothing but a guard reads it."""
    x = new_tensor((64,), tile.i64)
    for number in first, first, first, 5, -(2**63), 2**63, 2**64, 2**70:
        assert_alike(log, K.clip, x, None, number)
        assert_alike(log, K.add, x, number)


@tile.entry
def blend(z: tile.Out, x: tile.Tensor, y: tile.Tensor | None, gain: float, shift: tile.i32):
    assert shift < 1000
    total = x.load_like(z) * gain + shift
    z.store(total if y is None else total + y.load_like(z))


class Arrays:
    """Mostly views of one allocation, which may overlap or be unaligned, and sometimes wrong."""

    def __init__(self, draw, new):
        self.draw, self.memory = draw, new((1 << 20,), tile.f16)
        self.new = new

    def __call__(self, rows, columns):
        draw, kind = self.draw, self.draw.random()
        if kind < 0.02:
            return draw.choice([None, 1.5, "x", self.new((rows,), tile.f16), (1, 2)])
        if kind < 0.04:
            columns += 1
        if kind > 0.5:
            return self.new((rows, columns), tile.f32 if kind > 0.99 else tile.f16)
        start = draw.choice([0, 0, 1 << 18, 1 << 19]) + draw.choice([0, 0, 0, 0, 1, columns])
        pitch = draw.choice([columns, 2 * columns])
        return self.memory[start : start + rows * pitch].reshape(rows, pitch)[:, :columns]


def random_call(draw, array, kernels):
    rows, columns = draw.choice([0, 1, *[draw.randrange(2, 200)] * 18]), 64 * draw.randint(1, 2)
    kernel = draw.choice(kernels)
    if kernel.name == "column_sums":
        grid = tile.cdiv(rows, 8), tile.cdiv(columns, 16)
        return kernel[grid], array.new((columns,), tile.f32), array(rows, columns)
    z = array(rows, columns)
    if kernel.name == "gemm":
        return kernel, tile.partition(z, (64, 64)), array(rows, 64), array(64, columns)
    x = z if draw.random() < 0.1 else array(rows, columns)
    y = None if draw.random() < 0.2 else array(rows, columns)
    gain = draw.choice([draw.random()] * 20 + [-0.0, 1e39, 3, "1"])
    shift = draw.choice([draw.randrange(-999, 999)] * 30 + [1000, -(1 << 31) - 1, 0.5, True])
    return kernel, tile.partition(z, (8, 64)), x, y, gain, shift


@pytest.mark.parametrize("new", [new_tensor, tile.device.empty])
def test_random_calls(log, backend, new):
    draw, kernels = random.Random(backend), [anew(k) for k in (blend, column_sums, products.gemm)]
    array = Arrays(draw, new)
    planned = [assert_alike(log, *random_call(draw, array, kernels)) for _ in range(500)]
    assert sum(planned) > 200


def test_a_workspace_on_a_chosen_stream_is_not_pytorchs(log):
    """PyTorch would give it to another launch while this one was still running."""
    kernel, x, total = anew(column_sums)[512, 4], torch.empty(4096, 64), torch.empty(64)
    for _ in range(4):
        kernel.options(stream=5000)(total, x)
        with tile.Stream(6000):
            kernel(total, x)
    assert log.fake.calls["cuMemAllocFromPoolAsync"] == 8


def test_an_object_that_stands_for_a_number_is_read_each_time(log):
    class Counter:
        value = 1000

        def __index__(self):
            return self.value

    seed, x = Counter(), torch.empty(64)
    for seed.value in range(1000, 1005):
        K.dropout(x, 0.5, seed)
        assert seed.value in log.launches[-1][1]


def test_two_ragged_outputs_have_a_plan_while_they_share_their_offsets(log):
    @tile.entry
    def mark(a: tile.Out, b: tile.Out):
        a.store(1)
        b.store(2)

    def outs(*offsets):
        return [tile.partition(torch.empty(64), (8,), offsets=each) for each in offsets]

    one, other = torch.zeros(2, 3, dtype=torch.int32)
    assert [assert_alike(log, mark, *outs(one, one)) for _ in range(3)][-1]
    with pytest.raises(tile.LaunchError, match="the same offsets"):
        mark(*outs(one, other))


@pytest.mark.parametrize("new", [new_tensor, tile.device.empty])
def test_an_empty_result_needs_one_plan(log, monkeypatch, new):
    x = new((0, 64), tile.f32)
    for _ in range(3):
        K.mul(x, x)
    monkeypatch.setattr(plans, "make_plan", None)
    assert K.mul(x, x).shape == (0, 64)


def test_the_stride_of_an_axis_of_one_changes_no_choice(log):
    a, b = torch.empty(1, 47).T, torch.empty(1)
    assert [assert_alike(log, K.sub, a, b) for _ in range(3)][-1]


def test_a_tuned_choice_comes_back_after_a_size_that_it_does_not_fit(log, monkeypatch):
    @tile.entry
    def fill(out: tile.Mut, size: tile.Const[int]):
        assert out.shape[0] % size == 0
        out[0] = size

    def fastest(search, entries, call):
        fitting = [each for each in entries if call.arrays[0].view.shape[0] % each.values[1] == 0]
        return fitting[-1], 1.0

    monkeypatch.setattr(Search, "_fastest", fastest)
    tuned = tile.autotune(fill, {"size": [1, 64]})[1]
    for length in 1024, 1024, 960, 1000, 1000, 1024, 896:
        tuned(torch.empty(length))
    best, *others = (head[0] for head, _ in log.launches)
    assert [each == best for each in others] == [True, True, False, False, True, True]


def test_a_list_gets_a_plan_only_once_its_addresses_come_again(log):
    @tile.entry
    def first(out: tile.Mut, xs: list[tile.Tensor]):
        out[0] = xs[0][0]

    out, lists = torch.empty(1), [list(torch.empty(2, 4)) for _ in range(5)]
    for xs in lists:
        first[1](out, xs)
    assert not first._plans._known
    assert [assert_alike(log, first[1], out, lists[0]) for _ in range(2)] == [False, True]
