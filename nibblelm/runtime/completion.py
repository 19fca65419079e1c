"""What a caller gets: a reply's pieces while it grows, and the whole once it has ended."""

from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from nibblelm.errors import NibbleError
from nibblelm.text.tools.calls import ToolCall, assistant_message


@dataclass(frozen=True)
class Timings:
    first_token_seconds: float  # from submission to the first sampled token
    decode_seconds: float  # from the first of `token_ids` to the last


@dataclass(frozen=True)
class TokenLogprob:
    """In nats, as the model gave them: before any penalty, bias, constraint or temperature."""

    token_id: int
    logprob: float
    top: list[tuple[int, float]]  # the likeliest ids at this position with theirs, best first


@dataclass(frozen=True)
class Completion:
    text: str
    reasoning: str | None  # what a reasoning model thought before `text`
    token_ids: list[int]  # the new tokens, without the stop token that ended them
    finish_reason: Literal["stop", "length", "tool_calls"]
    prompt_tokens: int
    cached_tokens: int  # the part of `prompt_tokens` that was already in the cache
    timings: Timings = field(compare=False)
    tool_calls: list[ToolCall] = field(default_factory=list, kw_only=True)
    logprobs: list[TokenLogprob] | None = None  # one for each of `token_ids`, if asked for
    prompt_logprobs: list[TokenLogprob] | None = None  # for each prompt token but the first
    choices: dict[str, float] | None = None  # each label's probability, which sum to 1

    @property
    def message(self) -> dict[str, Any]:
        """The reply as the assistant's message, to add to the chat that it answers."""
        return assistant_message(self.text, self.tool_calls, self.reasoning)


class Part(NamedTuple):
    text: str
    is_reasoning: bool


class Stream(Iterator[str]):
    """Yields pieces that join to the reply's text. Closing or dropping it cancels the reply."""

    def __init__(
        self, parts: Generator[Part | ToolCall, None, Completion], cancel: Callable[[], None]
    ) -> None:
        self._parts = parts
        self._cancel = cancel
        self._is_closed = False
        self._completion: Completion | None = None

    def __next__(self) -> str:
        while (part := self._next_part()) is not None:
            if not part.is_reasoning:
                return part.text
        raise StopIteration

    def parts(self) -> Iterator[Part]:
        """The pieces of the reasoning as well."""
        return iter(self._next_part, None)

    def close(self) -> None:
        """Any thread may call it, or a signal handler. The reader's loop then ends."""
        self._is_closed = True
        self._cancel()

    @property
    def completion(self) -> Completion:
        if self._completion is None:
            raise NibbleError("A stream has a completion only once it has been read to its end.")
        return self._completion

    def _next_part(self) -> Part | None:
        try:
            part = None if self._is_closed else next(self._parts)
            while isinstance(part, ToolCall):  # the completion has it
                part = next(self._parts)
        except StopIteration as end:
            if not self._is_closed:  # or a reply that was cancelled would pass for a whole one
                self._completion = self._completion or end.value
            return None
        return None if self._is_closed else part
