// Markdown within a block: code, emphasis and links, in one pass. An unclosed marker stays text.

import { element } from "./tree.js";

const MAX_OPEN = 32; // markers that wait to be closed; this bounds both the time and the depth
const SAFE_ADDRESS = /^(https?:\/\/|mailto:)/i;

const TOKEN = new RegExp(
  [
    /\\(?<escaped>[!-/:-@[-`{-~\n])/,
    /(?<backticks>`+)/,
    /(?<run>\*+|_+|~+)/,
    /(?<bracket>!?\[)/,
    /\]\( ?(?<target>(?:[^\s()]|\([^\s()]*\))+)(?: "[^"]*")? ?\)/,
    /(?<unlinked>\])/,
    /<(?<enclosed>(?:https?:\/\/|mailto:)[^\s<>]+)>/,
    /(?<bare>\bhttps?:\/\/(?:[^\s<>()[\]`*"，。]|\([^\s<>()]*\))+(?<![.,:;!?'_~]))/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "g",
);

export function inline(text) {
  const spans = new Spans();
  const findBackticks = backtickFinder(text);
  let at = 0;
  for (let match; (match = nextToken(text, at));) {
    const { escaped, backticks, run, bracket, target, unlinked, enclosed, bare } = match.groups;
    spans.add(text.slice(at, match.index));
    at = match.index + match[0].length;
    if (escaped) spans.add(escaped);
    else if (run) spans.addRun(run, text[match.index - 1] ?? " ", text[at] ?? " ");
    else if (bracket) spans.open({ marker: bracket, isBracket: true });
    else if (target || unlinked) spans.closeBracket(match[0], target);
    else if (enclosed || bare) spans.add(link(enclosed ?? bare, [enclosed ?? bare]));
    else {
      const end = findBackticks(backticks.length, at);
      spans.add(end === undefined ? backticks : code(text.slice(at, end)));
      if (end !== undefined) at = end + backticks.length;
    }
  }
  spans.add(text.slice(at));
  return joined(spans.nodes);
}

function nextToken(text, from) {
  TOKEN.lastIndex = from;
  return TOKEN.exec(text);
}

/** The nodes so far. An open marker lies among them as text, until a later one closes it. */
class Spans {
  nodes = [];
  #open = [];

  add(node) {
    this.nodes.push(node);
  }

  open(opener) {
    if (this.#open.length < MAX_OPEN) this.#open.push({ ...opener, at: this.nodes.length });
    this.add(opener.marker);
  }

  /** A run of "*", "_" or "~" closes what it can, and the rest of it may open a span. */
  addRun(run, before, after) {
    const { canOpen, canClose } = roles(run, before, after);
    const isMatch = (opener) => {
      const isAmbiguous = (canOpen || opener.canClose) && opener.length + run.length === 3;
      return opener.marker[0] === run[0] && !isAmbiguous; // as in *one**two**three*
    };
    let marker = run;
    for (let opener; canClose && marker && (opener = this.#open.findLast(isMatch));) {
      const used = Math.min(marker.length, opener.marker.length, 2);
      const children = this.#close(opener);
      const unused = opener.marker.slice(used);
      if (unused) this.open({ ...opener, marker: unused });
      this.add(element(run[0] === "~" ? "s" : used === 2 ? "strong" : "em", children));
      marker = marker.slice(used);
    }
    if (marker && canOpen) this.open({ marker, canClose, length: run.length });
    else this.add(marker);
  }

  /** An image becomes a link too, since fetching it would tell its host about the chat. */
  closeBracket(source, target = "") {
    const opener = this.#open.findLast((it) => it.isBracket);
    const address = target.replace(/^<|>$/g, "");
    if (opener && SAFE_ADDRESS.test(address)) {
      const label = this.#close(opener).flatMap((it) => (it.tag === "a" ? it.children : it));
      this.#open = this.#open.filter((it) => !it.isBracket); // links do not nest
      this.add(link(address, label.length ? label : [address]));
    } else {
      this.#open = this.#open.filter((it) => it !== opener);
      this.add(source);
    }
  }

  /** Removes a marker, and returns what has followed it. */
  #close(opener) {
    this.#open.length = this.#open.indexOf(opener);
    return joined(this.nodes.splice(opener.at).slice(1));
  }
}

/** CommonMark's rules of flanking, except that 2*3*4 and x**2 stay arithmetic. */
function roles(run, before, after) {
  const isSpace = (character) => /\s/.test(character);
  const isMark = (character) => /[\p{P}\p{S}\p{Cs}]/u.test(character); // Cs is half of an emoji
  const leansOn = (inner, outer) =>
    !isSpace(inner) && (!isMark(inner) || isSpace(outer) || isMark(outer));
  const [left, right] = [leansOn(after, before), leansOn(before, after)];
  const isInWord = run[0] === "_" ? !isMark(before) && !isMark(after) : /\w\w/.test(before + after);
  const isMarker = run[0] === "~" ? run.length === 2 : run.length <= 3;
  if (!isMarker || (left && right && isInWord)) return { canOpen: false, canClose: false };
  return { canOpen: left, canClose: right };
}

/** Finds the next run of so many backticks. Searching the text each time would be quadratic. */
function backtickFinder(text) {
  const starts = {}; // by length, the last first
  for (const { 0: run, index } of [...text.matchAll(/`+/g)].reverse()) {
    (starts[run.length] ??= []).push(index);
  }
  return (length, from) => {
    const ahead = starts[length] ?? [];
    while (ahead.at(-1) < from) ahead.pop();
    return ahead.at(-1);
  };
}

function code(source) {
  const text = source.replaceAll("\n", " ");
  const isPadded = text.startsWith(" ") && text.endsWith(" ") && text.trim();
  return element("code", [isPadded ? text.slice(1, -1) : text]);
}

function link(href, label) {
  return element("a", label, { href, title: href, target: "_blank", rel: "noopener noreferrer" });
}

/** With neighbouring strings made one. */
function joined(nodes) {
  const result = [];
  for (const node of nodes.filter(Boolean)) {
    const extendsText = typeof node === "string" && typeof result.at(-1) === "string";
    result.push(extendsText ? result.pop() + node : node);
  }
  return result;
}
