"""One choice of an answer, as each route spells it: in chunks while it grows, and whole."""

import secrets
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from nibblelm.runtime.completion import Completion, Part, TokenLogprob
from nibblelm.server.driver import Update
from nibblelm.server.schemas import ToolCall
from nibblelm.text.tool_calls import Call, CallReader

Json = dict[str, Any]
TokenBytes = Callable[[int], bytes]


class ChatChoice:
    def __init__(self, token_bytes: TokenBytes, function_names: frozenset[str]) -> None:
        self._token_bytes = token_bytes
        self._reader = CallReader(function_names) if function_names else None
        self._has_begun = False
        self._text = ""
        self._calls: list[Json] = []

    def chunks(self, update: Update) -> Iterator[Json]:
        if not self._has_begun:
            self._has_begun = True
            yield _chunk(delta={"role": "assistant", "content": ""})
        deltas = [delta for part in update.parts for delta in self._deltas(part)]
        if update.completion and self._reader and (rest := self._reader.flush()):
            deltas.append(self._answer_delta(rest))
        if update.logprobs:  # these come with their token, even while its text is held back
            first = deltas.pop(0) if deltas else {}
            yield _chunk(delta=first, logprobs=self._logprobs(update.logprobs))
        for delta in deltas:
            yield _chunk(delta=delta)
        if update.completion:
            yield _chunk(delta={}, finish_reason=self._finish_reason(update.completion))

    def whole(self, done: Completion) -> Json:
        """Call once `chunks` has seen every update."""
        message: Json = {"role": "assistant", "content": self._text, "refusal": None}
        if self._calls:
            message |= {"content": self._text or None, "tool_calls": self._calls}
        if done.reasoning is not None:
            message["reasoning_content"] = done.reasoning
        logprobs = None if done.logprobs is None else self._logprobs(done.logprobs)
        return _chunk(message=message, logprobs=logprobs, finish_reason=self._finish_reason(done))

    def _deltas(self, part: Part) -> list[Json]:
        if part.is_reasoning:
            return [{"reasoning_content": part.text}]
        pieces = self._reader.push(part.text) if self._reader else [part.text]
        return [self._answer_delta(piece) for piece in pieces]

    def _answer_delta(self, piece: str | Call) -> Json:
        if isinstance(piece, str):
            self._text += piece
            return {"content": piece}
        self._calls.append(msgspec.to_builtins(ToolCall(f"call_{secrets.token_hex(12)}", piece)))
        return {"tool_calls": [{"index": len(self._calls) - 1, **self._calls[-1]}]}

    def _finish_reason(self, done: Completion) -> str:
        return "tool_calls" if self._calls and done.finish_reason == "stop" else done.finish_reason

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
        text = "".join(part.text for part in update.parts if not part.is_reasoning)
        thought = "".join(part.text for part in update.parts if part.is_reasoning)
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


def _chunk(**fields: Any) -> Json:
    return {"logprobs": None, "finish_reason": None, **fields}


def _spelling(token: int, data: bytes) -> str:
    """Tokens that are not text still need names that tell them apart."""
    try:
        return data.decode() or f"token_id:{token}"
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
