"""Math functions keep their documented error bounds, and their special values."""

import numpy as np
import pytest
from support import ROOT, apply, wide
from support.math_bounds import ROWS, worst_error

import tiledsl as tile


@pytest.mark.parametrize("name", ROWS)
def test_error_bound(device, name):
    row, count = ROWS[name], 1 << (18 if device == "cuda" else 10)
    assert worst_error(name, False, count) <= row.bound
    if row.precise_bound:
        assert worst_error(name, True, count) <= row.precise_bound


@pytest.mark.parametrize("dtype", [tile.f16, tile.f32, tile.f64], ids=str)
def test_special_values_and_other_dtypes(device, dtype):
    x = np.array([0, -0.0, 1, -1, 0.3, 2.5, np.inf, -np.inf, np.nan], dtype.numpy)
    functions = [getattr(tile, name) for name in ROWS]
    counts = [len(row.ranges) for row in ROWS.values()]
    out = apply(
        lambda t: tile.stack([f(*(t, -t)[:n]) for f, n in zip(functions, counts)]),
        x,
        shape=(len(ROWS), len(x)),
    )
    with np.errstate(all="ignore"):
        expected = [row.reference(*(wide(x), -wide(x))[: len(row.ranges)]) for row in ROWS.values()]
    np.testing.assert_allclose(out, expected, rtol=5 * np.finfo(dtype.numpy).eps)


def test_the_manual_states_these_bounds():
    page = (ROOT / "docs" / "accuracy.md").read_text()
    for name, row in ROWS.items():
        (line,) = (line for line in page.splitlines() if line.startswith(f"| `{name}` |"))
        assert line.split("|")[3].split()[0] == f"{row.bound:g}"
