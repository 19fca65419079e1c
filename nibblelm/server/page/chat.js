// The chat page starts here. This module holds the chat, and says what each control does to it.

import { ConnectionLost, Refusal, findModel } from "./api.js";
import { connectComposer, giveBack, showRunning } from "./composer.js";
import { page } from "./elements.js";
import { showTurns } from "./log.js";
import { writeReply } from "./reply.js";
import { scrollToEnd } from "./scroll.js";
import { emptyChat, loadChat, saveChat } from "./storage.js";
import { isAnswered, newTurn } from "./turn.js";

const FIELDS = { system: page.system, temperature: page.temperature, draft: page.message };

let turns = [];
let cleared = []; // the turns that Undo brings back
let running = null; // the AbortController of the reply that is being written
let nextFrame = 0;

function send() {
  const question = page.message.value;
  if (!question.trim() || !canAsk()) return;
  page.message.value = "";
  ask(question, turns);
}

/** Asks the last question again. Its broken reply is given up only for a new one. */
function retry() {
  if (canAsk()) ask(turns.at(-1).question, turns.slice(0, -1));
}

/** A question that got no reply is back in the box, where it may have been edited or erased. */
function resend(question) {
  if (!page.message.value.trim()) page.message.value = question;
  send();
}

function canAsk() {
  if (!page.temperature.checkValidity()) showSettings(true);
  return page.temperature.reportValidity() && !running;
}

async function ask(question, earlier) {
  const replaced = turns[earlier.length];
  const turn = newTurn(question, earlier);
  const chat = (turns = [...earlier, turn]); // New chat may set it aside meanwhile
  const { signal } = (running = new AbortController());
  let failure = null;
  showError(null);
  commit();
  scrollToEnd();
  try {
    const model = await connect(signal); // each time, since the server may have been restarted
    const options = { ...settings(), model, signal, onChange: drawSoon };
    turn.ending = await writeReply(turn, earlier, options);
  } catch (error) {
    if (!signal.aborted) failure = error;
    turn.ending = !failure ? "stopped" : failure instanceof ConnectionLost ? "lost" : "failed";
  }
  running = null;
  if (!isAnswered(turn)) {
    chat.pop();
    if (replaced) chat.push(replaced);
    else giveBack(question);
  } else if (chat === turns) {
    cleared = [];
  }
  if (failure) showError(failure, isAnswered(turn) || replaced ? retry : () => resend(question));
  commit();
}

async function connect(signal) {
  const model = await findModel(signal);
  page.model.textContent = model.id;
  return model;
}

function settings() {
  const { system, temperature } = page;
  return {
    system: system.value.trim(),
    temperature: temperature.value ? temperature.valueAsNumber : undefined,
  };
}

function startNewChat() {
  running?.abort();
  if (turns.some(isAnswered) || !cleared.length) cleared = turns;
  turns = [];
  showError(null);
  commit();
  page.message.focus();
}

function undoNewChat() {
  [turns, cleared] = [cleared, []];
  showError(null);
  offerRetry();
  commit();
  scrollToEnd();
  page.message.focus();
}

function restore() {
  const stored = loadChat();
  if (!stored) showError(new Error("The stored chat was damaged, so this is a new one."));
  const chat = stored ?? emptyChat();
  ({ turns, cleared } = chat);
  for (const [name, field] of Object.entries(FIELDS)) field.value = chat[name];
  const last = turns.at(-1);
  if (last?.ending === "unfinished") {
    last.ending = "lost";
    if (!isAnswered(last)) giveBack(turns.pop().question);
  }
  offerRetry();
  commit();
}

function offerRetry() {
  if (!["lost", "failed"].includes(turns.at(-1)?.ending)) return;
  showError(new Error("The last reply was interrupted."), retry);
}

/** Shows and stores the chat as it now is. */
function commit() {
  showRunning(running !== null);
  page.cleared.hidden = !cleared.length;
  showTurns(turns);
  save();
}

function save() {
  const fields = Object.entries(FIELDS).map(([name, field]) => [name, field.value]);
  page.unsaved.hidden = saveChat({ turns, cleared, ...Object.fromEntries(fields) });
}

function drawSoon() {
  cancelAnimationFrame(nextFrame);
  nextFrame = requestAnimationFrame(() => showTurns(turns));
}

function showError(error, onRetry = null) {
  if (document.activeElement === page.retry) page.message.focus();
  page.error.textContent = error?.message ?? "";
  page.problem.hidden = !error;
  page.retry.hidden = !onRetry || error instanceof Refusal;
  page.retry.onclick = onRetry;
}

function showSettings(isShown) {
  page.settings.hidden = !isShown;
  page.toggle.ariaExpanded = String(isShown);
}

connectComposer({ send, stop: () => running?.abort() });
page.toggle.addEventListener("click", () => showSettings(page.settings.hidden));
page.clear.addEventListener("click", startNewChat);
page.undo.addEventListener("click", undoNewChat);
page.settings.addEventListener("change", save);
document.addEventListener("visibilitychange", save); // a phone may discard a hidden tab
window.addEventListener("pagehide", save);

restore();
connect().catch((error) => page.problem.hidden && showError(error));
