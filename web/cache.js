// The cache's figures in the Settings dialog, with its Empty button.
import { api } from "../../scripts/api.js";
import { button, element } from "./controls.js";

const counted = (count, noun) => `${count.toLocaleString()} ${noun}${count === 1 ? "" : "s"}`;

function duration(seconds) {
  if (seconds < 90) return `${seconds.toFixed(1)} s`;
  return seconds < 5400 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

function lines({ calls, hits, seconds_saved, folder, is_on, entries, bytes }) {
  const held = `${counted(entries, "result")}, ${(bytes / 2 ** 20).toFixed(1)} MiB, in ${folder}`;
  return [
    `Since ComfyUI started: ${counted(hits, "cache hit")} in ${counted(calls, "prompt")}, ` +
      `which saved ${duration(seconds_saved)}`,
    ...(is_on ? [] : ["Nothing new is kept on disk"]),
    ...(folder ? [held] : []),
  ];
}

export function cacheView() {
  const text = element("cache");
  async function show(route, options) {
    try {
      const answer = await (await api.fetchApi(route, options)).json();
      text.textContent = answer.error ?? lines(answer).join("\n");
    } catch {
      text.textContent = "Check that ComfyUI is still running. It did not answer.";
    }
  }
  function follow() {
    if (text.isConnected) show("/triptych/cache");
    else api.removeEventListener("triptych.settings", follow);
  }
  api.addEventListener("triptych.settings", follow);
  show("/triptych/cache");
  return element("setting", text, button("Empty", () => show("/triptych/cache/empty", { method: "POST" })));
}
