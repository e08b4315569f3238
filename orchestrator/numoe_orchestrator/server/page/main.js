// Starts the page, switches between its views, and keeps asking the service how it is.

import { Refusal, hasKey, readMachine, setKey } from "./api.js";
import { scrollToTheEnd, setUpChat } from "./chat.js";
import { byId, element, updateChildren } from "./dom.js";
import { describeState, showMachine } from "./machine.js";
import { setUpSettings } from "./settings.js";
import { changeSettings, loadSettings } from "./store.js";

const POLL_MILLISECONDS = 1000;

const keyDialog = byId("key");
let model = loadSettings().model ?? "";
let state = "";
let warning = "";

function showView() {
  const view = location.hash === "#machine" ? "machine" : "chat";
  for (const link of document.querySelectorAll("nav a")) {
    const isShown = link.hash === `#${view}`;
    link.ariaCurrent = isShown ? "page" : null;
    byId(link.hash.slice(1)).hidden = !isShown;
  }
  if (view === "chat") scrollToTheEnd();
}

// Screen readers speak these two elements, so they are written only when they change.
function showState(tone, label, problem = warning) {
  byId("state").dataset.tone = tone;
  updateChildren(byId("state"), [new Text(label)]);
  byId("banner").hidden = !problem;
  updateChildren(byId("banner"), [new Text(problem)]);
}

async function refresh() {
  const asked = model;
  try {
    const machine = await readMachine(asked);
    if (asked !== model) return;
    ({ model, state } = machine);
    updateChildren(byId("model"), machine.models.map(({ name }) => element("option", { value: name }, name)));
    if (byId("model").value !== model) byId("model").value = model;
    showState(...describeState(state));
    showMachine(machine);
  } catch (error) {
    showFailure(error);
  }
}

function showFailure(error) {
  if (!(error instanceof Refusal) || error.status >= 500) {
    showState("bad", "No connection", "The service does not answer. This page keeps trying.");
  } else if (error.status === 401) {
    showState("bad", "Needs a token");
    byId("key-note").textContent = hasKey() ? "The service did not accept that one." : "It is kept until this tab closes.";
    if (!keyDialog.open) keyDialog.showModal();
  } else if (error.status === 404 && model) {
    model = ""; // The service no longer has the model that was chosen last.
  } else {
    showState("bad", "Refused", error.message);
  }
}

async function keepRefreshing() {
  if (!document.hidden && !keyDialog.open) await refresh();
  setTimeout(keepRefreshing, POLL_MILLISECONDS);
}

keyDialog.querySelector("form").onsubmit = ({ target: form }) => {
  setKey(form.elements.key.value);
  form.reset();
  refresh();
};
byId("model").onchange = ({ target }) => {
  model = target.value;
  state = "";
  changeSettings({ model });
  refresh();
};
addEventListener("hashchange", showView);

showView();
setUpSettings();
setUpChat({ model: () => model, isLoaded: () => state === "serving", warn: (text) => (warning = text) });
keepRefreshing();
