"""The eager program, through the runtime's scheduler and cache, against transformers."""

import random

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from nibblelm.errors import NibbleError
from nibblelm.verify.eager import EagerProgram, load_eager
from tests.tiny import make_hf_model

GREEDY = {"max_new_tokens": 6, "temperature": 0, "ignore_eos": True}


def random_ids(length, seed=0):
    return random.Random(seed).choices(range(3, 384), k=length)


@pytest.fixture(scope="module")
def reference(tiny_checkpoint):
    model = AutoModelForCausalLM.from_pretrained(tiny_checkpoint, dtype=torch.float32)
    return lambda ids: model(torch.tensor([ids])).logits[0].detach().numpy()


@pytest.fixture
def model(tiny_checkpoint):
    return load_eager(tiny_checkpoint, threads=1)


def test_a_prompt_of_several_chunks(model, reference):
    ids = random_ids(2 * EagerProgram.max_step_tokens + 1)
    np.testing.assert_allclose(model.logits(ids), reference(ids), atol=1e-3)
    model.clear_cache()  # so that the first two steps want no logits
    np.testing.assert_allclose(
        model.logits(ids, start=len(ids) - 1), reference(ids)[-1:], atol=1e-3
    )


def test_a_batch_that_shares_and_recycles_pages(tiny_checkpoint, reference):
    model = load_eager(tiny_checkpoint, threads=1, context=128, cache_size=0.14)  # 8 pages
    shared = random_ids(70)
    prompts = [shared[: 20 + 7 * n] + random_ids(5 + 4 * n, seed=n + 1) for n in range(8)]
    completions = list(model.generate_many(prompts, **GREEDY))
    for prompt, done in zip(prompts, completions, strict=True):
        rows = reference(prompt + done.token_ids)[len(prompt) - 1 : -1]
        assert done.token_ids == rows.argmax(-1).tolist()
    assert any(done.cached_tokens > 32 and done.cached_tokens % 32 for done in completions)


def test_the_manifest_tells_other_weights_apart(model, tiny_checkpoint, tmp_path):
    def checksum(folder):
        return load_eager(folder, threads=1).manifest.program.sha256

    assert checksum(tiny_checkpoint) == model.manifest.program.sha256
    assert checksum(make_hf_model(tmp_path, seed=1)) != model.manifest.program.sha256


def test_a_cache_that_cannot_be_had_is_refused(tiny_checkpoint, monkeypatch):
    monkeypatch.setattr("nibblelm.runtime.capacity.memory_limit", lambda: 10**30)  # as on a GPU
    with pytest.raises(NibbleError, match="too little memory for the cache"):
        load_eager(tiny_checkpoint, threads=1, cache_size=1e12)
