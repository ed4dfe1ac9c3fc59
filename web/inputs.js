// The open workflow's nodes, and what goes into each. It only reads them: graphToPrompt would also roll {a|b} and
// upload pictures.
import { app } from "../../scripts/app.js";

export const rootGraph = () => app.rootGraph ?? app.graph;

/** Yield a path to each node: the subgraphs' nodes that it lies in, and then itself. */
export function* allPaths(graph = rootGraph(), outer = []) {
  for (const node of graph.nodes) {
    yield [...outer, node];
    if (node.subgraph) yield* allPaths(node.subgraph, [...outer, node]);
  }
}

/** In a run, node 3 inside subgraph node 12 has the id "12:3". */
export const idOf = (path) => path.map((node) => node.id).join(":");

// A seed changes by itself as soon as its run is queued, so it does not count.
function valueOf(widget) {
  const changesItself = widget?.linkedWidgets?.some(({ value }) => /^(randomize|increment|decrement)/.test(value));
  return changesItself ? null : widget?.value;
}

/** Return the {path, slot} of the output at which a link starts, or the {value} that a subgraph's node gives it. */
function originOf(outer, graph, link) {
  if (link.originIsIoNode) return sourceOf(outer, outer.at(-1).inputs[link.origin_slot]);
  const node = graph.getNodeById(link.origin_id);
  const path = [...outer, node];
  if (node.subgraph && node.mode === LiteGraph.ALWAYS) {
    const inner = node.subgraph.links.get(node.subgraph.outputs[link.origin_slot].linkIds[0]);
    return inner ? originOf(path, node.subgraph, inner) : {};
  }
  if (node.type === "PrimitiveNode") return { value: valueOf(node.widgets?.[0]) };
  const onward = node.isVirtualNode && !node.subgraph && node.getInputLink(link.origin_slot); // a reroute, or Get
  return onward ? originOf(outer, graph, onward) : { path, slot: link.origin_slot };
}

/** Return what an input of the path's node gets: the {path, slot} of another node's output, or a {value}. */
export function sourceOf(path, input) {
  const node = path.at(-1);
  const widget = node.getWidgetFromSlot(input);
  const link = node.graph.links.get(input.link);
  const source = link ? originOf(path.slice(0, -1), node.graph, link) : { value: widget?.value };
  return source.path || valueOf(widget) !== null ? source : {};
}

// FNV-1a
function hash(text) {
  let value = 0x811c9dc5;
  for (let index = 0; index < text.length; index++) value = Math.imul(value ^ text.charCodeAt(index), 0x01000193);
  return value;
}

/** Return the workflow's name, and for each node a hash of its inputs and of those of every node before it. */
export function describeWorkflow() {
  const inputs = {};
  function hashOf(path) {
    const [id, node] = [idOf(path), path.at(-1)];
    if (id in inputs) return inputs[id];
    inputs[id] = 0; // ends a loop
    const sources = node.inputs.map((input) => sourceOf(path, input));
    const given = sources.map((source) => (source.path ? [hashOf(source.path), source.slot] : source.value));
    inputs[id] = hash(JSON.stringify([node.type, path.map(({ mode }) => mode), given]));
    return inputs[id];
  }
  for (const path of allPaths()) hashOf(path);
  // A new workflow may get the path of one that was closed, and two copies of a template have one id.
  return { name: `${app.extensionManager.workflow.activeWorkflow?.path} ${rootGraph().id}`, inputs };
}
