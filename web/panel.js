// Draws messages on a node. Their text is only ever assigned as text, never as markup.
import { app } from "../../scripts/app.js";
import { chartView } from "./chart.js";

const WIDGET = "triptych_report";
const MARGIN = 6;
const SPACING = 4; // between widgets
const MIN_WIDTH = 300; // of a node with a panel
const SETTLING_TIME = 250; // ms
const MAX_HEIGHT = 240; // what is longer scrolls
// A line or two takes its room from a large prompt box, so that the node does not grow over its neighbours.
const SHORT = 44;
const SPARED = 30; // what that box keeps beyond its least height

// The panel brings its own background, so that its contrast holds on any node colour and in any palette.
const STYLE = `
.triptych-panel { --text: #1c1c1c; --paper: #f6f6f6; --notice: #7a4700; --error: #b00020; --faint: #555;
  --more: 255, 170, 90; --less: 130, 180, 255; --embedding: #6a35c2; }
.triptych-dark .triptych-panel { --text: #e6e6e6; --paper: #1e1e1e; --notice: #f0b850; --error: #ff9090; --faint: #b4b4b4;
  --more: 150, 70, 0; --less: 20, 85, 180; --embedding: #b58cff; }
.triptych-panel { position: relative; width: 100%; height: 100%; }
.triptych-content { position: absolute; inset: 0; overflow: auto; box-sizing: border-box; padding: 4px 6px;
  border-radius: 4px; outline: none; font: 11px/1.4 sans-serif; color: var(--text); background: var(--paper);
  white-space: pre-wrap; overflow-wrap: anywhere; user-select: text; cursor: text; }
.triptych-maker { float: right; margin-left: 8px; font-weight: bold; color: var(--faint); }
.triptych-name { font-weight: bold; }
.triptych-name:not(:first-child) { margin-top: 3px; }
.triptych-chunk { display: flex; flex-wrap: wrap; gap: 2px; margin: 2px 0; padding: 3px; border: 1px solid #888;
  border-radius: 4px; }
.triptych-token { padding: 0 3px; border-radius: 3px; background: #8882; }
.triptych-control, .triptych-padding { color: var(--faint); }
.triptych-embedding { outline: 1px solid var(--embedding); }
.triptych-ignored { outline: 1px dashed var(--embedding); text-decoration: line-through; }
.triptych-unreadable { outline: 1px solid var(--error); text-decoration: underline wavy var(--error); }
.triptych-notice { color: var(--notice); }
.triptych-error { color: var(--error); }
`;

const panels = new WeakMap(); // by node
const settling = new WeakMap(); // the own size of a node whose panel has only just gone

// Older pages mark a dark palette with a class, and newer ones only set color-scheme.
function followTheme() {
  const isDark = document.querySelector(".dark-theme") || getComputedStyle(document.body).colorScheme === "dark";
  document.documentElement.classList.toggle("triptych-dark", Boolean(isDark));
}

export function addStyle() {
  document.head.append(Object.assign(document.createElement("style"), { textContent: STYLE }));
  const observer = new MutationObserver(followTheme);
  for (const marked of [document.documentElement, document.body]) observer.observe(marked, { attributes: true });
  followTheme();
}

function element(kinds, text = "", children = []) {
  const made = document.createElement("div");
  made.className = kinds.split(" ").map((kind) => `triptych-${kind}`).join(" ");
  made.textContent = text;
  for (const child of children) made.append(child);
  return made;
}

function chip({ text, weight, kind, count = 1 }) {
  const rounded = Number(weight.toPrecision(3));
  const label = text.replaceAll("\n", "↵").trim() || "·";
  const made = element(`token ${kind}`, weight === 1 ? label : `${label} ×${rounded}`);
  made.title = `${kind}, weight ${rounded}` + (count > 1 ? `, ${count} tokens` : "");
  if (weight !== 1) {
    const depth = Math.min(1, 0.4 + Math.abs(weight - 1));
    made.style.background = `rgba(var(${weight > 1 ? "--more" : "--less"}), ${depth})`;
  }
  return made;
}

function encoderView({ name, chunks }) {
  const total = chunks.flatMap((chunk) => chunk.tokens).reduce((sum, { count = 1 }) => sum + count, 0);
  const boxes = chunks.map(({ tokens, padding }) => {
    const rest = padding ? [element("padding", `+${padding} padding`)] : [];
    return element("chunk", "", [...tokens.map(chip), ...rest]);
  });
  return [element("name", `${name}: ${total} tokens`), ...boxes];
}

function messageView({ title, error, notices = [], report = [], tokens = [], charts = [] }) {
  return [
    ...(title ? [element("name", title)] : []),
    ...(error ? [element("error", `Error: ${error}`)] : []),
    ...notices.map((notice) => element("notice", `Notice: ${notice}`)),
    ...report.map((line) => element("line", line)),
    ...tokens.flatMap(encoderView),
    ...charts.flatMap(chartView),
  ];
}

// Measured on a copy, since the node may be off the screen or not drawn yet.
function heightOf(root, width) {
  const copy = root.cloneNode(true);
  copy.style.cssText = `position: fixed; visibility: hidden; height: auto; width: ${width}px`;
  copy.firstChild.style.position = "static";
  document.body.append(copy);
  const height = copy.offsetHeight;
  copy.remove();
  return height;
}

function addPanel(node) {
  const content = element("content");
  const root = element("panel", "", [content]);
  const panel = { root, content, height: 0, ownSize: ownSize(node), leastHeight: node.computeSize()[1] };
  settling.delete(node);
  const options = {
    serialize: false,
    margin: MARGIN,
    getMinHeight: () => panel.height + 2 * MARGIN,
    getMaxHeight: () => panel.height + 2 * MARGIN,
  };
  panel.widget = node.addDOMWidget(WIDGET, WIDGET, panel.root, options);
  panel.widget.serialize = false;
  panels.set(node, panel);
  return panel;
}

/** The wheel scrolls a panel that overflows, and otherwise zooms the canvas as usual. */
export function claimWheel(event) {
  const content = event.target.closest?.(".triptych-content");
  if (content && content.scrollHeight > content.clientHeight && !event.ctrlKey) event.stopPropagation();
}

// A node grows by its panel, so that its own widgets keep their room. This is its size without.
const ownSize = (node) => [...(panels.get(node)?.ownSize ?? settling.get(node) ?? node.size)];

/** What the user drags a node by counts as its own size. Nodes 2.0 resizes nodes by itself too, which does not. */
export function followResizing() {
  const nodes = (app.canvas.graph?.nodes ?? []).filter((node) => panels.has(node));
  const before = nodes.map((node) => [node, panels.get(node).drawn, [...node.size]]);
  function released() {
    for (const [node, drawn, size] of before) {
      const panel = panels.get(node);
      if (panel?.drawn !== drawn) continue; // it was resized for a new message
      panel.ownSize = panel.ownSize.map((length, axis) => Math.max(length + node.size[axis] - size[axis], 0));
    }
  }
  window.addEventListener("pointerup", released, { capture: true, once: true });
}

/** Have the node saved at its own size. */
export function saveOwnSize(node) {
  const onSerialize = node.onSerialize;
  node.onSerialize = function (saved, ...others) {
    if (panels.has(this) || settling.has(this)) saved.size = ownSize(this);
    return onSerialize?.call(this, saved, ...others);
  };
}

// A classic node's panel is put in its place when the canvas is drawn, once the page has taken the widget up.
function resize(node, size) {
  node.setSize(size);
  node.setDirtyCanvas(true, true);
  requestAnimationFrame(() => app.canvas.draw(true, true));
}

function removePanel(node, panel) {
  const own = ownSize(node);
  panels.delete(node);
  panel.widget.onRemove?.();
  node.removeWidget(panel.widget);
  resize(node, own);
  // Nodes 2.0 measures the node once more as the panel goes, and would keep that height.
  settling.set(node, own);
  setTimeout(() => {
    if (settling.get(node) !== own) return;
    settling.delete(node);
    resize(node, own);
  }, SETTLING_TIME);
}

/** Make the node show these messages and no others. */
export function draw(node, messages) {
  let panel = panels.get(node);
  if (!messages.length) {
    if (panel) removePanel(node, panel);
    return;
  }
  const drawn = JSON.stringify(messages);
  if (panel?.drawn === drawn) return; // keeps the user's scrolling and selection
  const own = ownSize(node);
  panel ??= addPanel(node);
  panel.drawn = drawn;
  panel.content.replaceChildren(element("maker", "Triptych"), ...messages.flatMap(messageView));
  panel.content.scrollTop = 0;
  const height = heightOf(panel.root, Math.max(own[0], MIN_WIDTH) - 48) + 2; // Nodes 2.0 has the wider margins
  panel.height = Math.min(height, MAX_HEIGHT);
  panel.root.style.minHeight = `${panel.height}px`;
  const room = panel.height + 2 * MARGIN + SPACING;
  const fitsInside = panel.height <= SHORT && own[1] - room >= panel.leastHeight + SPARED;
  resize(node, [Math.max(own[0], MIN_WIDTH), fitsInside ? own[1] : own[1] + room]);
}
