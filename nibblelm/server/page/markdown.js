// Markdown's blocks, as a tree: most of CommonMark, and GitHub's tables. HTML stays text.
//
// Any text parses, so a half-written reply does. The time is linear: a line is read a few times
// at each depth, the depth is bounded, and no pattern backtracks over more than it has to.

import { inline } from "./markdown-inline.js";
import { element } from "./tree.js";

const MAX_DEPTH = 12; // of lists and quotes; deeper markers stay text
const TAB = 4;

const FENCE = /^ {0,3}(`{3,}(?=[^`]*$)|~{3,})\s*(\S*)/;
const HEADING = /^ {0,3}(#{1,6})(?:[ \t]|$)/;
const CLOSING_HASHES = /(^|\s)#+$/;
const UNDERLINE = /^ {0,3}(?:(={3,})|-{3,})\s*$/; // at one "-", each list would start as a heading
const RULE = /^ {0,3}([-*_])(?:[ \t]*\1){2,}\s*$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^ {0,3}(?:[-+*]|(\d{1,9})[.)])(?= |\t|$)/;
const ALIGNMENT = /^(:?)-+(:?)$/;
const ALIGNMENTS = { ",": "", ":,": "left", ",:": "right", ":,:": "center" };

export function markdown(text) {
  return blocks(text.split(/\r\n?|\n/), 0);
}

/** Each reader takes a block from the front of `lines`, or takes nothing and returns null. */
function blocks(texts, depth) {
  const containers = depth < MAX_DEPTH ? [quote, list] : [];
  const readers = [indentedCode, fencedCode, heading, rule, ...containers, table, paragraph];
  const lines = new Lines(texts);
  const nodes = [];
  for (lines.takeWhile(isBlank); lines.next !== undefined; lines.takeWhile(isBlank)) {
    let node = null;
    for (const read of readers) node ??= read(lines, depth);
    nodes.push(node);
  }
  return nodes;
}

class Lines {
  #texts;
  #at = 0;

  constructor(texts) {
    this.#texts = texts;
  }

  get next() {
    return this.#texts[this.#at];
  }

  take() {
    return this.#texts[this.#at++];
  }

  /** `belongs` is given a line, the one before it and the one after it. */
  takeWhile(belongs) {
    const taken = [];
    while (this.next !== undefined && belongs(this.next, this.peek(-1), this.peek(1))) {
      taken.push(this.take());
    }
    return taken;
  }

  /** Past either end, the text is blank. */
  peek(offset) {
    return this.#texts[this.#at + offset] ?? "";
  }
}

function indentedCode(lines) {
  if (indent(lines.next) < TAB) return null;
  const code = lines.takeWhile((line) => isBlank(line) || indent(line) >= TAB);
  while (isBlank(code.at(-1))) code.pop();
  return codeBlock(code, TAB, "");
}

function fencedCode(lines) {
  const [, fence, language] = FENCE.exec(lines.next) ?? [];
  if (!fence) return null;
  const margin = indent(lines.take());
  const code = lines.takeWhile((line) => {
    const [, closing, rest] = FENCE.exec(line) ?? [];
    return !closing?.startsWith(fence) || rest;
  });
  lines.take();
  return codeBlock(code, margin, language);
}

function codeBlock(texts, margin, language) {
  const code = texts.map((line) => dedent(line, margin)).join("\n");
  const copy = element("button", ["Copy"], { class: "copy", "aria-label": "Copy code" });
  return element("figure", [
    element("figcaption", [element("span", [language]), copy]),
    element("pre", [element("code", [code])], { tabindex: 0 }), // so that keys can scroll it
  ]);
}

function heading(lines) {
  const [marker, level] = HEADING.exec(lines.next) ?? [];
  if (!marker) return null;
  const title = lines.take().slice(marker.length).trim();
  return element(`h${level.length}`, inline(title.replace(CLOSING_HASHES, "").trim()));
}

function rule(lines) {
  if (!RULE.test(lines.next)) return null;
  lines.take();
  return element("hr");
}

function quote(lines, depth) {
  if (!QUOTE.test(lines.next)) return null;
  const unquote = (line) => line.replace(QUOTE, "");
  const quoted = lines.takeWhile((line, last) => QUOTE.test(line) || runsOn(line, unquote(last)));
  return element("blockquote", blocks(quoted.map(unquote), depth + 1));
}

function list(lines, depth) {
  const [marker, number] = ITEM.exec(lines.next) ?? [];
  if (!marker) return null;
  const isSibling = (line) => ITEM.exec(line)?.[0].at(-1) === marker.at(-1) && !RULE.test(line);
  const items = [];
  while (isSibling(lines.peek(0))) items.push(item(lines, depth));
  return number ? element("ol", items, { start: Number(number) }) : element("ul", items);
}

function item(lines, depth) {
  const [marker] = ITEM.exec(lines.next);
  const first = lines.take().slice(marker.length).replace(/^\t/, " ");
  const gap = isBlank(first) || indent(first) > TAB ? 1 : indent(first);
  const margin = marker.length + gap;
  // Models often nest a list under "1." by two spaces, where CommonMark asks for three.
  const isInside = (line) => indent(line) >= (ITEM.test(line) ? indent(marker) + 2 : margin);
  const rest = lines.takeWhile((it, last) => isBlank(it) || isInside(it) || runsOn(it, last));
  const texts = [dedent(first, gap), ...rest.map((line) => dedent(line, margin))];
  return element("li", blocks(texts, depth + 1));
}

function table(lines) {
  const alignments = columns(lines.next, lines.peek(1));
  if (!alignments) return null;
  const row = (tag, line) => {
    const cell = (text, at) => element(tag, inline(text), { class: alignments[at] ?? "" });
    return element("tr", cells(line).map(cell));
  };
  const head = row("th", lines.take());
  lines.take();
  const body = lines.takeWhile(isProse).map((line) => row("td", line));
  const parts = [element("thead", [head]), element("tbody", body)];
  return element("div", [element("table", parts)], { class: "table", tabindex: 0 });
}

/** The alignment of each column, if these two lines start a table. */
function columns(header, underline) {
  if (!header.includes("|") || !underline.includes("|")) return null;
  const marks = cells(underline).map((cell) => ALIGNMENT.exec(cell));
  if (!marks.every(Boolean) || marks.length !== cells(header).length) return null;
  return marks.map(([, left, right]) => ALIGNMENTS[`${left},${right}`]);
}

function cells(line) {
  const inner = line.trim().replace(/^\||(?<!\\)\|$/g, "");
  return inner.split(/(?<!\\)\|/).map((cell) => cell.trim().replaceAll("\\|", "|"));
}

function paragraph(lines) {
  const first = lines.take();
  const rest = lines.takeWhile(
    (line, _, following) =>
      (isProse(line) || isFalseItem(line)) && !UNDERLINE.test(line) && !columns(line, following),
  );
  // Indents are kept, because small models often write code with no fence.
  const content = inline([first.trim(), ...rest.map((line) => line.trimEnd())].join("\n"));
  const [underline, isDouble] = UNDERLINE.exec(lines.peek(0)) ?? [];
  if (!underline) return element("p", content);
  lines.take();
  return element(isDouble ? "h1" : "h2", content);
}

/** Within a paragraph, a line such as "1984. It was" starts no list. */
function isFalseItem(line) {
  const [marker, number = 1] = ITEM.exec(line) ?? [];
  return marker && (Number(number) !== 1 || isBlank(line.slice(marker.length)));
}

/** A paragraph in a list or quote may go on without the indent or the ">". */
function runsOn(line, last) {
  const endsParagraph = isBlank(last) || [FENCE, HEADING].some((it) => it.test(last.trimStart()));
  return isProse(line) && !endsParagraph;
}

function isProse(line) {
  return !isBlank(line) && ![FENCE, HEADING, RULE, QUOTE, ITEM].some((start) => start.test(line));
}

function isBlank(line) {
  return !line.trim();
}

/** The columns of white space at the start of a line, and the characters that make them. */
function leadingSpace(line, limit = Infinity) {
  let [width, length] = [0, 0];
  for (; width < limit && (line[length] === " " || line[length] === "\t"); length++) {
    width += line[length] === " " ? 1 : TAB - (width % TAB);
  }
  return { width, length };
}

function indent(line) {
  return leadingSpace(line).width;
}

/** Tabs past the margin are kept, since code may need them. */
function dedent(line, margin) {
  const { width, length } = leadingSpace(line, margin);
  return " ".repeat(Math.max(width - margin, 0)) + line.slice(length);
}
