"""Layer norm on rows whose spread is far smaller than their mean."""

import numpy as np
import pytest
from support import assert_close, assert_equal, normal, wide

from tiledsl import kernels as K

EPS = 1e-5


def reference(x, dy):
    centred = wide(x) - wide(x[:, :1])
    centred -= centred.mean(-1, keepdims=True)
    scale = 1 / np.sqrt((centred**2).mean(-1, keepdims=True) + EPS)
    y, dy = centred * scale, wide(dy)
    dx = (dy - dy.mean(-1, keepdims=True) - y * (dy * y).mean(-1, keepdims=True)) * scale
    return y, dx, (dy * y).sum(0)


def check(x):
    dy = normal(x.shape, seed=1)
    results = K.layer_norm(x, eps=EPS), *K.layer_norm_backward(dy, x, eps=EPS)[:2]
    for result, expected in zip(results, reference(x, dy)):
        assert_close(result, expected, slack=2e-6)
    return results


def constant_rows(length):
    return np.float32([40000.3, 1e15, -3e38, 0.1, 0])[:, None].repeat(length, 1)


def offset_rows(length):
    return (normal((3, length)) + np.array([[40000.3], [-3e6], [100]])).astype(np.float32)


@pytest.mark.parametrize("length", [5, 1000])
def test_constant_rows_normalise_to_zero(device, length):
    y, _, dweight = check(constant_rows(length))
    assert not y.any() and not dweight.any()


def test_an_offset_costs_no_digits(device):
    check(offset_rows(1000))


def test_rows_that_take_a_loop(cpu, monkeypatch):
    monkeypatch.setenv("TILEDSL_TARGET", "sm_80")
    assert not check(constant_rows(32777))[0].any()
    check(offset_rows(32777))


@pytest.mark.parametrize("place", [0, -1])
def test_an_outlier_costs_the_others_no_digits(device, place):
    x = normal((3, 1000))
    x[:, place] = 1e5
    np.testing.assert_allclose(K.layer_norm(x), reference(x, x)[0], rtol=1e-6)


def test_in_place(device):
    x = offset_rows(1000)
    expected = K.layer_norm(x)
    assert_equal(K.layer_norm(x, out=x), expected)


def test_the_other_row_functions_lose_nothing_to_an_offset(device):
    x, targets = np.float32([[2**20], [-(2**30)]]).repeat(5, 1), np.array([1, 4])
    assert_close(K.softmax(x), np.full(x.shape, 0.2), slack=1e-6)
    assert_close(K.cross_entropy(x, targets), np.full(2, np.log(5)), slack=1e-6)
    assert_close(K.rms_norm(x), np.sign(x), slack=1e-6)
