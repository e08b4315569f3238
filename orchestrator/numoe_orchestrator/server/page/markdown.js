// Turns a model's Markdown into elements. HTML in it stays text, and an image becomes a link, so nothing is fetched.
// The text may be cut off anywhere, since it is shown while it is being written.

import { copyButton, element, note, spacer } from "./dom.js";

const MAX_DEPTH = 12; // Lists, quotations and emphasis that nest deeper stay text.
const FENCE = /^( *)(`{3,}|~{3,})([^`]*)$/;
const HEADING = /^ {0,3}(#{1,6}) +(.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTATION = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) +/;
const TABLE_RULE = /^[ :|-]+$/;
const INLINE = new RegExp(
  [
    /\\(?<escaped>[!"#$%&'*+,./:;<=>?@^_`{|}~-])/,
    /(?<ticks>`{1,3})(?<code>[^`].{0,2000}?)\k<ticks>/,
    /\*\*\*(?<both>\S.{0,2000}?)\*\*\*/,
    /(?<pair>\*\*|\b__)(?<strong>\S.{0,2000}?)\k<pair>(?!\*)/,
    /~~(?<struck>\S.{0,2000}?)~~/,
    /(?<![\w*])\*(?<starred>[^\s*][^*]{0,2000}?)(?<!\s)\*/,
    /\b_(?<underscored>[^\s_][^_]{0,2000}?)_\b/,
    /!?\[(?<label>[^[\]]{0,500})\]\((?<target>(?:[^\s()]|\([^\s()]{0,200}\)){1,2000})(?: "[^"]{0,500}")?\)/,
    /(?<address>https?:\/\/[^\s<>"]{0,2000}[^\s<>".,;:!?)'*\]])/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "g",
);

export function markdown(text) {
  return blocks(text.split(/\r?\n/), 0);
}

// Each reader returns an element and the number of the line after it, or null if its kind does not start there.
const READERS = [readCode, readHeading, readRule, readQuotation, readList, readTable];

function blocks(lines, depth) {
  if (depth > MAX_DEPTH) return [element("p", {}, lines.join("\n"))];
  const made = [];
  let paragraph = [];
  const endParagraph = () => {
    if (paragraph.length) made.push(element("p", {}, inline(paragraph.join("\n"))));
    paragraph = [];
  };
  let at = 0;
  while (at < lines.length) {
    const block = readBlock(lines, at, depth);
    if (block || !lines[at].trim()) endParagraph();
    else paragraph.push(lines[at]);
    if (block) made.push(block.made);
    at = block ? block.end : at + 1;
  }
  endParagraph();
  return made;
}

function readBlock(lines, at, depth) {
  for (const read of READERS) {
    const block = read(lines, at, depth);
    if (block) return block;
  }
  return null;
}

function endOfRun(lines, start, belongs) {
  let end = start;
  while (end < lines.length && belongs(lines[end])) end++;
  return end;
}

function indentOf(line) {
  return line.length - line.trimStart().length;
}

function dedented(line, spaces) {
  return line.slice(Math.min(spaces, indentOf(line)));
}

function readCode(lines, at) {
  const opening = FENCE.exec(lines[at]);
  if (!opening) return null;
  const [, indent, fence, language] = opening;
  const closes = (line) => line.trim().startsWith(fence) && /^[`~]+$/.test(line.trim());
  const end = endOfRun(lines, at + 1, (line) => !closes(line));
  const text = lines.slice(at + 1, end).map((line) => dedented(line, indent.length)).join("\n");
  const caption = element("figcaption", { className: "row" }, note(language.trim()), spacer(), copyButton(() => text));
  const listing = element("pre", { tabIndex: 0 }, element("code", {}, text));
  return { made: element("figure", {}, caption, listing), end: end + 1 };
}

function readHeading(lines, at) {
  const heading = HEADING.exec(lines[at]);
  if (!heading) return null;
  const level = Math.min(6, heading[1].length + 1); // The first level is the page's own.
  return { made: element(`h${level}`, {}, inline(heading[2])), end: at + 1 };
}

function readRule(lines, at) {
  return RULE.test(lines[at]) ? { made: element("hr"), end: at + 1 } : null;
}

function readQuotation(lines, at, depth) {
  const end = endOfRun(lines, at, (line) => QUOTATION.test(line));
  if (end === at) return null;
  const quoted = lines.slice(at, end).map((line) => line.replace(QUOTATION, ""));
  return { made: element("blockquote", {}, blocks(quoted, depth + 1)), end };
}

function readList(lines, at, depth) {
  const first = ITEM.exec(lines[at]);
  if (!first) return null;
  const isNumbered = first[2] !== undefined;
  const list = isNumbered ? element("ol", { start: Number(first[2]) }) : element("ul");
  let end = at;
  let item = first;
  while (item && (item[2] !== undefined) === isNumbered) {
    const start = end;
    const marker = item[0];
    const indent = item[1].length;
    end = endOfRun(lines, start + 1, (line) => !line.trim() || indentOf(line) > indent + 1);
    const rest = lines.slice(start + 1, end).map((line) => dedented(line, marker.length));
    list.append(element("li", {}, blocks([lines[start].slice(marker.length), ...rest], depth + 1)));
    item = ITEM.exec(lines[end] ?? "");
  }
  return { made: list, end };
}

function readTable(lines, at) {
  const rule = lines[at + 1] ?? "";
  if (!lines[at].includes("|") || !TABLE_RULE.test(rule) || !rule.includes("-") || !rule.includes("|")) return null;
  const end = endOfRun(lines, at + 2, (line) => line.includes("|"));
  const row = (line, tag) => {
    const cells = line.trim().replace(/^\||\|$/g, "").split(/(?<!\\)\|/);
    return element("tr", {}, cells.map((cell) => element(tag, {}, inline(cell.trim()))));
  };
  const body = lines.slice(at + 2, end).map((line) => row(line, "td"));
  return { made: element("table", {}, row(lines[at], "th"), body), end };
}

function inline(text, depth = 0) {
  if (depth > MAX_DEPTH) return [text];
  const made = [];
  let end = 0;
  for (const match of text.matchAll(INLINE)) {
    made.push(text.slice(end, match.index), inlineNode(match, depth));
    end = match.index + match[0].length;
  }
  return [...made, text.slice(end)];
}

function inlineNode(match, depth) {
  const { escaped, code, both, strong, struck, starred, underscored, label, target, address } = match.groups;
  if (escaped) return escaped;
  if (code) return element("code", {}, code);
  if (both) return element("strong", {}, element("em", {}, inline(both, depth + 1)));
  if (strong) return element("strong", {}, inline(strong, depth + 1));
  if (struck) return element("s", {}, inline(struck, depth + 1));
  if (starred || underscored) return element("em", {}, inline(starred ?? underscored, depth + 1));
  const href = address ?? target;
  if (!/^(https?:\/\/|mailto:)/i.test(href)) return match[0];
  return element("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, label || href);
}
