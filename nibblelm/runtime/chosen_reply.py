"""The reply to `choices`: each label is scored as a continuation of one shared prompt."""

from functools import partial
from time import perf_counter

import numpy as np
from numpy.typing import NDArray

from nibblelm.runtime.completion import Completion, Part, Timings
from nibblelm.runtime.engine.logit_options import log_softmax
from nibblelm.runtime.engine.loop import Engine
from nibblelm.runtime.engine.prefix_cache import CacheScope
from nibblelm.runtime.engine.scoring import Scoring
from nibblelm.runtime.programs.program import Logits
from nibblelm.runtime.reply import Reply
from nibblelm.text.labels import LabelSpeller, Spelling
from nibblelm.text.tools.calls import ToolCall

_MOST_RUNNING = 16  # each holds a copy of the prompt's ids, and a page of the cache

Scores = dict[Spelling, float]  # what one position adds to the log-probability of each


class ChosenReply(Reply):
    """One request reads the prompt and scores all first tokens. Each spelling then has its own."""

    def __init__(
        self,
        engine: Engine,
        speller: LabelSpeller,
        prompt: list[int],
        labels: dict[Spelling, str],
        marks: set[int],
        cache_scope: CacheScope | None,
    ) -> None:
        self._engine = engine
        self._speller = speller
        self._prompt = prompt
        self._labels = labels
        self._marks = marks | {len(prompt)}
        self._cache_scope = cache_scope
        self._logprobs = dict.fromkeys(labels, 0.0)
        self._waiting = list(reversed(labels))
        self._reading = self._request(prompt, len(prompt) - 1, list(labels))
        self._running = [self._reading]  # read in order, so that sums never depend on the batch
        self._is_cancelled = False

    def start(self) -> None:
        self._started_at = perf_counter()
        self._engine.submit(self._reading)
        self._submit_more()

    def cancel(self) -> None:
        self._is_cancelled = True
        for request in self._running.copy():
            request.finished = True

    def has_news(self) -> bool:
        return self._is_cancelled or all(it.finished for it in self._running[:1])

    def read(self) -> list[Part | ToolCall]:
        while self._running and self._running[0].finished:
            if error := (request := self._running.pop(0)).error:
                self.cancel()
                raise error
            for scores in request.scores:
                for spelling, score in scores.items():
                    self._logprobs[spelling] += score
        self._submit_more()
        if self._is_cancelled:
            self.cancel()  # again, for what was submitted meanwhile
            self.completion = self._completion("", [], None)
        elif not self._running:
            shares = self._speller.probabilities(self._labels, self._logprobs)
            label = max(shares, key=shares.__getitem__)
            own = (it for it in self._labels if self._labels[it] == label)
            spelling = max(own, key=self._logprobs.__getitem__)
            self.completion = self._completion(label, list(spelling), shares)
            return [Part(label, is_reasoning=False)]
        return []

    def _submit_more(self) -> None:
        while self._waiting and len(self._running) < _MOST_RUNNING:
            spelling = self._waiting.pop()
            request = self._request([*self._prompt, *spelling], len(self._prompt), [spelling])
            self._running.append(request)
            self._engine.submit(request)

    def _request(self, tokens: list[int], start: int, scored: list[Spelling]) -> Scoring[Scores]:
        score = partial(_score, self._speller, len(self._prompt), scored)
        request = Scoring(tokens, start, score)
        request.marks, request.cache_scope = self._marks.copy(), self._cache_scope
        return request

    def _completion(self, text: str, ids: list[int], shares: dict[str, float] | None) -> Completion:
        return Completion(
            text=text,
            reasoning=None,
            token_ids=ids,
            finish_reason="stop" if shares else "length",
            prompt_tokens=len(self._prompt),
            cached_tokens=self._reading.reused if shares else 0,
            timings=Timings(perf_counter() - self._started_at, 0.0),
            choices=shares,
        )


def _score(
    speller: LabelSpeller, prompt_tokens: int, spellings: list[Spelling], position: int, row: Logits
) -> Scores:
    """Of each spelling's next token or, after its last, of any token that ends the word."""
    logprobs, written = log_softmax(row), position + 1 - prompt_tokens
    return {
        it: float(logprobs[it[written]])
        if written < len(it)
        else _total(logprobs[speller.ends_word])
        for it in spellings
    }


def _total(logprobs: NDArray[np.float32]) -> float:
    highest = logprobs.max()
    return float(highest + np.log(np.exp(logprobs - highest).sum()))
