"""A chat: its turns, and which of them the model still sees.

No ids or positions are kept. Each turn renders the messages anew, and the cache finds their prefix.
"""

from bisect import bisect_left
from collections.abc import Callable
from contextlib import closing
from typing import Any

from nibblelm.chat.transcript import Transcript, Turn
from nibblelm.errors import PromptTooLongError
from nibblelm.runtime.completion import Completion, Part
from nibblelm.runtime.model import Model, responder_of


class Conversation:
    """`options` are those of `Model.generate`, over the model's own sampling settings."""

    def __init__(
        self, model: Model, system: str | None = None, *, amnesia: bool = False, **options: Any
    ) -> None:
        self._model = model
        self._amnesia = amnesia
        self._options = {"max_new_tokens": None, **model.manifest.text.sampling, **options}
        self.restore(Transcript(system))

    @property
    def transcript(self) -> Transcript:
        """Every turn, the dropped ones too."""
        return Transcript(self._system, tuple(turn for turn, _ in self._history))

    @property
    def dropped_turns(self) -> int:
        """How many of the oldest turns the model no longer sees."""
        if self._amnesia:
            return len(self._history)
        return self._history[-1][1] if self._history else 0

    def restore(self, transcript: Transcript) -> None:
        # A missing template, or a system prompt that it refuses, shows now and changes nothing.
        self._count_tokens(_messages(transcript.system, [], "Hi"))
        self._system = transcript.system
        # Each turn with the number dropped before it, so that undoing it brings those back.
        self._history = [(turn, 0) for turn in transcript.turns]

    def reset(self) -> None:
        self._history.clear()

    def undo(self) -> Turn | None:
        return self._history.pop()[0] if self._history else None

    def answer(
        self,
        text: str,
        on_part: Callable[[Part], None] = lambda part: None,
        on_drop: Callable[[int], None] = lambda turns: None,
    ) -> Completion:
        """Take a turn. If it is interrupted, it is kept as far as the answer had come."""
        first = self._first_turn_to_keep(text)
        stream = self._model.stream(self._prompt(first, text), **self._options)
        if first > self.dropped_turns:
            on_drop(first - self.dropped_turns)
        parts: list[Part] = []
        has_ended = False
        try:
            with closing(stream):
                for part in stream.parts():
                    parts.append(part)
                    on_part(part)
            has_ended = True
        finally:
            answer = "".join(part.text for part in parts if not part.is_reasoning)
            reasoning = "".join(part.text for part in parts if part.is_reasoning)
            if answer or has_ended:
                self._history.append((Turn(text, answer, reasoning or None), first))
        return stream.completion

    def _first_turn_to_keep(self, text: str) -> int:
        def fits(first: int, room: int) -> bool:
            try:
                return self._count_tokens(self._prompt(first, text)) + room <= self._model.context
            except PromptTooLongError:
                return False

        quarter = self._model.context // 4
        reply_room = min(self._options["max_new_tokens"] or quarter, quarter)
        if fits(self.dropped_turns, reply_room):
            return self.dropped_turns
        # The turns that stay must be read again at their new positions. Freeing a further
        # quarter pays for that once in many turns, not at each.
        return bisect_left(
            range(len(self._history)),
            True,
            lo=self.dropped_turns,
            key=lambda first: fits(first, reply_room + quarter),
        )

    def _prompt(self, first: int, text: str) -> list[dict[str, str]]:
        return _messages(self._system, [turn for turn, _ in self._history[first:]], text)

    def _count_tokens(self, messages: list[dict[str, str]]) -> int:
        prompts = responder_of(self._model).prompts  # which is quick to refuse a huge message
        return len(prompts.encode(messages, self._options.get("template_args")))


def _messages(system: str | None, turns: list[Turn], text: str) -> list[dict[str, str]]:
    """Earlier reasoning is left out, as reasoning models are trained to expect."""
    said = [] if system is None else [("system", system)]
    for turn in turns:
        said += [("user", turn.user), ("assistant", turn.assistant)]
    return [{"role": role, "content": content} for role, content in [*said, ("user", text)]]
