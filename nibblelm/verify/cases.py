"""Scoring a model's greedy replies against the answers that a user expects."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

import msgspec

from nibblelm.artifact.acceptance import is_looping
from nibblelm.errors import NibbleError
from nibblelm.files import read_json_lines
from nibblelm.options import is_whole
from nibblelm.progress import Progress, silent
from nibblelm.runtime.completion import Completion, Stream
from nibblelm.runtime.model import Model

RAW_MAX_NEW_TOKENS = 64
CHAT_MAX_NEW_TOKENS = 4096  # room to reason; a reply that is stuck in a loop is ended sooner
_LOOP_WINDOW = 256

# Why a case missed: its reply lacks the answer, is cut before its end, or repeats itself. Only a
# reference may refuse a case, such as one that is too long for its context.
Miss = Literal["answer", "cut", "loop", "refused"]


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
    miss: Miss | None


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
    max_new_tokens: int | None = None,
    progress: Progress = silent,
) -> CasesScore:
    for index, case in enumerate(cases):  # a bad last case is refused before the first one runs
        if cause := refusal(model, case, max_new_tokens):
            raise NibbleError(f"Case {index + 1}: {cause}")
    indices = progress(len(cases), "Answering cases")
    results = [answer_case(model, cases[index], index, max_new_tokens) for index in indices]
    matched = sum(result.matched for result in results)
    return CasesScore(matched, len(results), matched / len(results), results)


def refusal(model: Model, case: Case, max_new_tokens: int | None) -> str | None:
    """Why the model cannot take this case, if it cannot."""
    try:
        _ask(model, case, max_new_tokens).close()
    except NibbleError as error:
        return str(error)
    return None


def answer_case(model: Model, case: Case, index: int, max_new_tokens: int | None) -> CaseResult:
    def result(text: str, finish_reason: str, miss: Miss | None) -> CaseResult:
        return CaseResult(index, case.id, case.answers, text, finish_reason, miss is None, miss)

    stream = _ask(model, case, max_new_tokens)
    has_own_limit = max_new_tokens is not None or case.max_new_tokens is not None
    text, pieces = "", []
    for part in stream.parts():
        text += "" if part.is_reasoning else part.text
        pieces.append(hash(part.text))  # a stream gives no ids, and a piece is about one token
        if not has_own_limit and _is_stuck(pieces):
            stream.close()
            return result(text, "length", "loop")
    return result(text, stream.completion.finish_reason, _judge(case, stream.completion))


def _ask(model: Model, case: Case, max_new_tokens: int | None) -> Stream:
    default = CHAT_MAX_NEW_TOKENS if case.messages else RAW_MAX_NEW_TOKENS
    limit = next(it for it in (case.max_new_tokens, max_new_tokens, default) if it is not None)
    prompt = case.messages or case.prompt or ""
    return model.stream(prompt, temperature=0, max_new_tokens=limit, stop=case.stop)


def _is_stuck(pieces: list[int]) -> bool:
    """Whether the reply's end loops and has ceased to say anything new, as a long table has not."""
    window, half = pieces[-_LOOP_WINDOW:], _LOOP_WINDOW // 2
    return (
        len(window) == _LOOP_WINDOW
        and set(pairwise(window[half:])) <= set(pairwise(window[:half]))
        and is_looping(window)
    )


def _judge(case: Case, reply: Completion) -> Miss | None:
    has_answer = case.accepts(reply.text)
    if reply.finish_reason == "length":
        loops = is_looping(reply.token_ids)
        if case.messages:
            return "loop" if loops else "cut"
        # Raw text has no end of turn to wait for, and an exact answer may itself be repetitive.
        if loops and not (has_answer and case.match == "exact"):
            return "loop"
    return None if has_answer else "answer"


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
