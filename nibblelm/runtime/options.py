"""The options of one generation, and their checks."""

import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any

from nibblelm.errors import OptionError


@dataclass(frozen=True)
class Options:
    max_new_tokens: int | None = 200  # None runs to the end of the context
    temperature: float = 0.8  # 0 is greedy
    top_k: int = 200  # 0 is off
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    stop: str | Sequence[str] | None = None
    ignore_eos: bool = False
    json_schema: Mapping[str, Any] | None = None
    regex: str | None = None
    template_args: Mapping[str, Any] | None = None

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
        if not isinstance(self.stop, Sequence | None) or not all(
            isinstance(stop, str) and stop for stop in self.stop_strings
        ):
            raise OptionError(f"stop must be one or more non-empty strings, not {self.stop!r}.")
        _check_type("ignore_eos", self.ignore_eos, bool, "True or False")
        _check_type("json_schema", self.json_schema, dict | None, "a JSON object")
        _check_type("regex", self.regex, str | None, "a string")
        _check_type("template_args", self.template_args, Mapping | None, "a JSON object")
        if self.json_schema is not None and self.regex is not None:
            raise OptionError("Give json_schema or regex, not both.")
        if self.is_constrained and self.ignore_eos:
            raise OptionError("ignore_eos cannot go with json_schema or regex, which end a reply.")

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> "Options":
        known = [option.name for option in fields(cls)]
        for name in keywords:
            if name not in known:
                raise OptionError(f"Unknown option {name!r}. The options are {', '.join(known)}.")
        return cls(**keywords)

    @property
    def is_constrained(self) -> bool:
        return self.json_schema is not None or self.regex is not None

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())


def check_integer(name: str, value: object, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise OptionError(f"{name} must be a whole number, {least} or more, not {value!r}.")


def _check_number(name: str, value: Any, most: float, least: float = 0) -> None:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not (is_number and least <= value <= most):
        raise OptionError(f"{name} must be a number, from {least} to {most}, not {value!r}.")


def _check_type(name: str, value: object, kind: Any, in_words: str) -> None:
    if not isinstance(value, kind):
        raise OptionError(f"{name} must be {in_words}, not {reprlib.repr(value)}.")
