"""`tile.vjp` as a user calls it, and what it refuses."""

import numpy as np
import pytest
from support import normal, poison, wide
from support.gradients import out, randoms

import tiledsl as tile
from tiledsl import CompileError, Const, LaunchError, Mut, Out, Sum, Tensor

GAIN = 2.0


@tile.entry
def scaled(y: Out, x: Tensor, w: Tensor | None = None, by: float = 1.0):
    t = tile.sin(x.load_like(y)) * by
    y.store(t if w is None else t * w.load_like(y))


def test_a_pullback_gives_new_arrays_and_may_be_called_again(device):
    x, w, dy = randoms((3, 5), (5,), (3, 5))
    piece = out((3, 5), (2, 4))
    y, pullback = tile.vjp(scaled, wrt=("w", "x"))(piece, x, w=w, by=3)
    assert y is piece.array
    np.testing.assert_allclose(y, np.sin(x) * 3 * w)
    kept, (first, second) = dy.copy(), (pullback(dy) for _ in range(2))
    np.testing.assert_allclose(first[0], (np.sin(x) * 3 * dy).sum(0))
    np.testing.assert_allclose(first[1], np.cos(x) * 3 * w * dy)
    assert all(a is not b and (a == b).all() for a, b in zip(first, second)) and (dy == kept).all()
    assert not any(each.any() for each in pullback(None))


def test_arrays_on_the_device(device):
    x = normal((3, 5))
    y, ones = tile.device.empty((3, 5)), tile.device.ones((3, 5))
    for _ in range(4):  # The later calls have plans.
        dx, dw = tile.vjp(scaled, ["x", "w"])(y.partition((2, 4)), tile.device.asarray(x))[1](ones)
        assert type(dx) is tile.Array and dw is None
        np.testing.assert_allclose(dx.numpy(), np.cos(x), atol=1e-5)


def test_cupy_arrays(gpu):
    cupy = pytest.importorskip("cupy")
    x = cupy.linspace(0, 1, 9)
    (dx,) = tile.vjp(scaled, "x")(tile.partition(cupy.empty_like(x), (4,)), x)[1](x)
    cupy.testing.assert_allclose(dx, x * cupy.cos(x))


def test_a_number_that_is_an_array_has_a_gradient(device):
    (x,) = randoms((5,))
    (dby,) = tile.vjp(scaled, "by")(out((5,), (4,)), x, None, np.array(3.0))[1](np.ones(5))
    assert dby.shape == () and dby == pytest.approx(np.sin(x).sum())


def test_a_cotangent_of_another_dtype(device):
    x = normal((5,), tile.bf16)
    (dx,) = tile.vjp(scaled, "x")(out((5,), (4,), tile.bf16), x)[1](np.ones(5, np.float32))
    assert dx.dtype == x.dtype
    np.testing.assert_allclose(wide(dx), np.cos(wide(x)), atol=1e-2)


@tile.entry
def dotted(total: Sum, xs: tuple[Tensor, ...], shifts: list[Tensor]):
    a, b = (x.partition((4,)).load((tile.block_id(0),)) for x in xs)
    total.add(((a + shifts[1][0]) * b).sum())


def test_a_grid_a_tuple_and_a_list(device):
    a, b, *shifts = randoms((7,), (7,), (1,), (1,))
    _, pullback = tile.vjp(dotted, "xs")[2](poison((), tile.f64), (a, b), shifts)
    ((da, db),) = pullback(np.array(2.0))
    np.testing.assert_allclose([da, db], [2 * b, 2 * (a + shifts[1])])


def test_a_tuned_kernel(device):
    tuned, (x,) = tile.autotune(scaled, {"y": [(4,), (8,)]}), randoms((9,))
    for _ in range(3):
        _, pullback = tile.vjp(tuned, "x")(poison(9, tile.f64), x)
        np.testing.assert_allclose(pullback(np.ones(9))[0], np.cos(x))


@tile.custom_gradient
def amplified(x):
    return x, lambda dy: dy * GAIN


@tile.entry
def amplifier(y: Out, x: Tensor):
    y.store(amplified(x.load_like(y)))


def test_a_global_that_only_a_rule_reads_is_watched(device, monkeypatch):
    x = tile.device.ones(4)
    for gain in 2.0, 2.0, 2.0, 2.0, 5.0:
        monkeypatch.setitem(globals(), "GAIN", gain)
        _, pullback = tile.vjp(amplifier, "x")(tile.device.empty(4).partition((4,)), x)
        assert pullback(x)[0].numpy().tolist() == [gain] * 4


def test_one_gradient_serves_changing_sizes(device):
    gradient = tile.vjp(scaled, ["x", "w"])
    for rows, length in [(3, 4), (3, 4), (3, 4), (5, 9), (1, 1), (3, 4), (2, 3)]:
        for w_length in length, 1:
            x, w = map(tile.device.asarray, randoms((rows, length), (w_length,)))
            _, pullback = gradient(tile.device.empty(x.shape, x.dtype).partition((2, 4)), x, w)
            terms = np.sin(x.numpy()) * x.numpy()
            expected = terms.reshape(-1, w_length).sum(0)
            np.testing.assert_allclose(pullback(x)[1].numpy(), expected)


def test_compile_gives_every_kernel_with_lines_of_the_forward_source():
    x, w = tile.spec((64, 128), tile.bf16), tile.spec(128, tile.bf16)
    compiled = tile.vjp(scaled, ["x", "w"]).compile(x.partition((1, 128)), x, w, target="sm_80")
    assert [each.name for each in compiled] == ["scaled", "scaled_backward"]
    for each in compiled:
        assert each.target == "sm_80" and ".entry" in each.ptx and "def scaled" in each.source
        assert "t = tile.sin(x.load_like(y)) * by" in each.explain()
        assert str(tile.ir.parse(each.ir)) == each.ir
    assert "Nothing is saved. What it needs is recomputed from `x`, `w`" in compiled.explain()


def test_precompile_covers_a_pullback(monkeypatch):
    def step(y, x):
        return tile.vjp(amplifier, "x")(tile.partition(y, (8,)), x)[1](x)

    monkeypatch.setenv("TILEDSL_DEVICE", "sim")
    tile.precompile(step, [(tile.spec(24, tile.f16), tile.spec(24, tile.f16))])
    monkeypatch.setenv("TILEDSL_JIT", "off")
    assert (step(poison(24, tile.f16), np.ones(24, np.float16))[0] == GAIN).all()


X = np.ones(4)
MISTAKES = {
    "has no parameter `z`": lambda: tile.vjp(scaled, "z"),
    "`y` is tile.Out": lambda: tile.vjp(scaled, "y"),
    "`shifts` is a list": lambda: tile.vjp(dotted, "shifts"),
    "each once": lambda: tile.vjp(scaled, ["x", "x"]),
    "takes a kernel": lambda: tile.vjp(np.sin, "x"),
    "was given None": lambda: tile.vjp(scaled, "w")(out(4, (4,)), X),
    "`x` holds i64": lambda: tile.vjp(scaled, "x")(out(4, (4,)), np.arange(4)),
    "as an array of no axes": lambda: tile.vjp(scaled, "by")(out(4, (4,)), X),
    "`y` overwrites `x`": lambda: tile.vjp(scaled, "x")(tile.partition(X, (4,)), X),
    "for each of (y)": lambda: tile.vjp(scaled, "x")(out(4, (4,)), X)[1](X, X),
    "has shape (3,), not (4,)": lambda: tile.vjp(scaled, "x")(out(4, (4,)), X)[1](X[:3]),
    "must hold floats": lambda: tile.vjp(scaled, "x")(out(4, (4,)), X)[1](np.arange(4)),
    "does not broadcast": lambda: tile.vjp(scaled, "x")(out(5, (4,)), X),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistaken_call(cpu, message):
    with pytest.raises(LaunchError) as raised:
        MISTAKES[message]()
    assert message in str(raised.value) and (X == 1).all()


@tile.entry
def through(y: Out, x: Tensor, state: Mut, f: Const):
    y.store(f(x.load_like(y), state))


def through_a_mut(t, state):
    state[:4].store(t)  # Here
    return state[:4].load()


def through_an_atomic(t, state):
    state.atomic_add((tile.iota(4),), t)  # Here
    return t


def through_ptx(t, state):
    return tile.inline_ptx("abs.f64 $0, $1;", t, dtype=tile.f64)  # Here


def through_bits(t, state):
    return (t.bitcast(tile.i64) ^ 1).bitcast(tile.f64)  # Here


def past_a_rule(t, state):
    return tile.custom_gradient(lambda u: (u * t, lambda dy: dy))(t)  # Here


def a_pullback_too_short(t, state):
    return tile.custom_gradient(lambda u, v: (u * v, lambda dy: dy))(t, t)  # Here


def a_pullback_of_another_shape(t, state):
    return tile.custom_gradient(lambda u: (u, lambda dy: dy[:2]))(t)  # Here


def with_no_pullback(t, state):
    return tile.custom_gradient(lambda u: u)(t)  # Here


def by_what_has_changed(t, state):
    while state[0] < 3:  # Here
        state[0], t = state[0] + 1, tile.sin(t)
    return t


REFUSALS = {
    through_a_mut: "a write to `state`",
    through_an_atomic: "an atomic on `state`",
    through_ptx: "inline PTX",
    through_bits: "made from another's bits",
    past_a_rule: "not one of its positional arguments",
    a_pullback_too_short: "gives 1 gradients",
    a_pullback_of_another_shape: "sum it to that shape",
    with_no_pullback: "returns its result and a pullback",
    by_what_has_changed: "may have changed by then",
}


@pytest.mark.parametrize("f", REFUSALS, ids=lambda f: f.__name__)
def test_what_cannot_be_differentiated_is_refused_at_its_line(cpu, f):
    piece, state = out(4, (4,)), np.zeros(4)
    with pytest.raises(CompileError) as raised:
        tile.vjp(through, "x")(piece, X, state, f)
    assert REFUSALS[f] in str(raised.value) and "# Here" in str(raised.value)
    assert np.isnan(piece.array).all() and not state.any()


def test_an_atomic_on_an_output_that_has_a_gradient_is_refused(cpu):
    @tile.entry
    def counted(y: Out, x: Tensor):
        y.store(x.load_like(y))
        y.atomic_add(tile.ones(4, tile.f64))

    with pytest.raises(CompileError, match="an atomic on `y`"):
        tile.vjp(counted, "x")(out(4, (4,)), X)


@tile.entry
def dropout(y: Out, x: Tensor, seed: int):
    keeps = tile.rand(seed, y.origin[0] + tile.iota(y.shape[0])) < 0.5
    y.store(tile.where(keeps, 2 * x.load_like(y), 0))


def test_random_numbers_are_drawn_again(device):
    y, pullback = tile.vjp(dropout, "x")(out(100, (32,)), np.ones(100), 7)
    assert 20 < np.count_nonzero(y) < 80 and (pullback(np.ones(100))[0] == y).all()
