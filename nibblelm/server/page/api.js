// Calls to the server.

import { askForKey } from "./login.js";

let apiKey = null; // never stored: whatever is served at this address next could read it

/** A request that will fail again unless it changes. `code` is the server's name for the cause. */
export class Refusal extends Error {
  constructor(message, code) {
    super(message);
    this.code = code;
  }
}

export class ConnectionLost extends Error {}

export async function findModel(signal) {
  const { data } = await (await call("v1/models", { signal })).json();
  return { id: data[0].id, context: data[0].max_model_len };
}

/** Resolves once the server has accepted the request, to the chunks of its reply. */
export async function streamChat(request, signal) {
  const stream = { stream: true, stream_options: { include_usage: true } };
  const body = JSON.stringify({ ...request, ...stream });
  return chunks(await call("v1/chat/completions", { method: "POST", body, signal }));
}

async function call(path, options) {
  for (;;) {
    const headers = { "Content-Type": "application/json" };
    if (apiKey) headers.Authorization = `Bearer ${apiKey}`;
    const response = await fetch(path, { ...options, headers }).catch(() => {
      throw new ConnectionLost("The server cannot be reached. Is it still running?");
    });
    if (response.ok) return response;
    if (response.status !== 401) throw await failure(response);
    apiKey = await askForKey(apiKey ? "That key was refused" : "This server needs an API key");
    if (!apiKey) throw new Error("This server needs an API key. Send a message to be asked again.");
  }
}

async function failure(response) {
  const error = (await response.json().catch(() => null))?.error;
  const message = error?.message ?? `The server answered with status ${response.status}.`;
  const mayPass = response.status === 429 || response.status >= 500;
  return mayPass ? new Error(message) : new Refusal(message, error?.code);
}

/** Reads server-sent events. */
async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new ConnectionLost("The connection was lost before the reply ended.");
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}
