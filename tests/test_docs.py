"""The manual's examples run, and it mentions every public name."""

import linecache
import re
from pathlib import Path

import pytest

import tiledsl as tile

ROOT = Path(__file__).parents[1]
REFERENCE = ["docs/language.md", "docs/host.md"]
FENCE = re.compile(r"^```(\w*).*\n((?s:.*?))^```$", re.MULTILINE)


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def python_of(text):
    """The `python` blocks as one module, in which each line has its number on the page."""
    module = ""
    for block in FENCE.finditer(text):
        if block[1] == "python":
            module += "\n" * (text.count("\n", 0, block.start(2)) - module.count("\n")) + block[2]
    return module


def run(path, monkeypatch):
    source, name = python_of(path.read_text(encoding="utf-8")), str(path)
    # The compiler finds kernels through linecache, which keeps an entry that has no timestamp.
    monkeypatch.setitem(linecache.cache, name, (len(source), None, source.splitlines(True), name))
    exec(compile(source, name, "exec"), {"__name__": "__main__"})


@pytest.mark.parametrize("page", ["README.md", *REFERENCE])
def test_examples_run(page, device, monkeypatch):
    run(ROOT / page, monkeypatch)


def test_an_error_points_at_its_line_of_the_page(cpu, tmp_path, monkeypatch):
    page = tmp_path / "page.md"
    page.write_text(
        "```python\nimport tiledsl as tile\n```\n\n```sh\nmake test\n```\n\n"
        "```python\n@tile.entry\ndef broken():\n    unknown\nbroken[1]()\n```\n"
    )
    with pytest.raises(tile.CompileError, match=r"page\.md:12: `unknown` is not defined"):
        run(page, monkeypatch)


def test_every_public_name_is_described():
    prose = "".join(FENCE.sub("", read(page)) for page in REFERENCE)
    names = {span.removeprefix("tile.") for span in re.findall(r"`@?([\w.]+)[^`]*`", prose)}
    assert set(tile.__all__) - names == set()
    assert set(tile.device.__all__) - names == set()
