"""The explorer, in headless Chromium. A script that is added to the page uses it, and reports."""

import html.parser
import json
import os
import re
import shutil
import subprocess
import urllib.parse

import pytest
import tool_kernels as kernels

import tiledsl as tile
from tiledsl.inspection import explorer_page

BROWSER = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "chrome"])), None)
FLAGS = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
FLAGS += ["--disable-background-networking", "--disable-component-update", "--window-size=1500,900"]
USER = """<script>
const rows = (pane, kind = "") => [...document.querySelectorAll(`#${pane} .row${kind}`)];
const text = (row) => [...row.childNodes].filter((n) => n.className !== "underline")
  .map((n) => n.textContent).join("").trim();
const lit = (pane) => rows(pane, ".lit").map(text);
const click = (pane, part) => rows(pane).find((row) => text(row).includes(part)).click();
const read = (selector) => [...document.querySelectorAll(selector)].map((e) => e.textContent);
const state = () => ({
  source: lit("source"), ir: lit("ir"), scheduled: lit("scheduled"), ptx: lit("ptx"),
  notes: read("#notes li"), underlined: read("u"), holder: read("#holder")[0],
});
const seen = { errors: [] };
window.onerror = (message) => seen.errors.push(message);
STEPS
document.body.textContent = encodeURIComponent(JSON.stringify(seen));
</script>"""


def use(variant, steps, folder, fragment=""):
    if BROWSER is None:
        pytest.skip("needs Chromium")
    page = folder / "page.html"
    page.write_text(
        explorer_page(variant._compilation) + USER.replace("STEPS", steps), encoding="utf-8"
    )
    as_root = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command = [BROWSER, *FLAGS, *as_root, f"--user-data-dir={folder / 'profile'}", "--dump-dom"]
    done = subprocess.run(
        [*command, page.as_uri() + fragment], capture_output=True, text=True, timeout=120
    )
    seen = json.loads(
        urllib.parse.unquote(re.search(r"<body[^>]*>(%7B.*)", done.stdout)[1].split("<")[0])
    )
    assert seen["errors"] == []
    return seen


def scale():
    x = tile.spec(4096, tile.f32)
    return kernels.scale.compile(x.partition((512,)), x)


@pytest.fixture(scope="module")
def gemm(tmp_path_factory):
    steps = """
    seen.linked = state();
    click("source", "tile.mma"); seen.product = state();
    const wgmma = rows("ptx").find((row) => text(row).includes("mma_async"));
    const [row, pane] = [wgmma, wgmma.closest(".scroller")].map((e) => e.getBoundingClientRect());
    seen.isInView = pane.top <= row.top && row.bottom <= pane.bottom;
    const canvas = document.getElementById("whole"), box = canvas.getBoundingClientRect();
    canvas.dispatchEvent(new PointerEvent("pointermove", {
      clientX: box.left + (box.width * 21.5) / 128, clientY: box.top + (box.height * 90.5) / 128,
    }));
    seen.pointed = state();
    const pixels = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data;
    seen.colours = new Set(new Uint32Array(pixels.buffer)).size;
    click("ptx", "cp.async.bulk.tensor"); seen.instruction = state();
    click("ir", "store("); seen.store = state();
    click("source", "left = ");
    const press = (key) => rows("source")[0]
      .dispatchEvent(new KeyboardEvent("keydown", { key, bubbles: true }));
    press("ArrowDown"); seen.below = state();
    press("Escape"); seen.cleared = state();
    document.querySelectorAll("nav button")[1].click();
    seen.widths = [...document.querySelectorAll("main section")].map((s) => s.offsetWidth);
    """
    folder, fragment = tmp_path_factory.mktemp("gemm"), f"#source-{kernels.line_of('right = ')}"
    return use(kernels.compile_gemm(stages=3), steps, folder, fragment)


def test_a_source_line_lights_its_counterparts(gemm):
    seen = gemm["product"]
    assert seen["source"] == ["acc = tile.mma(left, right, acc)"]
    for pane, wanted, other in [("ir", "mma(", "load("), ("ptx", "wgmma.mma_async", "cp.async")]:
        assert wanted in "".join(seen[pane]) and other not in "".join(seen[pane])
    assert any("wgmma" in line for line in seen["scheduled"])
    assert seen["notes"] == ["mma 128x128x64: 4 x wgmma.mma_async.m64n128k16.f32.bf16.bf16"]
    assert gemm["isInView"]


def test_an_instruction_leads_back_to_its_op_and_its_expression(gemm):
    seen = gemm["instruction"]
    assert [line[:11] for line in seen["scheduled"]] == ["tma_load(%x"]
    assert seen["underlined"] == ["xs.load((tile.block_id(0), k))"]
    assert gemm["store"]["source"] == ["z.store(acc)"]


def test_the_picture_is_the_accumulators_layout(gemm):
    # Warp 5 has rows 80 to 95; a lane has rows 8 apart, and two neighbours of each 8 columns.
    assert "[90, 21] is in register 11 of thread 170 (warp 5, lane 10)" in gemm["pointed"]["holder"]
    assert gemm["colours"] > 8


def test_links_keys_and_switches(gemm):
    assert gemm["linked"]["source"] == ["right = ys.load((k, tile.block_id(1)))"]
    assert gemm["below"] == gemm["linked"]
    assert gemm["cleared"]["ptx"] == [] and len(gemm["cleared"]["notes"]) >= 4
    assert [width > 0 for width in gemm["widths"]] == [True, False, True, True]


def test_source_stays_text(tmp_path):
    steps = """
    seen.source = rows("source").map(text); seen.title = document.title;
    seen.images = document.images.length; seen.fetched = performance.getEntriesByType("resource");
    """
    seen = use(scale(), steps, tmp_path)
    assert seen["source"] == [line.strip() for line in scale().source.splitlines()]
    assert (seen["title"], seen["images"], seen["fetched"]) == ("scale for sm_90a", 0, [])


def tags(text):
    found, parser = [], html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, attributes: found.append((tag, dict(attributes)))
    parser.feed(text)
    return found


def test_a_notebook_gets_the_page_in_a_frame_and_the_page_refers_to_nothing():
    ((tag, attributes),) = tags(scale()._repr_html_())
    assert (tag, attributes["srcdoc"]) == ("iframe", explorer_page(scale()._compilation))
    assert not any({"src", "href"} & set(each) for _, each in tags(attributes["srcdoc"]))
