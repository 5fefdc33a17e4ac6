"use strict";
const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const WORK = /(load|store|gather|scatter|atomic|copy_async|\bmma|reduce|scan|relayout)\(|\.global|mma_async|mma\.sync|shfl/;
const product = (sizes) => sizes.reduce((a, b) => a * b, 1);
const plural = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

// Strings become text nodes, so nothing from a kernel is ever read as markup.
function make(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children);
  return element;
}

function addSwitch(name, isOn, change) {
  const button = make("button", "", name);
  button.ariaPressed = isOn;
  button.onclick = () => change((button.ariaPressed = isOn = !isOn));
  document.querySelector("nav").append(button);
}

// Dragging it moves width between `section` and the next pane that is shown.
function divider(section) {
  const bar = make("div", "divider");
  bar.onpointerdown = (down) => {
    const shown = [...document.querySelectorAll("main section:not([hidden])")];
    const widths = shown.map((each) => each.offsetWidth), left = shown.indexOf(section);
    bar.setPointerCapture(down.pointerId);
    bar.onpointermove = (move) => {
      const shift = Math.max(80 - widths[left], Math.min(move.clientX - down.clientX, widths[left + 1] - 80));
      const total = widths.reduce((a, b) => a + b) / shown.length;
      shown.forEach((each, n) => (each.style.flexGrow = (widths[n] + shift * ((n === left) - (n === left + 1))) / total));
    };
    bar.onpointerup = () => (bar.onpointermove = null);
  };
  return bar;
}

class Pane {
  constructor(section) {
    this.name = section.id;
    this.lines = data[this.name];
    this.lit = [];
    this.turn = 0;
    const list = make("div", "rows");
    this.rows = this.lines.map((line, index) => {
      const row = make("div", "row");
      row.dataset.number = line.number ?? index + 1;
      for (let i = 0; i < line.tokens.length; i += 2) {
        row.append(line.tokens[i] ? make("span", line.tokens[i], line.tokens[i + 1]) : line.tokens[i + 1]);
      }
      row.onclick = () => select(this, this === chosen?.pane && index === chosen.index ? null : index);
      if (line.heading) list.append(make("div", "file", line.heading));
      list.append(row);
      return row;
    });
    this.scroller = make("div", "scroller", list);
    this.scroller.tabIndex = 0;
    this.scroller.onkeydown = (event) => this.press(event);
    this.counter = make("button", "");
    this.counter.title = "Go to the next run of lit lines";
    this.counter.onclick = () => this.nextRun();
    this.marks = make("div", "marks");
    section.append(make("h2", "", section.dataset.title, this.counter), this.scroller, this.marks);

    section.after(divider(section));
    addSwitch(section.dataset.title, true, (isOn) => (section.hidden = !isOn));
  }

  press(event) {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (event.key === "Escape") select(this, null);
    if (!step) return;
    event.preventDefault();
    const index = chosen?.pane === this ? chosen.index + step : (this.lit[0] ?? 0);
    if (this.rows[index]) select(this, index);
  }

  light(isLit) {
    for (const index of this.lit) this.rows[index].classList.remove("lit", "chosen");
    this.lit = [...this.lines.keys()].filter((index) => isLit(this.lines[index], index));
    for (const index of this.lit) this.rows[index].classList.add("lit");
    this.counter.textContent = this.lit.length ? `${plural(this.lit.length, "line")} ↓` : chosen ? "no lines" : "";
    this.counter.disabled = !this.lit.length;
    const { scrollHeight, clientHeight } = this.scroller;
    const places = new Set(this.lit.map((index) => Math.floor((200 * this.rows[index].offsetTop) / scrollHeight)));
    this.marks.replaceChildren(...[...(scrollHeight > clientHeight ? places : [])].map((place) => {
      const mark = make("i", "");
      mark.style.top = `${place / 2}%`;
      return mark;
    }));
  }

  reveal(index) {
    const top = this.rows[index].offsetTop, { scrollTop, clientHeight } = this.scroller;
    if (top < scrollTop || top > scrollTop + clientHeight - 36) this.scroller.scrollTop = top - clientHeight / 3;
  }

  nextRun() {
    const starts = this.lit.filter((index, n) => this.lit[n - 1] !== index - 1);
    this.scroller.scrollTop = this.rows[starts[++this.turn % starts.length]].offsetTop - 36;
  }
}

const panes = Object.fromEntries([...document.querySelectorAll("main section")].map((s) => [s.id, new Pane(s)]));
let chosen = null;
addSwitch("Wrap", false, (isOn) => {
  document.body.classList.toggle("wrapped", isOn);
  if (chosen) select(chosen.pane, chosen.index);
});

// A source line stands for its sites. A line of scheduled IR or of PTX stands for just one op.
function select(pane, index) {
  chosen = index === null ? null : { pane, index };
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
  for (const each of Object.values(panes)) {
    each.light((other, row) => (each === pane && row === index) || tests[each.name](other, row));
  }
  const ops = chosen ? panes.scheduled.lit : [...data.scheduled.keys()];
  const noted = ops.filter((op) => data.notes[op]);
  for (const each of Object.values(panes)) {
    // Address arithmetic comes first, but the load or the product is what one came to see.
    const best = each.lit.find((row) => WORK.test(each.rows[row].textContent));
    const row = each === pane ? index : (best ?? each.lit[0]);
    if (each.rows[row]) each.reveal(row);
  }
  pane.rows[index]?.classList.add("chosen");
  underline(pane.name === "source" ? [] : spans);
  showNotes(noted, data.remarks.filter((remark) => !chosen || sites.has(remark.site)));
  offerTiles(ops.filter((op) => data.tiles[op]));
}

function underline(spans) {
  for (const old of document.querySelectorAll(".underline")) old.remove();
  for (const [row, start, end] of spans) {
    // An invisible twin of the line, so that it wraps alike.
    const text = [...data.source[row].tokens.filter((_, n) => n % 2).join("")];
    const part = (...range) => text.slice(...range).join("");
    const twin = make("div", "underline", part(0, start), make("u", "", part(start, end)), part(end));
    twin.ariaHidden = true;
    panes.source.rows[row].append(twin);
  }
}

function showNotes(ops, remarks) {
  const link = (item, pane, index) => {
    item.classList.add("link");
    item.onclick = () => select(pane, index);
    return item;
  };
  const isNew = (remark, n) => remarks.findIndex((other) =>
    ["place", "missed", "reason"].every((key) => other[key] === remark[key])) === n;
  const items = remarks.filter(isNew).map(({ site, place, missed, reason, remedy }) => {
    const title = make("b", "", `Not taken: ${missed}${place ? ` (${place})` : ""}`);
    const item = make("li", "missed", title, make("small", "", `Why: ${reason}`), make("small", "", `Try: ${remedy}`));
    return place ? link(item, panes.source, data.sites[site].at(-1)[0]) : item;
  });
  const isFirst = (op) => !ops.some((other) => other < op && data.notes[other] === data.notes[op]
    && data.scheduled[other].site === data.scheduled[op].site);
  for (const op of ops.filter(isFirst)) {
    const [what, ...how] = data.notes[op].split(": ");
    items.push(link(make("li", "", make("b", "", what), `: ${how.join(": ")}`), panes.scheduled, op));
  }
  if (!items.length) items.push(make("li", "", make("small", "", "No memory access, product or exchange between threads.")));
  byId("notes-title").textContent = chosen ? "How this line runs" : "How the kernel runs";
  byId("notes").replaceChildren(...items);
}

// A tile as a grid of cells, each with the first thread and the register that hold it.
class Picture {
  constructor({ shape, threads, registers }) {
    this.shape = shape;
    this.size = product(shape);
    this.columns = shape.findLast((size) => size > 1) ?? 1;
    this.isWrapped = this.columns === this.size && this.size > 32;
    if (this.isWrapped) this.columns = 2 ** Math.ceil(Math.log2(this.size) / 2 + 0.5);
    this.rows = Math.ceil(this.size / this.columns);
    this.thread = new Int16Array(this.size).fill(-1);
    this.register = new Int16Array(this.size);
    this.threads = product(threads.map(([size]) => size));
    this.copies = product(threads.map(([size, axis]) => (axis === null ? size : 1)));
    const offsets = this.positions(registers);
    this.positions(threads).forEach((start, thread) => offsets.forEach((offset, register) => {
      let cell = 0;
      for (let axis = 0; axis < shape.length; axis++) {
        if (start[axis] + offset[axis] >= shape[axis]) return;
        cell = cell * shape[axis] + start[axis] + offset[axis];
      }
      if (this.thread[cell] < 0) [this.thread[cell], this.register[cell]] = [thread, register];
    }));
  }

  positions(digits) {
    return digits.reduce(
      (lower, [size, axis, stride]) => Array.from({ length: size }, (_, digit) =>
        lower.map((at) => at.map((x, a) => (a === axis ? x + digit * stride : x)))).flat(),
      [this.shape.map(() => 0)],
    );
  }

  colour(cell, focus) {
    const thread = this.thread[cell];
    if (thread === this.thread[focus]) return "#3a2db8";
    const shade = 70 + ((thread * 3) % 4) * 4 + ((thread >> 2) % 2) * 3;
    return `hsl(${(215 + (thread >> 5) * 137.5) % 360} 70% ${shade}%)`;
  }

  draw(focus) {
    this.focus = focus;
    const [row, column] = [Math.floor(focus / this.columns), focus % this.columns];
    const zoom = surface("zoom"), whole = surface("whole");
    const across = Math.min(this.columns, Math.max(1, Math.floor(zoom.width / 26)));
    const down = Math.min(this.rows, Math.max(1, Math.floor(zoom.height / 18)));
    const left = Math.max(0, Math.min(column - (across >> 1), this.columns - across));
    const top = Math.max(0, Math.min(row - (down >> 1), this.rows - down));
    const [width, height] = [Math.min(zoom.width / across, 44), Math.min(zoom.height / down, 30)];
    Object.assign(zoom.pen, { font: "11px system-ui, sans-serif", textAlign: "center", textBaseline: "middle" });
    this.paint(zoom.pen, left, top, across, down, width, height, true);

    this.cell = [Math.min(whole.width / this.columns, 44), Math.min(whole.height / this.rows, 30)];
    this.paint(whole.pen, 0, 0, this.columns, this.rows, ...this.cell, false);
    whole.pen.strokeStyle = "#141a2b";
    const [x, y] = this.cell;
    if (across * down < this.size) whole.pen.strokeRect(left * x + 0.5, top * y + 0.5, across * x, down * y);

    const thread = this.thread[focus];
    const index = this.shape.map((size, axis) => Math.floor(focus / product(this.shape.slice(axis + 1))) % size);
    const copies = this.copies > 1 ? `, and in ${plural(this.copies - 1, "other thread")}` : "";
    const block = this.threads > data.threads ? `block ${Math.floor(thread / data.threads)}, ` : "";
    byId("holder").textContent = `[${index.join(", ")}] is in register ${this.register[focus]} of thread ${thread}`
      + ` (${block}warp ${(thread % data.threads) >> 5}, lane ${thread & 31})${copies}. Each warp has a hue, and this thread is dark.`
      + (this.isWrapped ? ` The axis wraps every ${this.columns}.` : "");
  }

  paint(pen, left, top, across, down, width, height, isNumbered) {
    const gap = Math.min(width, height) > 6 ? 1 : 0;
    // The focused thread goes on last, so that it shows even where cells are under a pixel wide.
    for (const isFocused of [false, true]) {
      for (let y = 0; y < down; y++) {
        for (let x = 0; x < across; x++) {
          const cell = (top + y) * this.columns + left + x;
          if (cell >= this.size || (this.thread[cell] === this.thread[this.focus]) !== isFocused) continue;
          const [x0, y0, x1, y1] = [x * width, y * height, (x + 1) * width, (y + 1) * height].map(Math.round);
          pen.fillStyle = this.colour(cell, this.focus);
          pen.fillRect(x0, y0, Math.max(x1 - x0 - gap, 1), Math.max(y1 - y0 - gap, 1));
          pen.fillStyle = isFocused ? "#fff" : "#1d2330";
          if (isNumbered) pen.fillText(this.thread[cell], (x0 + x1) / 2, (y0 + y1) / 2);
        }
      }
    }
  }

  point(x, y) {
    const [column, row] = [Math.floor(x / this.cell[0]), Math.floor(y / this.cell[1])];
    const cell = row * this.columns + column;
    if (column < this.columns && cell >= 0 && cell < this.size && cell !== this.focus) this.draw(cell);
  }
}

function surface(id) {
  const canvas = byId(id), { clientWidth: width, clientHeight: height } = canvas;
  [canvas.width, canvas.height] = [width * devicePixelRatio, height * devicePixelRatio];
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  return { pen, width, height };
}

let picture = null;

function offerTiles(ops) {
  const distinct = new Map();
  for (const op of ops) {
    const { op: kind, dtype, shape, threads, registers } = data.tiles[op];
    const key = JSON.stringify([shape, threads, registers]);
    if (!distinct.has(key)) distinct.set(key, new Option(`${dtype}[${shape.join(", ")}], ${kind} on line ${op + 1}`, op));
  }
  byId("tiles").replaceChildren(...distinct.values());
  byId("tiles").hidden = byId("pictures").hidden = !distinct.size;
  drawTile();
}

function drawTile() {
  const tile = data.tiles[byId("tiles").value];
  picture = tile && new Picture(tile);
  if (picture) picture.draw(0);
  else byId("holder").textContent = "No tile is in registers here.";
}

byId("tiles").onchange = drawTile;
byId("whole").onpointermove = (event) => picture.point(event.offsetX, event.offsetY);
new ResizeObserver(() => picture?.draw(picture.focus)).observe(byId("pictures"));

for (const [name, text] of Object.entries(data.resources)) byId("resources").append(make("dt", "", name), make("dd", "", text));
const flag = (site, name) => data.sites[site]?.forEach(([row]) => panes.source.rows[row].classList.add(name));
for (const op in data.notes) {
  panes.scheduled.rows[op].classList.add("noted");
  flag(data.scheduled[op].site, "noted");
}
for (const { site } of data.remarks) flag(site, "missed");

// A link can name a line, as in kernel.html#source-16.
const [name, number] = location.hash.slice(1).split("-");
const linked = panes[name]?.rows?.findIndex((row) => row.dataset.number === number) ?? -1;
select(linked < 0 ? panes.source : panes[name], linked < 0 ? null : linked);
