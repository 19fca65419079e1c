// The conversation on the screen.

import { copy } from "./clipboard.js";
import { page } from "./elements.js";
import { markdown } from "./markdown.js";
import { keepingUp } from "./scroll.js";
import { patch } from "./tree.js";
import { ENDINGS, droppedTurns } from "./turn.js";

const MIN_RATE_SECONDS = 0.25; // chunks come in bursts, so a shorter time says nothing

const views = [];

/** Only the last turn can have changed, but any may have come, gone or been dropped. */
export function showTurns(turns) {
  keepingUp(() => {
    while (views.length && views.at(-1).turn !== turns[views.length - 1]) {
      views.pop().element.remove();
    }
    for (let at = Math.max(views.length - 1, 0); at < turns.length; at++) {
      views[at] ??= new TurnView(turns[at]);
      views[at].update(turns[at].dropped - (turns[at - 1]?.dropped ?? 0));
    }
    views.forEach((view, at) => view.element.classList.toggle("dropped", at < droppedTurns(turns)));
  });
}

class TurnView {
  #shown = new Map(); // each part's tree

  constructor(turn) {
    this.turn = turn;
    this.element = page.turn.content.firstElementChild.cloneNode(true);
    this.element.addEventListener("click", ({ target }) => {
      if (!target.matches(".copy")) return;
      copy(target.closest("figure")?.querySelector("code").textContent ?? turn.answer, target);
    });
    page.log.append(this.element);
  }

  update(newlyDropped) {
    const { question, reasoning, answer, ending } = this.turn;
    this.element.ariaBusy = String(ending === "unfinished"); // a screen reader waits for the end
    this.#show(".question", [question]);
    this.#show(".notice", newlyDropped > 0 ? [dropNotice(newlyDropped)] : []);
    this.#show(".reasoning", [reasoning]);
    this.#show(".answer", markdown(answer));
    this.#show(".rate", [summary(this.turn)]);
    this.element.querySelector("details").hidden = !reasoning;
    this.element.querySelector(".actions .copy").hidden = !answer || ending === "unfinished";
  }

  #show(part, nodes) {
    patch(this.element.querySelector(part), this.#shown.get(part) ?? [], nodes);
    this.#shown.set(part, nodes);
  }
}

function dropNotice(count) {
  return `The context is full: dropped the oldest ${counted(count, "turn")}. The system prompt stays.`;
}

function summary({ replyTokens, seconds, ending }) {
  const parts = [
    replyTokens && counted(replyTokens, "token"),
    seconds >= MIN_RATE_SECONDS && `${((replyTokens - 1) / seconds).toFixed(1)} tokens/s`,
    ENDINGS[ending],
  ];
  return parts.filter(Boolean).join(" · ");
}

function counted(count, noun) {
  return `${count} ${noun}${count === 1 ? "" : "s"}`;
}
