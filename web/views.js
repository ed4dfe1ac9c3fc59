// A message as elements: its text, Inspect's tokens and Compare's chart.
import { element } from "./controls.js";

export function textView({ error, notices = [], report = [] }) {
  return [
    ...(error ? [element("error", error)] : []),
    ...notices.map((notice) => element("notice", notice)),
    ...report.map((line) => element("line", line)),
  ];
}

function chip({ text, weight, kind, count = 1 }) {
  const rounded = Number(weight.toPrecision(3));
  const label = text.replaceAll("\n", "↵").trim() || "·";
  const made = element("token", weight === 1 ? label : `${label} ×${rounded}`);
  made.dataset.kind = kind;
  made.title = `${kind}, weight ${rounded}` + (count > 1 ? `, ${count} tokens` : "");
  if (weight !== 1) {
    const depth = Math.min(0.5, 0.25 + Math.abs(weight - 1) / 2);
    made.style.background = `rgb(${weight > 1 ? "240 120 0" : "40 120 255"} / ${depth})`;
  }
  return made;
}

function encoderView({ name, chunks }) {
  const total = chunks.flatMap((chunk) => chunk.tokens).reduce((sum, { count = 1 }) => sum + count, 0);
  const boxes = chunks.map(({ tokens, padding }) => {
    const rest = padding ? [element("padding", `+${padding} padding`)] : [];
    return element("chunk", ...tokens.map(chip), ...rest);
  });
  return [element("name", `${name}: ${total} tokens`), ...boxes];
}

/** `bars` holds {value, label}. A bar's label shows while the pointer is anywhere in its column. */
function chartView({ title, bars }) {
  const top = Math.max(...bars.map(({ value }) => value)) || 1;
  const columns = bars.map(({ value, label }) => {
    const bar = element("bar");
    bar.style.height = `${(100 * value) / top}%`;
    return Object.assign(element("column", bar), { title: label });
  });
  const plot = element("plot", ...columns);
  Object.assign(plot, { role: "img", ariaLabel: bars.map(({ label }) => label).join(", ") });
  return [element("name", title), plot, element("ends", element("end", "first block"), element("end", "output"))];
}

/** The chart comes first, so that it is whole in a small node too. */
export function resultView(message) {
  const { chart, tokens = [] } = message;
  return [...(chart ? chartView(chart) : []), ...textView(message), ...tokens.flatMap(encoderView)];
}
