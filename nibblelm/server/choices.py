"""One choice of an answer, as each route spells it: in chunks while it grows, and whole."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from nibblelm.runtime.completion import Completion, Part, TokenLogprob
from nibblelm.runtime.reply import Reply
from nibblelm.server.driver import Update
from nibblelm.server.echo import Echo
from nibblelm.text.tools.calls import ToolCall

Json = dict[str, Any]
TokenBytes = Callable[[int], bytes]


class ChatChoice:
    def __init__(self, token_bytes: TokenBytes, has_functions: bool) -> None:
        self._token_bytes = token_bytes
        self._has_functions = has_functions
        self._has_begun = False
        self._calls = 0

    def chunks(self, update: Update) -> Iterator[Json]:
        if not self._has_begun:
            self._has_begun = True
            yield _chunk(delta={"role": "assistant", "content": ""})
        deltas = [self._delta(part) for part in update.parts]
        if update.logprobs:  # these come with their token, even while its text is held back
            first = deltas.pop(0) if deltas else {}
            yield _chunk(delta=first, logprobs=self._logprobs(update.logprobs))
        for delta in deltas:
            yield _chunk(delta=delta)
        if update.completion:
            yield _chunk(delta={}, **self._ending(update.completion))

    def whole(self, done: Completion) -> Json:
        message: Json = {"role": "assistant", "content": done.text, "refusal": None}
        if done.tool_calls:
            message |= {"content": done.text or None, **self._spelt_calls(done.tool_calls)}
        if done.reasoning is not None:
            message["reasoning_content"] = done.reasoning
        logprobs = None if done.logprobs is None else self._logprobs(done.logprobs)
        return _chunk(message=message, logprobs=logprobs, **self._ending(done))

    def _delta(self, part: Part | ToolCall) -> Json:
        if isinstance(part, Part):
            return {"reasoning_content" if part.is_reasoning else "content": part.text}
        self._calls += 1
        return self._spelt_calls([part], index=self._calls - 1)

    def _spelt_calls(self, calls: list[ToolCall], **place: int) -> Json:
        if self._has_functions:
            return {"function_call": spelt_function(calls[0])}
        spelt = [{"id": it.id, "type": "function", "function": spelt_function(it)} for it in calls]
        return {"tool_calls": [place | call for call in spelt]}

    def _ending(self, done: Completion) -> Json:
        is_function_call = self._has_functions and done.finish_reason == "tool_calls"
        return _ending(done) | ({"finish_reason": "function_call"} if is_function_call else {})

    def _logprobs(self, entries: list[TokenLogprob]) -> Json:
        return {"content": spelt_logprobs(entries, self._token_bytes), "refusal": None}


class TextChoice:
    def __init__(self, token_bytes: TokenBytes, reply: Reply, echo: Echo | None) -> None:
        self._token_bytes = token_bytes
        self._reply = reply
        self._echo = echo
        self._has_begun = False
        self._offset = len(echo.text) if echo else 0  # of the next token, in characters
        self._first_token: bytes | None = None  # kept until the text begins

    def chunks(self, update: Update) -> Iterator[Json]:
        parts = [part for part in update.parts if isinstance(part, Part)]
        text = "".join(part.text for part in parts if not part.is_reasoning)
        thought = "".join(part.text for part in parts if part.is_reasoning)
        chunk = self._next_chunk(text, thought, update.logprobs, update.completion)
        if chunk["text"] or thought or update.logprobs or update.completion:
            yield chunk

    def whole(self, done: Completion) -> Json:
        return self._next_chunk(done.text, done.reasoning, done.logprobs, done)

    def _next_chunk(
        self,
        text: str,
        thought: str | None,
        entries: list[TokenLogprob] | None,
        done: Completion | None,
    ) -> Json:
        echo, self._has_begun = None if self._has_begun else self._echo, True
        logprobs = None
        if entries is not None:
            # To score a prompt, lm-eval asks for one token and always drops the last entry.
            if self._echo and done and (stop := self._reply.stop_token_logprob()):
                entries = [*entries, stop]
            logprobs = self._logprobs(entries, self._offsets(entries, text), echo)
        chunk = _chunk(text=echo.text + text if echo else text, logprobs=logprobs)
        chunk |= {"reasoning_content": thought} if thought else {}
        return chunk | _ending(done) if done else chunk

    def _offsets(self, entries: list[TokenLogprob], text: str) -> list[int]:
        offsets = [self._offset]
        for entry in entries:
            data = self._token_bytes(entry.token_id)
            self._first_token = data if self._first_token is None else self._first_token
            offsets.append(offsets[-1] + sum(byte & 0xC0 != 0x80 for byte in data))  # UTF-8 starts
        if text and self._first_token:
            if self._first_token.startswith(b" ") and not text.startswith(" "):  # it was dropped
                start = len(self._echo.text) if self._echo else 0
                offsets = [max(at - 1, start) for at in offsets]
            self._first_token = b""
        self._offset = offsets.pop()
        return offsets

    def _logprobs(self, entries: list[TokenLogprob], offsets: list[int], echo: Echo | None) -> Json:
        def spell(token: int) -> str:
            return _spelling(token, self._token_bytes(token))

        def top(entry: TokenLogprob) -> dict[str, float]:
            scores: dict[str, float] = {}
            for token, score in [*entry.top, (entry.token_id, entry.logprob)]:
                scores.setdefault(spell(token), score)  # two tokens may be spelt alike
            return scores

        unscored = echo.token_ids[:1] if echo else []  # nothing comes before the first
        if echo:
            entries = [*(self._reply.prompt_logprobs() or ()), *entries]
            offsets = echo.offsets + offsets
        return {
            "tokens": [*map(spell, unscored), *(spell(entry.token_id) for entry in entries)],
            "token_logprobs": [None] * len(unscored) + [entry.logprob for entry in entries],
            "top_logprobs": [None] * len(unscored) + [top(entry) for entry in entries],
            "text_offset": offsets,
        }


def spelt_function(call: ToolCall) -> Json:
    return {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}


def spelt_logprobs(entries: list[TokenLogprob], token_bytes: TokenBytes) -> list[Json]:
    def scored(token: int, logprob: float) -> Json:
        data = token_bytes(token)
        return {"token": _spelling(token, data), "logprob": logprob, "bytes": list(data)}

    return [
        scored(it.token_id, it.logprob) | {"top_logprobs": [scored(*top) for top in it.top]}
        for it in entries
    ]


def _ending(done: Completion) -> Json:
    labels = {"choices": done.choices} if done.choices else {}
    return {"finish_reason": done.finish_reason, **labels}


def _chunk(**fields: Any) -> Json:
    return {"logprobs": None, "finish_reason": None, **fields}


def _spelling(token: int, data: bytes) -> str:
    """Tokens that are not text still need names that tell them apart."""
    try:
        return data.decode() or f"token_id:{token}"
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
