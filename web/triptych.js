// Keeps every node's panel equal to what the server says about the latest run of the open workflow.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { addStyle, claimWheel, draw, followResizing, saveOwnSize } from "./panel.js";
import { forgetRuns, noteQueued, noteRefused, recordOf } from "./runs.js";

const SAVERS = ["TriptychSaveEncoder", "TriptychMakeSlider"];
const messagesOf = new Map(); // by workflow: {node id in the run: message}
const finished = new Set(); // runs whose messages can only change with a setting
let asking = false;
let askAgain = false;

const rootGraph = () => app.rootGraph ?? app.graph;
// A new workflow may get the name of one that was closed.
const openWorkflow = () => `${app.extensionManager.workflow.activeWorkflow?.path} ${rootGraph().id}`;

// In a run, node 3 inside subgraph node 12 has the id "12:3". One subgraph may stand behind several nodes.
function* nodesWithIds(graph, prefix = "") {
  for (const node of graph.nodes) {
    const id = `${prefix}${node.id}`;
    yield [node, id];
    if (node.subgraph) yield* nodesWithIds(node.subgraph, `${id}:`);
  }
}

function urgency({ error, notices }) {
  if (error) return 2;
  return notices.length ? 1 : 0;
}

// The setting leaves the report of a node that is there for its report, such as Triptych Compare.
function wanted(node, { error, notices = [], report = [], tokens = [], charts = [] }) {
  const isItsResult = /^Triptych(Compare|Inspect|SaveEncoder|MakeSlider)/.test(node.type);
  const showsReport = isItsResult || app.extensionManager.setting.get("Triptych.ShowReports") !== false;
  return { error, notices, report: showsReport ? report : [], tokens, charts };
}

function redraw() {
  const outdated = recordOf(openWorkflow())?.outdated;
  const nodes = new Map([...nodesWithIds(rootGraph())].map(([node, id]) => [id, node]));
  const shown = new Map([...nodes.values()].map((node) => [node, new Map()]));
  const add = (node, message) => shown.get(node).set(JSON.stringify(message), message);
  for (const [id, given] of Object.entries(messagesOf.get(openWorkflow()) ?? {})) {
    const node = nodes.get(id);
    if (!node || (outdated && (given.error || outdated.includes(id)))) continue; // a file may have been put right
    const message = wanted(node, given);
    const { error, notices, report, tokens, charts } = message;
    const hasText = error || notices.length || report.length;
    if (hasText || tokens.length || charts.length) add(node, message);
    // A subgraph's node shows the messages inside it too, except for token views.
    const path = id.split(":");
    for (let depth = 1; hasText && depth < path.length; depth++) {
      add(nodes.get(path.slice(0, depth).join(":")), { title: node.title, error, notices, report });
    }
  }
  for (const [node, own] of shown) {
    draw(node, [...own.values()].sort((a, b) => urgency(b) - urgency(a)));
  }
}

// A workflow's runs start in their order, so the one before the first that waits is the latest.
async function askServer() {
  const workflow = openWorkflow();
  const started = [];
  for (const run of recordOf(workflow)?.runs ?? []) {
    if (!finished.has(run)) {
      const answer = await (await api.fetchApi(`/triptych/messages/${encodeURIComponent(run)}`)).json();
      if (answer.waiting) break;
      if (answer.finished) finished.add(run);
      if (answer.finished && !answer.known) {
        started.unshift(run); // it was taken out of the queue, or ComfyUI has been restarted
        continue;
      }
      messagesOf.set(workflow, answer.nodes);
    }
    started.push(run);
  }
  if (started.length > 1) forgetRuns(workflow, started.slice(0, -1));
  redraw();
}

// One question at a time, so that an old answer never replaces a newer one.
async function refresh() {
  askAgain = true;
  if (asking) return;
  asking = true;
  try {
    while (askAgain) {
      askAgain = false;
      await askServer();
    }
  } catch {
    // ComfyUI is not running. The page asks again when it is back.
  } finally {
    asking = false;
  }
}

// Events name a run but not its workflow, and the user may be in another tab by then.
function followQueueing() {
  const queuePrompt = api.queuePrompt;
  api.queuePrompt = async function (number, submitted, ...others) {
    const workflow = openWorkflow();
    try {
      const answer = await queuePrompt.call(this, number, submitted, ...others);
      if (answer?.prompt_id) noteQueued(workflow, answer.prompt_id, submitted.output);
      return answer;
    } catch (refusal) {
      noteRefused(workflow, submitted.output);
      throw refusal;
    } finally {
      refresh();
    }
  };
}

// The server reads the saved value, so it is asked only once the saving is done.
function followSettings() {
  const storeSetting = api.storeSetting;
  api.storeSetting = async function (id, ...others) {
    const answer = await storeSetting.call(this, id, ...others);
    if (id.startsWith("Triptych.")) {
      finished.clear();
      refresh();
      window.dispatchEvent(new Event("triptych.settings"));
    }
    return answer;
  };
}

app.registerExtension({
  name: "triptych.messages",
  setup() {
    addStyle();
    followQueueing();
    followSettings();
    window.addEventListener("wheel", claimWheel, { capture: true });
    window.addEventListener("pointerdown", followResizing, { capture: true });
    // A tab that had to be read from the disk is settled later than afterConfigureGraph expects.
    app.extensionManager.workflow.$onAction?.(({ name, after }) => name === "openWorkflow" && after(refresh));
    // By execution_cached the server knows which results it will reuse. A status follows the end of every run.
    for (const event of ["execution_cached", "triptych.messages", "status"]) api.addEventListener(event, refresh);
    api.addEventListener("executed", ({ detail }) => {
      const [node] = [...nodesWithIds(rootGraph())].find(([, id]) => id === String(detail.node)) ?? [];
      if (SAVERS.includes(node?.type)) app.refreshComboInNodes();
    });
    refresh();
  },
  // Another tab or an undo builds the nodes anew. Which tab is open is settled just after this call.
  afterConfigureGraph() {
    setTimeout(refresh);
  },
  nodeCreated: saveOwnSize,
});
