// What the other scripts share. They all run as one, in the order that explorer.py gives.
const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const clamp = (value, low, high) => Math.max(low, Math.min(value, high));
const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);
const product = (numbers) => numbers.reduce((a, b) => a * b, 1);
const plural = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
const hasModifier = (event) => event.altKey || event.ctrlKey || event.metaKey;

// Strings become text nodes, so nothing from a kernel is ever read as markup.
function make(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children);
  return element;
}

// Selecting text also ends in a click, which this passes over.
function onPlainClick(element, act) {
  let start = null;
  element.onmousedown = (event) => (start = event);
  element.onclick = (event) => {
    const hasMoved = start && Math.hypot(event.clientX - start.clientX, event.clientY - start.clientY) > 2;
    if (getSelection().isCollapsed || !(hasMoved || event.shiftKey || event.detail > 1)) act(event);
  };
}
