// Hiding, resizing and wrapping the panes.
const NARROWEST = 130;

function keepingPlaces(change) {
  const restorers = Object.values(panes).map((pane) => pane.place());
  change();
  for (const restore of restorers) restore();
}

// `flip` changes the view, and says whether the switch is now on.
function addSwitch(name, isOn, flip) {
  const button = make("button", "switch", name);
  button.ariaPressed = isOn;
  button.onclick = () => keepingPlaces(() => (button.ariaPressed = flip()));
  document.querySelector("nav").append(button);
}

// It moves width between `pane` and the next one that is shown.
function addDivider(pane) {
  const bar = make("div", "divider");
  Object.assign(bar, { tabIndex: 0, role: "separator", ariaOrientation: "vertical", ariaLabel: `Width of ${pane.title}` });
  const resize = (width) => keepingPlaces(() => {
    const pair = shownPanes().slice(shownPanes().indexOf(pane)).slice(0, 2).map((each) => each.section);
    const room = sum(pair.map((section) => section.offsetWidth));
    const growth = sum(pair.map((section) => Number(getComputedStyle(section).flexGrow)));
    const share = clamp(width, NARROWEST, room - NARROWEST) / room;
    [pair[0].style.flexGrow, pair[1].style.flexGrow] = [growth * share, growth * (1 - share)];
  });
  bar.onpointerdown = (down) => {
    const width = pane.section.offsetWidth;
    bar.setPointerCapture(down.pointerId);
    bar.onpointermove = (move) => resize(width + move.clientX - down.clientX);
  };
  bar.onlostpointercapture = () => (bar.onpointermove = null);
  bar.onkeydown = (event) => {
    const step = { ArrowLeft: -40, ArrowRight: 40 }[event.key];
    if (!step || hasModifier(event)) return;
    event.preventDefault();
    resize(pane.section.offsetWidth + step);
  };
  new ResizeObserver(() => (bar.ariaValueNow = Math.round((100 * pane.section.offsetWidth) / innerWidth))).observe(pane.section);
  pane.section.after(bar);
}

for (const pane of Object.values(panes)) {
  addDivider(pane);
  addSwitch(pane.title, true, () => {
    pane.section.hidden = !pane.section.hidden && shownPanes().length > 1;
    return !pane.section.hidden;
  });
}
addSwitch("Wrap", false, () => document.body.classList.toggle("wrapped"));
