"""Cross-entropy with its options, of given logits and of a linear layer's, against f64."""

import re

import numpy as np
import pytest
from support import assert_close, assert_equal, normal, wide
from support.library import autograd, scattered

import tiledsl as tile
from tiledsl import kernels as K

torch = pytest.importorskip("torch")

CLASSES = 77
WEIGHTS = np.abs(normal(CLASSES, seed=5))
EVERY_OPTION = {"label_smoothing": 0.2, "class_weights": WEIGHTS, "z_loss": 0.05, "softcap": 3.0}
EACH_OPTION = [{}, *({name: value} for name, value in EVERY_OPTION.items())]


def reference(logits, targets, reduction, label_smoothing=0, class_weights=None, **others):
    z, targets = logits.reshape(-1, logits.shape[-1]), torch.tensor(targets).long()
    if cap := others.get("softcap"):
        z = cap * (z / cap).tanh()
    w = torch.tensor(wide(np.ones(z.shape[1]) if class_weights is None else class_weights))
    labels, own = targets.flatten(), (w[targets.clamp(min=0)] * (targets != -100)).flatten()
    loss = torch.nn.functional.cross_entropy(
        z, labels, w, reduction="none", label_smoothing=label_smoothing
    )
    loss = loss + others.get("z_loss", 0) * own * z.logsumexp(1) ** 2
    reduced = {"none": loss.reshape(targets.shape), "sum": loss.sum()}
    return reduced.get(reduction, loss.sum() / own.sum())


def labels(shape, classes=CLASSES):
    targets = np.random.default_rng(3).integers(classes, size=shape)
    targets.flat[:1], targets.flat[1::4] = classes - 1, -100
    return targets


def check_logits(logits, reduction, options):
    targets = labels(logits.shape[:-1], logits.shape[-1])
    options = options | {"reduction": reduction}
    loss = K.cross_entropy(logits, targets, **options)
    assert_close(loss, reference(torch.tensor(wide(logits)), targets, **options).numpy())
    dy = np.asarray(normal(loss.shape, seed=1))
    (expected,) = autograd(lambda z: reference(z, targets, **options), dy, logits)
    assert_close(K.cross_entropy_backward(dy, logits, targets, **options), expected)


def check_linear(shape, dtype, reduction, options, classes=CLASSES, chunk=None, has_bias=True):
    x, weight = normal(shape, dtype), (normal((classes, shape[-1]), seed=1) / 3).astype(dtype.numpy)
    biases, targets = [normal(classes, seed=2)] * has_bias, labels(shape[:-1], classes)
    options = options | {"reduction": reduction}

    def theirs(*inputs):
        return reference(torch.nn.functional.linear(*inputs), targets, **options)

    expected = theirs(*(torch.tensor(wide(each)) for each in (x, weight, *biases))).numpy()
    dy, arguments = np.asarray(normal(expected.shape, seed=3)), (x, weight, targets, *biases)
    loss, *found = K.linear_cross_entropy_backward(
        dy, *arguments, **options, chunk=chunk, return_loss=True
    )
    assert_close(loss, expected)
    slack = {tile.f32: 1e-5, tile.f16: 1e-3, tile.bf16: 8e-3}[dtype]  # Logits are rounded twice.
    for ours, exact in zip(found, autograd(theirs, dy, x, weight, *biases), strict=True):
        assert_close(ours, exact, slack)
    return loss, lambda: K.linear_cross_entropy(*arguments, **options, chunk=chunk)


@pytest.mark.parametrize("options", EACH_OPTION, ids=lambda options: "".join(options))
def test_each_option(cpu, options):
    check_logits(scattered(normal((2, 3, CLASSES))), "mean", options)
    loss, alone = check_linear((2, 5, 24), tile.f32, "mean", options, chunk=4)
    assert_equal(alone(), loss)


@pytest.mark.parametrize("reduction", ["none", "sum"])
def test_reductions(cpu, reduction):
    check_logits(normal((2, 3, CLASSES)), reduction, EVERY_OPTION)
    check_linear((2, 5, 24), tile.f32, reduction, EVERY_OPTION, chunk=4)
    check_linear((24,), tile.f32, reduction, {}, has_bias=False)


@pytest.mark.devices("cpu", "sim-sm_90a", "cuda")
def test_every_option_at_once(device):
    check_logits(normal((5, CLASSES), tile.bf16), "mean", EVERY_OPTION)
    check_linear((70, 24), tile.bf16, "mean", EVERY_OPTION)


def test_options_on_rows_that_take_a_loop(cpu, monkeypatch):
    monkeypatch.setenv("TILEDSL_TARGET", "sm_80")
    options = EVERY_OPTION | {"class_weights": np.abs(normal(33000, seed=5))}
    check_logits(normal((3, 33000)), "mean", options)


@pytest.mark.parametrize(
    ("dtype", "chunk"), [(tile.bf16, 8), (tile.bf16, 2), (tile.f16, 8)], ids=str
)
def test_chunks_in_narrow_dtypes(cpu, dtype, chunk):
    check_linear((21, 24), dtype, "sum", {}, chunk=chunk)


def test_more_tiles_than_one_trip_merges(cpu):
    check_linear((3, 8), tile.f32, "mean", {"label_smoothing": 0.1}, classes=9000)


@pytest.mark.parametrize("dtype", [tile.bf16, tile.f16, tile.f32], ids=str)
@pytest.mark.parametrize(("rows", "classes"), [(2500, 8192), (1000, 50257), (3, 32000)])
def test_a_large_vocabulary(gpu, dtype, rows, classes):
    check_linear((rows, 128), dtype, "sum", {}, classes, chunk=1024, has_bias=False)


def test_many_chunks_lose_none_of_their_terms(cpu):
    """In bf16, a sum of ones would stop at 256."""
    x, weight = np.ones((1, 8), tile.bf16.numpy), np.zeros((2, 8), tile.bf16.numpy)
    dy = np.float32([512, *[2] * 8])
    (dweight,) = K.linear_cross_entropy_backward(
        dy, x.repeat(9, 0), weight, np.zeros(9, int), reduction="none", chunk=1, wrt="weight"
    )
    assert_equal(dweight[:, 0], [-264, 264])


def test_large_logits_keep_their_differences(cpu):
    """As bf16, 1024 and 1025 would be equal. Whole tiles of classes are masked too."""
    weight, bias = np.zeros((300, 2), tile.bf16.numpy), np.full(300, -np.inf, np.float32)
    weight[-2:], bias[-2:] = [[1024, 0], [1024, 1]], 0
    loss, dbias = K.linear_cross_entropy_backward(
        None,
        np.ones((1, 2), weight.dtype),
        weight,
        np.array([299]),
        bias,
        wrt="bias",
        return_loss=True,
    )
    assert_close(loss, np.log1p(np.exp(-1)))
    assert_close(dbias, np.r_[np.zeros(298), 1, -1] / (1 + np.e), slack=2**-8)


def check_exponentials(rows, classes, offsets, chunk=None):
    """With no `dy` and no options, bf16 takes no pass over the logits. Each row has an offset."""
    x, weight = normal((rows, 24), tile.bf16), normal((classes, 24), tile.bf16, 1)
    x[:, 0], weight[:, 0], targets = np.resize(offsets, rows), 1, labels(rows, classes)
    options = {"reduction": "mean", "class_weights": np.abs(normal(classes))}
    found = K.linear_cross_entropy_backward(None, x, weight, targets, **options, chunk=chunk)
    expected = autograd(lambda x, w: reference(x @ w.T, targets, **options), 1.0, x, weight)
    for ours, exact in zip(found, expected):
        assert_close(ours[:, 1:], exact[:, 1:], 8e-3)


@pytest.mark.devices("cpu", "sim-sm_90a", "cuda")
def test_exponentials_within_reach_and_beyond(device):
    check_exponentials(20, 77, [0] * 16 + [35, -55, 300, -300])


@pytest.mark.devices("cpu", "cuda")
def test_exponentials_of_many_tiles_and_chunks(device):
    check_exponentials(19, 700 if device == "cpu" else 50257, [0, 0, 30, -58, 300], chunk=8)


@pytest.mark.parametrize("dtype", [tile.f32, tile.bf16], ids=str)
def test_targets_that_are_no_class(cpu, dtype):
    (x, weight), targets = normal((2, 5, 8), dtype), np.array([5, -1, 2, 0, 1 << 32])
    loss, dx = K.linear_cross_entropy_backward(
        None, x, weight, targets, ignore_index=2, reduction="none", wrt=["x"], return_loss=True
    )
    assert_equal(np.isnan(loss), [True, True, False, False, True])
    assert_equal(np.isnan(dx).all(axis=1), np.isnan(loss))
    assert loss[2] == 0 and not dx[2].any()
    assert np.isnan(K.cross_entropy(x, targets, reduction="mean", class_weights=x[0]))


@pytest.mark.parametrize("rows", [0, 3])
def test_no_target_counts(cpu, rows):
    x, weight, targets = normal((rows, 8)), normal((8, 8)), np.full(rows, -100)
    for reduction, expected in (("mean", np.nan), ("sum", 0)):
        loss, *found = K.linear_cross_entropy_backward(
            None, x, weight, targets, weight[0], reduction=reduction, return_loss=True
        )
        assert_equal(loss, expected)
        assert_equal(K.cross_entropy(x, targets, reduction=reduction), expected)
        assert not any(each.any() for each in found)


def test_the_loss_may_overwrite_what_later_chunks_read(cpu):
    x, weight, bias = normal((4, 8)), normal((4, 8), seed=1), normal(4, seed=2)
    arguments, options = (x, weight, np.arange(4), bias), {"reduction": "none", "chunk": 2}
    expected = K.linear_cross_entropy(*arguments, **options)
    assert K.linear_cross_entropy(*arguments, **options, out=bias) is bias
    assert_equal(bias, expected)


X, TARGETS = normal((3, 4)), np.arange(3)
MISTAKES = {
    "`reduction` is 'max', not one of 'none'": {"reduction": "max"},
    "`label_smoothing` is 1.5": {"label_smoothing": 1.5},
    "`z_loss` is -1": {"z_loss": -1},
    "`softcap` is 0": {"softcap": 0},
    "`class_weights` has shape (4,), not (3,)": {"class_weights": X[0]},
    "`bias` has shape (4,), not (3,)": {"bias": X[0]},
    "`weight` has shape (4, 3), not (outputs, 4)": {"weight": X.T},
    "`weight` has dtype f16": {"weight": X.astype(np.float16)},
    "`weight` has no classes": {"weight": X[:0]},
    "`x` has rows of no elements": {"x": X[:, :0], "weight": X[:, :0]},
    "`targets` has shape (2,), not (3,)": {"targets": TARGETS[:2]},
    "`chunk` is 0": {"chunk": 0},
    "`dy` has shape (4,), not ()": {"dy": X[0]},
    "`wrt` is 'bias', not one of 'x', 'weight'": {"wrt": ["bias"]},
    "`wrt` is ['x', 'x'], which repeats": {"wrt": ["x", "x"]},
}


@pytest.mark.parametrize("message", MISTAKES)
def test_an_error_names_the_argument(cpu, message):
    arguments = {"dy": None, "x": X, "weight": X, "targets": TARGETS} | MISTAKES[message]
    with pytest.raises(tile.LaunchError, match=re.escape(f"argument {message}")):
        K.linear_cross_entropy_backward(**arguments)
