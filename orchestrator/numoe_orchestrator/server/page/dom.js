// Makes elements. A string always becomes a text node, so nothing on this page ever parses HTML.

export function byId(id) {
  return document.getElementById(id);
}

export function element(tag, properties = {}, ...children) {
  const { style = {}, dataset = {}, ...others } = properties;
  const made = Object.assign(document.createElement(tag), others);
  Object.assign(made.style, style);
  Object.assign(made.dataset, dataset);
  made.append(...children.flat().filter((child) => child !== null));
  return made;
}

export function quietButton(label, onclick, properties = {}) {
  return element("button", { type: "button", className: "quiet", onclick, ...properties }, label);
}

export function note(...children) {
  return element("span", { className: "note" }, ...children);
}

export function spacer() {
  return element("span", { className: "spacer" });
}

// Keeps the children that have not changed, and with them the user's selection and focus.
export function updateChildren(parent, wanted) {
  const present = [...parent.childNodes];
  wanted.forEach((node, index) => {
    if (index >= present.length) parent.append(node);
    else if (!present[index].isEqualNode(node)) present[index].replaceWith(node);
  });
  present.slice(wanted.length).forEach((node) => node.remove());
}

export function copyButton(textToCopy) {
  const button = quietButton("Copy", async () => {
    button.textContent = (await copy(textToCopy())) ? "Copied" : "Cannot copy";
    button.focus();
    setTimeout(() => (button.textContent = "Copy"), 1500);
  });
  return button;
}

async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text).then(() => true, () => false);
  // A page that came over plain HTTP from another host has no clipboard object.
  const holder = element("textarea", { className: "unseen", value: text });
  document.body.append(holder);
  holder.select();
  const isCopied = document.execCommand("copy");
  holder.remove();
  return isCopied;
}

export function download(name, type, text) {
  const address = URL.createObjectURL(new Blob([text], { type }));
  element("a", { href: address, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(address), 60000);
}
