from support import ROOT
from support.manual import run


def test_the_pages_examples_run(compiling, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    run(ROOT / "docs" / "deployment.md", monkeypatch)
