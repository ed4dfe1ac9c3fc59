// Triptych's own nodes: the size that they are made with, the views of Inspect and Compare, and Encode's folded fields.
import { element } from "./controls.js";
import { resultView } from "./views.js";

const LEAST_WIDTH = 340; // which shows a usual file's name whole
const SIZES = { TriptychEncode: [400, 240], TriptychInspect: [420, 480], TriptychCompare: [440, 480] };
const HINTS = {
  TriptychInspect: "Run the workflow to see how each encoder reads this prompt.",
  TriptychCompare: "Run the workflow to see how far the two encoders are apart.",
};
const PROMPT_HEIGHT = 90; // above a view, which gets the rest of the node
const SINGLE_ENCODERS_FIELD = /_(text|strength)$/;

const views = new WeakMap(); // by node: {content, shown}

function addView(node) {
  const content = element("view");
  node.widgets.find((widget) => widget.element).options.getMaxHeight = () => PROMPT_HEIGHT;
  const options = { serialize: false, hideInPanel: true };
  const widget = node.addDOMWidget("view", "triptych", element("frame", content), options);
  widget.serialize = false;
  views.set(node, { content, shown: null });
  showView(node);
}

/** The wheel scrolls a view that overflows, and otherwise zooms the graph as usual. */
export function claimWheel(event) {
  const view = event.target.closest?.(".triptych-view");
  if (view && view.scrollHeight > view.clientHeight && !event.ctrlKey) event.stopPropagation();
}

/** Make the view of Inspect or Compare show this message, or a hint if there is none. */
export function showView(node, message) {
  const view = views.get(node);
  if (!view || view.shown === JSON.stringify(message)) return; // keeps the user's scrolling and selection
  view.shown = JSON.stringify(message);
  view.content.replaceChildren(...(message ? resultView(message) : [element("hint", HINTS[node.comfyClass])]));
}

// The canvas reads the first flag, and Nodes 2.0 the second.
function setFolded(widget, isFolded) {
  widget.advanced = isFolded;
  widget.options.advanced = isFolded;
}

/** Bring each of Encode's fields that has a value or a link out from behind ComfyUI's Show Advanced. */
export function unfoldUsedFields(node) {
  if (node.comfyClass !== "TriptychEncode") return;
  for (const widget of node.widgets.filter(({ advanced }) => advanced)) {
    const isLinked = node.inputs.some(({ name, link }) => name === widget.name && link != null);
    if (!isLinked && widget.value === (widget.name.endsWith("text") ? "" : 1)) continue;
    setFolded(widget, false);
    // Nodes 2.0 of version 1.49 looks at the flags again only when this changes.
    const { showAdvanced } = node;
    node.showAdvanced = !showAdvanced;
    node.showAdvanced = showAdvanced;
    node.setDirtyCanvas(true, true);
  }
}

function foldFields(node) {
  for (const widget of node.widgets.filter(({ name }) => SINGLE_ENCODERS_FIELD.test(name))) setFolded(widget, true);
  // The canvas would leave an empty row for each folded field.
  node.getLayoutWidgets = () => node.widgets.filter((one) => !one.hidden && (node.showAdvanced || !one.advanced));
}

export function setUpNode(node) {
  if (!node.comfyClass?.startsWith("Triptych")) return;
  if (node.comfyClass in HINTS) addView(node);
  if (node.comfyClass === "TriptychEncode") foldFields(node);
  node.setSize(SIZES[node.comfyClass] ?? [Math.max(node.size[0], LEAST_WIDTH), node.size[1]]);
}
