// The words about a kernel: its resources, how each op runs, and the fast paths that it missed.
function showNotes(ops, hasChoice) {
  const distinct = new Map(ops.toReversed().map((op) => [`${data.scheduled[op].site} ${data.notes[op]}`, op]));
  const items = [...distinct.values()].sort((a, b) => a - b).map((op) => {
    const [what, ...how] = data.notes[op].split(": ");
    const link = make("div", "link", make("b", "", what), `: ${how.join(": ")}`);
    Object.assign(link, { role: "link", tabIndex: 0 });
    onPlainClick(link, () => follow(panes.scheduled, op));
    link.onkeydown = ({ key }) => {
      if (key === "Enter") follow(panes.scheduled, op);
    };
    return make("li", "", link);
  });
  if (!items.length) items.push(make("li", "empty", "No memory access, product or exchange between threads."));
  byId("notes-title").textContent = hasChoice ? "How this line runs" : "How the kernel runs";
  byId("notes").replaceChildren(...items);
}

// A line of source may have several loads, so a remark leads to its own op where there is one.
function followRemark({ site }) {
  if (site === undefined) return;
  for (const pane of [panes.ir, panes.scheduled]) {
    const index = pane.chief([...pane.lines.keys()].filter((row) => pane.lines[row].site === site));
    if (index !== null) return follow(pane, index);
  }
  follow(panes.source, data.sites[site].at(-1)[0]);
}

const remarkButtons = data.remarks.map((remark, n) => {
  const { missed, arrays, place } = remark;
  const button = make("button", "switch", make("b", "", missed), arrays ? ` for ${arrays}` : "", place ? `, ${place}` : "");
  button.onclick = () => {
    advise(n);
    followRemark(remark);
  };
  return button;
});
let advised = 0;

function advise(n) {
  advised = n;
  remarkButtons.forEach((button, other) => (button.ariaPressed = other === n));
  remarkButtons[n].parentElement.scrollTop = remarkButtons[n].offsetTop - remarkButtons[0].offsetTop;
  [...byId("advice").children].forEach((advice, other) => advice.classList.toggle("shown", other === n));
}

function showRemarks(sites) {
  const own = data.remarks.findIndex(({ site }) => sites.has(site));
  if (own >= 0 && !sites.has(data.remarks[advised].site)) advise(own);
}

if (data.remarks.length) {
  byId("missed").hidden = false;
  byId("remarks").append(make("strong", "", `${plural(data.remarks.length, "fast path")} not taken`), ...remarkButtons);
  // They lie on top of each other, so that the panes below stay where they are.
  byId("advice").append(...data.remarks.map(({ reason, remedy }) =>
    make("span", "", make("b", "", "Why: "), `${reason}. `, ...remedy ? [make("b", "", "Try: "), `${remedy}.`] : [])));
  advise(0);
}
for (const [name, text] of Object.entries(data.resources)) byId("resources").append(make("dt", "", name), make("dd", "", text));

const flag = (site, name) => data.sites[site]?.forEach(([row]) => panes.source.rows[row].classList.add(name));
for (const op in data.notes) {
  panes.scheduled.rows[op].classList.add("noted");
  flag(data.scheduled[op].site, "noted");
}
for (const { site } of data.remarks) flag(site, "missed");
