// What the pop-ups and our parts of the Settings dialog are made of. triptych.css has their looks.

/** A child that is a string becomes text, never markup. */
export function element(kind, ...children) {
  const made = Object.assign(document.createElement("div"), { className: `triptych-${kind}` });
  made.append(...children);
  return made;
}

export function button(text, action) {
  const made = Object.assign(document.createElement("button"), { type: "button", textContent: text });
  made.addEventListener("click", action);
  return made;
}

export function copyButton(source) {
  const made = button("Copy", () => {
    getSelection().selectAllChildren(source);
    document.execCommand("copy"); // navigator.clipboard is missing on a page that another computer serves over HTTP
    made.textContent = "Copied";
  });
  return made;
}
