// The chat: its conversations, and the writing of a reply.

import { Refusal, streamChat } from "./api.js";
import { hasAttachments, setUpAttachments, takeAttachments } from "./attachments.js";
import { byId, download, element, quietButton } from "./dom.js";
import { ReplyView, submitOnEnter, userView } from "./messages.js";
import { samplingFields, systemMessages } from "./settings.js";
import * as store from "./store.js";

const CURRENT = "numoe.current"; // Each tab remembers which conversation it shows.
const PAINT_MILLISECONDS = 60;
const SAVE_MILLISECONDS = 1000;
const NEAR_THE_END_PIXELS = 60;
const TITLE_CHARACTERS = 80;

const input = byId("input");
const scroller = byId("scroller");
let conversation = store.loadConversation(sessionStorage.getItem(CURRENT)) ?? store.allConversations()[0];
let writing = null; // This is the reply that is being written, with its conversation, its view and its activity.
let host; // This has `model()`, `isLoaded()` and `warn(text)`.

export function setUpChat(page) {
  host = page;
  setUpAttachments();
  byId("composer").onsubmit = (event) => {
    event.preventDefault();
    if (writing || !(input.value.trim() || hasAttachments())) return;
    ask(conversation.messages.length, input.value, takeAttachments());
    input.value = "";
    fitInput();
  };
  input.onkeydown = submitOnEnter;
  input.oninput = fitInput;
  byId("stop").onclick = stop;
  byId("composer").onkeydown = onEscape(stop);
  byId("new-chat").onclick = () => open(store.newConversation());
  byId("show-sidebar").onclick = () => showSidebar(true);
  byId("sidebar").onkeydown = onEscape(() => open(conversation));
  scroller.onclick = () => showSidebar(false);
  byId("export").onclick = () => download("conversation.md", "text/markdown", asMarkdown(conversation));
  byId("export-all").onclick = () =>
    download("conversations.json", "application/json", JSON.stringify(store.allConversations(), null, 2));
  addEventListener("storage", followOtherTabs);
  addEventListener("pagehide", () => {
    if (writing) save(writing.conversation);
  });
  open(conversation ?? store.newConversation());
}

function onEscape(action) {
  return (event) => {
    if (event.key === "Escape") action();
  };
}

function followOtherTabs({ key }) {
  const isShownHere = key?.endsWith(conversation.id);
  const stored = isShownHere && !writing ? store.loadConversation(conversation.id) : null;
  if (stored) {
    conversation = stored;
    showMessages();
  }
  showList();
}

function open(chosen) {
  conversation = chosen.id === writing?.conversation.id ? writing.conversation : chosen;
  sessionStorage.setItem(CURRENT, conversation.id);
  showSidebar(false);
  showList();
  showMessages();
  input.focus();
}

function showSidebar(isOpen) {
  byId("sidebar").classList.toggle("open", isOpen);
  byId("show-sidebar").ariaExpanded = String(isOpen);
  if (isOpen) byId("new-chat").focus();
}

function showList() {
  const items = store.allConversations().map((each) => {
    const title = each.messages[0]?.content.slice(0, TITLE_CHARACTERS) || "An image";
    const ariaCurrent = each.id === conversation.id ? "true" : null;
    const opener = quietButton(title, () => open(store.loadConversation(each.id) ?? each), { ariaCurrent });
    opener.classList.add("title");
    return element("li", {}, opener, quietButton("×", () => remove(each, title), { ariaLabel: `Delete ${title}` }));
  });
  byId("conversations").replaceChildren(...items);
}

function remove({ id }, title) {
  if (!confirm(`Delete "${title}"?`)) return;
  if (writing?.conversation.id === id) stop();
  store.deleteConversation(id);
  open(id === conversation.id ? store.newConversation() : conversation);
}

function showMessages() {
  const views = conversation.messages.map((message, index) => {
    if (message.role === "user") return userView(message, (text) => ask(index, text, message.images));
    if (message === writing?.message) return writing.view.element;
    return new ReplyView(message, () => retry(index)).element;
  });
  byId("messages").replaceChildren(...views);
  byId("welcome").hidden = views.length > 0;
  byId("export").disabled = views.length === 0;
  scrollToTheEnd();
}

export function scrollToTheEnd() {
  scroller.scrollTop = scroller.scrollHeight;
}

function fitInput() {
  input.style.height = "auto";
  input.style.height = `${input.scrollHeight}px`;
}

function save(changed) {
  if (store.saveConversation(changed)) return;
  host.warn("The browser has no room to keep this conversation. Export it, and delete some others.");
}

function ask(index, content, images) {
  stop();
  conversation.messages.splice(index, Infinity, { role: "user", content, images });
  write();
}

function retry(index) {
  const isLast = index === conversation.messages.length - 1;
  if (!isLast && !confirm("Write this reply again, and drop all that follows it?")) return;
  stop();
  conversation.messages.splice(index);
  write();
}

function stop() {
  if (!writing) return;
  writing.controller.abort();
  end(writing);
}

async function write() {
  const history = conversation.messages.filter(({ content, images }) => content || images?.length).map(asSent);
  const request = { model: host.model(), messages: [...systemMessages(), ...history], ...samplingFields() };
  const message = { role: "assistant", content: "", reasoning: "", model: request.model };
  const index = conversation.messages.push(message) - 1;
  const reply = {
    message,
    conversation,
    view: new ReplyView(message, () => retry(index)),
    controller: new AbortController(),
    activity: { text: host.isLoaded() ? "Waiting for the service" : "Loading the model" },
  };
  begin(reply);
  try {
    for await (const event of streamChat(request, reply.controller.signal)) take(event, reply);
  } catch (error) {
    if (!reply.controller.signal.aborted) message.failure = failureOf(error);
  }
  if (writing === reply) end(reply);
}

function asSent({ role, content, images = [] }) {
  const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
  return { role, content: parts.length ? [...parts, { type: "text", text: content }] : content };
}

function begin(reply) {
  writing = reply;
  reply.timers = [
    setInterval(() => paint(reply, reply.activity), PAINT_MILLISECONDS),
    setInterval(() => save(reply.conversation), SAVE_MILLISECONDS),
  ];
  reply.view.show(reply.activity);
  save(conversation);
  showButtons();
  open(conversation);
  byId("announcer").textContent = "";
}

function end(reply) {
  writing = null;
  reply.timers.forEach(clearInterval);
  paint(reply, null);
  save(reply.conversation);
  showButtons();
  const { failure, content } = reply.message;
  byId("announcer").textContent = failure ? `${failure.title} ${failure.detail}` : content;
}

function showButtons() {
  if (document.activeElement === byId("stop")) input.focus();
  byId("stop").hidden = !writing;
  byId("send").hidden = Boolean(writing);
}

function take(event, reply) {
  const { message } = reply;
  const { delta = {}, finish_reason: ending } = event.choices[0] ?? {};
  const progress = event.prompt_progress;
  message.model = event.model;
  message.content += delta.content ?? "";
  message.reasoning += delta.reasoning_content ?? "";
  if (progress) {
    const text = `Reading the prompt: ${progress.processed} of ${progress.total} tokens`;
    reply.activity = { text, fraction: progress.processed / progress.total };
  } else if (message.content || message.reasoning) {
    reply.activity = { text: "Writing" };
  }
  if (ending) Object.assign(message, { ending, timings: event.timings });
}

// Each event brings a new activity. The view follows the text, unless the user has scrolled away.
function paint(reply, activity) {
  if (activity && activity === reply.painted) return;
  reply.painted = activity;
  const isAtTheEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_THE_END_PIXELS;
  reply.view.show(activity);
  if (isAtTheEnd) scrollToTheEnd();
}

function failureOf(error) {
  if (!(error instanceof Refusal)) {
    return { title: "The connection was lost.", detail: "Retry once the service is back." };
  }
  const detail = error.message;
  if (error.status === 429 || error.status === 503) return { title: "The service is not ready.", detail };
  if (error.status < 500) return { title: "The service refused this.", detail };
  return { title: "The service has failed.", detail };
}

function asMarkdown({ messages }) {
  return messages.map(({ role, model, content }) => `## ${role === "user" ? "You" : model}\n\n${content}\n`).join("\n");
}
