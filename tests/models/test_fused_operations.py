"""What the fused PyTorch operations do beyond their values: what they skip, keep and refuse."""

import pytest

import tiledsl as tile

torch = pytest.importorskip("torch")
T = pytest.importorskip("tiledsl.kernels.torch")
F = torch.nn.functional

TARGETS = torch.tensor([0, 7, -100, 3, 3, 1])


def leaves(*shapes, dtype=torch.float32):
    torch.manual_seed(0)
    return [(torch.randn(shape) / 2).to(dtype).requires_grad_() for shape in shapes]


@pytest.fixture
def products(cpu, monkeypatch):
    """The name of each kernel of products that is launched."""
    names, launch = [], tile.Kernel.__call__

    def logged(kernel, *arguments):
        names.extend(
            [kernel.name] * kernel.name.endswith(("gemm", "linear_logits", "gate_backward"))
        )
        return launch(kernel, *arguments)

    monkeypatch.setattr(tile.Kernel, "__call__", logged)
    return names


@pytest.mark.parametrize(("frozen", "count"), [(None, 3), (0, 2), (1, 2)])
def test_the_loss_makes_a_product_for_each_gradient_and_one_more(products, frozen, count):
    inputs = [x.requires_grad_(i != frozen) for i, x in enumerate(leaves((6, 4), (8, 4)))]
    learned = [x for x in inputs if x.requires_grad]
    expected = torch.autograd.grad(F.cross_entropy(F.linear(*inputs), TARGETS) / 3, learned)
    loss = T.linear_cross_entropy(*inputs, TARGETS)
    loss /= 3
    for keeps in (True, True, False):
        torch.testing.assert_close(torch.autograd.grad(loss, learned, retain_graph=keeps), expected)
    assert len(products) == count
    with torch.no_grad():
        T.linear_cross_entropy(*inputs, TARGETS)
    assert products[count:] == ["linear_logits"]


def test_frozen_weights_of_an_mlp_cost_no_products(products):
    x, *weights = leaves((6, 4), (8, 4), (8, 4), (4, 8))
    y = T.gated_mlp(x, *(each.detach() for each in weights))
    expected = (F.silu(x @ weights[0].T) * (x @ weights[1].T)) @ weights[2].T
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), x) for each in (y, expected)))
    assert products == ["gated_gemm", "fused_gemm", "gate_backward", "summed_gemm"]


def test_an_mlp_keeps_two_hidden_arrays(cpu):
    shapes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: shapes.append(x.shape), lambda x: x):
        T.gated_mlp(*leaves((6, 4), (8, 4), (8, 4), (4, 8)))
    assert shapes.count((6, 8)) == 2


def test_a_scaled_loss_keeps_small_gradients_in_f16(cpu):
    """Unscaled, each unlikely class's gradient would be 2e-9, which f16 rounds to 0."""
    weight = torch.tensor([[20.0], [0.0]], dtype=torch.float16, requires_grad=True)
    loss = T.linear_cross_entropy(torch.ones(1, 1).half(), weight, TARGETS[:1])
    (loss * 2**20).backward()
    assert weight.grad[1].item() == pytest.approx(2**20 * torch.e**-20, rel=2e-3)


def test_autocast_keeps_a_residual_and_gradients_in_f32(cpu):
    inputs = leaves((6, 4), (8, 4), (8, 4), (4, 8), (8, 4))
    x, gate, up, down, head = inputs
    with torch.autocast("cpu", torch.bfloat16):
        h = T.gated_mlp(x, gate, up, down, residual=x)
        assert h.dtype == torch.float32 and T.linear(x, head).dtype == torch.bfloat16
        loss = T.linear_cross_entropy(h, head, TARGETS)
    exact = F.cross_entropy((x + (F.silu(x @ gate.T) * (x @ up.T)) @ down.T) @ head.T, TARGETS)
    both = [torch.autograd.grad(each, inputs) for each in (loss, exact)]
    torch.testing.assert_close(*both, rtol=0, atol=5e-3)


def test_one_of_two_results_may_go_unused(cpu):
    x, q = leaves((6, 4), (1, 6, 2, 4))
    assert torch.autograd.grad(T.add_rms_norm(x, x)[1].sum(), x)[0].eq(2).all()
    k = T.rope_qk(q, q, torch.ones(6, 2), torch.zeros(6, 2))[1]
    assert torch.autograd.grad(k.sum(), q)[0].eq(1).all()


def test_the_released_operators_take_their_released_arguments(cpu):
    (x,), operators = leaves((6, 8)), torch.ops.tiledsl
    ours = operators.cross_entropy(operators.rms_norm(x, None, 0.1), TARGETS, -100)
    theirs = F.cross_entropy(F.rms_norm(x, (8,), eps=0.1), TARGETS, reduction="none")
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (ours, theirs)))


def test_what_has_no_gradient_is_refused(cpu):
    x, weight, q = leaves((6, 4), (8, 4), (1, 6, 2, 8))
    with pytest.raises(tile.LaunchError, match="`cos` requires a gradient"):
        T.rope_qk(q, q, x, x)
    with pytest.raises(tile.LaunchError, match="`class_weights` requires a gradient"):
        T.linear_cross_entropy(x, weight, TARGETS, class_weights=weight[:, 0])
    (dx,) = torch.autograd.grad(T.linear_cross_entropy(x, weight, TARGETS), x, create_graph=True)
    with pytest.raises(RuntimeError, match="no autograd formula"):
        (dx.sum() + x.sum()).backward()


def test_errors_name_the_argument(cpu):
    x, weight = leaves((6, 4), (8, 4))
    for call, message in (
        (lambda: T.linear(x, weight.T), "`weight` has shape"),
        (lambda: T.linear(x, weight, residual=x), "`residual` has shape"),
        (lambda: T.gated_mlp(x, weight, weight, weight), "`down` has shape"),
        (lambda: T.gated_mlp(x, weight, weight, None), "`down` must be a tensor"),
        (lambda: T.gated_linear(x, weight, weight, F.silu), "`activation` is <function"),
        (lambda: T.linear_cross_entropy(x, weight.half(), TARGETS), "`weight` has dtype"),
        (lambda: T.linear_cross_entropy(x, weight, [0] * 6), "`targets` must be a tensor"),
        (lambda: T.cross_entropy(x, TARGETS, reduction=None), "`reduction` is None"),
    ):
        with pytest.raises(tile.LaunchError, match=message):
            call()
