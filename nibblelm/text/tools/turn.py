"""A request as the runtime sees it, whether or not it has tools."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeVar

from nibblelm.options import Options
from nibblelm.text.prompts import Prompt, PromptEncoder

if TYPE_CHECKING:
    from nibblelm.text.tools.reader import CallReader

T = TypeVar("T")


@dataclass(frozen=True)
class Turn:
    prompt: Prompt
    options: Options
    encoder: PromptEncoder
    hidden_markers: Mapping[str, int] = field(default_factory=dict)  # the reader must see these
    stop_ids: tuple[int, ...] = ()  # beside the model's own, for a free reply

    @property
    def has_own_end(self) -> bool:
        """A constraint says itself where a reply ends, whatever the model's stop strings."""
        return self.options.constraint is not None

    def constraint(self, compile_options: Callable[[Options], T]) -> T | None:
        return compile_options(self.options) if self.options.constraint else None

    def reader(self) -> CallReader | None:
        return None
