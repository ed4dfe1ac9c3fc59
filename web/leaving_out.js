// A loader's menu can leave it to ComfyUI. The mark is in its title, so the workflow needs nothing of ours.
import { app } from "../../scripts/app.js";

const MARK = " [stock]";
const MARKED = /\s*\[stock\]/gi;
const LOADER = /CLIPLoader|CheckpointLoader|TextEncoderLoader/;

app.registerExtension({
  name: "triptych.leavingOut",
  getNodeMenuItems(node) {
    const isOn = ["ReplaceLoaders", "ReplaceGgufLoaders"].some((key) => app.extensionManager.setting.get(`Triptych.${key}`));
    const bare = node.title.replace(MARKED, "");
    const isMarked = bare !== node.title;
    if (!LOADER.test(node.type) || !node.outputs.some(({ type }) => type === "CLIP") || !(isOn || isMarked)) return [];
    function callback() {
      node.title = isMarked ? bare : bare + MARK;
      node.setDirtyCanvas(true, true);
    }
    return [{ content: isMarked ? "Run this loader with Triptych" : "Run this loader without Triptych", callback }];
  },
});
