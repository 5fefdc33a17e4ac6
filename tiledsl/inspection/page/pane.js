// One stage's text: its lit lines, the matches among them, and where it is scrolled to.
class Pane {
  constructor(section) {
    this.section = section;
    this.name = section.id;
    this.title = section.dataset.title;
    this.lines = data[this.name];
    this.lit = [];
    this.matches = [];
    this.current = null;
    this.underlined = [];

    this.list = make("div", "rows");
    this.rows = this.lines.map((line, index) => {
      const row = make("div", "row", ...this.tokens(index));
      row.dataset.number = line.number ?? index + 1;
      if (line.heading) this.list.append(make("div", "file", line.heading));
      return this.list.appendChild(row);
    });
    this.scroller = make("div", "scroller", this.list);
    Object.assign(this.scroller, { tabIndex: 0, role: "group", ariaLabel: this.title });
    this.counter = make("output", "");
    this.steppers = [["‹", "Previous match", -1], ["›", "Next match", 1]].map(([sign, label, step]) =>
      Object.assign(make("button", "", sign), { title: label, ariaLabel: label, onclick: () => this.step(step) }));
    this.marks = make("div", "marks");
    const stepper = make("span", "stepper", this.steppers[0], this.counter, this.steppers[1]);
    section.append(make("h2", "", make("span", "", this.title), stepper), this.scroller, this.marks);
    const observer = new ResizeObserver(() => this.drawMarks());
    for (const box of [this.list, this.scroller]) observer.observe(box);
  }

  // The line's nodes, cut where an underline starts or ends. Columns count code points.
  tokens(index, spans = []) {
    const { tokens } = this.lines[index], nodes = [];
    for (let i = 0, column = 0; i < tokens.length; i += 2) {
      const text = [...tokens[i + 1]];
      const cuts = [...new Set([0, ...spans.flat().map((at) => clamp(at - column, 0, text.length)), text.length])];
      cuts.sort((a, b) => a - b).slice(1).forEach((end, n) => {
        const piece = text.slice(cuts[n], end).join(""), at = column + cuts[n];
        if (spans.some(([from, to]) => from <= at && at < to)) nodes.push(make("u", tokens[i], piece));
        else nodes.push(tokens[i] ? make("span", tokens[i], piece) : piece);
      });
      column += text.length;
    }
    return nodes.length ? nodes : [make("br", "")]; // An empty row would be left out of a copy.
  }

  underline(spans) {
    const rows = spans.map(([row]) => row);
    for (const index of new Set([...this.underlined, ...rows])) {
      const own = spans.filter(([row]) => row === index).map((span) => span.slice(1));
      this.rows[index].replaceChildren(...this.tokens(index, own));
    }
    this.underlined = rows;
  }

  // The first of the heaviest.
  chief(indices) {
    const rank = (index) => this.lines[index].rank ?? 0;
    return indices.reduce((best, index) => (rank(index) > rank(best) ? index : best), indices[0] ?? null);
  }

  // A match is a run of lit lines, cut so that it has at most one access, reduction or product.
  light(isLit, chosen, hasChoice) {
    for (const index of this.lit) this.rows[index].classList.remove("lit", "chosen");
    this.lit = [...this.lines.keys()].filter((index) => index === chosen || isLit(this.lines[index], index));
    this.matches = [];
    let worker = null;
    this.lit.forEach((index, n) => {
      const line = this.lines[index], own = line.works ? (line.op ?? index) : null;
      if (this.lit[n - 1] !== index - 1 || (own !== null && worker !== null && own !== worker)) {
        this.matches.push([]);
        worker = null;
      }
      worker ??= own;
      this.matches.at(-1).push(index);
      this.rows[index].classList.add("lit");
    });
    this.rows[chosen]?.classList.add("chosen");
    this.counter.textContent = hasChoice ? "none" : "";
    for (const button of this.steppers) button.hidden = !this.lit.length;
    this.setCurrent(chosen ?? this.chief(this.lit));
    this.drawMarks();
  }

  get match() {
    return this.matches.findIndex((match) => match.includes(this.current));
  }

  setCurrent(index) {
    this.rows[this.current]?.classList.remove("current");
    this.current = index;
    if (index === null) return;
    this.rows[index].classList.add("current");
    this.counter.textContent = `${this.match + 1} of ${this.matches.length}`;
  }

  step(by) {
    if (!this.matches.length) return;
    this.setCurrent(this.chief(this.matches.at((this.match + by) % this.matches.length)));
    this.reveal();
  }

  drawMarks() {
    const { scrollHeight, clientHeight } = this.scroller;
    const rows = scrollHeight > clientHeight ? this.lit.map((index) => this.rows[index]) : [];
    const places = new Set(rows.map((row) => Math.floor((200 * row.offsetTop) / scrollHeight)));
    this.marks.replaceChildren(...[...places].map((place) => {
      const mark = make("i", "");
      mark.style.top = `${place / 2}%`;
      return mark;
    }));
  }

  // A wrapped row may be taller than the pane, and then its start is enough.
  isInView(index) {
    const row = this.rows[index], { scrollTop, clientHeight } = this.scroller;
    if (!row) return false;
    const top = row.offsetTop - scrollTop;
    return top > -1 && top + Math.min(row.offsetHeight, clientHeight / 2) < clientHeight + 1;
  }

  // Where an arrow key leads: on from the current line, unless that has been scrolled away.
  after(step) {
    if (this.isInView(this.current)) return clamp(this.current + step, 0, this.rows.length - 1);
    const shown = [...this.rows.keys()].filter((index) => this.isInView(index));
    return shown.at(step > 0 ? 0 : -1) ?? this.topRow();
  }

  topRow() {
    return Math.max(0, this.rows.findLastIndex((row) => row.offsetTop <= this.scroller.scrollTop));
  }

  // Scrolls the current line into view, and sideways to its expression or its op's name.
  reveal() {
    const row = this.rows[this.current], { scroller } = this;
    if (!row || this.section.hidden) return;
    const top = row.offsetTop - scroller.scrollTop;
    if (top < 0 || top + row.offsetHeight > scroller.clientHeight - 18) scroller.scrollTop = row.offsetTop - scroller.clientHeight / 3;
    const parts = this.name === "source" ? [...row.querySelectorAll("u")] : [row.querySelector(".nf") ?? []].flat();
    const gutter = parseFloat(getComputedStyle(row, "::before").width);
    const start = (parts[0]?.offsetLeft ?? 0) - gutter - 16;
    const end = parts.length ? parts.at(-1).offsetLeft + parts.at(-1).offsetWidth + 16 : 0;
    scroller.scrollLeft = Math.min(start, end - scroller.clientWidth);
  }

  // As little as it takes, for a reader who is moving line by line.
  nudge() {
    const { offsetTop, offsetHeight } = this.rows[this.current], { scroller } = this;
    scroller.scrollTop = Math.min(offsetTop, Math.max(scroller.scrollTop, offsetTop + offsetHeight - scroller.clientHeight));
  }

  // Gives a function that scrolls back to this place, once lines have changed their heights.
  place() {
    if (this.section.hidden || !this.rows.length) return () => this.reveal();
    const isCurrent = this.isInView(this.current), row = this.rows[isCurrent ? this.current : this.topRow()];
    const offset = row.offsetTop - this.scroller.scrollTop;
    return () => {
      this.scroller.scrollTop = row.offsetTop - Math.max(offset, 9 - row.offsetHeight);
      if (isCurrent) this.nudge();
    };
  }
}

const panes = Object.fromEntries([...document.querySelectorAll("main section")].map((s) => [s.id, new Pane(s)]));
const shownPanes = () => Object.values(panes).filter((pane) => !pane.section.hidden);
