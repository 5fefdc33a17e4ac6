"""`tile.differentiable`: eager, under torch.compile, with checkpoints, and in CUDA graphs."""

import gc
import weakref

import pytest
from tiledsl.kernels.products import flash_attention, gemm

import tiledsl as tile
from tiledsl import Const, LaunchError, Mut, Out, Sum, Tensor

torch = pytest.importorskip("torch")
F = torch.nn.functional


@pytest.fixture
def normal(device):
    torch.manual_seed(0)
    torch.compiler.reset()
    where = "cuda" if device == "cuda" else "cpu"
    return lambda *shape, **more: torch.randn(shape, device=where, **more).requires_grad_()


pytestmark = pytest.mark.devices("cpu", "cuda")


@tile.entry
def rms_norm(y: Out, x: Tensor, w: Tensor, eps: float = 1e-5, after: Const = None):
    t = x.load_like(y)
    t = t * tile.rsqrt(tile.mean(t * t, -1, keepdims=True) + eps) * w.load_like(y)
    y.store(t if after is None else after(t))


norm, attention = tile.differentiable(rms_norm), tile.differentiable(flash_attention)


def normed(x, w):
    return norm(tile.partition(torch.empty_like(x), (2, 16)), x, w, eps=1e-3)


def plainly_normed(x, w):
    return F.rms_norm(x, w.shape, w, 1e-3)


def attended(q, k):
    return attention(tile.partition(torch.empty_like(q), (1, 1, 16, 8)), q, k, 2 * k, 0.3, 16)


def plainly_attended(q, k):
    return (q @ k.mT * 0.3).softmax(-1) @ (2 * k)


def assert_same_gradients(ours, theirs, *inputs):
    leaves, found = [each for each in inputs if each.requires_grad], []
    for function in ours, theirs:
        y = function(*inputs)
        found.append((y, torch.autograd.grad(y.sin().sum(), leaves)))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


def test_each_tensor_that_requires_a_gradient_gets_one(normal):
    x, w = normal(5, 12), normal(12)
    for inputs in [(x, w)] * 4 + [(x, w.detach()), (x.detach(), w), (normal(12, 5).T, w)]:
        assert_same_gradients(normed, plainly_normed, *inputs)
    with torch.no_grad():
        assert not normed(x, w).requires_grad
    assert not normed(x.detach(), w.detach()).requires_grad


def test_the_gradient_of_a_sum_is_one_number_repeated(normal):
    q, k = normal(1, 2, 20, 8), normal(1, 2, 40, 8)
    found = [torch.autograd.grad(f(q, k).sum(), (q, k)) for f in (attended, plainly_attended)]
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


@tile.entry
def largest(values: Out, places: Out, squares: Sum, x: Tensor):
    t = x.partition((2, tile.static(x.shape[1]))).load((tile.block_id(0), 0))
    top, at = tile.topk(t, 2)
    values.store(top)
    places.store(at)
    squares.add((t * t).sum())


top_two = tile.differentiable(largest)


def with_several_results(x):
    values, places = (x.new_empty((len(x), 2), dtype=dtype) for dtype in (x.dtype, torch.int64))
    outs = tile.partition(values, (2, 2)), tile.partition(places, (2, 2)), x.new_empty(())
    values, places, _ = top_two(*outs, x)
    return values * places


def test_results_that_are_unused_or_integers(normal):
    assert_same_gradients(with_several_results, lambda x: torch.mul(*x.topk(2)), normal(5, 6))


def test_steps_through_a_broadcast_tensor_that_is_not_kept(normal):
    @tile.entry
    def every_other(y: tile.Out, x: tile.Tensor):
        y.store(x.view_like(y)[::2].load())

    x = normal(1, 4)
    y = tile.differentiable(every_other)(tile.partition(x.new_empty(4, 4), (2, 4)), x)
    assert (torch.autograd.grad(y.sum(), x)[0] == 4).all()


def test_a_saved_tensor_that_changes_is_noticed(normal):
    y = attended(normal(1, 1, 8, 8), normal(1, 1, 8, 8))
    with torch.no_grad():
        y += 1
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        y.sum().backward()


def test_only_what_the_backward_pass_reads_is_kept(normal):
    x, w = normal(5, 12), normal(12)
    gc.disable()
    try:
        y = normed(x, w)
        result, loss = weakref.ref(y.untyped_storage()), y.sum()
        del y
        assert result() is None
        result = weakref.ref(attended(normal(1, 1, 8, 8), normal(1, 1, 8, 8)).untyped_storage())
        assert result() is None
    finally:
        gc.enable()
    loss.backward()


@tile.entry
def counted(y: Out, x: Tensor, calls: Mut):
    calls[0] += 1
    y.store(x.load_like(y) ** 2)


def test_what_would_lose_a_gradient_is_refused(normal):
    x, y = normal(4), normal(4)
    with pytest.raises(LaunchError, match="`calls` requires grad"):
        tile.differentiable(counted)(tile.partition(y.detach(), (4,)), x, normal(1))
    with pytest.raises(LaunchError, match="`y` requires grad"):
        tile.differentiable(counted)(tile.partition(y, (4,)), x, normal(1).detach())
    x, w = normal(2, 4), normal(4)
    with pytest.raises(RuntimeError, match="second"):
        torch.autograd.grad(normed(x, w).sum(), x, create_graph=True)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError):
        normed(torch.autograd.forward_ad.make_dual(x.detach(), x.detach()), w.detach())


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpoints(normal, use_reentrant):
    q, k = normal(1, 2, 20, 8), normal(1, 2, 40, 8)
    torch.utils.checkpoint.checkpoint(attended, q, k, use_reentrant=use_reentrant).sum().backward()
    expected = torch.autograd.grad(plainly_attended(q, k).sum(), (q, k))
    torch.testing.assert_close((q.grad, k.grad), expected, rtol=1e-4, atol=1e-4)


@pytest.fixture
def compiled(device):
    def compile_whole(function, **options):
        backend = "inductor" if device == "cuda" else "aot_eager"
        return torch.compile(function, fullgraph=True, backend=backend, **options)

    return compile_whole


def test_torch_compile(normal, compiled):
    assert_same_gradients(compiled(normed), plainly_normed, normal(5, 12), normal(12))
    x, w = normal(5, 12).detach(), normal(12).detach()
    torch.testing.assert_close(compiled(normed)(x, w), plainly_normed(x, w))


def test_one_graph_serves_every_length(normal, compiled):
    function = compiled(attended, dynamic=True)
    for place, (queries, keys) in enumerate([(20, 40), (50, 33), (7, 9)]):
        with torch._dynamo.config.patch(error_on_recompile=place > 0):
            inputs = normal(2, 3, queries, 8), normal(2, 3, keys, 8)
            assert_same_gradients(function, plainly_attended, *inputs)


def test_a_flag_that_depends_on_a_size(normal, compiled):
    @tile.entry
    def maybe_squared(y: tile.Out, x: tile.Tensor, squares: bool):
        y.store(x.load_like(y) ** 2 if squares else x.load_like(y))

    kernel = tile.differentiable(maybe_squared)
    run = compiled(
        lambda x: kernel(tile.partition(torch.empty_like(x), (8,)), x, len(x) > 10), dynamic=True
    )
    for x, squares in (normal(20), True), (normal(5), False):
        (gradient,) = torch.autograd.grad(run(x).sum(), x)
        torch.testing.assert_close(gradient, 2 * x if squares else torch.ones_like(x))


def test_a_static_size_gets_another_graph(normal, compiled):
    function = compiled(with_several_results, dynamic=True)
    for shape in (5, 6), (7, 6), (7, 9):
        assert_same_gradients(function, lambda x: torch.mul(*x.topk(2)), normal(*shape))


def test_a_constant_function_state_and_checkpoints_in_a_graph(normal, compiled):
    squashed, counting = (
        tile.differentiable(rms_norm, after=tile.tanh),
        tile.differentiable(counted),
    )
    calls = normal(1).detach().zero_()

    def layer(x, w):
        return squashed(tile.partition(torch.empty_like(x), (2, 16)), x, w, 1e-3)

    def ours(x, w):
        y = torch.utils.checkpoint.checkpoint(layer, x, w, use_reentrant=False)
        return counting(tile.partition(torch.empty_like(y), (8, 16)), y, calls)

    inputs = normal(5, 12), normal(12)
    assert_same_gradients(compiled(ours), lambda *t: plainly_normed(*t).tanh() ** 2, *inputs)
    assert calls.item() == 1


@tile.entry
def total_of_squares(total: Sum, x: Tensor):
    total.add((x.partition((4,)).load((tile.block_id(0),)) ** 2).sum())


def test_an_explicit_grid(normal, compiled):
    kernel = tile.differentiable(total_of_squares)

    def ours(x):
        return kernel[(len(x) + 3) // 4](x.new_empty(()), x)

    for function in ours, compiled(ours, dynamic=True):
        for length in 6, 11:
            assert_same_gradients(function, lambda x: (x * x).sum(), normal(length))


def test_a_tuned_kernel(normal, compiled):
    tuned = tile.differentiable(tile.autotune(gemm, {"z": [(16, 16), (32, 16)], "BK": [16]}))

    def ours(x, y):
        return tuned(x.new_empty(len(x), y.shape[1]), x, y)

    for function in ours, compiled(ours):
        assert_same_gradients(function, torch.matmul, normal(20, 24), normal(24, 18))


@pytest.mark.devices("cuda")
def test_a_cuda_graph(device):
    q, k = (torch.randn(1, 2, 40, 8, device="cuda", requires_grad=True) for _ in range(2))
    graphed = torch.cuda.make_graphed_callables(attended, (q, k))
    for _ in range(3):
        inputs = (torch.randn_like(x).requires_grad_() for x in (q, k))
        assert_same_gradients(graphed, plainly_attended, *inputs)
