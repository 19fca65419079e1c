"""The options of one generation, and their checks."""

import re
import reprlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any, TypeGuard

from nibblelm.errors import OptionError

CONSTRAINTS = ("json_schema", "regex", "grammar", "choices")  # a reply has one at most
MAX_LOGPROBS = 20
MAX_LABELS, MAX_LABEL_CHARACTERS = 256, 256  # in `choices`


@dataclass(frozen=True)
class Options:
    max_new_tokens: int | None = 200  # for raw text; None runs to the end of the context
    temperature: float = 0.8  # 0 is greedy
    top_k: int = 200  # 0 is off
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int | str, float] | None = None  # JSON spells the ids as strings
    logprobs: int | None = None  # how many of the likeliest tokens to report with each new one
    prompt_logprobs: bool = False  # `logprobs` for the prompt's own tokens as well
    seed: int | None = None
    stop: str | Sequence[str] | None = None
    ignore_eos: bool = False
    json_schema: Mapping[str, Any] | None = None
    regex: str | None = None
    grammar: str | None = None  # in llguidance's dialect of Lark
    choices: Sequence[str] | None = None  # labels, of which the likeliest is the reply
    template_args: Mapping[str, Any] | None = None
    continue_final_message: bool = False
    tools: Sequence[Mapping[str, Any]] | None = None  # text/tools/offer.py checks what they hold
    tool_choice: str | Mapping[str, Any] | None = "auto"
    parallel_tool_calls: bool = True

    def __post_init__(self) -> None:
        if self.max_new_tokens is not None:
            check_integer("max_new_tokens", self.max_new_tokens, least=0)
        if self.seed is not None:
            check_integer("seed", self.seed, least=0)
        check_integer("top_k", self.top_k, least=0)
        _check_number("temperature", self.temperature, most=1000)
        _check_number("top_p", self.top_p, most=1)
        _check_number("min_p", self.min_p, most=1)
        _check_number("repetition_penalty", self.repetition_penalty, least=0.001, most=1000)
        _check_number("presence_penalty", self.presence_penalty, least=-2, most=2)
        _check_number("frequency_penalty", self.frequency_penalty, least=-2, most=2)
        _check_type("logit_bias", self.logit_bias, Mapping | None, "a map of token ids to numbers")
        for token, bias in (self.logit_bias or {}).items():
            if not re.fullmatch("[0-9]{1,10}", str(token)):
                raise OptionError(f"logit_bias takes token ids, not {reprlib.repr(token)}.")
            _check_number(f"logit_bias for token {token}", bias, least=-100, most=100)
        if self.logprobs is not None:
            check_integer("logprobs", self.logprobs, least=0)
            _check_number("logprobs", self.logprobs, most=MAX_LOGPROBS)
        if not isinstance(self.stop, Sequence | None) or not all(
            isinstance(stop, str) and stop for stop in self.stop_strings
        ):
            raise OptionError(f"stop must be one or more non-empty strings, not {self.stop!r}.")
        for switch in ("ignore_eos", "prompt_logprobs", "continue_final_message"):
            _check_type(switch, getattr(self, switch), bool, "True or False")
        if self.prompt_logprobs and self.logprobs is None:
            raise OptionError("prompt_logprobs needs logprobs, which may be 0.")
        if self.choices is not None:
            _check_labels(self.choices)
            if self.logit_bias or self.logprobs is not None:
                raise OptionError("choices samples no tokens, so takes no logit_bias or logprobs.")
        _check_type("json_schema", self.json_schema, dict | None, "a JSON object")
        _check_type("regex", self.regex, str | None, "a string")
        _check_type("grammar", self.grammar, str | None, "a string")
        _check_type("template_args", self.template_args, Mapping | None, "a JSON object")
        _check_type("tools", self.tools, list | tuple | None, "a list of functions")
        _check_type("parallel_tool_calls", self.parallel_tool_calls, bool, "True or False")
        given = [name for name in CONSTRAINTS if getattr(self, name) is not None]
        if len(given) > 1:
            raise OptionError(f"Give {given[0]} or {given[1]}, not both.")
        if given and self.ignore_eos:
            raise OptionError(f"ignore_eos cannot go with {given[0]}, which ends a reply.")

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> "Options":
        known = [option.name for option in fields(cls)]
        for name in keywords:
            if name not in known:
                raise OptionError(f"Unknown option {name!r}. The options are {', '.join(known)}.")
        return cls(**keywords)

    @property
    def constraint(self) -> str | None:
        """The name of the option that constrains the reply."""
        return next((name for name in CONSTRAINTS if getattr(self, name) is not None), None)

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())


def is_whole(value: object) -> TypeGuard[int]:
    """8.0 is too: JSON has one kind of number, and a table writes a column with gaps as floats."""
    if isinstance(value, bool):
        return False
    return isinstance(value, int) or (isinstance(value, Real) and value % 1 == 0)


def check_integer(name: str, value: object, least: int) -> None:
    if not is_whole(value) or value < least:
        raise OptionError(f"{name} must be a whole number, {least} or more, not {value!r}.")


def _check_labels(labels: Sequence[str]) -> None:
    _check_type("choices", labels, list | tuple, "a list of strings")
    if not 1 <= len(labels) <= MAX_LABELS:
        raise OptionError(f"choices must have from 1 to {MAX_LABELS} labels, not {len(labels):,}.")
    for label in labels:
        is_text = isinstance(label, str) and not re.search("[\ud800-\udfff]", label)
        if not (is_text and label.strip() and len(label) <= MAX_LABEL_CHARACTERS):
            raise OptionError(
                f"choices must be texts of 1 to {MAX_LABEL_CHARACTERS} characters that are not "
                f"blank, unlike {reprlib.repr(label)}."
            )
    [(label, count)] = Counter(label.strip() for label in labels).most_common(1)
    if count > 1:
        raise OptionError(f"choices has {label!r} more than once.")


def _check_number(name: str, value: Any, most: float, least: float = 0) -> None:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not (is_number and least <= value <= most):
        raise OptionError(f"{name} must be a number, from {least} to {most}, not {value!r}.")


def _check_type(name: str, value: object, kind: Any, in_words: str) -> None:
    if not isinstance(value, kind):
        raise OptionError(f"{name} must be {in_words}, not {reprlib.repr(value)}.")
