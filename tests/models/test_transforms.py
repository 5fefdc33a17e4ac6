"""The PyTorch operations under `torch.func`."""

import pytest
from support.operations import NAMES, T, assert_near, cases, normal, strided_like, torch

pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop")


def summed(function):
    def loss(*inputs):
        y = function(*inputs)
        return (y * strided_like(y)).sum()

    return loss


@pytest.mark.devices("cpu", "cuda")
@pytest.mark.parametrize("name", NAMES)
def test_gradients_of_each_sample(device, name):
    ours, theirs, shapes = cases(5)[name]
    first, *shared = (x.detach() for x in normal([(2, *shapes[0]), *shapes[1:]], device))
    grad = torch.func.grad(summed(ours), tuple(range(len(shapes))))
    found = torch.vmap(grad, (0, *[None] * len(shared)))(first, *shared)
    for sample in range(2):
        exact = [x.cpu().double().requires_grad_() for x in (first[sample], *shared)]
        for ours, expected in zip(found, torch.autograd.grad(summed(theirs)(*exact), exact)):
            assert_near(ours[sample], expected, 1e-5)


@pytest.mark.parametrize("name", ["gated_mlp", "matmul-epilogue", "linear_cross_entropy"])
def test_vmap_does_not_hide_that_a_gradient_is_needed(cpu, name):
    ours, theirs, shapes = cases(5)[name]
    inputs = normal([(2, *shape) for shape in shapes], cpu)
    found = torch.autograd.grad(torch.vmap(ours)(*inputs).sum(), inputs)
    expected = torch.autograd.grad(sum(theirs(*x).sum() for x in zip(*inputs)), inputs)
    for each, wanted in zip(found, expected):
        assert_near(each, wanted.double(), 1e-5)


def test_a_jacobian(cpu):
    (x,) = normal([(5,)], cpu)
    expected = torch.func.jacrev(lambda x: x.softmax(-1))(x.double())
    assert_near(torch.func.jacrev(T.softmax)(x), expected, 1e-5)


def test_a_second_derivative_raises(cpu):
    with pytest.raises(RuntimeError, match="`silu_backward` has no autograd formula"):
        torch.func.grad(torch.func.grad(T.silu))(torch.ones(()))


def test_functionalize(cpu):
    x = torch.randn(5)
    assert torch.equal(torch.func.functionalize(T.silu)(x), T.silu(x))
