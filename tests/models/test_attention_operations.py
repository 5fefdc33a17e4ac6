"""What `T.attention` and `T.varlen_attention` add to the library's functions."""

import pytest

import tiledsl as tile

torch = pytest.importorskip("torch")
T = pytest.importorskip("tiledsl.kernels.torch")
pytestmark = pytest.mark.devices("cpu", "cuda")


def heads(device):
    torch.manual_seed(0)
    return [torch.randn(2, 9, n, 8).to(device).transpose(1, 2).requires_grad_() for n in (2, 1, 1)]


@pytest.mark.parametrize("window", [None, 3])
def test_a_models_layout_needs_no_copies(device, window):
    inputs, results = heads(device), []
    for transposed in False, True:
        y = T.attention(*inputs, True, window=window, transposed=transposed)
        results.append((y, *torch.autograd.grad(y, inputs, inputs[0])))
    for dense, turned in zip(*results):
        assert dense.is_contiguous() and turned.transpose(1, 2).is_contiguous()
        torch.testing.assert_close(turned, dense)


def test_dropout_draws_a_seed_that_a_checkpoint_repeats(device):
    def attend(*inputs, seed=None):
        return T.attention(*inputs, dropout=0.5, seed=seed)

    inputs = heads(device)
    assert not torch.equal(attend(*inputs), attend(*inputs))
    assert torch.equal(attend(*inputs, seed=7), attend(*inputs, seed=torch.tensor(7).to(device)))
    torch.manual_seed(1)
    expected = torch.autograd.grad(attend(*inputs), inputs, inputs[0])
    torch.manual_seed(1)
    y = torch.utils.checkpoint.checkpoint(attend, *inputs, use_reentrant=False)
    assert all(map(torch.equal, torch.autograd.grad(y, inputs, inputs[0]), expected))


def test_slopes_that_would_get_no_gradient_are_refused(device):
    with pytest.raises(tile.LaunchError, match="`alibi_slopes` requires a gradient"):
        T.attention(*heads(device), alibi_slopes=torch.ones(2, device=device, requires_grad=True))
