"""The explorer, used with a mouse and a keyboard in headless Chromium at 1280x720."""

import html.parser
import itertools
import re
import runpy
import shutil

import pytest
from support import tool_kernels as kernels

import tiledsl as tile

BROWSER = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "chrome"])), None)
AT_FULL_SIZE = pytest.mark.parametrize("product", ["readme"], indirect=True)
PANES = ["source", "ir", "scheduled", "ptx"]


@tile.entry
def gemm(z: tile.Out, x: tile.Tensor, y: tile.Tensor, BK: tile.Const[int] = 64):
    assert x.shape[1] == y.shape[0]
    BM, BN = z.shape
    xs, ys = x.partition((BM, BK)), y.partition((BK, BN))

    acc = tile.zeros((BM, BN), tile.f32)
    for k in range(xs.count[1]):
        acc = tile.mma(xs.load((tile.block_id(0), k)), ys.load((k, tile.block_id(1))), acc)
    z.store(acc)


def compile_gemm(size, piece):
    x = tile.spec((size, size), tile.f16)
    return gemm.compile(x.partition(piece), x, x, target="sm_90a")


def scale():
    x = tile.spec(4096, tile.f32)
    return kernels.scale.compile(x.partition((512,)), x)


def symmetrise():
    x = tile.spec((32, 32), tile.f32)
    return kernels.symmetrise.compile(x.partition((32, 32)), x, 3)


def page_of(compiled):
    ((_, frame),) = tags(compiled._repr_html_())
    return frame["srcdoc"]


PAGES = {
    "readme": lambda: page_of(compile_gemm(4096, (128, 256))),
    "gemm": lambda: page_of(compile_gemm(4096, (64, 64))),  # Shorter, and quicker to load.
    "unaligned": lambda: page_of(compile_gemm(4095, (64, 32))),
    "scale": lambda: page_of(scale()),
    "symmetrise": lambda: page_of(symmetrise()),
    "editor": lambda: "<textarea></textarea>",
    "notebook": lambda: f"<input autofocus>{scale()._repr_html_()}",
}


class Reader:
    """Acts only through the mouse and the keyboard, and sees only what is on the screen."""

    def __init__(self, page, folder):
        self.page, self.folder, self.errors = page, folder, []
        self.mouse, self.keyboard, self.visits = page.mouse, page.keyboard, itertools.count()
        page.on("pageerror", lambda error: self.errors.append(error))

    def url(self, name):
        path = self.folder / f"{name}.html"
        if not path.exists():
            path.write_text(PAGES[name](), encoding="utf-8")
        return path.as_uri()

    def open(self, name, fragment=""):
        """With a new query the page loads afresh, far more cheaply than in a new tab."""
        self.page.goto(f"{self.url(name)}?{next(self.visits)}{fragment}")

    def settle(self):
        self.page.evaluate(
            "new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))"
        )

    def texts(self, selector):
        return [text.strip() for text in self.page.locator(selector).all_text_contents()]

    def text(self, selector):
        (text,) = self.texts(selector)
        return text

    def box(self, selector, part=None):
        box = self.page.locator(selector, has_text=part).first.bounding_box()
        return box["x"], box["y"], box["width"], box["height"]

    def click(self, selector, part=None):
        x, y, width, height = self.box(selector, part)
        self.mouse.click(x + min(width / 2, 100), y + min(height / 2, 9))

    def drag(self, start, end):
        self.mouse.move(*start)
        self.mouse.down()
        self.mouse.move(*end, steps=2)
        self.mouse.up()

    def press(self, *keys):
        for key in keys:
            self.keyboard.press(key)

    def tab_to(self, selector):
        for _ in range(40):
            self.press("Tab")
            if self.page.evaluate("(wanted) => document.activeElement.matches(wanted)", selector):
                return
        pytest.fail(f"Tab never reaches {selector}")

    def scroll(self, pane, right=0, down=0):
        x, y, width, height = self.box(f"#{pane} .scroller")
        self.mouse.move(x + width / 2, y + height / 2)
        self.settle()  # The wheel acts on what was last painted.
        goal = self.page.locator(f"#{pane} .scroller").evaluate_handle(
            """(pane, [right, down]) => {
                const left = Math.min(pane.scrollLeft + right, pane.scrollWidth - pane.clientWidth);
                return [pane, Math.max(left, 0), Math.max(pane.scrollTop + down, 0)];
            }""",
            [right, down],
        )
        self.mouse.wheel(right, down)
        self.page.wait_for_function(
            "([pane, left, top]) => Math.hypot(pane.scrollLeft - left, pane.scrollTop - top) < 2",
            arg=goal,
        )

    def seen(self, selector):
        """The text of those elements whose start nothing cuts off or covers."""
        return self.page.locator(selector).evaluate_all("""(all) => all.filter((each) => {
            const [box] = each.getClientRects();
            return box && each.contains(document.elementFromPoint(box.left + 3, box.top + 3));
        }).map((each) => each.textContent.trim())""")

    def lines_seen(self, pane):
        return self.page.locator(f"#{pane} .scroller").evaluate("""(pane) => {
            const { top, bottom } = pane.getBoundingClientRect();
            return [...pane.querySelectorAll(".row")].filter((row) => {
                const box = row.getBoundingClientRect();
                return box.bottom > top + 1 && box.top < bottom;
            }).map((row) => Number(row.dataset.number));
        }""")

    def line(self, selector):
        return int(self.page.locator(selector).first.get_attribute("data-number"))

    def widths(self):
        panes = self.page.locator("main section")
        return panes.evaluate_all("(all) => all.map((pane) => pane.offsetWidth)")

    def element(self):
        return self.page.input_value("#index")

    @property
    def fragment(self):
        return self.page.evaluate("location.hash")


@pytest.fixture(scope="module")
def browser_tab(tmp_path_factory):
    playwright = pytest.importorskip("playwright.sync_api")
    if BROWSER is None:
        pytest.skip("needs Chromium")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(
            executable_path=BROWSER,
            args=["--disable-gpu", "--disable-quic", "--disable-smooth-scrolling"],
            ignore_default_args=["--hide-scrollbars"],
        )
        yield Reader(browser.new_page(), tmp_path_factory.mktemp("pages"))
        browser.close()


@pytest.fixture
def reader(browser_tab):
    browser_tab.errors.clear()
    browser_tab.page.set_viewport_size({"width": 1280, "height": 720})
    yield browser_tab
    assert browser_tab.errors == []


@pytest.fixture
def product(reader, request):
    """Has clicked on the GEMM's product."""
    reader.open(getattr(request, "param", "gemm"))
    reader.click("#source .row", "tile.mma")
    return reader


@AT_FULL_SIZE
def test_a_line_leads_to_what_it_chiefly_became(product):
    shown = [product.seen(f"#{pane} .current .nf")[0] for pane in PANES[1:]]
    assert shown[:2] == ["mma", "mma"] and shown[2].startswith("wgmma.mma_async")
    assert "cp.async.bulk.tensor" in "".join(product.texts("#ptx .lit"))
    assert "store(" not in "".join(product.texts("#ir .lit"))
    assert "mma 128x256x64: 4 x wgmma.mma_async.m64n256k16.f32.f16.f16" in product.texts("li")

    product.click("#source .row", "z.store")
    assert product.seen("#ir .current .nf") == ["store"]
    assert re.match(r"cp\.async\.bulk\.tensor.*\.global", product.seen("#ptx .current .nf")[0])
    product.click("#source .row", "BM, BN = ")
    assert product.text("#ptx output") == "none"


def test_stepping_shows_each_match_and_comes_back(product):
    first, count = map(int, product.text("#ptx output").split(" of "))
    visits = []
    for _ in range(count):
        product.click("#ptx [title='Next match']")
        assert product.line("#ptx .current") in product.lines_seen("ptx")
        visits.append((product.text("#ptx output"), product.text("#ptx .current")))
    numbers = [(first + step) % count + 1 for step in range(count)]
    assert [counter for counter, _ in visits] == [f"{number} of {count}" for number in numbers]
    assert sum("cp.async.bulk.tensor" in line for _, line in visits) == 2  # One for each array.
    assert "wgmma.mma_async" in visits[-1][1]
    product.click("#ptx [title='Previous match']")
    assert product.text("#ptx .current") == visits[-2][1]
    product.press("p", "n", "n")
    assert product.text("#ptx .current") == visits[-1][1]


def test_an_instruction_leads_back_to_its_expression_however_far_right(product):
    for _ in range(20):
        if "cp.async.bulk.tensor" not in product.text("#ptx .current"):
            product.press("p")
    product.click("#ptx .current")
    assert "(%y" in product.text("#scheduled .lit")
    assert "".join(product.seen("#source u")).startswith("ys.load((k,tile.block_id(1")
    assert "".join(product.texts("#source u")) == "ys.load((k,tile.block_id(1)))"


def test_a_pane_that_was_hidden_or_scrolled_sideways_shows_the_counterpart(reader):
    reader.open("gemm")
    reader.click("nav button", "PTX")
    reader.scroll("scheduled", right=400)
    reader.click("#source .row", "tile.mma")
    reader.click("nav button", "PTX")
    assert reader.seen("#scheduled .current .nf") == ["mma"]
    assert reader.seen("#ptx .current .nf")[0].startswith("wgmma.mma_async")
    reader.settle()
    assert len(reader.texts("#ptx .marks i")) > 1


def test_the_address_follows_clicks_and_back_follows_the_address(product):
    start = f"#source-{product.line('#source .chosen')}"
    assert product.fragment == start
    product.click("#ptx .current")
    assert product.fragment == f"#ptx-{product.line('#ptx .chosen')}"
    product.press("Escape")
    assert product.fragment == "" and product.texts(".lit") == []

    for go, pane in [("go_back", "ptx"), ("go_back", "source"), ("go_forward", "ptx")]:
        getattr(product.page, go)()
        product.page.wait_for_selector(f"#{pane} .chosen")
    product.page.goto(product.page.url.split("#")[0] + "#ptx-30")
    product.page.wait_for_selector("#ptx .chosen[data-number='30']")
    assert 30 in product.lines_seen("ptx")


@pytest.mark.parametrize(
    ("fragment", "words"),
    [("#ptx-99999", "PTX has no line 99999"), ("#constructor-1", "#constructor-1 names no line")],
)
def test_an_unknown_line_is_reported(reader, fragment, words):
    reader.open("gemm", fragment)
    assert reader.seen("#problem")[0].startswith(words)
    reader.click("#source .row", "tile.mma")
    assert reader.seen("#problem") == []


def test_lines_of_one_number_in_two_files_have_their_own_addresses(reader, tmp_path):
    (tmp_path / "a.py").write_text("def twice(x):\n    return x + x\n")
    (tmp_path / "b.py").write_text(
        "def fill(out: tile.Out):\n    out.store(twice(tile.iota(32)))\n"
    )
    names = runpy.run_path(str(tmp_path / "a.py")) | {"tile": tile}
    fill = tile.entry(runpy.run_path(str(tmp_path / "b.py"), names)["fill"])
    page = page_of(fill.compile(tile.spec(32, tile.i32).partition((32,))))
    (reader.folder / "inlined.html").write_text(page, encoding="utf-8")
    reader.open("inlined")
    for part, fragment in [("out.store", "#source-2"), ("x + x", "#source-2.2")]:
        reader.click("#source .row", part)
        assert reader.fragment == fragment
        reader.page.reload()
        assert part in reader.text(".chosen")


def test_text_can_be_selected_and_copied_whole(product):
    lit = product.texts(".lit")
    for part in ("tile.mma", "BM, BN = "):
        x, y, _, _ = product.box("#source .row", part)
        product.drag((x + 120, y + 9), (x + 200, y + 9))
        assert product.page.evaluate("getSelection().toString()") and product.texts(".lit") == lit

    x, top, _, _ = product.box("#source .row", "@tile.entry")
    product.click("#ptx .current")  # This underlines some of the source.
    product.scroll("source", right=-999)
    _, bottom, _, _ = product.box("#source .row", "z.store")
    product.drag((x + 52, top + 9), (x + 300, bottom + 9))
    product.press("Control+c")
    product.open("editor")
    product.click("textarea")
    product.press("Control+v")
    assert product.page.input_value("textarea") == compile_gemm(4096, (64, 64)).source.rstrip()


def test_find_matches_an_underlined_line_once(product):
    product.click("#ptx .current")
    assert product.texts("#source u")
    script = """() => {
        getSelection().removeAllRanges();
        return [1, 2].map(() => find("acc = tile.mma(xs.load"));
    }"""
    assert product.page.evaluate(script) == [True, False]


def test_wrapping_keeps_the_place(product):
    product.scroll("ptx", down=-1000)
    top = product.lines_seen("ptx")[0]
    for _ in ("on", "off"):
        product.click("nav button", "Wrap")
        assert product.lines_seen("ptx")[0] == top
        assert product.seen("#scheduled .current .nf") == ["mma"]


def test_the_panes_fill_the_window_whichever_are_hidden(reader):
    reader.open("gemm")
    before = reader.widths()
    x, y, _, _ = reader.box("#scheduled + .divider")
    reader.drag((x + 4, y + 99), (x + 104, y + 99))
    assert reader.widths() == pytest.approx([*before[:2], before[2] + 100, before[3] - 100], abs=2)
    for gaps, name in [(2, "Source"), (1, "Tile IR"), (0, "Scheduled IR"), (0, "PTX")]:
        reader.click("nav button", name)  # The last pane stays.
        assert sum(reader.widths()) + 8 * gaps == pytest.approx(1264, abs=2)

    reader.page.set_viewport_size({"width": 900, "height": 720})
    reader.click("nav button", "Source")
    reader.click("nav button", "Tile IR")
    assert reader.widths() == [438, 438, 0, 884]


def test_the_keyboard_works_after_a_link(product):
    line = product.line("#source .chosen")
    product.open("gemm", f"#source-{line}")
    product.press("ArrowDown")
    assert product.text(".chosen") == "z.store(acc)" and product.fragment == f"#source-{line + 1}"
    product.click("nav button", "Wrap")
    product.press("ArrowUp", "Space")
    assert product.line(".chosen") == line and product.texts(".wrapped") == []


def test_the_keyboard_reaches_the_dividers_the_notes_and_the_picture(product):
    before = product.widths()
    product.tab_to(".divider")
    product.press("ArrowRight", "ArrowRight", "ArrowLeft")
    assert product.widths() == pytest.approx([before[0] + 40, before[1] - 40, *before[2:]], abs=2)

    product.tab_to("#pictures")
    product.press("ArrowDown", "ArrowRight", "ArrowRight", "ArrowUp", "ArrowUp", "ArrowDown")
    assert product.element() == "1, 2" and "tile.mma" in product.text(".chosen")

    product.press("Shift+Tab", "Shift+Tab", "Shift+Tab", "Enter")  # The last note but one.
    assert "(%y" in product.text("#scheduled .chosen")
    line = product.line(".chosen")
    product.press("ArrowUp")
    assert product.line("#scheduled .chosen") == line - 1


def test_arrows_go_on_from_where_one_has_scrolled_to(product):
    product.click("#ptx .current")
    product.scroll("ptx", down=-1000)
    seen = product.lines_seen("ptx")
    product.press("ArrowDown", "ArrowDown")
    assert product.lines_seen("ptx") == seen and product.line("#ptx .chosen") in seen[1:3]


def holder(row, column):
    """In wgmma's accumulator a warp has 16 rows, and a lane 2 of each 8 columns in 2 of them."""
    warp, lane = row // 16, row % 8 * 4 + column % 8 // 2
    register = column // 8 * 4 + row % 16 // 8 * 2 + column % 2
    return f"is in register {register} of thread {32 * warp + lane} (warp {warp}, lane {lane})"


@AT_FULL_SIZE
def test_the_pointer_reaches_the_corners_and_the_magnifier_each_cell(product):
    assert product.text("#tiles option").startswith("acc: f32[128, 256], test_explorer.py:")
    x, y, width, height = product.box("#whole")
    product.mouse.move(x + width - 1, y + height - 1)
    assert (product.element(), product.text("#holder")) == ("127, 255", holder(127, 255))
    product.mouse.move(x + 0.4, y + 0.4)
    assert product.element() == "0, 0"
    colours = """(canvas) => new Set(new Uint32Array(canvas.getContext("2d")
        .getImageData(0, 0, canvas.width, canvas.height).data.buffer)).size"""
    assert product.page.locator("#whole").evaluate(colours) > 8

    x, y, width, height = product.box("#zoom")
    reached = []
    for step in range(10):
        product.mouse.move(x + (step + 0.5) * width / 10, y + 5)
        reached.append(product.element())
    columns = [key for key, _ in itertools.groupby(reached)]
    assert len(columns) > 4 and columns == [f"0, {n}" for n in range(len(columns))]


@AT_FULL_SIZE
def test_an_element_can_be_pinned_or_typed(product):
    x, y, width, height = product.box("#whole")
    product.mouse.click(x + width / 2, y + height / 2)
    pinned = product.element()
    product.mouse.move(x + 9, y + 9)
    product.click("#source .row", "z.store")
    assert product.element() == pinned != "0, 0"
    product.click("#pin")
    product.mouse.move(x + 9, y + 9)
    assert product.element() != pinned

    product.click("#index")
    for typed, said in [
        ("90, 21", holder(90, 21)),
        ("128, 0", "is no element: they run from [0, 0] to [127, 255]"),
        ("7", "is no element: they run from [0, 0] to [127, 255]"),
        ("[127 3]", holder(127, 3)),
    ]:
        product.press("Control+a")
        product.keyboard.type(typed)
        assert product.text("#holder") == said


@pytest.mark.parametrize("name", ["scale", "symmetrise"])
def test_captions_are_whole(reader, name):
    reader.open(name)
    is_cut = """(each) => each.scrollHeight > each.clientHeight
        || each.scrollWidth > each.clientWidth
        || each.getBoundingClientRect().bottom > innerHeight - 8"""
    for width in (1280, 900):
        reader.page.set_viewport_size({"width": width, "height": 720})
        for caption in ("#holder", "#legend", "#index", "#layout h2"):
            assert not reader.page.locator(caption).evaluate(is_cut), caption
        assert reader.box("#whole")[3] > 80


def test_a_missed_path_is_at_the_top_and_leads_to_its_own_load(reader):
    reader.open("unaligned")
    titles = reader.texts("#remarks button")
    assert reader.seen("#remarks strong") == [f"{len(titles)} fast paths not taken"]
    assert reader.box("#missed")[1] < reader.box("main")[1]
    assert {re.search(r" for (\w+), ", title)[1] for title in titles} == {"x", "y"}

    reader.click("#remarks button", "vectors for x")
    assert "load(%x" in reader.text(".chosen")
    reader.click("#remarks button", "shared memory for y")
    assert "load(%y" in reader.text(".chosen") and reader.seen("#source u")[0] == "ys"
    assert reader.seen("#ptx .current .nf")[0].startswith("ld.global")
    (advice,) = reader.seen("#advice span")
    assert advice.startswith("Why: f16[64, 32] passes through") and "Try: make the" in advice

    reader.open("gemm")
    assert reader.seen("#missed") == []


def test_source_stays_text(reader):
    reader.open("scale")
    assert reader.texts("#source .row") == [line.strip() for line in scale().source.splitlines()]
    assert reader.page.title() == "scale for sm_90a" and reader.texts("img") == []
    assert reader.page.evaluate("performance.getEntriesByType('resource')") == []


def test_in_a_notebook_it_leaves_the_focus_and_the_history_alone(reader):
    reader.open("notebook")
    frame, before = reader.page.frame_locator("iframe"), reader.page.evaluate("history.length")
    row = frame.locator("#source .row", has_text="loaded * factor")
    row.wait_for()
    assert reader.page.evaluate("document.activeElement.tagName") != "IFRAME"
    row.click(position={"x": 100, "y": 9})
    reader.press("ArrowDown")
    assert frame.locator(".chosen").text_content().strip() == "out.store(scaled)"
    assert reader.page.evaluate("history.length") == before and reader.fragment == ""


def tags(text):
    found, parser = [], html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, attributes: found.append((tag, dict(attributes)))
    parser.feed(text)
    return found


def test_a_notebook_gets_the_page_in_a_frame_and_the_page_refers_to_nothing():
    ((tag, attributes),) = tags(scale()._repr_html_())
    assert tag == "iframe" and attributes["srcdoc"].startswith("<!doctype html>")
    assert not any({"src", "href"} & set(each) for _, each in tags(attributes["srcdoc"]))
