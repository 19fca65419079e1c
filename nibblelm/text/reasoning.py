"""Telling a reasoning model's thoughts from its answer, in text that arrives piece by piece."""

from enum import Enum, auto

from nibblelm.text.stops import partial_match

OPEN, CLOSE = "<think>", "</think>"


class Phase(Enum):
    START = auto()  # only spaces so far, so the reply may yet open with a thought
    THOUGHT = auto()
    GAP = auto()  # the spaces between the thought and the answer
    ANSWER = auto()


class ReasoningSplitter:
    """Only a reply that opens with the tag reasons. One that quotes it later is just text."""

    def __init__(self, phase: Phase) -> None:
        self.has_reasoned = phase is Phase.THOUGHT
        self._phase = phase
        self._held = ""

    def push(self, piece: str) -> tuple[str, str]:
        """What is now known to be thought, and what to be answer."""
        if self._phase is Phase.ANSWER:
            return "", piece
        text, self._held, thought = self._held + piece, "", ""
        if self._phase is Phase.START:
            start = text.lstrip()
            if OPEN.startswith(start) and start != OPEN:
                self._held = start
                return "", text.removesuffix(start)
            if not start.startswith(OPEN):
                self._phase = Phase.ANSWER
                return "", text
            text, self._phase, self.has_reasoned = start.removeprefix(OPEN), Phase.THOUGHT, True
        if self._phase is Phase.THOUGHT:
            thought, closed, text = text.partition(CLOSE)
            if not closed:
                safe = partial_match(thought, CLOSE)
                self._held = thought[safe:]
                return thought[:safe], ""
        text = text.lstrip()
        self._phase = Phase.ANSWER if text else Phase.GAP
        return thought, text

    def flush(self) -> tuple[str, str]:
        return (self._held, "") if self._phase is Phase.THOUGHT else ("", self._held)
