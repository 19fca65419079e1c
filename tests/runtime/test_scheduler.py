import random

import pytest

from nibblelm.runtime.scheduler import Scheduler, Sequence
from tests.runtime.fakes import FakeProgram


class Rig:
    """Drives a scheduler, and checks that each step reads exactly its sequence's own tokens."""

    def __init__(self, pages=16, page_tokens=4, step_tokens=8):
        self.program = FakeProgram(page_tokens, step_tokens, logits=self._record)
        self.program.allocate_cache(pages)
        self.scheduler = Scheduler(pages, page_tokens, step_tokens, self.program.copy_page)
        self.lengths = {}

    def _record(self, tokens):
        self.seen.append(tokens)
        return [0]

    def add(self, tokens, new=1):
        sequence = Sequence(list(tokens))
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

    def run(self, tokens, new=1):
        sequence = self.add(tokens, new)
        self.drain()
        return sequence


@pytest.mark.parametrize(("length", "steps"), [(7, [7]), (8, [8]), (9, [8, 1]), (20, [8, 8, 4])])
def test_a_prompt_is_read_in_chunks(length, steps):
    rig = Rig()
    rig.run(range(length))
    assert rig.program.steps == steps


def test_a_newcomer_joins_the_running_batch():
    rig = Rig()
    first = rig.add([1, 2], new=5)
    rig.step()
    second = rig.add([3, 4, 5])
    assert [chunk.sequence for chunk in rig.step()] == [first, second]
    assert rig.program.steps == [2, 4]


@pytest.mark.parametrize("shared", range(11))
def test_reuse_resumes_at_the_first_id_that_differs(shared):
    rig = Rig()
    rig.run(range(10))
    assert rig.run([*range(shared), 99, 98]).reused == shared
    assert sum(rig.program.steps) == 12
    assert rig.run(range(10)).reused == 9  # the last token must run, for its logits


def test_a_turn_reuses_the_previous_reply_even_if_it_fills_the_pool():
    rig = Rig(pages=4)
    reply = rig.run(range(5), new=9)
    assert rig.run([*reply.tokens, 7]).reused == 13


def test_a_shared_prefix_is_computed_once():
    rig = Rig(step_tokens=64)
    for ending in range(5):
        rig.add([*range(12), 50 + ending])
    rig.drain()
    assert sum(rig.program.steps) == 12 + 5


def test_the_least_recently_used_prefix_is_evicted():
    rig = Rig(pages=3)
    for token in (1, 2, 3, 1, 4):
        rig.run([token] * 4)
    assert [rig.run([token] * 4).reused for token in (1, 2)] == [3, 0]


@pytest.mark.parametrize("steps", [0, 1, 3], ids=["queued", "prefill", "decode"])
def test_a_cancelled_sequence_is_gone_within_a_step(steps):
    rig = Rig(pages=4)
    cancelled = rig.add(range(12), new=4)
    for _ in range(steps):
        rig.step()
    cancelled.finished = True
    needs_every_page = rig.add([9] * 16)
    assert [chunk.sequence for chunk in rig.step()] == [needs_every_page]


@pytest.mark.parametrize("seed", range(150))
def test_any_mix_of_requests_finishes_and_leaks_no_page(seed):
    rng = random.Random(seed)
    pages, page_tokens = rng.randint(2, 9), rng.choice([1, 2, 4])
    rig, capacity = Rig(pages, page_tokens, rng.randint(1, 12)), pages * page_tokens
    sequences = [rig.run([0])]
    for _ in range(150):
        action = rng.random()
        if action < 0.25:
            old = rng.choice(sequences).tokens
            prompt = old[: rng.randint(0, len(old))] + rng.choices(range(3), k=rng.randint(1, 4))
            prompt = prompt[: capacity - 1]
            sequences.append(rig.add(prompt, rng.randint(1, capacity - len(prompt))))
        elif action < 0.3:
            rng.choice(sequences[-4:]).finished = True
        elif action < 0.35:
            rig.scheduler.plan()  # a step that was interrupted
        elif action < 0.36:
            rig.scheduler.reset()
        else:
            rig.step()
    rig.drain()
    rig.run([7] * capacity)
