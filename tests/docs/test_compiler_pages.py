"""The pages that teach the compiler say what it does today."""

import re

from support import ROOT, op_reference
from support.manual import FENCE, read, run

from tiledsl.codegen.layouts import coordinates
from tiledsl.codegen.schedule.passes import PASSES
from tiledsl.ir import parse


def is_excerpt(listing, text):
    """Whether the listing's lines are in the text, in order."""
    lines = (line.partition("  #")[0].strip() for line in text.splitlines())
    for shown in map(str.strip, listing.splitlines()):
        pattern = ".*".join(re.escape(part.strip()) for part in shown.split("..."))
        if shown != "..." and not any(re.fullmatch(pattern, line) for line in lines):
            return False
    return True


def test_the_tour_shows_what_the_passes_make(cpu, monkeypatch, tmp_path):
    monkeypatch.setenv("TILEDSL_DUMP", str(tmp_path))
    run(ROOT / "docs/tour.md", monkeypatch)
    blocks = list(FENCE.finditer(read("docs/tour.md")))

    def dumps(suffix, stage):
        return [path.read_text() for path in tmp_path.glob(f"*/*-{stage}.{suffix}")]

    listings = [block for block in blocks if block[1] in ("ir", "ptx")]
    assert listings
    for listing in listings:
        files = dumps(*listing[0].removeprefix("```").split()[:2])
        assert any(is_excerpt(listing[2], text) for text in files), listing[0]

    hopper = next(text for text in dumps("ir", "assign_layouts") if "wgmma" in text)
    layout = parse(hopper).find("mma")[0].result.layout
    threads, registers = layout.threads, layout.registers
    (picture,) = (block[2] for block in blocks if block[1] == "layout")
    columns, *rows = map(str.split, picture.splitlines())
    for row, *cells in rows:
        for column, cell in zip(columns, cells, strict=True):
            thread, register = map(int, cell.split("."))
            parts = zip(coordinates(threads, thread, 2), coordinates(registers, register, 2))
            assert list(map(sum, parts)) == [int(row), int(column)]


def test_the_reference_has_every_op_as_it_is_declared():
    assert read("docs/ir.md").endswith(op_reference.tables()), "run `make snapshots`"


def test_the_architecture_lists_the_passes_in_order():
    table = read("docs/architecture.md").partition("| Pass |")[2].partition("\n\n")[0]
    assert re.findall(r"(?m)^\| `(\w+)`", table) == [each.__name__ for each in PASSES]
