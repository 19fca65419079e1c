"""One choice of an answer, as each route spells it: in chunks while it grows, and whole."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from nibblelm.runtime.completion import Completion, Part, TokenLogprob
from nibblelm.server.driver import Update
from nibblelm.text.tools.calls import ToolCall

Json = dict[str, Any]
TokenBytes = Callable[[int], bytes]


class ChatChoice:
    def __init__(self, token_bytes: TokenBytes) -> None:
        self._token_bytes = token_bytes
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
            yield _chunk(delta={}, finish_reason=update.completion.finish_reason)

    def whole(self, done: Completion) -> Json:
        message: Json = {"role": "assistant", "content": done.text, "refusal": None}
        if calls := list(map(_call, done.tool_calls)):
            message |= {"content": done.text or None, "tool_calls": calls}
        if done.reasoning is not None:
            message["reasoning_content"] = done.reasoning
        logprobs = None if done.logprobs is None else self._logprobs(done.logprobs)
        return _chunk(message=message, logprobs=logprobs, finish_reason=done.finish_reason)

    def _delta(self, part: Part | ToolCall) -> Json:
        if isinstance(part, Part):
            return {"reasoning_content" if part.is_reasoning else "content": part.text}
        self._calls += 1
        return {"tool_calls": [{"index": self._calls - 1, **_call(part)}]}

    def _logprobs(self, entries: list[TokenLogprob]) -> Json:
        def scored(token: int, logprob: float) -> Json:
            data = self._token_bytes(token)
            return {
                "token": _spelling(token, data),
                "logprob": logprob,
                "bytes": list(data) or None,
            }

        content = [
            scored(it.token_id, it.logprob) | {"top_logprobs": [scored(*top) for top in it.top]}
            for it in entries
        ]
        return {"content": content, "refusal": None}


class TextChoice:
    def __init__(self, token_bytes: TokenBytes) -> None:
        self._token_bytes = token_bytes
        self._offsets = [0]  # where each token starts, in characters, and where the last ends
        self._first_token = b""  # kept until the text begins

    def chunks(self, update: Update) -> Iterator[Json]:
        parts = [part for part in update.parts if isinstance(part, Part)]
        text = "".join(part.text for part in parts if not part.is_reasoning)
        thought = "".join(part.text for part in parts if part.is_reasoning)
        done, logprobs = update.completion, None
        if update.logprobs:
            for entry in update.logprobs:
                data = self._token_bytes(entry.token_id)
                if len(self._offsets) == 1:
                    self._first_token = data
                first_bytes = sum(byte & 0xC0 != 0x80 for byte in data)  # of UTF-8 characters
                self._offsets.append(self._offsets[-1] + first_bytes)
            if text and self._first_token.startswith(b" ") and not text.startswith(" "):
                self._offsets[1:] = [at - 1 for at in self._offsets[1:]]  # the space was dropped
            self._first_token = b"" if text else self._first_token
            logprobs = self._logprobs(update.logprobs)
        if text or thought or logprobs or done:
            chunk = _chunk(text=text, logprobs=logprobs, finish_reason=done and done.finish_reason)
            yield chunk | ({"reasoning_content": thought} if thought else {})

    def whole(self, done: Completion) -> Json:
        """Call once `chunks` has seen every update."""
        logprobs = None if done.logprobs is None else self._logprobs(done.logprobs)
        choice = _chunk(text=done.text, logprobs=logprobs, finish_reason=done.finish_reason)
        return choice | ({"reasoning_content": done.reasoning} if done.reasoning else {})

    def _logprobs(self, latest: list[TokenLogprob]) -> Json:
        def spell(token: int) -> str:
            return _spelling(token, self._token_bytes(token))

        return {
            "tokens": [spell(entry.token_id) for entry in latest],
            "token_logprobs": [entry.logprob for entry in latest],
            "top_logprobs": [
                {spell(token): score for token, score in [*it.top, (it.token_id, it.logprob)]}
                for it in latest
            ],
            "text_offset": self._offsets[-len(latest) - 1 : -1],
        }


def _call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"id": call.id, "type": "function", "function": function}


def _chunk(**fields: Any) -> Json:
    return {"logprobs": None, "finish_reason": None, **fields}


def _spelling(token: int, data: bytes) -> str:
    """Tokens that are not text still need names that tell them apart."""
    try:
        return data.decode() or f"token_id:{token}"
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
