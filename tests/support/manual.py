"""Reads a page of the manual, and runs its Python."""

import linecache
import re

from support import ROOT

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
