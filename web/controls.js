// What our parts of the Settings dialog are made of.

export function button(text, action) {
  const made = Object.assign(document.createElement("button"), { type: "button", textContent: text });
  made.style.cssText = `padding: 6px 12px; border: 1px solid #888; border-radius: 6px; cursor: pointer;
    color: var(--input-text); background: var(--comfy-input-bg);`;
  made.addEventListener("click", action);
  return made;
}

export function column(...children) {
  const made = document.createElement("div");
  made.style.cssText = "display: flex; flex-direction: column; align-items: flex-end; gap: 6px;";
  made.append(...children);
  return made;
}
