// Settings > Triptych. The server reads the saved values whenever a workflow is queued.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { cacheView } from "./cache.js";
import { doctorView } from "./doctor.js";

const toggle = (defaultValue) => ({ type: "boolean", defaultValue });
const view = (type) => ({ type, defaultValue: "" });
// By section. Those that the server reads are marked.
const SETTINGS = {
  "Text encoders": {
    ReplaceLoaders: {
      name: "Run ComfyUI's text-encoder loaders with Triptych",
      tooltip:
        "Your workflows stay as they are, and give the same results. Encoders load at once, use little memory, " +
        "and remember the prompts that they have seen. Load Checkpoint's encoder is covered too.",
      ...toggle(false),
      isServers: true,
    },
    ReplaceGgufLoaders: {
      name:
        "Run ComfyUI-GGUF's text-encoder loaders with Triptych. Pictures change slightly, since Triptych does not " +
        "round the decoded weights to 16 bits",
      tooltip: "The same files, loaded at once and with the cache. Unet Loader (GGUF) stays as it is.",
      ...toggle(false),
      isServers: true,
    },
    StreamWeights: {
      name: "Stream the encoders' weights to the GPU",
      tooltip:
        "Each weight is read from its file when it is needed. That takes little RAM and VRAM, and leaves the " +
        "diffusion model on the GPU, but a new prompt may be slower. On a CPU, weights are always streamed.",
      ...toggle(false),
      isServers: true,
    },
    Fast: {
      name: "Use the CPU's quickest arithmetic. Results differ from ComfyUI's by about 1 to 2%",
      tooltip: "For encoders that run on a CPU with quicker arithmetic to offer. It has no effect on a GPU.",
      ...toggle(false),
      isServers: true,
    },
    EncodeAhead: {
      name: "Encode queued prompts while the encoder is on the GPU",
      tooltip:
        "Once ComfyUI has brought an encoder onto the GPU, it also does the prompts that wait in the queue. " +
        "The results are the same. The running job waits a little longer, and the others much less.",
      ...toggle(true),
      isServers: true,
    },
    ShowReports: {
      name: "Show on the nodes what Triptych did",
      tooltip: "A small badge on the title. Notices and errors are always shown.",
      ...toggle(true),
    },
  },
  Cache: {
    DiskCache: {
      name: "Keep encoded prompts on disk",
      tooltip: "A known prompt is then a cache hit after a restart too. The files can reveal your prompts.",
      ...toggle(true),
      isServers: true,
    },
    DiskCacheMiB: {
      name: "Most disk space for them, in MiB",
      tooltip: "Past this, those that were used longest ago are removed.",
      type: "number",
      attrs: { min: 0, max: 1_000_000, step: 256 },
      defaultValue: 2048,
      isServers: true,
    },
    CacheFigures: { name: "Hits and size", ...view(cacheView) },
  },
  Troubleshooting: {
    Doctor: {
      name: "Check this computer",
      tooltip:
        "Tests your GPU and lists versions and speeds, to paste into a bug report. " +
        "It holds no prompts or user names, and is sent nowhere.",
      ...view(doctorView),
    },
  },
};

async function askForOverrides() {
  try {
    return await (await api.fetchApi("/triptych/overrides")).json();
  } catch {
    return {};
  }
}

const { variables = {}, default_user_decides } = await askForOverrides();

function remark(id, isServers) {
  if (id in variables) return ` (overridden by the variable ${variables[id]})`;
  return isServers && default_user_decides ? " (with several users, only a variable changes this)" : "";
}

const settings = Object.entries(SETTINGS).flatMap(([section, members]) =>
  Object.entries(members).map(([key, { isServers, name, ...rest }]) => {
    const id = `Triptych.${key}`;
    return { id, category: ["Triptych", section, key], name: name + remark(id, isServers), ...rest };
  }),
);
const inOrder = settings.map((setting, index) => ({ ...setting, sortOrder: settings.length - index }));
app.registerExtension({ name: "triptych.settings", settings: inOrder });
