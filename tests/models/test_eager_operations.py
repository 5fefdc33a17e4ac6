"""Plain eager calls skip PyTorch's dispatcher, and behave as if they had not."""

import pytest

torch = pytest.importorskip("torch")
T = pytest.importorskip("tiledsl.kernels.torch")
dispatch = pytest.importorskip("torch.utils._python_dispatch")


@pytest.fixture
def x(cpu):
    return torch.randn(3, 8, requires_grad=True)


def test_both_ways_give_the_same_gradient(x):
    short, long = T.softmax(x), torch.ops.tiledsl.softmax(x)
    assert type(short.grad_fn).__name__ == "tiledsl_softmaxBackward" != type(long.grad_fn).__name__
    dy = torch.randn(3, 8)
    assert torch.equal(*(torch.autograd.grad(y, x, dy)[0] for y in (short, long)))


def test_a_mode_and_the_profiler_see_the_operators(x):
    seen = []

    class Watch(dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            seen.append(operation.name())
            return operation(*args, **kwargs or {})

    y = T.softmax(x)
    with Watch():
        y.backward(T.silu(x).detach())
    assert {"tiledsl::silu", "tiledsl::softmax_backward"} <= set(seen)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        T.silu(x)
    assert "tiledsl::silu" in {event.name for event in profile.events()}


def test_inference_mode_records_nothing(x):
    with torch.inference_mode(), torch.enable_grad():
        assert not T.softmax(x).requires_grad


def test_a_negated_view_and_a_meta_tensor_go_by_the_dispatcher(x):
    assert torch.equal(T.silu(torch._neg_view(x)), T.silu(-x))
    assert T.rms_norm(x.to("meta")).is_meta
