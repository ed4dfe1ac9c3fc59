// Settings > Triptych: the report of `triptych doctor`, for users who have no terminal.
import { api } from "../../scripts/api.js";
import { button, copyButton, element } from "./controls.js";

async function fetchReport() {
  try {
    const answer = await api.fetchApi("/triptych/doctor");
    if (!answer.ok) return `Look in ComfyUI's console: it could not make the report (status ${answer.status}).`;
    return (await answer.json()).report;
  } catch {
    return "Check that ComfyUI is still running, and try again. It did not answer.";
  }
}

export function doctorView() {
  const make = button("Make the report", async () => {
    Object.assign(make, { disabled: true, textContent: "Checking..." });
    const report = element("doctor", await fetchReport());
    Object.assign(make, { disabled: false, textContent: "Make the report" });
    whole.replaceChildren(make, report, copyButton(report));
  });
  const whole = element("setting", make);
  return whole;
}
