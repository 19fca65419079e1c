"""Speculative decoding: how many draft tokens to run for each sequence in a step.

A draft token is kept only if the sampler then draws it, so nothing here can change a text.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from nibblelm.errors import NibbleError
from nibblelm.runtime.engine.requests import Generation, Request
from nibblelm.runtime.engine.scheduler import Chunk

# A tile of the kernels takes four rows in one reading of the weights. Past that, a draft token
# costs about what it could save.
_MAX_ROWS = 4
_MEMORY = 0.95  # how much a hit or a miss still counts one token later


class Drafter(Protocol):
    cost: float  # of a draft token, in steps of one token

    def draft(self, lengths: dict[Generation, int]) -> dict[Generation, list[int]]:
        """Up to so many tokens that may come next. Every running generation is listed."""

    def clear_cache(self) -> None: ...


class Drafts(NamedTuple):
    """Counts of draft tokens."""

    accepted: int
    drafted: int


@dataclass(slots=True)
class _Record:
    """One sequence's recent luck. Misses fade, so drafting that has stopped is tried again."""

    hits: float = 0.0
    misses: float = 0.0

    @property
    def chance(self) -> float:
        """That a draft token is accepted, if those before it were."""
        return (self.hits + 1) / (self.hits + self.misses + 1)

    def add(self, accepted: int, drafted: int) -> None:
        fading = _MEMORY ** (accepted + 1)
        self.hits = self.hits * fading + accepted
        self.misses = self.misses * fading + (accepted < drafted)


class Speculator:
    def __init__(self, drafter: Drafter) -> None:
        self.drafter = drafter
        self.drafts = Drafts(0, 0)
        self._records: dict[Generation, _Record] = {}

    def propose(self, running: list[Request]) -> None:
        """Before a step is planned: set the drafts."""
        self._records = {
            request: self._records.get(request) or _Record()
            for request in running
            if isinstance(request, Generation) and not request.finished
        }
        rows = sum(len(request.tokens) - request.computed for request in running)
        lengths = self._choose_lengths(rows)
        try:
            drafts = self.drafter.draft(lengths)
        except NibbleError as error:
            for request in lengths:
                request.fail(NibbleError(f"The draft model failed. {error}"))
            return
        for request in lengths:
            request.draft = drafts.get(request, [])

    def review(self, chunks: list[Chunk[Request]]) -> None:
        """After a step has been sampled: learn how its drafts fared."""
        for request, end, rows in chunks:
            if request in self._records and not request.error and rows.start < rows.stop:
                drafted = rows.stop - rows.start - 1
                accepted = drafted - (end + 1 - len(request.tokens))
                self._records[request].add(accepted, drafted)
                self.drafts = Drafts(self.drafts.accepted + accepted, self.drafts.drafted + drafted)

    def _choose_lengths(self, rows: int) -> dict[Generation, int]:
        """The drafts that promise the most tokens for the cost, in a step that has `rows`."""
        # Each possible draft token, by the chance that it is accepted.
        candidates = [
            (record.chance**depth, request)
            for request, record in self._records.items()
            for depth in range(1, min(request.room, _MAX_ROWS - rows + 1))
        ]
        candidates.sort(key=lambda candidate: -candidate[0])

        def speed(count: int) -> float:
            tokens = rows + sum(chance for chance, _ in candidates[:count])
            return tokens / (_step_cost(rows + count) + count * self.drafter.cost)

        best = max(range(1 + min(len(candidates), _MAX_ROWS - rows)), key=speed, default=0)
        lengths = dict.fromkeys(self._records, 0)
        for _, request in candidates[:best]:
            lengths[request] += 1
        return lengths


def _step_cost(rows: int) -> float:
    """In steps of one row, which wait for memory. Measured on AVX2."""
    return max(1.0, 0.5 + 0.3 * rows)
