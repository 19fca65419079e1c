// The chat page. Whatever a user or the model wrote enters the document as text, never as markup.

const MIN_RATE_SECONDS = 0.25; // chunks come in bursts, so a shorter time says nothing

const page = Object.fromEntries([...document.querySelectorAll("[id]")].map((e) => [e.id, e]));

let model = null;
let apiKey = null; // in memory only
let transcript = [];
let running = null; // the AbortController of the reply that is being written

// The server

async function call(path, options = {}) {
  for (;;) {
    const headers = { "Content-Type": "application/json" };
    if (apiKey) headers.Authorization = `Bearer ${apiKey}`;
    const response = await fetch(path, { ...options, headers }).catch(() => {
      throw new Error("The server cannot be reached. Is it still running?");
    });
    if (response.ok) return response;
    if (response.status !== 401) {
      const body = await response.json().catch(() => null);
      throw new Error(body?.error?.message ?? `The server answered with status ${response.status}.`);
    }
    apiKey = await askForKey(apiKey ? "That key was refused" : "This server needs an API key");
    if (!apiKey) throw new Error("This server needs an API key. Send a message to be asked again.");
  }
}

async function findModel() {
  const { data } = await (await call("v1/models")).json();
  model = page.model.textContent = data[0].id;
}

/** The chunks of a stream of server-sent events. */
async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The connection was lost before the reply ended.");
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

function requestBody(question) {
  const system = page.system.value.trim();
  return JSON.stringify({
    model,
    messages: [...(system ? [{ role: "system", content: system }] : []), ...transcript, question],
    temperature: page.temperature.value ? page.temperature.valueAsNumber : undefined,
    stream: true,
    stream_options: { include_usage: true },
  });
}

// The conversation

/** A question and its growing reply, on the screen. */
class Exchange {
  #tokens = 0; // a chunk counts as one until the server gives the true number
  #firstAt = null;
  #lastAt = null;
  #ending = null;

  constructor(question) {
    this.element = page.exchange.content.firstElementChild.cloneNode(true);
    this.element.ariaBusy = "true"; // a screen reader waits for the whole reply
    this.#part(".question").textContent = question;
    page.log.append(this.element);
    page.scroller.scrollTop = page.scroller.scrollHeight;
  }

  get answer() {
    return this.#part(".answer").textContent;
  }

  get isEmpty() {
    return this.#firstAt === null;
  }

  add({ choices, usage }) {
    const { content, reasoning_content: reasoning } = choices[0]?.delta ?? {};
    if (reasoning) this.#part("details").hidden = false;
    if (reasoning) this.#write(".reasoning", reasoning);
    if (content) this.#write(".answer", content);
    if (usage) this.#tokens = usage.completion_tokens;
    if (choices[0]?.finish_reason === "length") this.#ending = "cut off at the length limit";
    this.#showRate();
  }

  end(ending) {
    this.#ending ??= ending;
    this.#showRate();
    this.element.normalize();
    this.element.ariaBusy = "false";
  }

  #write(part, text) {
    this.#part(part).append(text); // not replaced, so that a selection survives
    this.#tokens += 1;
    this.#lastAt = performance.now();
    this.#firstAt ??= this.#lastAt;
  }

  #showRate() {
    const seconds = (this.#lastAt - this.#firstAt) / 1000;
    this.#part(".rate").textContent = [
      this.#tokens && `${this.#tokens} ${this.#tokens === 1 ? "token" : "tokens"}`,
      seconds >= MIN_RATE_SECONDS && `${((this.#tokens - 1) / seconds).toFixed(1)} tokens/s`,
      this.#ending,
    ].filter(Boolean).join(" · ");
  }

  #part(selector) {
    return this.element.querySelector(selector);
  }
}

async function ask(text) {
  const question = { role: "user", content: text };
  const exchange = new Exchange(text);
  const { signal } = setRunning(new AbortController());
  let isWhole = false;
  showError(null);
  try {
    if (model === null) await findModel();
    const request = { method: "POST", body: requestBody(question), signal };
    for await (const chunk of chunks(await call("v1/chat/completions", request))) {
      keepingUp(() => exchange.add(chunk));
    }
    isWhole = true;
  } catch (error) {
    if (!signal.aborted) showError(error);
  }
  setRunning(null);
  if (!exchange.element.isConnected) return; // a new chat was begun meanwhile
  if (exchange.isEmpty && !isWhole) {
    exchange.element.remove();
    page.message.value = [text, page.message.value].filter(Boolean).join("\n"); // to try again
  } else {
    exchange.end(isWhole ? null : "stopped");
    transcript.push(question, { role: "assistant", content: exchange.answer });
  }
}

// The controls

function setRunning(controller) {
  running = controller;
  if ([page.send, page.stop].includes(document.activeElement)) page.message.focus();
  page.send.hidden = running !== null;
  page.stop.hidden = running === null;
  return controller;
}

/** Follow the end of the conversation through a change, unless the reader has scrolled away. */
function keepingUp(change) {
  const { scrollHeight, scrollTop, clientHeight } = page.scroller;
  change();
  if (scrollHeight - scrollTop - clientHeight < 40) {
    page.scroller.scrollTop = page.scroller.scrollHeight;
  }
}

function showError(error) {
  page.error.textContent = error?.message ?? "";
  page.error.hidden = !error;
}

function showSettings(isShown) {
  page.settings.hidden = !isShown;
  page.toggle.ariaExpanded = String(isShown);
}

async function askForKey(reason) {
  page["login-reason"].textContent = reason;
  page.key.value = page.login.returnValue = "";
  page.login.showModal();
  await new Promise((resolve) => page.login.addEventListener("close", resolve, { once: true }));
  return page.login.returnValue ? page.key.value.trim() : null;
}

page.composer.addEventListener("submit", (event) => {
  event.preventDefault();
  const text = page.message.value;
  if (running || !text.trim()) return;
  if (!page.temperature.checkValidity()) {
    showSettings(true);
    page.temperature.reportValidity();
    return;
  }
  page.message.value = "";
  ask(text);
});

page.message.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  page.composer.requestSubmit();
});

document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !event.isComposing) running?.abort();
});

page.stop.addEventListener("click", () => running?.abort());
page.toggle.addEventListener("click", () => showSettings(page.settings.hidden));

page.clear.addEventListener("click", () => {
  running?.abort();
  transcript = [];
  page.log.replaceChildren();
  showError(null);
  page.message.focus();
});

findModel().catch(showError);
