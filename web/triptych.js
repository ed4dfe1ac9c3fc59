// Keeps what the nodes show equal to what the server says about the open workflow. The page remembers no run.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { addBadgeLayer, showBadges } from "./badges.js";
import { allPaths, describeWorkflow, idOf, rootGraph } from "./inputs.js";
import { claimWheel, setUpNode, showView, unfoldUsedFields } from "./nodes.js";

// The workflow is looked at this often, in ms, since no event tells of every edit.
const INTERVAL = 200;
const SERVERS_EVENTS = ["execution_cached", "status", "triptych.messages", "triptych.settings"];

let answered = { workflow: { inputs: {} }, messages: {} };
let isOutdated = true;
let isAsking = false;

async function send(workflow) {
  const answer = await api.fetchApi("/triptych/messages", { method: "POST", body: JSON.stringify(workflow) });
  return answer.ok ? answer.json() : {};
}

// One question at a time, so that an old answer never replaces a newer one. If ComfyUI is not running, a status
// event comes once it is back.
async function ask(workflow) {
  isOutdated = false;
  isAsking = true;
  answered = { workflow, messages: await send(workflow).catch(() => ({})) };
  isAsking = false;
  show(describeWorkflow());
}

function isWanted({ error, notices, report }) {
  if (error || notices.length) return true;
  return report.length > 0 && app.extensionManager.setting.get("Triptych.ShowReports") !== false;
}

// An answer holds only for the nodes that are as they were at the question, and the next one may take a while.
function show(workflow) {
  const byNode = new Map();
  const views = new Map();
  for (const path of allPaths()) {
    const [id, node] = [idOf(path), path.at(-1)];
    const holds = workflow.name === answered.workflow.name && workflow.inputs[id] === answered.workflow.inputs[id];
    const message = holds ? answered.messages[id] : undefined;
    views.set(node, message ?? views.get(node));
    unfoldUsedFields(node);
    if (!message || !isWanted(message)) continue;
    // A subgraph's node shows the messages inside it.
    for (const one of path) byNode.set(one, [...(byNode.get(one) ?? []), { ...message, title: node.title }]);
  }
  views.forEach((message, node) => showView(node, message));
  showBadges(byNode);
}

function update() {
  const workflow = describeWorkflow();
  if (!isAsking && (isOutdated || JSON.stringify(workflow) !== JSON.stringify(answered.workflow))) ask(workflow);
  show(workflow);
}

// The server learns which workflow a run is, and the inputs that its nodes had. Nothing is added to the run itself.
function followQueueing() {
  const queuePrompt = api.queuePrompt;
  api.queuePrompt = async function (number, submitted, ...others) {
    const described = Promise.resolve().then(describeWorkflow); // an error in it must not stop the run
    const isOpenWorkflow = submitted.workflow?.id === rootGraph().id;
    const answer = await queuePrompt.call(this, number, submitted, ...others);
    if (isOpenWorkflow) {
      described.then((workflow) => send({ ...workflow, queued: answer.prompt_id })).then(() => (isOutdated = true));
    }
    return answer;
  };
}

app.registerExtension({
  name: "triptych.messages",
  nodeCreated: setUpNode,
  loadedGraphNode: unfoldUsedFields,
  setup() {
    const href = new URL("triptych.css", import.meta.url);
    document.head.append(Object.assign(document.createElement("link"), { rel: "stylesheet", href }));
    addBadgeLayer();
    followQueueing();
    window.addEventListener("wheel", claimWheel, { capture: true });
    for (const event of SERVERS_EVENTS) api.addEventListener(event, () => (isOutdated = true));
    // Unlike refreshComboInNodes, which older pages have alone, this shows no toasts.
    api.addEventListener("triptych.saved", () => (app.reloadNodeDefs ?? app.refreshComboInNodes).call(app));
    setInterval(update, INTERVAL);
  },
});
