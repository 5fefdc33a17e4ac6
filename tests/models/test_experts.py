"""The kernels behind a patched mixture of experts, on each device."""

import pytest
from support.language_models import error_of, model_of, patch, torch


@pytest.mark.devices("cpu", "sim-sm_90a", "cuda")
def test_uneven_groups(device):
    """One expert gets no token, and one gets more than a trip's. A NaN stays in its own group."""
    place, dtype = "cuda" if device == "cuda" else "cpu", torch.bfloat16
    models = [model_of("mixtral", experts_implementation="eager").to(dtype) for _ in range(2)]
    patch(models[0])
    choices = torch.tensor([[0, 3]] * 70 + [[3, 2]] * 5, device=place)
    x, weights, dy = (torch.randn(75, size, device=place).to(dtype) for size in (32, 2, 32))

    def results(model, dtype, x):
        experts = model.model.layers[0].mlp.experts.to(place, dtype)
        inputs = [each.to(dtype).detach().requires_grad_() for each in (x, weights)]
        y = experts(inputs[0], choices, inputs[1])
        gradients = torch.autograd.grad(y, [*inputs, *experts.parameters()], dy.to(dtype))
        return [each.double() for each in (y.detach(), *gradients)]

    ours = results(models[0], dtype, x)
    for actual, expected in zip(ours, results(models[1], torch.float64, x), strict=True):
        assert error_of(actual, expected) < 1e-2
    x[70] = float("nan")
    for clean, spoilt in zip(ours[-2:], results(models[0], dtype, x)[-2:]):
        assert torch.equal(clean[0], spoilt[0]) and not spoilt[1].any() and spoilt[2].isnan().any()
