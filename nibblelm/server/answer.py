"""What every route does with its replies, and the envelope of the two that have `choices`."""

import asyncio
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterable, AsyncIterator

import msgspec

from nibblelm.runtime.completion import Completion
from nibblelm.runtime.model import Model
from nibblelm.server.choices import ChatChoice, Json, TextChoice
from nibblelm.server.driver import Update
from nibblelm.server.errors import ApiError
from nibblelm.server.planner import Plan
from nibblelm.server.visits import Usage, Visit

Updates = AsyncIterable[list[Update]]


class Answer(ABC):
    def __init__(self, model: Model, plan: Plan, visit: Visit) -> None:
        self._model = model
        self._plan = plan
        self._visit = visit
        self._created = int(time.time())
        self._completions: dict[int, Completion] = {}

    @abstractmethod
    async def whole(self, job: Updates) -> bytes:
        """One JSON object."""

    @abstractmethod
    def events(self, job: Updates) -> AsyncIterator[bytes]:
        """Server-sent events."""

    async def _follow(self, job: Updates) -> AsyncIterator[list[Update]]:
        """The job's updates, with a note of how each choice ends, and how the request does."""
        try:
            async for updates in job:
                self._completions |= {it.choice: it.completion for it in updates if it.completion}
                yield updates
        except ApiError as error:
            self._visit.error = error
            raise
        self._visit.usage = self._usage()
        waits = (done.timings.first_token_seconds for done in self._completions.values())
        self._visit.first_token_seconds = min(filter(None, waits), default=None)

    def _usage(self) -> Usage:
        """A prompt counts once, however many choices it has."""
        firsts = [done for at, done in self._completions.items() if at % self._plan.n == 0]
        return Usage(
            prompt_tokens=sum(done.prompt_tokens for done in firsts),
            cached_tokens=sum(done.cached_tokens for done in firsts),
            completion_tokens=sum(len(done.token_ids) for done in self._completions.values()),
        )


class _ChoicesAnswer(Answer):
    _choices: list[ChatChoice] | list[TextChoice]
    _envelope: Json

    async def whole(self, job: Updates) -> bytes:
        async for _ in self._follow(job):
            pass
        return await asyncio.to_thread(self._encode_whole)  # many logprobs take a while

    async def events(self, job: Updates) -> AsyncIterator[bytes]:
        try:
            async for updates in self._follow(job):
                if self._plan.echoes:  # a whole prompt's logprobs come at once
                    yield await asyncio.to_thread(self._encode_chunks, updates)
                else:
                    yield self._encode_chunks(updates)
            if self._plan.streams_usage:
                yield data_event({**self._envelope, "choices": [], "usage": self._spelt_usage()})
        except ApiError as error:  # too late for a status
            yield data_event(error.body())
        yield b"data: [DONE]\n\n"

    def _new_envelope(self, prefix: str, kind: str) -> Json:
        model = self._model.manifest.model
        return {"id": new_id(prefix), "object": kind, "created": self._created, "model": model}

    def _encode_whole(self) -> bytes:
        choices = [
            {"index": index, **self._choices[index].whole(done)}
            for index, done in sorted(self._completions.items())
        ]
        usage = self._spelt_usage()
        return msgspec.json.encode({**self._envelope, "choices": choices, "usage": usage})

    def _encode_chunks(self, updates: list[Update]) -> bytes:
        envelope = self._envelope | ({"usage": None} if self._plan.streams_usage else {})
        return b"".join(
            data_event({**envelope, "choices": [{"index": update.choice, **chunk}]})
            for update in updates
            for chunk in self._choices[update.choice].chunks(update)
        )

    def _spelt_usage(self) -> Json:
        read, cached, written = self._usage()
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": cached},
        }


class ChatAnswer(_ChoicesAnswer):
    def __init__(self, model: Model, plan: Plan, visit: Visit) -> None:
        super().__init__(model, plan, visit)
        kind = "chat.completion.chunk" if plan.is_stream else "chat.completion"
        self._envelope = self._new_envelope("chatcmpl-", kind)
        self._choices = [ChatChoice(model.token_bytes, plan.has_functions) for _ in plan.replies]


class TextAnswer(_ChoicesAnswer):
    def __init__(self, model: Model, plan: Plan, visit: Visit) -> None:
        super().__init__(model, plan, visit)
        self._envelope = self._new_envelope("cmpl-", "text_completion")
        self._choices = [
            TextChoice(model.token_bytes, reply, plan.echoes[at // plan.n] if plan.echoes else None)
            for at, reply in enumerate(plan.replies)
        ]


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def data_event(value: Json) -> bytes:
    return b"data: " + msgspec.json.encode(value) + b"\n\n"
