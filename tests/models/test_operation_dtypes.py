"""The PyTorch operations on f64, on integers and on Python numbers."""

import numpy as np
import pytest

from tiledsl import kernels as K

torch = pytest.importorskip("torch")
T = pytest.importorskip("tiledsl.kernels.torch")

BINARY = "add", "sub", "mul", "div", "pow", "fmod", "minimum", "maximum", "mean2", "swiglu"
UNARY = {
    **{name: getattr(T, name) for name in ["silu", "gelu", "sum", "cumsum", "transpose"]},
    "clip": lambda x: T.clip(x, 1, 2),
    "scale": lambda x: T.scale(x, 0.1),
    "topk": lambda x: T.topk(x, 2)[0],
    "embedding": lambda x: T.embedding(x, torch.tensor([1, 1, 0])),
}


def doubles(*shape):
    values = torch.rand(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    return (values * 2 + len(shape) / 3).requires_grad_()


@pytest.mark.parametrize("name", [*BINARY, *UNARY])
def test_f64_passes_gradcheck(cpu, name):
    arguments = [doubles(2, 3)] + [doubles(3)] * (name in BINARY)
    function = UNARY.get(name) or getattr(T, name)
    assert torch.autograd.gradcheck(function, arguments, atol=1e-8, rtol=1e-7)


@pytest.mark.parametrize("name", BINARY)
def test_an_integer_operand_leaves_the_other_its_gradient(cpu, name):
    counts = torch.tensor([1, 2, 3], dtype=torch.int8)
    assert torch.autograd.gradcheck(lambda x: getattr(T, name)(x, counts), [doubles(2, 3)])


@pytest.mark.parametrize("name", [*BINARY, "silu", "sum", "cumsum"])
def test_a_tracer_sees_the_dtype_that_comes_out(cpu, name):
    arguments = [torch.ones(3, dtype=torch.uint8), torch.ones(3, dtype=torch.bool)]
    arguments = arguments[: 1 + (name in BINARY)]
    with torch._subclasses.FakeTensorMode() as mode:
        fake = getattr(T, name)(*map(mode.from_tensor, arguments))
    assert fake.dtype == getattr(T, name)(*arguments).dtype


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.bfloat16], ids=str)
@pytest.mark.parametrize("number", [True, 3, 0.1, np.int64(3), np.float32(0.5)])
def test_a_number_is_taken_as_the_host_functions_take_it(cpu, dtype, number):
    x = torch.arange(5).to(dtype)
    torch.testing.assert_close(T.mul(x, number), K.mul(x, number), rtol=0, atol=0)
    torch.testing.assert_close(T.where(x, number, 0), K.where(x, number, 0), rtol=0, atol=0)
    torch.testing.assert_close(T.clip(x, number, 2), K.clip(x, number, 2), rtol=0, atol=0)


def test_a_number_need_not_fit_if_no_result_holds_it(cpu):
    x = torch.tensor([0, 7, 255], dtype=torch.uint8)
    for actual, expected in (
        (T.div(x, 256), x.double() / 256),
        (T.mean2(-1, x), (x.double() - 1) / 2),
        (T.swiglu(x, 300), torch.nn.functional.silu(x.double()) * 300),
        (T.clip(x, -1, 256), x),
        (T.clip(x, 300, 0.5), torch.full((3,), 0.5).double()),
    ):
        torch.testing.assert_close(actual, expected)


def test_numbers_under_torch_compile(cpu):
    compiled = torch.compile(
        lambda x, n: T.div(1, T.add(x, n)), backend="aot_eager", fullgraph=True
    )
    x = doubles(4)
    for n in 2, 3, 0.5:
        torch.testing.assert_close(compiled(x, n), 1 / (x + n))
