// Shows the messages of a conversation.

import { thumbnail } from "./attachments.js";
import { copyButton, element, note, quietButton, spacer, updateChildren } from "./dom.js";
import { markdown } from "./markdown.js";

// `onEdited` gets the new text.
export function userView(message, onEdited) {
  const view = element("article", { className: "user", ariaLabel: "You" });
  const edit = quietButton("Edit", showEditor);

  function showText() {
    const footer = element("footer", { className: "row" }, copyButton(() => message.content), edit);
    const images = (message.images ?? []).map(thumbnail);
    view.replaceChildren(...images, element("div", { className: "text", hidden: !message.content }, message.content), footer);
  }

  function showEditor() {
    const input = element("textarea", { value: message.content, rows: 4, required: true, ariaLabel: "Your message" });
    const cancel = quietButton("Cancel", () => {
      showText();
      edit.focus();
    });
    const save = element("button", { className: "primary" }, "Save and send");
    const buttons = element("div", { className: "row" }, note("This replaces all that follows."), spacer(), cancel, save);
    const form = element("form", {}, input, buttons);
    form.onsubmit = (event) => {
      event.preventDefault();
      onEdited(input.value);
    };
    input.onkeydown = (event) => (event.key === "Escape" ? cancel.click() : submitOnEnter(event));
    view.replaceChildren(form);
    input.focus();
  }

  showText();
  return view;
}

// On a touch screen, Enter is the only way to start a new line.
export function submitOnEnter(event) {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || matchMedia("(pointer: coarse)").matches) return;
  event.preventDefault();
  event.target.form.requestSubmit();
}

export class ReplyView {
  #message;
  #summary = element("summary");
  #thoughts = element("div");
  #reasoning = element("details", {}, this.#summary, this.#thoughts);
  #text = element("div", { className: "markdown" });
  #failure = element("p", { className: "failure" });
  #footer = element("footer", { className: "row" });
  #buttons;

  constructor(message, onRetry) {
    this.#message = message;
    this.#buttons = [copyButton(() => message.content), quietButton("Retry", onRetry)];
    const parts = [this.#reasoning, this.#text, this.#failure, this.#footer];
    this.element = element("article", { className: "assistant", ariaLabel: "The model" }, parts);
    this.show(null);
  }

  // While the reply is being written, `activity` has a text, and may have a fraction that is done.
  show(activity) {
    const { content, reasoning, failure } = this.#message;
    this.element.ariaBusy = String(activity !== null);
    this.#reasoning.hidden = !reasoning;
    this.#summary.textContent = activity && !content ? "Thinking" : "Reasoning";
    updateChildren(this.#thoughts, [new Text(reasoning.trim())]);
    updateChildren(this.#text, markdown(content));
    this.#failure.hidden = !failure;
    if (failure) this.#failure.replaceChildren(element("strong", {}, failure.title), " ", failure.detail);
    const footer = activity ? activityNodes(activity) : [note(factsOf(this.#message)), spacer(), ...this.#buttons];
    updateChildren(this.#footer, footer);
  }
}

function activityNodes({ text, fraction }) {
  const label = element("span", { dataset: { tone: "busy" } }, text);
  return fraction === undefined ? [label] : [label, element("progress", { value: fraction, ariaLabel: "Prompt read" })];
}

function factsOf({ model, timings, ending, failure }) {
  const facts = [model];
  if (timings) {
    facts.push(`${timings.predicted_n} tokens at ${timings.predicted_per_second.toFixed(1)}/s`);
    facts.push(`prompt of ${timings.prompt_n} at ${timings.prompt_per_second.toFixed(0)}/s`);
    if (timings.cache_n) facts.push(`${timings.cache_n} cached`);
  }
  if (ending === "length") facts.push("reached the limit of tokens");
  if (!ending && !failure) facts.push("stopped");
  return facts.filter(Boolean).join(" · ");
}
