// Keeping the chat through a reload.
//
// It lies in sessionStorage, which belongs to one tab. Many programs take turns at an address such
// as localhost:8000, and localStorage would show the chat to each of them, and to the next user.

import { ENDINGS, newTurn } from "./turn.js";

const KEY = "nibblelm.chat.1";

export function emptyChat() {
  return { turns: [], cleared: [], system: "", temperature: "", draft: "" };
}

/** Returns false if the storage is full or blocked. */
export function saveChat(chat) {
  try {
    sessionStorage.setItem(KEY, JSON.stringify(chat));
    return true;
  } catch {
    return false;
  }
}

/** Returns null if what is stored is damaged. */
export function loadChat() {
  try {
    const chat = JSON.parse(sessionStorage.getItem(KEY)) ?? emptyChat();
    const isSound = isLike(emptyChat(), chat) && [chat.turns, chat.cleared].every(areTurns);
    return isSound ? chat : null;
  } catch (error) {
    return error.name === "SecurityError" ? emptyChat() : null; // saving reports a blocked storage
  }
}

function areTurns(turns) {
  return turns.every(
    (turn, at) =>
      isLike(newTurn(""), turn) &&
      Object.hasOwn(ENDINGS, turn.ending) &&
      Number.isInteger(turn.dropped) &&
      turn.dropped >= 0 &&
      turn.dropped <= at,
  );
}

function isLike(example, value) {
  return Object.keys(example).every(
    (key) => value?.[key]?.constructor === example[key].constructor,
  );
}
