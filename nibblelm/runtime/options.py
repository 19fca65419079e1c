"""The options of one generation, and their checks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any

from nibblelm.errors import NibbleError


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

    def __post_init__(self) -> None:
        if self.max_new_tokens is not None:
            check_integer("max_new_tokens", self.max_new_tokens, least=0)
        if self.seed is not None:
            check_integer("seed", self.seed, least=0)
        check_integer("top_k", self.top_k, least=0)
        _check_number("temperature", self.temperature)
        _check_number("top_p", self.top_p, most=1)
        _check_number("min_p", self.min_p, most=1)
        _check_number("repetition_penalty", self.repetition_penalty)
        if self.repetition_penalty == 0:
            raise NibbleError("repetition_penalty must be above 0; 1 turns it off.")
        if not isinstance(self.stop, Sequence | None) or not all(
            isinstance(stop, str) and stop for stop in self.stop_strings
        ):
            raise NibbleError(f"stop must be one or more non-empty strings, not {self.stop!r}.")
        if not isinstance(self.ignore_eos, bool):
            raise NibbleError(f"ignore_eos must be True or False, not {self.ignore_eos!r}.")

    @classmethod
    def from_keywords(cls, keywords: dict[str, Any]) -> "Options":
        known = [option.name for option in fields(cls)]
        for name in keywords:
            if name not in known:
                raise NibbleError(f"Unknown option {name!r}. The options are {', '.join(known)}.")
        return cls(**keywords)

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())


def check_integer(name: str, value: object, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise NibbleError(f"{name} must be a whole number, {least} or more, not {value!r}.")


def _check_number(name: str, value: Any, most: float = math.inf) -> None:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not (is_number and 0 <= value <= most and value != math.inf):
        bounds = "0 or more" if most == math.inf else f"from 0 to {most}"
        raise NibbleError(f"{name} must be a number, {bounds}, not {value!r}.")
