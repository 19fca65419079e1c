"""A program whose logits depend on exactly the tokens that its page tables lead to."""

import zlib

import numpy as np

VOCAB = 16


def logits_after(tokens):
    seed = zlib.crc32(repr(list(tokens)).encode())
    return np.random.default_rng(seed).standard_normal(VOCAB, np.float32)


class FakeProgram:
    kernels = "fake"
    page_bytes = 1

    def __init__(self, page_tokens=4, max_step_tokens=8, logits=logits_after):
        self.kv_cache = "fp16"
        self.page_tokens = page_tokens
        self.max_step_tokens = max_step_tokens
        self.logits = logits
        self.steps = []  # how many tokens each ran

    def allocate_cache(self, pages):
        self.cache = np.full((pages, self.page_tokens), -1)

    def copy_page(self, source, target):
        self.cache[target] = self.cache[source]

    def step(self, step):
        assert 0 < len(step.tokens) <= self.max_step_tokens
        self.steps.append(len(step.tokens))
        tables = [step.page_tables[sequence] for sequence in step.sequences]
        for token, position, table in zip(step.tokens, step.positions, tables, strict=True):
            page, slot = divmod(position, self.page_tokens)
            self.cache[table[page], slot] = token
        seen = [self.cache[tables[i]].ravel()[: step.positions[i] + 1] for i in step.logit_rows]
        return np.array([self.logits(tokens.tolist()) for tokens in seen], np.float32)
