// With Make Slider bypassed or muted its link is left out of the run, and the file that it overrode must stay unused.
import { app } from "../../scripts/app.js";
import { allPaths, idOf, sourceOf } from "./inputs.js";

app.registerExtension({
  name: "triptych.sliders",
  setup() {
    const graphToPrompt = app.graphToPrompt;
    app.graphToPrompt = async function (...args) {
      const submitted = await graphToPrompt.apply(this, args);
      for (const path of allPaths(args[0])) {
        const node = submitted.output[idOf(path)];
        if (node?.class_type !== "TriptychApplySlider") continue;
        const socket = path.at(-1).inputs.find(({ name }) => name === "slider");
        if (socket && sourceOf(path, socket).path) node.inputs.name = "none";
      }
      return submitted;
    };
  },
});
