"""Each op and function against PyTorch's autograd in f64, at ties, boundaries and gaps."""

import math

import numpy as np
import pytest
from support.gradients import check_gradient, out, randoms

import tiledsl as tile
from tiledsl.autodiff.reverse import arithmetic
from tiledsl.ir.ops.elementwise import ARITHMETIC

torch = pytest.importorskip("torch")
F = torch.nn.functional


@tile.entry
def unary(y: tile.Out, x: tile.Tensor, f: tile.Const):
    y.store(f(x.load_like(y)))


@tile.entry
def binary(y: tile.Out, a: tile.Tensor, b: tile.Tensor, f: tile.Const):
    y.store(f(a.load_like(y), b.load_like(y)))


@tile.entry
def whole(y: tile.Out, x: tile.Tensor, f: tile.Const, piece: tile.Const):
    y.store(f(x.partition(piece).load((0, 0))))


def test_every_op_of_floats_has_a_rule():
    floats = {kind for kind, row in ARITHMETIC.items() if "float" in row.kinds and not row.compares}
    assert floats - set(arithmetic.RULES) == {"floor", "ceil", "round"}


ANY = [-30, -2, -1, -0.3, -0.0, 0, 0.4, 1, 2.5, 10, 100]
POSITIVE, UNIT = [1e-3, 0.3, 1, 2.5, 10, 100], [-0.9, -0.3, 0, 0.4, 0.99]
DOMAINS = {
    **dict.fromkeys(["abs", "exp", "exp2", "expm1", "sin", "cos", "tan", "sinh", "cosh"], ANY),
    **dict.fromkeys(["tanh", "erf", "floor", "ceil", "round", "trunc", "sign", "square"], ANY),
    **dict.fromkeys(["negative", "atan", "asinh", "relu"], ANY),
    **dict.fromkeys(["sqrt", "rsqrt", "log", "log2", "log10", "log1p", "reciprocal"], POSITIVE),
    **dict.fromkeys(["asin", "acos", "atanh"], UNIT),
    "sigmoid": [*ANY, -1000, 1000],
    "acosh": [1.01, 2, 1e9],
}
UNARY = {name: (getattr(tile, name), getattr(torch, name), x) for name, x in DOMAINS.items()} | {
    "silu": (tile.silu, F.silu, [*ANY, -1000]),
    "softplus": (tile.softplus, lambda x: F.softplus(x, threshold=500), [*ANY, -1000]),
    "clip": (lambda x: tile.clip(x, -1, 1), lambda x: x.clamp(-1, 1), ANY),
    "clip above": (lambda x: np.clip(x, None, 0), lambda x: x.clamp(max=0), ANY),
    "cube": (lambda x: x**3, lambda x: x**3, ANY),
    "power of 0": (lambda x: x**0.0, lambda x: x**0.0, ANY),
    "cbrt": (lambda x: np.cbrt(x), lambda x: x ** (1 / 3), POSITIVE),
    "sinc": (lambda x: np.sinc(x), torch.sinc, ANY),
    "modf": (lambda x: np.modf(x)[0], torch.frac, ANY),
    "frexp": (lambda x: np.frexp(x)[0], lambda x: x / 2 ** x.frexp()[1].double(), POSITIVE),
    "ldexp": (lambda x: np.ldexp(x, 3), lambda x: x * 8, ANY),
    "deg2rad": (lambda x: np.deg2rad(x), torch.deg2rad, ANY),
    "nan_to_num": (lambda x: np.nan_to_num(x), torch.nan_to_num, [*ANY, math.nan]),
    "through integers": (lambda x: x.astype(tile.i32) * x, lambda x: x.int() * x, ANY),
    "stopped": (lambda x: x * tile.stop_gradient(x), lambda x: x * x.detach(), ANY),
}


@pytest.mark.parametrize("name", UNARY)
def test_a_function_of_one_tile(cpu, name):
    ours, theirs, points = UNARY[name]
    for x in np.array(points, np.float64)[:, None]:  # Each at its own scale.
        check_gradient(unary, theirs, [out((1,), (4,))], [x], ours)


BINARY = {
    **{
        name: (getattr(tile, name), getattr(torch, name))
        for name in ("add", "subtract", "multiply", "minimum", "maximum", "atan2", "logaddexp")
    },
    "copysign": (tile.copysign, torch.copysign),
    "fmax": (lambda a, b: np.fmax(a, b), torch.fmax),
    "fmin": (lambda a, b: np.fmin(a, b), torch.fmin),
    "fma": (lambda a, b: tile.fma(a, b, a), lambda a, b: a * b + a),
    "where": (lambda a, b: tile.where(a > b, a, 2 * b), lambda a, b: torch.where(a > b, a, 2 * b)),
    "clip": (lambda a, b: tile.clip(a, b, b + 1), lambda a, b: a.clamp(b, b + 1)),
}
DIVISIONS = {
    name: (getattr(tile, name), getattr(torch, name))
    for name in ("divide", "fmod", "remainder", "hypot")
}


@pytest.mark.parametrize("name", [*BINARY, *DIVISIONS])
def test_a_function_of_two_tiles_that_broadcast(cpu, name):
    ours, theirs = (BINARY | DIVISIONS)[name]
    a = np.array([-2, -0.75, 0, 0.5, 1, 2, 3])[:, None]
    b = np.array([-2, -1, 0.5, 1, 4, *[0] * (name in BINARY)])
    check_gradient(binary, theirs, [out((7, len(b)), (4, 8))], [a, b], ours)


def test_powers_at_zero(cpu):
    a, b = np.array([0, 0.5, 1, 3])[:, None], np.array([0, 1, 2, 2.5])
    check_gradient(binary, torch.pow, [out((4, 4), (4, 8))], [a, b], tile.pow)


def decaying(earlier, later):
    return earlier[0] * later[0], earlier[1] * later[0] + later[1]


def decayed(x):
    states = [x[:, 0]]
    for column in x.T[1:]:
        states.append(states[-1] * column.tanh() + column)
    return torch.stack(states, 1)


ALONG_ROWS = {
    "sum": (lambda t: t.sum(1, keepdims=True), lambda x: x.sum(1, True)),
    "sum of all": (lambda t: t.sum() * t, lambda x: x.sum() * x),
    "mean": (lambda t: t.mean(0, keepdims=True), lambda x: x.mean(0, True)),
    "max": (lambda t: t.max(1, keepdims=True), lambda x: x.amax(1, True)),
    "min of all": (lambda t: t.min() * t, lambda x: x.amin() * x),
    "max of all": (lambda t: t.clip(0, 1).max() * t, lambda x: x.clip(0, 1).amax() * x),
    "running max": (lambda t: np.maximum.accumulate(t, 1), lambda x: x.cummax(1)[0]),
    "prod": (lambda t: t.prod(1, keepdims=True), lambda x: x.prod(1, True)),
    "var": (lambda t: tile.var(t, axis=1, keepdims=True), lambda x: x.var(1, False, True)),
    "std": (lambda t: tile.std(t, axis=1, keepdims=True), lambda x: x.std(1, False, True)),
    "norm": (lambda t: np.linalg.norm(t, axis=1, keepdims=True), lambda x: x.norm(2, 1, True)),
    "softmax": (lambda t: tile.softmax(t, axis=1), lambda x: x.softmax(1)),
    "logsumexp": (lambda t: tile.logsumexp(t, 1, keepdims=True), lambda x: x.logsumexp(1, True)),
    "a maximum that matters": (
        lambda t: tile.exp(t - t.max(1, keepdims=True)),
        lambda x: (x - x.amax(1, True)).exp(),
    ),
    "a maximum that a guard drops": (
        lambda t: t - (m := t.max(1, keepdims=True)) + tile.where(abs(m) == math.inf, m, 0),
        lambda x: x - x.amax(1, True),
    ),
    "cumsum": (lambda t: t.cumsum(1), lambda x: x.cumsum(1)),
    "cumsum in reverse": (
        lambda t: tile.cumsum(t, 0, reverse=True),
        lambda x: x.flip(0).cumsum(0).flip(0),
    ),
    "cumprod": (lambda t: tile.cumprod(t, 1), lambda x: x.cumprod(1)),
    "own reduction": (
        lambda t: tile.reduce(t, 1, -math.inf, tile.logaddexp, keepdims=True),
        lambda x: x.logsumexp(1, True),
    ),
    "own scan": (lambda t: tile.scan((tile.tanh(t), t), 1, (1, 0), decaying)[1], decayed),
    "own scan in reverse": (
        lambda t: tile.scan((tile.tanh(t), t), 1, (1, 0), decaying, reverse=True)[1],
        lambda x: decayed(x.flip(1)).flip(1),
    ),
    "sort": (lambda t: tile.sort(t), lambda x: x.sort(stable=True)[0]),
    "sort down": (
        lambda t: tile.sort(t, 0, descending=True),
        lambda x: x.sort(dim=0, descending=True, stable=True)[0],
    ),
    "topk": (lambda t: tile.topk(t, 2)[0], lambda x: (-(-x).sort(stable=True)[0])[:, :2]),
    "by argmax": (
        lambda t: tile.take_along_axis(t, tile.argmax(t, 1, keepdims=True)),
        lambda x: x.gather(1, x.argmax(1, True)),
    ),
    "product": (lambda t: (t @ t.T) @ t, lambda x: x @ x.T @ x),
    "transposed": (lambda t: (t.T * t.T).T, lambda x: x * x),
    "slices": (lambda t: t[:, :3] * t[:, 2:5], lambda x: x[:, :3] * x[:, 2:5]),
    "a row": (lambda t: t * t[1], lambda x: x * x[1]),
    "NaN in the gaps": (
        lambda t: (t + 3) ** 0.5 / (t + 3).sum(1, keepdims=True) * t.sum(),
        lambda x: (x + 3) ** 0.5 / (x + 3).sum(1, True) * x.sum(),
    ),
}
TIED = np.array([[1, 2, 2, -1, 0, 2.0], [0, 0, 1, -2, -2, 1.5], [1, 1, 0.5, 1, 1, 1]])


@pytest.mark.parametrize("piece", [(3, 6), (4, 8), (5, 7)], ids=str)
@pytest.mark.parametrize("name", ALONG_ROWS)
def test_a_function_of_whole_rows(cpu, name, piece):
    ours, theirs = ALONG_ROWS[name]
    shape = theirs(torch.tensor(TIED)).shape
    sizes = tuple(p if n == full else n for n, p, full in zip(shape, piece, TIED.shape))
    for x in [*randoms(TIED.shape), TIED]:
        check_gradient(whole, theirs, [out(shape, sizes)], [x.clip(-2.5, None)], ours, piece)


MOVES = {
    "reshape": lambda t: t.reshape(2, 24).sum(0).reshape(4, 6),
    "steps": lambda t: t[:, ::2] * t[:, 1::2],
    "one step": lambda t: t[:, 1::3],
    "step from the middle": lambda t: t[1::2, 3:8:2] * t[::2, :3],
    "overlapping": lambda t: t[:, :5] * t[:, 3:] + t[:, 3:],
    "cat": lambda t: np.concatenate((t[:, 4:], t * t, t[:, :4]), 1),
    "stack": lambda t: np.stack((t, t * t), -1).reshape(6, 16),
    "flip": lambda t: t[::-1, ::-2] * t[:, :4],
    "roll": lambda t: np.roll(t, 3, 1) * t,
    "tril": lambda t: np.tril(t * t),
    "diff": lambda t: np.diff(t * t),
    "batches": lambda t: (t.reshape(2, 3, 8) @ t.reshape(2, 8, 3)).reshape(6, 3),
    "outer": lambda t: np.outer(t[0], t[:, 1]),
    "by indices": lambda t: t[:, np.array([1, 1, 7, 0])] * t[:, :4],
}


@pytest.mark.parametrize("name", MOVES)
def test_moving_elements(cpu, name):
    """NumPy gives the Jacobian by complex steps."""
    move, (x,) = MOVES[name], randoms((6, 8))
    shape = move(x).shape
    dy = randoms((1,), shape)[1]
    _, pullback = tile.vjp(whole, "x")(out(shape, shape), x, move, x.shape)
    steps = np.eye(x.size).reshape(-1, *x.shape) * 1e-30j
    expected = [(move(x + step).imag * dy).sum() * 1e30 for step in steps]
    np.testing.assert_allclose(pullback(dy)[0].ravel(), expected, atol=1e-12)


def test_a_value_that_fills_gaps(cpu):
    ours, theirs = (lambda t: t * t.fill(t.sum()).sum()), (lambda x: x * x.sum() * (1 + 32 - 18))
    check_gradient(whole, theirs, [out((3, 6), (4, 8))], [TIED], ours, (4, 8))


def test_many_of_the_greatest(cpu):
    ours, theirs = (lambda t: tile.topk(t, 20)[0]), (lambda x: x.topk(20)[0])
    check_gradient(whole, theirs, [out((2, 20), (2, 20))], randoms((2, 37)), ours, (2, 40))


@tile.custom_gradient
def root(t):
    return tile.sqrt(t), lambda dy: dy / (2 * tile.sqrt(t))


SAFE = {
    "where": lambda t: tile.where(t > 0, tile.sqrt(t), 0),
    "two wheres": lambda t: (
        r := tile.sqrt(t),
        tile.where(t > 3, r, 0) + tile.where((t > 0) & (t <= 3), r, 0),
    )[1],
    "after a sum": lambda t: tile.where(
        t > 0, (tile.sqrt(t)[..., None] * tile.ones(2)).mean(-1), 0
    ),
    "after a reshape": lambda t: tile.where(
        (t > 0).reshape(-1), tile.sqrt(t).reshape(-1), 0
    ).reshape(t.shape),
    "with a rule of the language": lambda t: tile.where(t > 0, tile.softplus(tile.sqrt(t) + 99), 0),
    "with a user's rule": lambda t: tile.where(t > 0, root(t), 0),
    "inside a function": lambda t: tile.where(t > 0, tile.clip(tile.sqrt(t), 0, 9), 0),
}


@pytest.mark.parametrize("name", SAFE)
def test_the_arm_that_is_not_chosen_gives_zero(device, name):
    x = np.array([[-1, 0, 4], [1, -4, np.nan]])
    _, pullback = tile.vjp(unary, "x")(out((2, 3), (2, 4)), x, SAFE[name])
    np.testing.assert_allclose(pullback(np.ones((2, 3)))[0], [[0, 0, 0.25], [0.5, 0, 0]])


def test_a_masked_score_gives_zero_to_a_learned_scale(cpu):
    def ours(x, scale):
        return tile.softmax(tile.where(x > 0, x, -math.inf) * scale, axis=1)

    def theirs(x, scale):
        return (x * scale).masked_fill(x <= 0, -math.inf).softmax(1)

    check_gradient(binary, theirs, [out((3, 6), (4, 8))], [TIED, np.array([[0.7]])], ours)


@pytest.mark.parametrize("name", ["std", "norm"])
def test_a_root_of_zero_gives_zero(cpu, name):
    ours, theirs = ALONG_ROWS[name]
    check_gradient(whole, theirs, [out((3, 1), (4, 1))], [TIED * [[1], [0], [1]]], ours, (4, 8))


@tile.custom_gradient
def rounded(x, step):
    return tile.round(x / step) * step, lambda dy: (dy, None)


@tile.custom_gradient
def fast_tanh(x):
    y = tile.inline_ptx("tanh.approx.f32 $0, $1;", x, dtype=tile.f32)
    return y, lambda dy: dy * (1 - y * y)


@tile.custom_gradient
def centred(x):
    def pullback(dy, dmean):
        return dy + (dmean - dy.sum(1, keepdims=True)) / (x * 0 + 1).sum(1, keepdims=True)

    return (x - (mean := x.mean(1, keepdims=True)), mean), pullback


def test_a_straight_through_estimator(device):
    def theirs(x, step):
        return (x + ((x / step).round() * step - x).detach()) ** 2

    inputs = [*randoms((3, 6)), np.array([0.5])]
    check_gradient(binary, theirs, [out((3, 6), (4, 8))], inputs, lambda *t: rounded(*t) ** 2)


def test_a_rule_for_inline_ptx(device):
    inputs, y = randoms((3, 6), dtype=tile.f32), out((3, 6), (4, 8), tile.f32)
    check_gradient(unary, torch.tanh, [y], inputs, fast_tanh, tolerance=2e-3)


def test_a_rule_with_two_results_skips_gaps(cpu):
    def theirs(x):
        return (x - x.mean(1, True)) * x.mean(1, True)

    check_gradient(
        unary, theirs, [out((3, 6), (4, 8))], randoms((3, 6)), lambda t: math.prod(centred(t))
    )


def test_rules_change_nothing_in_a_plain_launch():
    x = tile.spec((4, 8), tile.f32)
    forms = (lambda t: rounded(tile.stop_gradient(t), 0.5)), (lambda t: tile.round(t / 0.5) * 0.5)
    first, second = (unary.compile(x.partition((4, 8)), x, f).ir for f in forms)
    assert first.count("\n") == second.count("\n") and "gradient" not in first


@pytest.mark.parametrize("name", ["sort", "topk", "own scan", "prod", "max", "cumsum", "product"])
def test_on_every_device(device, name):
    ours, theirs = ALONG_ROWS[name]
    shape = theirs(torch.tensor(TIED)).shape
    y = out(shape, (4, 8 if shape[1] == 6 else shape[1]), tile.f32)
    check_gradient(whole, theirs, [y], [TIED.astype(np.float32)], ours, (4, 8))
