// A badge on a node's title, with a pop-up. They lie in a layer above the graph, so they take no room in the node.
// ComfyUI's own badges will not do: in Nodes 2.0 they can add a row to the node, and a collapsed node has none.
import { app } from "../../scripts/app.js";
import { button, copyButton, element } from "./controls.js";
import { textView } from "./views.js";

const INSET = 12; // of a badge from its node's left side
const SCREEN_MARGIN = 8;

const layer = element("layer");
const badges = new Map(); // by node: {root, label, popup, content}
const failedRuns = new Set(); // whose error has opened by itself

// Above the badge or else beside it, where it leaves the node's inputs free, and always wholly on the screen.
function placePopup({ label, popup }) {
  const { left, top, right } = label.getBoundingClientRect();
  const [width, height] = [popup.offsetWidth, popup.offsetHeight];
  const within = (start, room) => `${Math.max(SCREEN_MARGIN, Math.min(start, room - SCREEN_MARGIN))}px`;
  const fitsAbove = top - height >= SCREEN_MARGIN;
  popup.style.left = within(fitsAbove ? left : right, innerWidth - width);
  popup.style.top = within(top - height, innerHeight - height);
}

function place() {
  const { scale, offset } = app.canvas.ds;
  layer.style.transform = `scale(${scale}) translate(${offset[0]}px, ${offset[1]}px)`;
  for (const [node, badge] of badges) {
    badge.root.hidden = node.graph !== app.canvas.graph;
    badge.root.style.left = `${node.pos[0] + INSET}px`;
    badge.root.style.top = `${node.pos[1] - LiteGraph.NODE_TITLE_HEIGHT}px`;
    if (badge.popup.matches(":popover-open")) placePopup(badge);
  }
}

// One that is pinned stays until Escape, or a click elsewhere.
function open(badge, isPinned) {
  if (badge.popup.togglePopover(true)) badge.isPinned ||= isPinned;
  placePopup(badge);
}

function addBadge(node) {
  const label = button("", () => open(badge, true));
  const popup = Object.assign(element("popup"), { popover: "auto" });
  const badge = { root: element("badge", label, popup), label, popup };
  label.addEventListener("pointerenter", ({ buttons }) => buttons || open(badge, false));
  label.addEventListener("wheel", (event) => app.canvas.processMouseWheel(event));
  badge.root.addEventListener("pointerleave", () => badge.isPinned || popup.togglePopover(false));
  popup.addEventListener("pointerdown", () => (badge.isPinned = true));
  popup.addEventListener("beforetoggle", () => (badge.isPinned = false));
  layer.append(badge.root);
  badges.set(node, badge);
  return badge;
}

/** Return the badge's kind and text. An error comes before notices, and those before what the node did. */
function summary(messages) {
  const failed = messages.find(({ error }) => error);
  if (failed) return ["error", failed.error];
  const notices = messages.flatMap((message) => message.notices);
  if (notices.length > 1) return ["notice", `${notices.length} notices: ${notices[0]}`];
  if (notices.length) return ["notice", notices[0]];
  const texts = messages.map(({ badge }) => badge);
  return ["report", texts.filter((text, index) => /\d/.test(text) || texts.indexOf(text) === index).join(" · ")];
}

function fill(badge, messages) {
  [badge.root.dataset.kind, badge.label.textContent] = summary(messages);
  const urgency = ({ error, notices }) => (error ? 2 : Math.min(notices.length, 1));
  const sorted = messages.toSorted((a, b) => urgency(b) - urgency(a));
  const text = element("text", ...sorted.flatMap((message) => [element("name", message.title), ...textView(message)]));
  badge.popup.replaceChildren(text, element("footer", "Triptych", copyButton(text)));
}

/** Show these messages, by node, and no others. */
export function showBadges(byNode) {
  for (const [node, { root }] of badges) {
    if (byNode.has(node) && node.graph === app.canvas.graph) continue;
    root.remove();
    badges.delete(node);
  }
  for (const [node, messages] of byNode) {
    if (node.graph !== app.canvas.graph) continue;
    const badge = badges.get(node) ?? addBadge(node);
    const content = JSON.stringify(messages);
    if (badge.content !== content) fill(badge, messages); // otherwise the user's selection stays
    badge.content = content;
    const run = messages.find(({ error }) => error)?.run;
    if (run && !failedRuns.has(run)) open(badge, true);
    failedRuns.add(run);
  }
  place();
}

export function addBadgeLayer() {
  app.canvas.canvas.parentElement.append(layer);
  const onDrawForeground = app.canvas.onDrawForeground;
  app.canvas.onDrawForeground = function (...args) {
    place();
    return onDrawForeground?.apply(this, args);
  };
}
