"""Softmax, norms and cross-entropy with their gradients, on short rows and on looped ones."""

import numpy as np
import pytest
from support import FLOATS, assert_close, assert_equal, normal, poison, softmax, wide
from support.library import autograd, scattered

import tiledsl as tile
from tiledsl import kernels as K

EPS = 0.01
LONG = 32768 + 9
rows = pytest.mark.parametrize(
    ("shape", "dtype"),
    [((5, 700), tile.f32), ((3, 3, 21), tile.f16), ((1, LONG), tile.bf16)],
    ids=str,
)


@pytest.fixture
def no_clusters(cpu, monkeypatch):
    """A row of `LONG` then takes a loop."""
    monkeypatch.setenv("TILEDSL_TARGET", "sm_80")


def inputs(shape, dtype):
    """`x`, whose mean is not 0, then `dy` and `weight`."""
    x = (normal(shape) + 1).astype(dtype.numpy)
    return x, normal(shape, dtype, 1), normal(shape[-1], dtype, 2)


def mean(x):
    return x.mean(axis=-1, keepdims=True)


def normalised(x, centred):
    x = wide(x) - centred * mean(wide(x))
    scale = 1 / np.sqrt(mean(x * x) + EPS)
    return x * scale, scale


def targets_for(shape):
    targets = np.random.default_rng(3).integers(shape[-1], size=shape[:-1])
    targets.flat[1::4] = -100
    return targets


@rows
def test_softmax(device, shape, dtype):
    x, dy, _ = inputs(shape, dtype)
    x[..., : shape[-1] // 3] = -np.inf
    y = K.softmax(x)
    assert_close(y, softmax(x))
    dot = (wide(dy) * wide(y)).sum(axis=-1, keepdims=True)
    assert_close(K.softmax_backward(dy, y), wide(y) * (wide(dy) - dot))


@rows
def test_norms(device, shape, dtype):
    (x, residual, weight), bias = inputs(shape, dtype), normal(shape[-1], seed=3)
    assert_close(K.layer_norm(x, weight, bias, EPS), normalised(x, True)[0] * wide(weight) + bias)
    expected = normalised(wide(x) + wide(residual), False)[0] * wide(weight)
    assert_close(K.residual_rms_norm(x, residual, weight, EPS), expected)


def check_norm_gradients(shape, dtype, centred):
    x, dy, weight = inputs(shape, dtype)
    gradients = (K.layer_norm_backward if centred else K.rms_norm_backward)(dy, x, weight, EPS)
    (unit, scale), g = normalised(x, centred), wide(dy) * wide(weight)
    leading = tuple(range(x.ndim - 1))
    dx = (g - centred * mean(g) - unit * mean(g * unit)) * scale
    expected = dx, (wide(dy) * unit).sum(leading), wide(dy).sum(leading)
    for gradient, reference in zip(gradients, expected[: 2 + centred], strict=True):
        assert gradient.dtype == dtype.numpy
        assert_close(gradient, reference)


@pytest.mark.parametrize(
    ("shape", "dtype", "centred"),
    [((5, 700), tile.f32, True), ((3, 3, 21), tile.f16, False), ((1, LONG // 2), tile.bf16, True)],
    ids=str,
)
def test_norm_gradients(device, shape, dtype, centred):
    check_norm_gradients(shape, dtype, centred)


@pytest.mark.parametrize("centred", [False, True])
@pytest.mark.parametrize(
    "shape", [(300, 130), (2, LONG), (33, 4100), (0, 5), (0, 4100), (7,)], ids=str
)
def test_norm_gradients_of_other_shapes(no_clusters, shape, centred):
    check_norm_gradients(shape, tile.f32, centred)


@pytest.mark.parametrize("length", [256, 512, 768, 1024, 2048, 4096])
def test_the_fused_residual_kernel_at_common_lengths(device, length):
    x, residual, weight = inputs((2, length), tile.f32)
    out = tile.partition(poison(x.shape), (1, length))
    out = K.normalization.fused_residual_rmsnorm(out, x, residual, weight, EPS)
    assert_close(out, normalised(wide(x) + residual, False)[0] * weight)


@pytest.mark.parametrize("arrange", [np.copy, scattered])
@pytest.mark.parametrize("shape", [(2, 3, 10), (2, LONG)], ids=str)
def test_in_place_with_no_weights(no_clusters, shape, arrange):
    x = normal(shape)
    for function, expected in [
        (K.softmax, softmax(x)),
        (lambda x, out: K.layer_norm(x, eps=EPS, out=out), normalised(x, True)[0]),
        (lambda x, out: K.rms_norm(x, eps=EPS, out=out), normalised(x, False)[0]),
    ]:
        out = arrange(x)
        assert function(out, out=out) is out
        assert_close(out, expected)


def test_a_large_mean_does_not_swamp_the_variance(cpu):
    x = np.float32([[4095, 4097] * 8])
    assert_close(K.layer_norm(x, eps=EPS), normalised(x, True)[0])


def test_short_rows_are_read_once():
    x = tile.spec((8, 128), tile.f32)
    ptx = K.normalization.layer_norm.compile(x.partition((1, 128)), x, None, None).ptx
    assert ptx.count("ld.global") == 1


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((5, 700), tile.f32), ((3, 3, 21), tile.f16), ((2, 8201), tile.bf16)],
    ids=str,
)
def test_cross_entropy(device, shape, dtype):
    logits, targets, dy = normal(shape, dtype), targets_for(shape), normal(shape[:-1], seed=1)
    chosen, p = targets[..., None] == np.arange(shape[-1]), softmax(logits)
    loss = K.cross_entropy(logits, targets)
    assert loss.dtype == np.float32
    assert_close(loss, -(np.log(p) * chosen).sum(axis=-1))
    expected = (p - chosen) * (dy * (targets >= 0))[..., None]
    assert_close(K.cross_entropy_backward(dy, logits, targets, out=logits), expected)


def test_cross_entropy_backward_in_chunks(device):
    logits, targets, dy = normal((3, 77)), np.array([[76], [-100], [32]]), normal((3, 1), seed=1)
    out = tile.partition(np.empty_like(logits), (2, None))
    expected = (softmax(logits) - (targets == np.arange(77))) * dy * (targets >= 0)
    assert_close(K.losses.cross_entropy_backward(out, dy, logits, targets, -100, 32), expected)


def test_a_target_that_is_no_class_gives_nan(cpu):
    logits, targets = normal((4, 5)), np.int32([5, -1, 2, 0])
    loss = K.cross_entropy(logits, targets, ignore_index=2)
    gradient = K.cross_entropy_backward(normal(4), logits, targets, ignore_index=2)
    assert_equal(np.isnan(loss), [True, True, False, False])
    assert_equal(np.isnan(gradient).all(axis=1), np.isnan(loss))
    assert loss[2] == 0 and not gradient[2].any()


def check_against_autograd(shape, dtype):
    torch = pytest.importorskip("torch")
    functional, (x, dy, weight) = torch.nn.functional, inputs(shape, dtype)
    targets = targets_for(shape)
    y, dloss = K.softmax(x.astype(np.float32)), normal(shape[0])
    ours = [
        K.softmax_backward(dy, y),
        *K.layer_norm_backward(dy, x, weight, EPS),
        *K.rms_norm_backward(dy, x, weight, EPS),
        K.cross_entropy_backward(dloss, x, targets),
    ]
    theirs = [
        *autograd(lambda x: x.softmax(-1), dy, x),
        *autograd(
            lambda x, w, b: functional.layer_norm(x, w.shape, w, b, EPS),
            dy,
            x,
            weight,
            weight,
        ),
        *autograd(lambda x, w: functional.rms_norm(x, w.shape, w, EPS), dy, x, weight),
        *autograd(
            lambda x: functional.cross_entropy(x, torch.tensor(targets), reduction="none"),
            dloss,
            x,
        ),
    ]
    for gradient, reference in zip(ours, theirs, strict=True):
        assert_close(gradient, reference)


@pytest.mark.parametrize(
    ("shape", "dtype"), [((21, 77), tile.f32), ((2, 16400), tile.bf16)], ids=str
)
def test_gradients_against_autograd(cpu, shape, dtype):
    check_against_autograd(shape, dtype)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("shape", [(1001, 768), (9, 16001), (3, 50257)], ids=str)
def test_large_gradients_against_autograd(gpu, shape, dtype):
    check_against_autograd(shape, dtype)
