"""Real programs whose layers keep a window or a state."""

import random

import numpy as np
import pytest

import nibblelm
from nibblelm.artifact.manifest import CacheLayer
from nibblelm.chat.conversation import Conversation
from nibblelm.runtime.capacity import cache_bytes
from nibblelm.runtime.engine.prefix_cache import CacheScope
from nibblelm.runtime.model import responder_of
from nibblelm.runtime.programs.paged import PagedProgram, page_shapes
from nibblelm.verify.eager import load_eager
from tests.families import WINDOW, WITH_TAILS
from tests.tiny import CHATML, WORDS

pytestmark = pytest.mark.real_model  # for its exports
every_family = pytest.mark.parametrize("family", WITH_TAILS)

IDS = random.Random(0).choices(range(3, 384), k=1000)  # far enough for pages to be used again
SAMPLED = {"max_new_tokens": 24, "seed": 1, "ignore_eos": True, "logprobs": 0}
# As Qwen3.5's does, it opens a thought that the next turn leaves out.
REWRITING = CHATML.replace("assistant\n'", "assistant\n<think>\n\n</think>\n\n'")


@every_family
@pytest.mark.parametrize("kv_cache", ["fp16", "int8"])
def test_logits_are_the_same_in_any_chunks_threads_and_cache_hits(artifact_of, family, kv_cache):
    whole = nibblelm.load(artifact_of(family), threads=1, kv_cache=kv_cache).logits(IDS)
    model = nibblelm.load(artifact_of(family), threads=3, kv_cache=kv_cache, context=len(IDS))
    spans = [(0, 1), (1, 2), (2, 40), (333, 334), (334, 700), (650, 660), (35, 70), (999, 1000)]
    for start, end in spans:
        assert np.array_equal(model.logits(IDS[:end], start=start), whole[start:end])


@every_family
def test_a_batch_gives_what_each_prompt_gives_alone(artifact_of, family):
    prompts = [
        IDS[:shared] + IDS[500 + n : 510 + 9 * n] for n, shared in enumerate([0, 70, 400] * 4)
    ]
    model = nibblelm.load(artifact_of(family), threads=2, speculate=False)
    together = list(model.generate_many(prompts, **SAMPLED))
    assert sum(it.cached_tokens for it in together) >= 3 * (400 + 70)
    for prompt, result in zip(prompts, together, strict=True):
        model.clear_cache()
        assert model.generate(prompt, **SAMPLED).logprobs == result.logprobs


@every_family
def test_drafts_that_are_accepted_in_part_change_nothing(artifact_of, family):
    path, options = artifact_of(family), SAMPLED | {"max_new_tokens": 150, "temperature": 0.3}
    plain = nibblelm.load(path, threads=1, speculate=False).generate(IDS[:250], **options)
    model = nibblelm.load(path, threads=1, draft=path)
    drafter = responder_of(model).engine.parts.speculator.drafter
    drafter.cost = 0.01  # or a draft model of its own size would never be asked
    assert model.generate(IDS[:250], **options).logprobs == plain.logprobs
    assert 0 < model.drafts.accepted < model.drafts.drafted


@every_family
def test_the_tenth_turn_reads_only_the_last_reply_and_the_new_message(artifact_of, family):
    model = nibblelm.load(artifact_of(family), threads=1, chat_template=REWRITING)
    chat = Conversation(model, WORDS, max_new_tokens=6, seed=0, ignore_eos=True)
    *_, ninth, tenth = [chat.answer(f"Question {n}: why do rivers run?") for n in range(10)]
    opened_thought = len(model.tokenize("<think>\n\n</think>\n\n"))
    assert tenth.cached_tokens >= ninth.prompt_tokens - opened_thought - 1 > WINDOW


@every_family
def test_a_new_chat_reuses_the_system_prompt_and_a_servers_only_its_whole_blocks(
    artifact_of, family
):
    model, system = (
        nibblelm.load(artifact_of(family), threads=1),
        {"role": "system", "content": WORDS * 4},
    )
    length = len(model.prompt_ids([system, {"role": "user", "content": ""}]))

    def cached_tokens(question, scope):
        chat = [system, {"role": "user", "content": question * 20}]
        [reply] = responder_of(model).make_replies(chat, SAMPLED, 1, scope)
        list(reply.follow())
        return reply.completion.cached_tokens

    first, second = (cached_tokens(question, None) for question in ("Why? ", "The cat. "))
    assert first == 0 and length - 12 < second < length
    salts = {"Why? ": b"a", "The cat. ": b"a", "Paris ": b"b"}
    served = [cached_tokens(question, CacheScope(salt)) for question, salt in salts.items()]
    assert served == [0, second // 32 * 32, 0]


@pytest.mark.parametrize("family", ["gemma4_text", "qwen3_5_text"])
def test_eager_batches_and_reuses_prefixes_too(folder_of, family):
    model, prompts = (
        load_eager(folder_of(family), threads=1),
        [IDS[:60], [*IDS[:50], 7, 8], IDS[9:20]],
    )
    options = {"max_new_tokens": 8, "temperature": 0, "ignore_eos": True}
    together = list(model.generate_many(prompts, **options))
    assert together[1].cached_tokens == 50
    for prompt, result in zip(prompts, together, strict=True):
        model.clear_cache()
        assert model.generate(prompt, **options).token_ids == result.token_ids


@pytest.mark.parametrize(
    ("full", "windowed", "window"),
    [(3, 15, 512), (4, 22, 512), (5, 29, 1024)],
    ids=["270M", "1B", "4B"],
)
def test_gemma_3s_cache_at_16_000_tokens_is_under_30_percent_of_a_full_one(full, windowed, window):
    def size(groups):
        program = PagedProgram("fp16", groups, page_shapes(groups, "fp16"))
        program.page_tokens, program.max_step_tokens = 32, 256
        return cache_bytes(program, 16_000)

    layer, sliding = CacheLayer("attention", 1, 256), CacheLayer("attention", 1, 256, window)
    assert size({layer: full, sliding: windowed}) < 0.3 * size({layer: full + windowed})
