"""What cannot exist is refused at its line, and the code that the error suggests does the job."""

import math
import re

import numpy as np
import pytest
from support import apply, softmax

import tiledsl as tile
from tiledsl.frontend import advice

X = np.array([3, 0, 2, 3, 0, 1, 5])
N = len(X)
AS_FLOATS = X * 0.5 - 1
SPECTRUM = np.fft.fft(AS_FLOATS[:4])
ERF = np.vectorize(math.erf)
SOURCE = """
import numpy as np
import tiledsl as tile

def function(t):
    mask, index, value, axis, start, n = t > 1, 2, 7, 0, int(t[2].fill(0)), 4
    {}
    return tile.ravel({}).astype(tile.f64).fill(-99)
"""

MASKED = [np.where(X > 1, X, 0), [13], np.where(X > 1, 7, X), X[X > 1]]
CHANGED = [[3, 0, 7, 3, 0, 1, 5], [3, 0, 9, 3, 0, 1, 5]]
NONZERO = [np.flatnonzero(X), [5]]
UNIQUE = [np.bincount(X)[:4], np.isin(range(N), np.unique(np.sort(X), return_index=True)[1])]
CASES = {
    "t[mask]": (X, MASKED),
    "t[mask] += 1": (X, MASKED),
    "np.extract(mask, t)": (X, MASKED),
    "t.compress(mask)": (X, MASKED),
    "t[0] = 1": (X, CHANGED),
    "t[mask] = 1": (X, CHANGED),
    "t[0] += 1": (X, CHANGED),
    "np.add.at(t, 0, 1)": (X, CHANGED),
    "t[start : start + n]": (X, [X[2:6]]),
    "np.nonzero(t)": (X, NONZERO),
    "np.where(t)": (X, NONZERO),
    "t.nonzero()": (X, NONZERO),
    "tile.nonzero(t)": (X, NONZERO),
    "np.unique(t)": (X, UNIQUE),
    "tile.unique_counts(t)": (X, UNIQUE),
    "np.bincount(t)": (X, UNIQUE[:1]),
    "t.at[mask].set(t)": (X, MASKED[2:3]),
    "t.bitcast(bool)": (X, [X != 0]),
    "t.imag": (X, [X.imag]),
    "tile.cummax(t)": (AS_FLOATS, [np.maximum.accumulate(AS_FLOATS)]),
    "tile.cummin(t)": (AS_FLOATS, [np.minimum.accumulate(AS_FLOATS)]),
    "tile.log_softmax(t)": (AS_FLOATS, [np.log(softmax(AS_FLOATS))]),
    "tile.gelu(t)": (AS_FLOATS, [AS_FLOATS * (1 + ERF(AS_FLOATS / math.sqrt(2))) / 2]),
    "tile.erfc(t)": (AS_FLOATS, [[math.erfc(x) for x in AS_FLOATS]]),
    "np.gradient(t)": (AS_FLOATS, [np.gradient(AS_FLOATS)[1:-1]]),
    "np.fft.fft(t)": (AS_FLOATS, [[*SPECTRUM.real, *SPECTRUM.imag][:N]]),
}


def run(statement, result, x, path):
    """The tile has a gap, which a suggestion has to be right about too."""
    path.write_text(SOURCE.format(statement, result))
    exec(compile(path.read_text(), path, "exec"), scope := {})
    function = scope["function"]

    def first(t):
        return np.pad(function(t), (0, N))[:N]

    return apply(first, x, dtype=tile.f64, tiles=[(N + 2,)])


def refusal(statement, x, path):
    with pytest.raises(tile.CompileError) as caught:
        run(statement, "t", x, path)
    assert (caught.value.location.file, caught.value.location.line) == (str(path), 7)
    return caught.value.message


@pytest.mark.parametrize("statement", CASES)
def test_each_suggestion_does_what_was_meant(statement, cpu, tmp_path):
    x, results = CASES[statement]
    message = re.sub(r"has no `\w+`", "", refusal(statement, x, tmp_path / "refused.py"))
    suggestions = re.findall("`(.*?)`", message)
    for n, (code, expected) in enumerate(zip(suggestions, results, strict=True)):
        names = re.findall(r"(\w+) = ", code)
        parts = (code, names[-1]) if names else ("pass", code)
        found = run(*parts, x, tmp_path / f"suggested_{n}.py")
        np.testing.assert_allclose(
            found[: len(expected)], expected, rtol=1e-12, atol=1e-15, err_msg=code
        )


@pytest.mark.parametrize("statement", ["np.random.rand(4)", "np.random.default_rng(0)"])
def test_what_stands_for_np_random_is_uniform(statement, cpu, tmp_path):
    (code,) = re.findall("`(.*?)`", refusal(statement, X, tmp_path / "refused.py"))
    counted = f"tile.bincount(({code} * 7).astype(int), minlength=7)"
    counts = run("seed, n = 1, 4096", counted, X, tmp_path / "counted.py")
    assert counts.sum() == 4096 and abs(counts - 4096 / 7).max() < 100


def test_no_suggestion_is_left_untried(cpu, tmp_path):
    messages = [refusal(s, CASES[s][0], tmp_path / f"{n}.py") for n, s in enumerate(CASES)]
    assert [text for text in advice.INSTEAD.values() if text not in "".join(messages)] == []


@pytest.mark.parametrize(
    ("statement", "ending"),
    [
        ("tile.arccos(t)", "; use tile.acos"),
        ("tile.power(t, 2)", "; use tile.pow"),
        ("tile.hstack((t, t))", "; use np.hstack"),
        ("t.sort()", "; use tile.sort"),
        ("t.partition(2)", "; use np.partition"),
        ("tile.nanquantile(t)", "has no `nanquantile`"),
        ("tile.logaddexp2(t, t)", "has no `logaddexp2`"),
    ],
)
def test_a_name_of_numpys_is_not_taken_for_a_misspelling(statement, ending, cpu, tmp_path):
    assert refusal(statement, X, tmp_path / "refused.py").endswith(ending)
