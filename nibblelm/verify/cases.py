"""Scoring a model's greedy replies against the answers that a user expects."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import msgspec

from nibblelm.errors import NibbleError
from nibblelm.files import read_json_lines
from nibblelm.options import is_whole
from nibblelm.progress import Progress, silent
from nibblelm.runtime.completion import Stream
from nibblelm.runtime.model import Model

DEFAULT_MAX_NEW_TOKENS = 64


class Case(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One line of a cases file."""

    expected: str | int | float | tuple[str | int | float, ...]  # any one of several will do
    prompt: str | None = None
    messages: list[dict[str, Any]] | None = None
    id: str | int | float | None = None
    match: Literal["contains", "exact"] = "contains"
    max_new_tokens: int | float | None = None
    stop: str | tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        if (self.prompt is None) == (self.messages is None):
            raise ValueError("a case needs either `prompt` or `messages`")
        if not self.answers or not all(answer.strip() for answer in self.answers):
            raise ValueError("`expected` must not be empty")

    @property
    def answers(self) -> tuple[str, ...]:
        several = self.expected if isinstance(self.expected, tuple) else (self.expected,)
        return tuple(str(int(answer) if is_whole(answer) else answer) for answer in several)

    def accepts(self, reply: str) -> bool:
        reply, answers = _plain(reply), map(_plain, self.answers)
        if self.match == "exact":
            return reply in answers
        return any(re.search(_whole(answer), reply) for answer in answers)


@dataclass(frozen=True)
class CaseResult:
    index: int
    id: str | float | None
    expected: tuple[str, ...]
    text: str
    finish_reason: str
    matched: bool


@dataclass(frozen=True)
class CasesScore:
    matched: int
    total: int
    match: float  # the first over the second
    results: list[CaseResult]


def read_cases(path: Path) -> list[Case]:
    cases = list(read_json_lines(path, Case))
    if not cases:
        raise NibbleError(f'{path} has no cases. Each line is {{"prompt": ..., "expected": ...}}.')
    return cases


def score_cases(
    model: Model,
    cases: Sequence[Case],
    *,
    max_new_tokens: int = DEFAULT_MAX_NEW_TOKENS,
    progress: Progress = silent,
) -> CasesScore:
    def ask(index: int) -> Stream:
        case = cases[index]
        limit = max_new_tokens if case.max_new_tokens is None else case.max_new_tokens
        prompt = case.messages or case.prompt or ""
        try:
            return model.stream(prompt, temperature=0, max_new_tokens=limit, stop=case.stop)
        except NibbleError as error:
            raise NibbleError(f"Case {index + 1}: {error}") from None

    for index in range(len(cases)):  # a bad last case is refused before the first one runs
        ask(index).close()
    results = []
    for index in progress(len(cases), "Answering cases"):
        case, stream = cases[index], ask(index)
        text = "".join(stream)
        reason = stream.completion.finish_reason
        results.append(CaseResult(index, case.id, case.answers, text, reason, case.accepts(text)))
    matched = sum(result.matched for result in results)
    return CasesScore(matched, len(results), matched / len(results), results)


def _plain(text: str) -> str:
    """In one letter case, one spacing, and one of Unicode's spellings of an accent."""
    return " ".join(unicodedata.normalize("NFC", text.casefold()).split())


def _whole(answer: str) -> str:
    """A pattern for `answer` that no longer word or number satisfies: 4 is not in 42 or 4.5.

    Not `\\b`, which would miss every answer in a script that is written without spaces.
    """
    pattern = re.escape(answer)
    if re.match("[a-z0-9]", answer[0]):
        pattern = rf"(?<![a-z0-9])(?!(?<=\d[.,])\d){pattern}"
    if re.match("[a-z0-9]", answer[-1]):
        pattern = rf"{pattern}(?![a-z0-9])(?!(?<=\d)[.,]\d)"
    return pattern
