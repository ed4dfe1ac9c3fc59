// The switch in ComfyUI's Settings dialog. The server reads the saved value whenever a workflow is queued.
import { app } from "../../scripts/app.js";

app.registerExtension({
  name: "triptych.switch",
  settings: [
    {
      id: "Triptych.ReplaceLoaders",
      category: ["Triptych", "Text encoders", "ReplaceLoaders"],
      name: "Run ComfyUI's text-encoder loaders with Triptych",
      tooltip:
        "Your workflows stay as they are, and give the same results. Encoders load at once, " +
        "use little memory, and remember the prompts that they have seen.",
      type: "boolean",
      defaultValue: false,
    },
    {
      id: "Triptych.EncodeAhead",
      category: ["Triptych", "Text encoders", "EncodeAhead"],
      name: "Encode queued prompts together",
      tooltip:
        "While an encoder is at work on one prompt, it also does those that wait in the queue. " +
        "The results are the same. The running job waits a little longer, and the others much less.",
      type: "boolean",
      defaultValue: true,
    },
  ],
});
