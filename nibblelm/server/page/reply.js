// Getting the reply to a question, within the model's context.

import { Refusal, streamChat } from "./api.js";
import { guessTokens, historyTokens, replyRoom, turnsToDrop } from "./context.js";
import { NO_REPLY, messages } from "./turn.js";

const TOO_LONG = "The message does not fit, even with no earlier turns.";

/**
 * Fills in `turn`, calls `onChange` as it grows, and returns how it ended. The question's size is
 * a guess. If the server shows that it was too low, more turns are dropped and it is asked again.
 */
export async function writeReply(turn, earlier, { model, system, temperature, signal, onChange }) {
  let questionTokens = guessTokens(turn.question);
  for (;;) {
    const dropped = turnsToDrop(earlier, questionTokens, model.context);
    const history = historyTokens(earlier, dropped);
    const kept = earlier.slice(dropped);
    const request = {
      model: model.id,
      messages: messages(system, kept, turn.question),
      temperature,
    };
    let chunks;
    try {
      chunks = await streamChat(request, signal);
    } catch (error) {
      if (error.code !== "context_length_exceeded") throw error;
      if (!kept.length) throw new Refusal(`${TOO_LONG} ${error.message}`);
      questionTokens = model.context - history; // at least
      continue;
    }
    Object.assign(turn, NO_REPLY, { dropped, promptTokens: history + questionTokens });
    const finishReason = await read(chunks, turn, onChange);
    const room = model.context - turn.promptTokens;
    if (finishReason !== "length") return "whole";
    if (turn.replyTokens < room) return "length";
    if (room >= replyRoom(model.context) || !kept.length) return "context";
    questionTokens = turn.promptTokens - history;
  }
}

async function read(chunks, turn, onChange) {
  let startedAt, finishReason;
  onChange();
  for await (const { choices, usage } of chunks) {
    const { content, reasoning_content: reasoning } = choices[0]?.delta ?? {};
    if (content || reasoning) {
      turn.answer += content ?? "";
      turn.reasoning += reasoning ?? "";
      turn.replyTokens += 1; // until the server gives the true number
      startedAt ??= performance.now();
      turn.seconds = (performance.now() - startedAt) / 1000;
    }
    if (usage) {
      turn.promptTokens = usage.prompt_tokens;
      turn.replyTokens = usage.completion_tokens;
    }
    finishReason ??= choices[0]?.finish_reason;
    onChange();
  }
  return finishReason;
}
