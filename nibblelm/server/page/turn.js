// A turn is a question and its reply. It is plain data, so that it can be stored.

/** The ways in which a reply can end, with the note that is shown under it. */
export const ENDINGS = {
  unfinished: "", // it is still being written
  whole: "",
  stopped: "stopped",
  length: "cut off at the length limit",
  context: "cut off at the end of the context",
  lost: "connection lost",
  failed: "failed",
};

export const NO_REPLY = { reasoning: "", answer: "", replyTokens: 0, seconds: 0 };

export function newTurn(question, earlier = []) {
  return {
    question,
    dropped: droppedTurns(earlier), // how many of the oldest turns its prompt leaves out
    promptTokens: 0, // an estimate, until the server gives the true number
    ...NO_REPLY,
    ending: "unfinished",
  };
}

/** How many of the oldest turns the model no longer sees. */
export function droppedTurns(turns) {
  return turns.at(-1)?.dropped ?? 0;
}

/** Whether a turn has ended with anything to keep. */
export function isAnswered(turn) {
  return Boolean(turn.answer || turn.reasoning) || turn.ending === "whole";
}

/** Earlier reasoning is left out, as reasoning models are trained to expect. */
export function messages(system, earlier, question) {
  return [
    ...(system ? [{ role: "system", content: system }] : []),
    ...earlier.flatMap((turn) => [
      { role: "user", content: turn.question },
      { role: "assistant", content: turn.answer },
    ]),
    { role: "user", content: question },
  ];
}
