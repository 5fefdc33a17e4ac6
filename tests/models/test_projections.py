"""The operator behind a patched layer's first norm and its projections, on each device."""

import pytest
from support.language_models import (
    assert_same_step,
    batch_of,
    error_of,
    operations_of,
    pair,
    torch,
)
from tiledsl.kernels.transformers._projections import _operator


def reference(x, norm, q, k, v, eps, offset):
    normed = torch.nn.functional.rms_norm(x, norm.shape, norm + offset, eps)
    return [normed @ weight.T for weight in (q, k, v)]


@pytest.mark.devices("cpu", "sim-sm_90a", "cuda")
@pytest.mark.parametrize(
    ("rows", "learned"), [((1, 1), (0, 1, 2, 3, 4)), ((3, 5), (1, 3)), ((2, 9), (0,))]
)
def test_values_and_gradients(device, rows, learned):
    """Up to 16 rows, the norm is folded into the products."""
    place, depth = "cuda" if device == "cuda" else "cpu", 2104 if device == "cuda" else 40
    shapes = (*rows, depth), (depth,), (40, depth), (8, depth), (24, depth)
    inputs = [torch.randn(shape, device=place).bfloat16() for shape in shapes]
    inputs[0] *= 1e5
    dys = [torch.randn(*rows, len(weight), device=place).bfloat16() for weight in inputs[2:]]

    def results(function, dtype):
        own = [x.to(dtype).detach().requires_grad_(n in learned) for n, x in enumerate(inputs)]
        ys = function(*own, 1e-5, 1.0)
        total = sum((y * dy).sum() for y, dy in zip(ys, dys))
        return *(y.detach() for y in ys), *torch.autograd.grad(total, [own[n] for n in learned])

    ours, exact = results(_operator, torch.bfloat16), results(reference, torch.float64)
    for actual, expected in zip(ours, exact, strict=True):
        assert actual.shape == expected.shape and error_of(actual.double(), expected) < 1e-2


@pytest.mark.parametrize("watched", [None, "input_layernorm", "self_attn", "self_attn.k_proj"])
def test_a_hook_sees_what_it_did_before(cpu, watched):
    models, seen = pair(), []
    for model in models if watched else ():
        module = model.model.layers[0].get_submodule(watched)
        module.register_forward_pre_hook(
            lambda _, args, kwargs: seen.append([*args, kwargs.get("hidden_states")][0]),
            with_kwargs=True,
        )
    assert_same_step(*models, batch_of())
    assert not watched or error_of(seen[0].detach(), seen[1].detach()) < 1e-5
    names = operations_of(lambda: models[0](**batch_of()))
    assert ("tiledsl::normed_projections" in names) == (watched is None)
