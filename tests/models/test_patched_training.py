"""Patched models on a GPU."""

import copy

import pytest
from support.language_models import (
    FAMILIES,
    batch_of,
    error_of,
    model_of,
    pair,
    patch,
    results_of,
    torch,
)

pytestmark = pytest.mark.usefixtures("gpu")
WIDER = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "initializer_range": 0.02}


def losses_of(model, steps):
    """Each token is a function of the two before it, so attention is needed to learn them."""
    generator = torch.Generator().manual_seed(2)
    table = torch.randint(1, 13, (13, 13), generator=generator)
    optimiser, losses = torch.optim.AdamW(model.parameters(), 3e-4), []
    for _ in range(steps):
        tokens = torch.randint(1, 13, (32, 96), generator=generator)
        for i in range(2, 96):
            if i % 8 > 1:
                tokens[:, i] = table[tokens[:, i - 2], tokens[:, i - 1]]
        tokens = tokens.cuda()
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses).cpu()


def test_two_hundred_steps_follow_the_original():
    ours, theirs = (
        losses_of(model.cuda(), 200)
        for model in pair(**WIDER, num_attention_heads=4, num_hidden_layers=2)
    )
    gap = (ours - theirs).abs().max()
    print(f"the loss falls from {ours[0]:.4f} to {ours[-1]:.4f}, and the largest gap is {gap:.2g}")
    assert ours[-1] < ours[0] / 2
    assert gap < 0.05


@pytest.mark.parametrize("kind", ["plain", "left", "packed"])
@pytest.mark.parametrize("family", FAMILIES)
def test_bf16_is_as_accurate_as_the_original(family, kind):
    options = {"num_experts_per_tok": 4} if "num_experts_per_tok" in FAMILIES[family] else {}
    original = model_of(family, **WIDER | options).cuda()
    batch = {name: tensor.cuda() for name, tensor in batch_of(kind).items()}
    if kind == "left":  # cuDNN's attention does not give zeros to a query that sees no key
        batch["labels"][1, 3] = -100
    exact = results_of(copy.deepcopy(original), batch)
    patched = copy.deepcopy(original.bfloat16())
    patch(patched)

    def error(model):
        results = results_of(model, batch)
        return sum(error_of(results[name].float(), x) for name, x in exact.items()) / len(exact)

    assert error(patched) < 1.5 * error(original) < 0.2
