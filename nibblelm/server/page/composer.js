// The message box, with its keys and its Send and Stop buttons.

import { page } from "./elements.js";

const DOUBLE_CLICK_MS = 500;
const IME_KEY_CODE = 229; // Safari ends a composition before it reports the key that did so

const touchScreen = matchMedia("(pointer: coarse)");
const buttons = [page.send, page.stop];

export function connectComposer({ send, stop }) {
  onSingleClick(page.send, send);
  onSingleClick(page.stop, stop);
  page.message.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || isComposing(event) || startsLine(event)) return;
    event.preventDefault();
    if (!event.repeat) send();
  });
  document.addEventListener("keydown", (event) => {
    if (event.key === "Escape" && !isComposing(event)) stop();
  });
}

export function showRunning(isRunning) {
  if (buttons.includes(document.activeElement)) page.message.focus();
  page.send.hidden = isRunning;
  page.stop.hidden = !isRunning;
}

/** Puts a message that got no reply back in the box, before whatever was typed since. */
export function giveBack(text) {
  page.message.value = [text, page.message.value].filter(Boolean).join("\n");
}

/** A phone's keyboard has no Shift-Enter, so there Enter starts a line and the button sends. */
function startsLine(event) {
  return event.shiftKey || (touchScreen.matches && !event.ctrlKey && !event.metaKey);
}

function isComposing(event) {
  return event.isComposing || event.keyCode === IME_KEY_CODE;
}

/**
 * Send and Stop take each other's place, so a second click would land on the other one.
 * Not every browser counts taps in `detail`, so both buttons also rest for a moment.
 */
function onSingleClick(button, action) {
  const rest = (isResting) => buttons.forEach((it) => (it.ariaDisabled = String(isResting)));
  button.addEventListener("click", (event) => {
    if (event.detail > 1 || button.ariaDisabled === "true") return;
    rest(true);
    setTimeout(rest, DOUBLE_CLICK_MS, false);
    action();
  });
}
