"""A request's choices in their envelope: one JSON object, or server-sent events."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterable, AsyncIterator

import msgspec

from nibblelm.runtime.completion import Completion
from nibblelm.runtime.model import Model
from nibblelm.server.choices import ChatChoice, Json, TextChoice
from nibblelm.server.driver import Update
from nibblelm.server.errors import ApiError
from nibblelm.server.planner import Plan


class Answer:
    def __init__(self, model: Model, plan: Plan) -> None:
        self._plan = plan
        is_chat, token_bytes = plan.is_chat, model.token_bytes
        self._choices: list[ChatChoice | TextChoice] = [
            ChatChoice(token_bytes) if is_chat else TextChoice(token_bytes) for _ in plan.replies
        ]
        self._completions: dict[int, Completion] = {}
        chat_kind = "chat.completion.chunk" if plan.is_stream else "chat.completion"
        self._envelope = {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{secrets.token_hex(12)}",
            "object": chat_kind if is_chat else "text_completion",
            "created": int(time.time()),
            "model": model.manifest.model,
        }

    async def whole(self, job: AsyncIterable[list[Update]]) -> bytes:
        async for updates in job:
            self._chunks(updates)
        return await asyncio.to_thread(self._encode_whole)  # many logprobs take a while

    def _encode_whole(self) -> bytes:
        choices = [
            {"index": index, **choice.whole(self._completions[index])}
            for index, choice in enumerate(self._choices)
        ]
        return msgspec.json.encode({**self._envelope, "choices": choices, "usage": self._usage()})

    async def events(self, job: AsyncIterable[list[Update]]) -> AsyncIterator[bytes]:
        with_usage = self._plan.streams_usage
        envelope = self._envelope | ({"usage": None} if with_usage else {})
        try:
            async for updates in job:
                yield b"".join(
                    _event({**envelope, "choices": [it]}) for it in self._chunks(updates)
                )
            if with_usage:
                yield _event({**envelope, "choices": [], "usage": self._usage()})
        except ApiError as error:  # too late for a status
            yield _event(error.body())
        yield b"data: [DONE]\n\n"

    def _chunks(self, updates: list[Update]) -> list[Json]:
        chunks = []
        for update in updates:
            choice = self._choices[update.choice]
            chunks += [{"index": update.choice, **chunk} for chunk in choice.chunks(update)]
            if update.completion:
                self._completions[update.choice] = update.completion
        return chunks

    def _usage(self) -> Json:
        """A prompt counts once, however many choices it has."""
        firsts = [done for at, done in self._completions.items() if at % self._plan.n == 0]
        read = sum(done.prompt_tokens for done in firsts)
        written = sum(len(done.token_ids) for done in self._completions.values())
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": sum(done.cached_tokens for done in firsts)},
        }


def _event(value: Json) -> bytes:
    return b"data: " + msgspec.json.encode(value) + b"\n\n"
