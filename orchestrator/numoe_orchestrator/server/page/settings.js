// The dialog of settings.

import { byId } from "./dom.js";
import { changeSettings, loadSettings } from "./store.js";

const form = byId("settings").querySelector("form");
const fields = [...form.elements].filter((field) => field.name);

export function setUpSettings() {
  for (const field of fields) field.value = loadSettings()[field.name] ?? "";
  showTheme();
  form.oninput = ({ target }) => {
    if (target.checkValidity()) changeSettings({ [target.name]: target.value });
    showTheme();
  };
  byId("show-settings").onclick = () => byId("settings").showModal();
}

export function systemMessages() {
  const content = loadSettings().system?.trim();
  return content ? [{ role: "system", content }] : [];
}

// Returns the fields of a request that the user has set.
export function samplingFields() {
  const settings = loadSettings();
  const given = fields.filter((field) => field.type === "number" && settings[field.name]);
  return Object.fromEntries(given.map((field) => [field.name, Number(settings[field.name])]));
}

function showTheme() {
  document.documentElement.dataset.theme = loadSettings().theme ?? "";
}
