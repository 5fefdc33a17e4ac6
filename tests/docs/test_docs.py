"""The manual's examples run, its links lead somewhere, and it mentions every public name."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, run_python
from support.manual import FENCE, python_of, read, run

import tiledsl as tile
from tiledsl import cli

PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))]
RUN_BY_OTHER_TESTS = ["attention", "deployment", "kernels", "pytorch", "testing", "training"]
REFERENCE = [
    f"docs/{name}.md"
    for name in (
        "language",
        "parameters",
        "views",
        "tiles",
        "host",
        "deployment",
        "pytorch",
        "gradients",
    )
]


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if Path(page).stem not in RUN_BY_OTHER_TESTS and python_of(read(page))],
)
def test_examples_run(page, device, monkeypatch, tmp_path):
    if "import torch" in python_of(read(page)):
        pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    run(ROOT / page, monkeypatch)


@pytest.mark.devices("cpu", "cuda")
def test_the_tutorial_trains(device, monkeypatch):
    pytest.importorskip("torch")
    run(ROOT / "docs/training.md", monkeypatch)


@pytest.mark.parametrize("page", [page for page in PAGES if "```console" in read(page)])
def test_commands_print_what_is_shown(page, cpu, monkeypatch, tmp_path, capsys):
    """The page's Python is the file that its commands name."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    session = "".join(block[2] for block in FENCE.finditer(read(page)) if block[1] == "console")
    Path(re.search(r"\w+\.py", session)[0]).write_text(python_of(read(page)).lstrip())
    for command, shown in re.findall(r"^\$ (.*)\n((?:(?!\$).*\n)*)", session, re.MULTILINE):
        if command.startswith("tiledsl "):
            assert cli.main(shlex.split(command)[1:]) == 0
        else:
            subprocess.run(command, shell=True, check=True)
        pattern = ".*".join(map(re.escape, re.split(r"\.\.\.\n?", shown)))
        assert re.fullmatch(pattern, printed := capsys.readouterr().out, re.DOTALL), printed


def test_the_page_on_testing_is_a_test_file(tmp_path):
    (tmp_path / "test_page.py").write_text(python_of(read("docs/testing.md")))
    done = run_python("-m", "pytest", "--snapshot-update", cwd=tmp_path)
    assert done.returncode == 0 and "2 snapshots generated" in done.stdout, done.stdout


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    assert page == "README.md" or f"]({page})" in read("README.md")
    prose = re.sub(r"`[^`\n]*`", "code", FENCE.sub("", read(page)))
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", read(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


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
