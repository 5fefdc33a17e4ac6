"""A plan launches just what the ordinary way would, and leaves it every call that is refused."""

import random

import pytest
from support import library_calls
from support.host import counting_long_launches
from support.launch_log import without_plans
from support.sums import anew, column_sums

import tiledsl as tile
from tiledsl.kernels import products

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


@pytest.mark.parametrize("name", ["add", "sum", "attention"])
@pytest.mark.parametrize("new", [new_tensor, tile.device.empty])
def test_each_backend_makes_each_kind_of_array(log, backend, name, new):
    planned = [assert_alike(log, *library_calls.calls(n, new)[name]()) for n in range(129, 137)]
    assert planned[-1]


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
