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
      const cell = this.cellOf(start.map((at, axis) => at + offset[axis]));
      if (cell !== null && this.thread[cell] < 0) [this.thread[cell], this.register[cell]] = [thread, register];
    }));
    this.focus = 0;
    this.centre = 0; // Of the magnifier.
    this.views = {};
  }

  positions(digits) {
    return digits.reduce(
      (lower, [size, axis, stride]) => Array.from({ length: size }, (_, digit) =>
        lower.map((at) => at.map((x, a) => (a === axis ? x + digit * stride : x)))).flat(),
      [this.shape.map(() => 0)],
    );
  }

  cellOf(index) {
    const isInside = index.length === this.shape.length && index.every((at, axis) => at < this.shape[axis]);
    return isInside ? index.reduce((cell, at, axis) => cell * this.shape[axis] + at, 0) : null;
  }

  indexOf(cell) {
    return this.shape.map((size, axis) => Math.floor(cell / product(this.shape.slice(axis + 1))) % size);
  }

  rowAndColumn(cell) {
    return [Math.floor(cell / this.columns), cell % this.columns];
  }

  nearest(row, column) {
    return Math.min(clamp(row, 0, this.rows - 1) * this.columns + clamp(column, 0, this.columns - 1), this.size - 1);
  }

  // Where cells are smaller than pixels, the first and last pixels still give the first and last cells.
  cellAt(id, x, y) {
    const { left, top, across, down, width, height } = this.views[id];
    const along = (at, size, count) =>
      clamp(size < 2 ? Math.round((at * (count - 1)) / (count * size - 1)) : Math.floor(at / size), 0, count - 1);
    return this.nearest(top + along(y, height, down), left + along(x, width, across));
  }

  colour(thread) {
    const shade = 70 + ((thread * 3) % 4) * 4 + ((thread >> 2) % 2) * 3;
    return `hsl(${(215 + (thread >> 5) * 137.5) % 360} 70% ${shade}%)`;
  }

  // A pixel for each cell, since filling a large tile's cells one by one lags behind the pointer.
  makeBitmap() {
    const swatch = new OffscreenCanvas(this.threads, 1).getContext("2d");
    for (let thread = 0; thread < this.threads; thread++) {
      swatch.fillStyle = this.colour(thread);
      swatch.fillRect(thread, 0, 1, 1);
    }
    const palette = new Uint32Array(swatch.getImageData(0, 0, this.threads, 1).data.buffer);
    const image = new ImageData(this.columns, this.rows), pixels = new Uint32Array(image.data.buffer);
    this.thread.forEach((thread, cell) => (pixels[cell] = palette[thread]));
    const bitmap = new OffscreenCanvas(this.columns, this.rows);
    bitmap.getContext("2d").putImageData(image, 0, 0);
    return bitmap;
  }

  draw() {
    const [row, column] = this.rowAndColumn(this.centre), { clientWidth, clientHeight } = byId("zoom");
    const across = clamp(Math.floor(clientWidth / (this.threads > 1000 ? 32 : 26)), 1, this.columns);
    const down = clamp(Math.floor(clientHeight / 16), 1, this.rows);
    const left = clamp(column - (across >> 1), 0, this.columns - across), top = clamp(row - (down >> 1), 0, this.rows - down);
    this.paint("zoom", { left, top, across, down })(...this.rowAndColumn(this.focus), 1, 1, "#ffb000", 2);
    const outline = this.paint("whole", { left: 0, top: 0, across: this.columns, down: this.rows });
    if (across * down < this.size) outline(top, left, down, across, "#141a2b", 1);
  }

  // Gives a function that outlines some of the cells.
  paint(id, { left, top, across, down }) {
    const canvas = byId(id), { clientWidth, clientHeight } = canvas, pen = canvas.getContext("2d");
    const [width, height] = [Math.min(clientWidth / across, 44), Math.min(clientHeight / down, 30)];
    this.views[id] = { left, top, across, down, width, height };
    [canvas.width, canvas.height] = [clientWidth * devicePixelRatio, clientHeight * devicePixelRatio];
    pen.scale(devicePixelRatio, devicePixelRatio);
    Object.assign(pen, { font: "11px system-ui, sans-serif", textAlign: "center", textBaseline: "middle" });
    const gap = Math.min(width, height) > 6 ? 1 : 0;
    pen.imageSmoothingEnabled = false;
    if (!gap) pen.drawImage((this.bitmap ??= this.makeBitmap()), left, top, across, down, 0, 0, across * width, down * height);
    for (let y = 0; y < down; y++) {
      for (let x = 0; x < across; x++) {
        const thread = this.thread[(top + y) * this.columns + left + x], isFocused = thread === this.thread[this.focus];
        if (thread === undefined || !(gap || isFocused)) continue;
        const [x0, y0, x1, y1] = [x * width, y * height, (x + 1) * width, (y + 1) * height].map(Math.round);
        pen.fillStyle = isFocused ? "#3a2db8" : this.colour(thread);
        pen.fillRect(x0, y0, Math.max(x1 - x0 - gap, 1), Math.max(y1 - y0 - gap, 1));
        pen.fillStyle = isFocused ? "#fff" : "#1d2330";
        if (id === "zoom") pen.fillText(thread, (x0 + x1) / 2, (y0 + y1) / 2);
      }
    }
    return (row, column, rows, columns, strokeStyle, lineWidth) => {
      Object.assign(pen, { strokeStyle, lineWidth });
      pen.strokeRect((column - left) * width + 0.5, (row - top) * height + 0.5, columns * width - 1, rows * height - 1);
    };
  }

  holder() {
    const thread = this.thread[this.focus];
    const block = this.threads > data.threads ? `block ${Math.floor(thread / data.threads)}, ` : "";
    const detail = make("span", "", `(${block}warp ${(thread % data.threads) >> 5}, lane ${thread & 31})`);
    return [`is in register ${this.register[this.focus]} of thread ${thread} `, detail];
  }

  legend() {
    return "Each warp has a hue, and this thread is dark."
      + (this.copies > 1 ? ` Each element is also in ${plural(this.copies - 1, "other thread")}.` : "")
      + (this.isWrapped ? ` The axis wraps every ${this.columns}.` : "");
  }
}
