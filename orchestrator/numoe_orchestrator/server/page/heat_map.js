// A heat map of how often each block has used each of its experts.

import { byId } from "./dom.js";

const KEPT = 0.7; // At each reading that has new rows, the recent counts keep this fraction of their worth.
const HOTTEST = 3; // An expert that is used this many times as often as the average has the full colour.
const LEAST_CELL_FOR_GAPS = 5;

const canvas = byId("heat-map");
const period = byId("heat-period");
let totals = [];
let recent = [];
let pointed = null; // This is where the pointer is, in fractions of the map.

period.onchange = draw;
canvas.onpointermove = canvas.onpointerdown = (event) => {
  pointed = { across: event.offsetX / canvas.clientWidth, down: event.offsetY / canvas.clientHeight };
  describe();
};
canvas.onpointerleave = () => {
  pointed = null;
  describe();
};

// `counts` is by block and expert. `isContinued` says that it follows the counts that were shown last.
export function showHeat(counts, isContinued) {
  const recentCount = (count, block, expert) => KEPT * recent[block][expert] + (count - totals[block][expert]);
  if (!isContinued || counts.length !== totals.length || sum(counts.flat()) < sum(totals.flat())) {
    recent = counts;
  } else if (sum(counts.flat()) > sum(totals.flat())) {
    recent = counts.map((row, block) => row.map((count, expert) => recentCount(count, block, expert)));
  }
  totals = counts;
  draw();
}

function sum(numbers) {
  return numbers.reduce((total, number) => total + number, 0);
}

// Returns each expert's use, as a multiple of its block's average.
function heats() {
  return (period.value === "recent" ? recent : totals).map((row) => {
    const average = sum(row) / row.length;
    return row.map((count) => (average ? count / average : 0));
  });
}

function draw() {
  canvas.hidden = !totals[0]?.length;
  describe();
  if (canvas.hidden || !canvas.clientWidth) return;
  canvas.width = canvas.clientWidth * devicePixelRatio;
  canvas.height = canvas.clientHeight * devicePixelRatio;
  const width = canvas.width / totals[0].length;
  const height = canvas.height / totals.length;
  const gap = Math.min(width, height) >= LEAST_CELL_FOR_GAPS * devicePixelRatio ? devicePixelRatio : 0;
  const pen = canvas.getContext("2d");
  pen.fillStyle = getComputedStyle(canvas).color;
  heats().forEach((row, block) =>
    row.forEach((heat, expert) => {
      const left = Math.round(expert * width);
      const top = Math.round(block * height);
      const right = Math.round((expert + 1) * width) - gap;
      const bottom = Math.round((block + 1) * height) - gap;
      pen.globalAlpha = 0.05 + 0.95 * Math.min(1, heat / HOTTEST);
      pen.fillRect(left, top, right - left, bottom - top);
    }),
  );
}

function describe() {
  const experts = totals[0]?.length;
  let text = "This model has no experts.";
  if (experts && pointed) {
    const within = (fraction, count) => Math.max(0, Math.min(count - 1, Math.floor(fraction * count)));
    const block = within(pointed.down, totals.length);
    const expert = within(pointed.across, experts);
    text = `Block ${block}, expert ${expert}: ${heats()[block][expert].toFixed(1)} times the block's average use.`;
  } else if (experts) {
    text = `${totals.length} blocks down, and ${experts} experts across. A stronger colour means more tokens.`;
  }
  byId("heat-note").textContent = text;
}
