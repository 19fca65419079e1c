"""A reply as its reader sees it. A sampled one's tokens become reasoning and an answer."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Generator
from time import perf_counter
from typing import TYPE_CHECKING

from nibblelm.runtime.completion import Completion, Part, Timings, TokenLogprob
from nibblelm.runtime.engine.loop import Engine
from nibblelm.runtime.engine.requests import Generation
from nibblelm.text.reasoning import ReasoningSplitter
from nibblelm.text.stops import StopFilter
from nibblelm.text.tokenizer import Detokenizer
from nibblelm.text.tools.calls import ToolCall

if TYPE_CHECKING:
    from nibblelm.text.tools.reader import CallReader


class Reply(ABC):
    """Reading never waits, so one thread can follow many. Any caller's steps move it on."""

    completion: Completion | None = None  # set by the read that reaches the end
    _engine: Engine

    @abstractmethod
    def start(self) -> None: ...

    @abstractmethod
    def cancel(self) -> None: ...

    @abstractmethod
    def has_news(self) -> bool: ...

    @abstractmethod
    def read(self) -> list[Part | ToolCall]:
        """What has been added since the last read. Raises if the generation has failed."""

    def logprobs(self, start: int = 0) -> list[TokenLogprob] | None:
        """Those of the new tokens that have been read, from number `start` on."""
        return None

    def prompt_logprobs(self) -> list[TokenLogprob] | None:
        """They are complete by the time of the first news."""
        return None

    def stop_token_logprob(self) -> TokenLogprob | None:
        """That of the token that ended the reply, which `logprobs` leaves out."""
        return None

    def follow(self) -> Generator[Part | ToolCall, None, Completion]:
        """Start, and run the engine to the end."""
        try:
            self.start()
            while self.completion is None:
                self._engine.run_until(self.has_news)
                yield from self.read()
            return self.completion
        finally:
            self.cancel()


class SampledReply(Reply):
    def __init__(
        self,
        engine: Engine,
        request: Generation,
        detokenizer: Detokenizer,
        splitter: ReasoningSplitter,
        stops: StopFilter,
        calls: CallReader | None = None,
    ) -> None:
        self._engine = engine
        self._request = request
        self._detokenizer = detokenizer
        self._splitter = splitter
        self._stops = stops
        self._calls = calls
        self._position = request.prompt_tokens  # of the next token to read
        self._parts: list[Part | ToolCall] = []

    def start(self) -> None:
        self._started_at = perf_counter()
        self._engine.submit(self._request)

    def cancel(self) -> None:
        self._request.finished = True

    def has_news(self) -> bool:
        return self._request.finished or self._position < len(self._request.tokens)

    def read(self) -> list[Part | ToolCall]:
        began, known, request = perf_counter(), len(self._parts), self._request
        finished = request.finished  # before the tokens, which another thread may be adding to
        stopped = False
        for token in request.tokens[self._position :]:
            if stopped := token in request.stop_ids:
                break
            self._position += 1
            self._add_answer(self._stops.push_token(token))
            self._add(*self._splitter.push(self._detokenizer.push(token)))
            if stopped := self._stops.stopped:
                break
        if finished and request.error and not stopped:
            raise request.error
        if stopped or finished:
            self._finish(stopped)
        self._engine.seconds["detokenizing"] += perf_counter() - began
        return self._parts[known:]

    def logprobs(self, start: int = 0) -> list[TokenLogprob] | None:
        request = self._request
        end = self._position - request.prompt_tokens
        return None if request.logprobs is None else request.logprobs[start:end]

    def prompt_logprobs(self) -> list[TokenLogprob] | None:
        return self._request.prompt_logprobs

    def stop_token_logprob(self) -> TokenLogprob | None:
        request = self._request
        unread = (request.logprobs or [])[self._position - request.prompt_tokens :]
        has_stop_token = unread and unread[0].token_id in request.stop_ids
        return unread[0] if has_stop_token and not self._stops.stopped else None

    def _add(self, thought: str, answer: str) -> None:
        if thought:
            self._parts.append(Part(thought, is_reasoning=True))
        if not self._stops.stopped:
            self._add_answer(self._stops.push(answer))

    def _add_answer(self, text: str) -> None:
        if text:
            self._add_found(self._calls.push(text) if self._calls else [text])

    def _add_found(self, found: list[str | ToolCall]) -> None:
        self._parts += [Part(it, is_reasoning=False) if isinstance(it, str) else it for it in found]

    def _finish(self, stopped: bool) -> None:
        self.cancel()
        self._add(*self._splitter.push(self._detokenizer.flush()))
        self._add(*self._splitter.flush())
        self._add_answer(self._stops.held)
        has_ended = stopped or self._stops.stopped
        if self._calls:
            self._add_found(self._calls.finish(has_ended))

        request = self._request
        token_ids = request.tokens[request.prompt_tokens : self._position]
        times = request.sampled_at[: len(token_ids) or 1] or [self._started_at]
        texts = [part for part in self._parts if isinstance(part, Part)]
        calls = [part for part in self._parts if isinstance(part, ToolCall)]
        thoughts = "".join(part.text for part in texts if part.is_reasoning)
        self.completion = Completion(
            text="".join(part.text for part in texts if not part.is_reasoning),
            reasoning=thoughts if self._splitter.has_reasoned else None,
            token_ids=token_ids,
            finish_reason=("tool_calls" if calls else "stop") if has_ended else "length",
            tool_calls=calls,
            prompt_tokens=request.prompt_tokens,
            cached_tokens=request.reused if request.sampled_at else 0,
            timings=Timings(times[0] - self._started_at, times[-1] - times[0]),
            logprobs=self.logprobs(),
            prompt_logprobs=self.prompt_logprobs(),
        )
