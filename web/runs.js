// Which run is each workflow's latest. It is kept in the browser, so that it survives a reload. It holds no prompt.

const STORE = "Triptych.LatestRuns";
const MOST_WORKFLOWS = 32;
const MOST_RUNS = 200; // of one workflow, that have not started

function read() {
  try {
    return JSON.parse(localStorage.getItem(STORE)) ?? {};
  } catch {
    return {};
  }
}

const records = new Map(Object.entries(read()));

function save() {
  while (records.size > MOST_WORKFLOWS) records.delete(records.keys().next().value);
  try {
    localStorage.setItem(STORE, JSON.stringify(Object.fromEntries(records)));
  } catch {
    // The store is full or turned off, which only costs the messages after a reload.
  }
}

function hash(text) {
  let value = 0;
  for (let index = 0; index < text.length; index++) value = (Math.imul(value, 31) + text.charCodeAt(index)) | 0;
  return value;
}

/** For each node of a submitted graph, a number that changes with its inputs or those of a node before it. */
function signatures(graph) {
  const known = {};
  const of = (id) => {
    if (!(id in known)) {
      known[id] = 0; // ends a loop
      const isLink = (value) => Array.isArray(value) && value[0] in graph;
      const values = Object.values(graph[id].inputs).map((value) => (isLink(value) ? [of(value[0]), value[1]] : value));
      known[id] = hash(JSON.stringify([graph[id].class_type, values]));
    }
    return known[id];
  };
  Object.keys(graph).forEach(of);
  return known;
}

/** {runs: ids, the latest that has started first; signatures: of the last one queued; outdated: node ids, or null} */
export const recordOf = (workflow) => records.get(workflow);

export function noteQueued(workflow, run, graph) {
  const runs = [...(records.get(workflow)?.runs ?? []), run].slice(-MOST_RUNS);
  records.delete(workflow);
  records.set(workflow, { runs, signatures: signatures(graph), outdated: null });
  save();
}

/** ComfyUI has refused this graph. What was said about the nodes that differ in it may no longer be true. */
export function noteRefused(workflow, graph) {
  const record = records.get(workflow);
  if (!record) return;
  const now = signatures(graph);
  record.outdated = Object.keys(record.signatures).filter((id) => now[id] !== record.signatures[id]);
  save();
}

export function forgetRuns(workflow, runs) {
  const record = records.get(workflow);
  record.runs = record.runs.filter((run) => !runs.includes(run));
  save();
}
