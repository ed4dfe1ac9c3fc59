// Shows what Triptych's nodes report. Prompt text is only ever assigned as text, never as markup.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

const STYLE = `
.triptych-panel { overflow: auto; box-sizing: border-box; padding: 4px 6px; border-radius: 4px; font: 11px/1.4 sans-serif;
  color: var(--input-text, #ddd); background: var(--comfy-input-bg, #222); white-space: pre-wrap; user-select: text; }
.triptych-name { font-weight: bold; margin-top: 3px; }
.triptych-chunk { display: flex; flex-wrap: wrap; gap: 2px; margin: 2px 0; padding: 3px; border: 1px solid #888;
  border-radius: 4px; }
.triptych-token { padding: 0 3px; border-radius: 3px; background: #8883; }
.triptych-control, .triptych-padding { opacity: 0.55; }
.triptych-embedding { outline: 1px solid #b58cff; }
.triptych-ignored { outline: 1px dashed #b58cff; text-decoration: line-through; }
.triptych-unreadable { outline: 1px solid #f55; text-decoration: underline wavy #f55; }
.triptych-notice { color: #e0a030; }
.triptych-error { color: #ff6b6b; }
`;

function element(kind, text = "") {
  const made = document.createElement("div");
  made.className = kind.split(" ").map((name) => `triptych-${name}`).join(" ");
  made.textContent = text;
  return made;
}

function token({ text, weight, kind }) {
  const rounded = Number(weight.toPrecision(3));
  const label = text.replaceAll("\n", "↵").trim() || "·";
  const made = element(`token ${kind}`, weight === 1 ? label : `${label} ×${rounded}`);
  made.title = `${kind}, weight ${rounded}`;
  if (weight !== 1) {
    const depth = Math.min(0.85, 0.25 + Math.abs(weight - 1));
    made.style.background = `rgba(${weight > 1 ? "225, 110, 20" : "40, 120, 230"}, ${depth})`;
  }
  return made;
}

function tokenView({ encoders, notices }) {
  const parts = encoders.flatMap(({ name, chunks }) => [
    element("name", `${name}: ${chunks.reduce((count, chunk) => count + chunk.tokens.length, 0)} tokens`),
    ...chunks.map(({ tokens, padding }) => {
      const chunk = element("chunk");
      chunk.append(...tokens.map(token));
      if (padding) chunk.append(element("padding", `+${padding} padding`));
      return chunk;
    }),
  ]);
  return [...parts, ...notices.map((notice) => element("notice", `Notice: ${notice}`))];
}

function show(node, parts, height) {
  if (!node.triptychPanel) {
    node.triptychPanel = element("panel");
    const options = { serialize: false, getMinHeight: () => node.triptychHeight };
    node.addDOMWidget("triptych_report", "triptych_report", node.triptychPanel, options).serialize = false;
  }
  node.triptychHeight = height;
  node.triptychPanel.replaceChildren(...parts);
  node.setSize([node.size[0], Math.max(node.size[1], node.computeSize()[1])]);
  node.setDirtyCanvas(true, true);
}

function report(node, text) {
  const lines = text.split("\n");
  const kind = (line) => /^(Notice|Error):/.exec(line)?.[1].toLowerCase() ?? "line";
  const rows = lines.reduce((count, line) => count + Math.ceil((line.length * 5.8 + 1) / (node.size[0] - 32)), 0);
  show(node, lines.map((line) => element(kind(line), line)), Math.min(220, 30 + 16 * rows));
}

app.registerExtension({
  name: "triptych.reports",
  init() {
    document.head.append(Object.assign(document.createElement("style"), { textContent: STYLE }));
    // ComfyUI's toast omits an error's text, and the node would go on showing its last success.
    api.addEventListener("execution_error", ({ detail }) => {
      const node = app.graph.getNodeById(detail.node_id);
      if (node?.type.startsWith("Triptych")) report(node, `Error: ${detail.exception_message.trim()}`);
    });
  },
  beforeRegisterNodeDef(nodeType, nodeData) {
    if (!nodeData.name.startsWith("Triptych")) return;
    const onExecuted = nodeType.prototype.onExecuted;
    nodeType.prototype.onExecuted = function (output) {
      onExecuted?.apply(this, arguments);
      if (output?.triptych_tokens) {
        show(this, output.triptych_tokens.flatMap(tokenView), 260);
      } else if (output?.text) {
        report(this, output.text.join("\n"));
      }
    };
  },
});
