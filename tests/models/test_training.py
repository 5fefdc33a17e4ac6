"""examples/train_transformer.py follows the losses that PyTorch's own operations give."""

import pytest
from support import example

pytest.importorskip("torch")
training = example("train_transformer")


def curves(place, compiled=False, **options):
    ours = training.train(training.T, place, compiled=compiled, **options)
    return ours, training.train(training.PYTORCH, place, **options)


def test_a_few_steps_of_a_tiny_model(cpu):
    ours, theirs = curves(cpu, steps=3, bf16=False, batch=(2, 8), sizes=(16, 2, 1))
    assert (ours - theirs).abs().max() < 1e-5


@pytest.mark.parametrize(
    ("bf16", "compiled", "allowed"), [(False, False, 1e-3), (True, False, 5e-2), (True, True, 5e-2)]
)
def test_a_hundred_steps(gpu, bf16, compiled, allowed):
    ours, theirs = curves(gpu, compiled, bf16=bf16)
    gap = (ours - theirs).abs().max()
    print(f"the loss falls from {ours[0]:.4f} to {ours[-1]:.4f}, and the largest gap is {gap:.2g}")
    assert ours[-1] < ours[0] / 10
    assert gap < allowed
