// Choosing a tile to draw, and an element of it: by pointer, by key or by index.
const layoutKey = ({ shape, threads, registers }) => JSON.stringify([shape, threads, registers]);
let picture = null, drawnKey = null, isPinned = false;

// Each name is offered once for each of its layouts. A tile with none is offered for a layout's sake.
function offerTiles(ops) {
  const tiles = ops.toSorted((a, b) => data.scheduled[b].rank - data.scheduled[a].rank).map((op) => [op, data.tiles[op]]);
  const named = new Set(tiles.filter(([, tile]) => tile.name).map(([, tile]) => layoutKey(tile)));
  const options = new Map();
  // The layout of the heaviest op comes first, with all of its names.
  for (const [op, tile] of [...Map.groupBy(tiles, ([, each]) => layoutKey(each)).values()].flat()) {
    const key = tile.name + layoutKey(tile);
    if (options.has(key) || (!tile.name && named.has(layoutKey(tile)))) continue;
    const label = `${tile.name || tile.maker}: ${tile.dtype}[${tile.shape.join(", ")}]${tile.place ? `, ${tile.place}` : ""}`;
    options.set(key, new Option(label, op));
  }
  byId("tiles").replaceChildren(...options.values());
  byId("tiles").hidden = byId("drawing").hidden = !options.size;
  byId("no-tile").hidden = options.size > 0;
  if (options.size) drawTile();
}

// A pin lasts as long as the layout is the same.
function drawTile() {
  const tile = data.tiles[byId("tiles").value];
  if (layoutKey(tile) === drawnKey) return;
  [picture, drawnKey] = [new Picture(tile), layoutKey(tile)];
  byId("legend").textContent = picture.legend();
  byId("index").style.width = `${tile.shape.join(", ").length + 3}ch`;
  setPinned(false);
  showElement(0);
}

function setPinned(isOn) {
  byId("pin").ariaPressed = isPinned = isOn;
}

function showElement(cell, { centre = cell, text = picture.indexOf(cell).join(", ") } = {}) {
  Object.assign(picture, { focus: cell, centre });
  Object.assign(byId("index"), { value: text, ariaInvalid: false });
  byId("holder").replaceChildren(...picture.holder());
  picture.draw();
}

for (const id of ["whole", "zoom"]) {
  // The magnifier stays still under the pointer, so that each of its cells can be reached.
  const point = (event) => {
    const cell = picture.cellAt(id, event.offsetX, event.offsetY), centre = id === "zoom" ? picture.centre : cell;
    if (cell !== picture.focus || byId("index").ariaInvalid === "true") showElement(cell, { centre });
  };
  byId(id).onpointermove = (event) => {
    if (!isPinned || byId(id).hasPointerCapture(event.pointerId)) point(event);
  };
  byId(id).onpointerdown = (event) => {
    byId(id).setPointerCapture(event.pointerId);
    setPinned(true);
    point(event);
  };
}

byId("pictures").onkeydown = (event) => {
  const step = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] }[event.key];
  if (!step || hasModifier(event)) return;
  event.preventDefault();
  setPinned(true);
  showElement(picture.nearest(...picture.rowAndColumn(picture.focus).map((at, axis) => at + step[axis])));
};

byId("index").oninput = ({ target }) => {
  const parts = target.value.split(/[\s,()[\]]+/).filter(Boolean);
  const cell = parts.every((part) => /^\d+$/.test(part)) ? picture.cellOf(parts.map(Number)) : null;
  setPinned(true);
  if (cell !== null) return showElement(cell, { text: target.value });
  target.ariaInvalid = true;
  const [first, last] = [0, picture.size - 1].map((end) => picture.indexOf(end).join(", "));
  byId("holder").textContent = `is no element: they run from [${first}] to [${last}]`;
};

byId("layout").onkeydown = (event) => {
  if (event.key !== "Escape" || !isPinned) return;
  event.stopPropagation();
  setPinned(false);
};
byId("pin").onclick = () => setPinned(!isPinned);
byId("tiles").onchange = drawTile;
new ResizeObserver(() => picture?.draw()).observe(byId("pictures"));
