"""Sharing between requests first, and then between the sequences of each."""

from collections import Counter, deque
from collections.abc import Iterable
from heapq import heappop, heapreplace
from operator import attrgetter

from nibblelm.runtime.engine.prefix_cache import CacheScope
from nibblelm.runtime.engine.sequence import S, Sequence

# At about this position, a small model's attention costs as much as the rest of a token's work.
_ATTENTION_DEPTH = 1024
_LONGEST_SERVER_STEP = 1.5  # in full steps at position 0


def seniority(queue: list[S]) -> dict[S, tuple[int, int]]:
    """Each sequence's place in its request, and that request's place in the queue."""
    return {
        sequence: (place, number)
        for number, request in enumerate(_requests(queue))
        for place, sequence in enumerate(request)
    }


def share_step(running: list[S], step_tokens: int) -> Counter[S]:
    """How many tokens each sequence runs. They are dealt to the request that has had the least.

    If there are too few to go round, those who have waited longest come first.
    """
    requests = _requests(sorted(running, key=attrgetter("last_step")))
    heap = [(0.0, number, request) for number, request in enumerate(requests)]
    shares: Counter[S] = Counter()
    room = float(step_tokens)
    while heap and room > 0:
        spent, number, request = heap[0]
        sequence = request.popleft()
        cost = _token_cost(sequence)
        shares[sequence] += 1
        room -= cost
        if sequence.computed + shares[sequence] < len(sequence.tokens) + len(sequence.draft):
            request.append(sequence)
        if request:
            heapreplace(heap, (spent + cost, number, request))
        else:
            heappop(heap)
    return shares


def _token_cost(sequence: Sequence) -> float:
    """A newcomer waits for the step in progress, so a server runs fewer deep tokens at a time."""
    if sequence.cache_scope is None:
        return 1.0
    return max(1.0, (1 + sequence.computed / _ATTENTION_DEPTH) / _LONGEST_SERVER_STEP)


def _requests(sequences: Iterable[S]) -> Iterable[deque[S]]:
    requests: dict[CacheScope | None, deque[S]] = {}
    for sequence in sequences:
        if sequence.cache_scope not in requests:
            requests[sequence.cache_scope] = deque()
        requests[sequence.cache_scope].append(sequence)
    return requests.values()
