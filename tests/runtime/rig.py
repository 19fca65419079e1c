"""A scheduler without an engine."""

from nibblelm.runtime.capacity import pools_for
from nibblelm.runtime.engine.prefix_cache import CacheScope
from nibblelm.runtime.engine.saved_prefixes import SavedPrefixes
from nibblelm.runtime.engine.scheduler import Scheduler
from nibblelm.runtime.engine.sequence import Sequence
from tests.runtime.fakes import FakeProgram

TAILS = {
    "windowed": {"window": 6},
    "recurrent": {"recurrent": True},
    "both": {"window": 3, "recurrent": True},
}


def request(salt=b"all"):
    return CacheScope(salt)


class Rig:
    """Drives a scheduler, and checks that each step reads exactly its sequence's own tokens."""

    def __init__(self, pages=16, page_tokens=4, step_tokens=8, folder=None, **tail):
        self.program = FakeProgram(page_tokens, step_tokens, self._record, **tail)
        self.pools = pools_for(self.program, pages * page_tokens)
        self.program.allocate_cache(self.pools)
        saved = folder and SavedPrefixes(folder, self.program, bytes(32))
        self.scheduler = Scheduler(self.program, self.pools, saved)
        self.lengths = {}

    def _record(self, tokens):
        self.seen.append(tokens)
        return [0]

    def add(self, tokens, new=1, scope=None, marks=()):
        sequence = Sequence(list(tokens))
        sequence.cache_scope, sequence.marks = scope, set(marks)
        self.lengths[sequence] = len(tokens) + new
        self.scheduler.add(sequence)
        return sequence

    def step(self):
        step, chunks = self.scheduler.plan()
        if chunks:
            self.seen = []
            self.program.step(step)
        for sequence, _, rows in chunks:
            for tokens in self.seen[rows]:
                assert tokens == sequence.tokens
                sequence.tokens.append(sum(tokens) % 3)
                sequence.finished = len(sequence.tokens) == self.lengths[sequence]
        self.scheduler.commit(chunks)
        return chunks

    def drain(self):
        while self.step():
            pass
        assert all(sequence.finished for sequence in self.lengths)

    def run(self, tokens, new=1, scope=None, marks=()):
        sequence = self.add(tokens, new, scope, marks)
        self.drain()
        return sequence
