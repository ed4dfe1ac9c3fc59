// Settings > Triptych: the report of `triptych doctor`, for users who have no terminal.
import { api } from "../../scripts/api.js";
import { button, column } from "./controls.js";

const BOX = `width: min(36rem, 45vw); height: 18rem; padding: 6px; font: 12px/1.4 monospace; border: 1px solid #888;
  border-radius: 4px; color: var(--input-text); background: var(--comfy-input-bg);`;

async function fetchReport() {
  try {
    const answer = await api.fetchApi("/triptych/doctor");
    if (!answer.ok) return `ComfyUI could not make the report (status ${answer.status}). Its console says why.`;
    return (await answer.json()).report;
  } catch {
    return "ComfyUI did not answer. Check that it is still running, and try again.";
  }
}

export function doctorView() {
  const box = Object.assign(document.createElement("textarea"), { readOnly: true, ariaLabel: "Triptych's report" });
  box.style.cssText = BOX;
  const copy = button("Copy", () => {
    box.select();
    document.execCommand("copy"); // navigator.clipboard is missing on a page that another computer serves over HTTP
    copy.textContent = "Copied";
  });
  const make = button("Make the report", async () => {
    Object.assign(make, { disabled: true, textContent: "Checking..." });
    box.value = await fetchReport();
    Object.assign(make, { disabled: false, textContent: "Make the report" });
    copy.textContent = "Copy";
    whole.append(box, copy);
  });
  const whole = column(make);
  return whole;
}
