// The chosen line: what it lights, and the clicks, keys and addresses that change it.
let chosen = null;

// A source line stands for its sites. A line of scheduled IR or of PTX stands for just one op.
function choose(pane, index) {
  chosen = index === null ? null : { pane, index };
  byId("problem").hidden = true;
  byId("clear").hidden = !chosen;
  const line = pane.lines[index] ?? {};
  const sites = new Set(pane.name === "source"
    ? [...data.sites.keys()].filter((site) => data.sites[site].some(([row]) => row === index))
    : [line.site ?? []].flat());
  const belongs = (other) => (line.op === undefined ? sites.has(other.site) : other.op === line.op);
  const spans = [...sites].flatMap((site) => data.sites[site]);
  const tests = {
    source: (_, row) => spans.some((span) => span[0] === row),
    ir: (other) => sites.has(other.site),
    scheduled: belongs,
    ptx: belongs,
  };
  panes.source.underline(pane.name === "source" ? [] : spans);
  for (const each of Object.values(panes)) {
    each.light(tests[each.name], each === pane ? index : null, chosen !== null);
    if (each !== pane) each.reveal();
  }
  const ops = chosen ? panes.scheduled.lit : [...data.scheduled.keys()];
  showNotes(ops.filter((op) => data.notes[op]), chosen !== null);
  showRemarks(sites);
  offerTiles(ops.filter((op) => data.tiles[op]));
}

const activePane = () => (shownPanes().includes(chosen?.pane) ? chosen.pane : shownPanes()[0]);

// A notebook's frame has no address of its own, and must not take the keyboard unasked.
const isFramed = location.protocol === "about:";

function arrive(pane, index) {
  choose(pane, index);
  pane.reveal();
  if (!isFramed || document.hasFocus()) activePane().scroller.focus({ preventScroll: true });
}

function follow(pane, index) {
  arrive(pane, index);
  record("pushState");
}

// As in #source-16. Where inlined functions have lines of one number, the second is #source-16.2.
function address(pane, index) {
  const { number } = pane.rows[index].dataset;
  const count = pane.rows.slice(0, index + 1).filter((row) => row.dataset.number === number).length;
  return `#${pane.name}-${number}${count > 1 ? `.${count}` : ""}`;
}

function record(method) {
  const hash = chosen ? address(chosen.pane, chosen.index) : "";
  if (!isFramed && hash !== location.hash) history[method](null, "", location.href.split("#")[0] + hash);
}

function readAddress() {
  const [, name, number, count = 1] = location.hash.match(/^#(source|ir|scheduled|ptx)-(\d+)(?:\.(\d+))?$/) ?? [];
  const pane = panes[name], row = pane?.rows.filter((each) => each.dataset.number === number)[count - 1];
  if (row) return arrive(pane, pane.rows.indexOf(row));
  arrive(panes.source, null);
  if (!location.hash) return;
  byId("problem").hidden = false;
  byId("problem").textContent = pane
    ? `${pane.title} has no line ${location.hash.split("-")[1]}. The link may be for another version of the kernel.`
    : `${location.hash} names no line. An address is #source, #ir, #scheduled or #ptx and a number, as in #ptx-12.`;
}

function clear() {
  choose(panes.source, null);
  record("pushState");
}

for (const pane of Object.values(panes)) {
  onPlainClick(pane.list, (event) => {
    const index = pane.rows.indexOf(event.target.closest(".row"));
    if (index < 0) return;
    choose(pane, index);
    record("pushState");
  });
}
byId("clear").onclick = clear;

// Keys go to the pane that has the focus, or else to the chosen line's.
document.onkeydown = (event) => {
  const { key, target } = event;
  if (hasModifier(event)) return;
  if (key === "Escape") return clear();
  if (target.closest("footer")) return;
  const pane = shownPanes().find((each) => each.section.contains(target)) ?? activePane();
  const step = { ArrowDown: 1, ArrowUp: -1 }[key];
  if (step && !event.shiftKey && pane.rows.length) {
    event.preventDefault();
    choose(pane, pane.after(step));
    pane.nudge();
  } else if (key === "n" || key === "p") {
    [...shownPanes(), pane].findLast((each) => each.matches.length > 1)?.step(key === "n" ? 1 : -1);
  } else if (key === "Enter" && target === pane.scroller && pane.current !== null) {
    follow(pane, pane.current);
  }
};
// Browsers limit how often an address may change, and a held key would pass that.
document.onkeyup = ({ key }) => {
  if (chosen && (key === "ArrowDown" || key === "ArrowUp")) record("replaceState");
};

window.onhashchange = readAddress;
readAddress();
