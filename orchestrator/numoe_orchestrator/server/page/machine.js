// Shows what the workers hold and do. A rate is the difference between two readings of the service's counters.

import { byId, element, note, spacer, updateChildren } from "./dom.js";
import { showHeat } from "./heat_map.js";

const HISTORY = 40;
const COLOURS = ["#2a9d8f", "#e9a23b", "#5b7fe0", "#d9648a", "#8e6fd6", "#6faa3f", "#3fa7c9", "#c9703f"];
const WEIGHT_BUFFERS = ["packed", "host", "mapped", "device"];
const STATES = {
  serving: ["good", "Ready"],
  loading: ["busy", "Loading"],
  reloading: ["busy", "Reloading"],
  draining: ["busy", "Stopping"],
  unloaded: ["idle", "Not loaded"],
  down: ["bad", "Workers are down"],
  failed: ["bad", "Failed"],
};

let previous = null;
let history = []; // Each entry has the rates of one reading.

// Returns a tone and a label.
export function describeState(state) {
  return STATES[state] ?? ["idle", state];
}

export function showMachine(now) {
  const isLoaded = Boolean(now.work && now.placement);
  const isContinued = isLoaded && previous?.model === now.model && previous.loads === now.loads;
  const before = isContinued ? previous : now;
  previous = isLoaded ? now : null;

  updateChildren(byId("model-states"), now.models.map(modelItem));
  byId("machine-details").hidden = !isLoaded;
  byId("machine-note").hidden = isLoaded;
  byId("machine-note").textContent =
    now.state === "unloaded" ? `${now.model} is not loaded. A message in the chat loads it.` : `${now.model} is loading.`;
  if (!isLoaded) return;

  const rate = (counterOf) => Math.max(0, (counterOf(now) - counterOf(before)) / (now.seconds - before.seconds)) || 0;
  const rates = { generated: rate((each) => each.generated_tokens), prompt: rate((each) => each.prompt_tokens) };
  history = [...(isContinued ? history : []), rates].slice(-HISTORY);
  const colours = new Map(now.workers.map((worker, index) => [worker.name, COLOURS[index % COLOURS.length]]));
  const figures = [rateCard("Generating", "generated"), rateCard("Reading prompts", "prompt"), requestsCard(now)];
  updateChildren(byId("figures"), [...figures, amxCard(now, rate)]);
  updateChildren(byId("workers"), now.workers.map((worker) => workerView(worker, colours.get(worker.name), rate)));
  updateChildren(byId("placement"), placementViews(now.placement, colours));
  showHeat(now.routing ?? [], isContinued);
}

function modelItem({ name, state }) {
  const [tone, label] = describeState(state);
  return element("li", {}, name, " ", element("span", { dataset: { tone } }, label));
}

function card(title, figure, unit, detail) {
  const line = element("p", { className: "figure" }, figure, element("small", {}, unit));
  return element("section", { className: "card" }, element("h2", {}, title), line, detail);
}

function percent(fraction) {
  return `${Math.round(100 * Math.min(1, fraction))}%`;
}

function size(bytes) {
  return bytes >= 2 ** 30 ? `${(bytes / 2 ** 30).toFixed(1)}\u00a0GiB` : `${Math.round(bytes / 2 ** 20)}\u00a0MiB`;
}

function rateCard(title, key) {
  const values = history.map((rates) => rates[key]);
  const highest = Math.max(1, ...values);
  const bars = values.map((value) => element("span", { style: { height: percent(value / highest) } }));
  return card(title, values.at(-1).toFixed(0), "tokens/s", element("div", { className: "history" }, bars));
}

function requestsCard({ running, waiting, context, context_used: used }) {
  const detail = `${waiting} waiting. ${percent(used)} of ${context.toLocaleString("en")} tokens of context are in use.`;
  return card("Requests", String(running), "running", note(detail));
}

function amxCard(now, rate) {
  const cpus = now.workers.filter((worker) => worker.kind === "cpu" && worker.isa);
  if (!cpus.some((worker) => worker.isa === "amx")) {
    const sets = [...new Set(cpus.map((worker) => worker.isa))].join(", ");
    return card("AMX", "Not in use", "", note(`The kernels use ${sets}.`));
  }
  const onTiles = rate((each) => Object.values(each.work).reduce((total, { macs }) => total + (macs.amx ?? 0), 0));
  if (!onTiles) return card("AMX", "Idle", "", note("The tiles take prompts and batches."));
  return card("AMX", "At work", "", note(`The tiles do ${Math.round((2 * onTiles) / 1e9)} GOP/s.`));
}

// Each part is a fraction and an opacity.
function gauge(label, parts, colour, text) {
  const fills = parts.map(([fraction, opacity]) => {
    return element("span", { style: { width: percent(fraction), background: colour, opacity } });
  });
  const bar = element("div", { className: "bar" }, fills);
  return element("div", { className: "gauge" }, element("span", {}, label), bar, element("span", {}, text));
}

function workerView(worker, colour, rate) {
  const facts = [worker.isa || worker.kind];
  if (worker.kind === "cpu") facts.push(worker.threads === 1 ? "1 thread" : `${worker.threads} threads`);
  if (worker.numa_node !== undefined) facts.push(`node ${worker.numa_node}`);
  if (worker.address) facts.push(worker.address);
  const tone = { ready: "good", loading: "busy", dead: "bad" }[worker.state];
  const heading = [
    element("span", { className: "swatch", style: { background: colour } }),
    element("strong", {}, worker.name),
    note(facts.join(" · ")),
    spacer(),
    element("span", { dataset: { tone } }, worker.state),
  ];

  const bytesOf = (buffer) => Number(worker.memory[buffer] ?? 0);
  const weights = WEIGHT_BUFFERS.reduce((total, buffer) => total + bytesOf(buffer), 0);
  const sizes = [weights, bytesOf("context"), bytesOf("compute")];
  const total = sizes[0] + sizes[1] + sizes[2];
  const parts = sizes.map((bytes, index) => [bytes / (total || 1), 1 - 0.35 * index]);
  const busy = rate((each) => each.work[worker.name]?.busy_seconds ?? 0);
  const legend = `${size(sizes[0])} of weights, ${size(sizes[1])} for the context, ${size(sizes[2])} for computing.`;
  return element(
    "div",
    { className: "worker" },
    element("div", { className: "row" }, heading),
    gauge("Load", [[busy, 1]], colour, percent(busy)),
    gauge("Memory", parts, colour, size(total)),
    note(`${legend} ${size(Number(worker.resident_bytes))} is resident.`),
  );
}

function placementViews(placement, colours) {
  const attentionOf = (block) => block.attention;
  const expertsOf = (block) => (block.experts.length ? block.experts : block.dense);
  const strip = (label, holdersOf) => {
    const cells = placement.layers.map((block, number) => {
      const stripes = holdersOf(block).map((name) => element("span", { style: { background: colours.get(name) } }));
      return element("div", { title: `Block ${number}: ${holdersOf(block).join(", ")}` }, stripes);
    });
    return element("div", { className: "strip" }, element("span", {}, label), element("div", {}, cells));
  };

  const runs = [];
  placement.layers.forEach((block, number) => {
    const experts = [...expertsOf(block), ...block.streamed_to.map((name) => `streamed to ${name}`)];
    if (block.cached_experts) experts.push(`${block.cached_experts} cached on the GPU`);
    const cells = [attentionOf(block).join(", "), experts.join(", ")];
    if (runs.at(-1)?.cells.join("\n") === cells.join("\n")) runs.at(-1).last = number;
    else runs.push({ first: number, last: number, cells });
  });
  const row = (tag, texts) => element("tr", {}, texts.map((text) => element(tag, {}, text)));
  const rows = runs.map(({ first, last, cells }) => row("td", [first === last ? `${first}` : `${first}–${last}`, ...cells]));
  return [
    strip("Attention", attentionOf),
    strip("Experts", expertsOf),
    element("table", {}, row("th", ["Blocks", "Attention", "Experts"]), rows),
    note(`The embeddings are on ${placement.embeddings.join(", ")}. The output layer is on ${placement.output.join(", ")}.`),
  ];
}
