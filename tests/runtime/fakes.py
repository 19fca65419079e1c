"""A program whose logits depend on exactly the tokens that its page tables lead to."""

import zlib

import numpy as np

from nibblelm.runtime.programs.program import TailShape

VOCAB = 16


def logits_after(tokens):
    seed = zlib.crc32(repr(list(tokens)).encode())
    return np.random.default_rng(seed).standard_normal(VOCAB, np.float32)


class FakeProgram:
    kernels = "fake"
    page_bytes = 1

    def __init__(
        self, page_tokens=4, max_step_tokens=8, logits=logits_after, window=0, recurrent=False
    ):
        self.tail = TailShape(window, int(window > 0), int(recurrent))
        self.kv_cache = "fp16"
        self.page_tokens = page_tokens
        self.max_step_tokens = max_step_tokens
        self.logits = logits
        self.steps = []  # how many tokens each ran

    def allocate_cache(self, pools):
        self.cache = np.full((pools.pages, self.page_tokens), -1)
        # In these two, a position stands for all the tokens up to it.
        self.window_cache = np.zeros((pools.window_pages, self.page_tokens), np.int64)
        self.states = np.zeros(pools.states, np.int64)

    def copy_page(self, source, target):
        self.cache[target] = self.cache[source]

    def copy_window_page(self, source, target):
        self.window_cache[target] = self.window_cache[source]

    def slot_bytes(self, kind, slot):
        pool = {"full": self.cache, "windowed": self.window_cache, "state": self.states}[kind]
        return [memoryview(pool[slot : slot + 1]).cast("B")]

    def step(self, step):
        assert 0 < len(step.tokens) <= self.max_step_tokens
        self.steps.append(len(step.tokens))
        tables = [step.page_tables[sequence] for sequence in step.sequences]
        for token, position, table in zip(step.tokens, step.positions, tables, strict=True):
            page, slot = divmod(position, self.page_tokens)
            self.cache[table[page], slot] = token
        seen = [
            self.cache[table].ravel()[: position + 1].tolist()
            for table, position in zip(tables, step.positions, strict=True)
        ]
        if self.tail.window:
            self._check_windows(step, seen)
        if self.tail.state_bytes:
            self._check_states(step, seen)
        return np.array([self.logits(seen[row]) for row in step.logit_rows], np.float32)

    def _check_windows(self, step, seen):
        def place(sequence, position):
            page, slot = divmod(position, self.page_tokens)
            assert step.window_tables[sequence][page] >= 0
            return step.window_tables[sequence][page], slot

        for sequence, tokens in zip(step.sequences, seen, strict=True):
            self.window_cache[place(sequence, len(tokens) - 1)] = hash(tuple(tokens))
        for sequence, tokens in zip(step.sequences, seen, strict=True):
            for position in range(len(tokens))[-self.tail.window :]:
                expected = hash(tuple(tokens[: position + 1]))
                assert self.window_cache[place(sequence, position)] == expected

    def _check_states(self, step, seen):
        sources, targets = zip(*step.slots, strict=True)
        written = [target for target in targets if target >= 0]
        assert len(set(written)) == len(written) and not set(written) & set(sources)
        for row, (source, target) in enumerate(step.slots):
            if row == 0 or step.sequences[row - 1] != step.sequences[row]:
                state = hash(()) if source < 0 else self.states[source]
                assert state == hash(tuple(seen[row][:-1]))
            if target >= 0:
                self.states[target] = hash(tuple(seen[row]))
