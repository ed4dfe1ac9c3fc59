// With Make Slider bypassed or muted its link is left out of the run, and the file that it overrode must stay unused.
import { app } from "../../scripts/app.js";

const SUBGRAPH_INPUT = -10; // the id at which links from a subgraph's inputs start

/** Whether a node is connected to this input. `path` leads through the subgraphs' nodes down to the input's own. */
function isConnected(path, name) {
  const node = path.at(-1);
  const link = node.graph.links.get(node.inputs.find((input) => input.name === name)?.link);
  if (!link || Number(link.origin_id) !== SUBGRAPH_INPUT) return Boolean(link);
  return isConnected(path.slice(0, -1), node.graph.inputs[link.origin_slot].name);
}

function pathTo(root, id) {
  const path = [];
  for (const part of id.split(":")) path.push((path.at(-1)?.subgraph ?? root).getNodeById(part));
  return path;
}

app.registerExtension({
  name: "triptych.sliders",
  setup() {
    const graphToPrompt = app.graphToPrompt;
    app.graphToPrompt = async function (...args) {
      const submitted = await graphToPrompt.apply(this, args);
      for (const [id, { class_type, inputs }] of Object.entries(submitted.output)) {
        if (class_type !== "TriptychApplySlider") continue;
        const path = pathTo(args[0] ?? app.rootGraph ?? app.graph, id);
        if (path.every(Boolean) && isConnected(path, "slider")) inputs.name = "none";
      }
      return submitted;
    };
  },
});
