// Which turns fit in the model's context, by the rule of nibblelm/chat/conversation.py.
// The page has no tokenizer, so it works from the counts that came with earlier replies.

import { droppedTurns } from "./turn.js";

const BYTES_PER_TOKEN = 4;
const MARKER_TOKENS = 5; // what a template puts around a message

export function replyRoom(context) {
  return Math.floor(context / 4);
}

/** How many of the oldest turns to leave out, for a new question of so many tokens. */
export function turnsToDrop(turns, questionTokens, context) {
  const fits = (dropped, room) => historyTokens(turns, dropped) + questionTokens + room <= context;
  let dropped = droppedTurns(turns);
  if (fits(dropped, replyRoom(context))) return dropped;
  // The turns that stay must be read again at their new positions. Freeing a further quarter
  // pays for that once in many turns, not at each.
  while (dropped < turns.length && !fits(dropped, 2 * replyRoom(context))) dropped += 1;
  return dropped;
}

/** The size of the next prompt without its question, if it leaves out `dropped` turns. */
export function historyTokens(turns, dropped) {
  let tokens = turns.length ? tokensThrough(turns.at(-1)) : 0;
  for (let at = droppedTurns(turns); at < dropped; at++) {
    tokens -= turnTokens(turns[at], turns[at - 1]);
  }
  return tokens;
}

export function guessTokens(message) {
  return Math.ceil(new TextEncoder().encode(message).length / BYTES_PER_TOKEN) + MARKER_TOKENS;
}

function turnTokens(turn, before) {
  const extendsLastPrompt = turn.dropped === before?.dropped;
  if (extendsLastPrompt) return tokensThrough(turn) - tokensThrough(before);
  return guessTokens(turn.question) + answerTokens(turn) + MARKER_TOKENS;
}

function tokensThrough(turn) {
  return turn.promptTokens + answerTokens(turn) + MARKER_TOKENS;
}

/** The server counts a reply as a whole, but its reasoning is not sent again. */
function answerTokens({ replyTokens, reasoning, answer }) {
  return answer ? Math.ceil((replyTokens * answer.length) / (answer.length + reasoning.length)) : 0;
}
