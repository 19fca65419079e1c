import random
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import count, islice

import pytest

import nibblelm
from nibblelm import NibbleError
from nibblelm.artifact.reader import Artifact
from nibblelm.runtime.model import responder_of
from nibblelm.runtime.programs.loading import load_program
from nibblelm.text.tokenizer import open_tokenizer


@pytest.fixture
def model(tiny_artifact):
    return nibblelm.load(tiny_artifact, threads=1, context=160)


def uncached(completion):
    return replace(completion, cached_tokens=0)


def test_prompts_are_read_only_as_they_are_needed(model):
    numbers = count()
    results = model.generate_many((f"the {n}" for n in numbers), batch_size=4, max_new_tokens=3)
    assert len(list(islice(results, 10))) == 10
    assert next(numbers) <= 20


def test_a_bad_job_has_its_error_in_its_place(model):
    jobs = [("a", {}), ("", {}), NibbleError("mine"), ("b", {"top_k": -1}), ("c", {})]
    results = model.generate_each(jobs, batch_size=2)
    failed = [isinstance(result, NibbleError) for result in results]
    assert failed == [False, True, True, True, False]
    with pytest.raises(NibbleError, match="empty"):
        list(model.generate_many(["a", ""]))


@pytest.mark.parametrize(
    "bad", [None, 7, "ab", ("a",), ("a", {}, {}), ("a", None), (None, {}), {"a": 1, "b": 2}]
)
def test_a_malformed_job_has_an_error_in_its_place(model, bad):
    job = ("a", {"max_new_tokens": 2, "seed": 0})
    first, error, last = model.generate_each([job, bad, list(job)], batch_size=1)
    assert isinstance(error, NibbleError)
    assert first.token_ids == last.token_ids


def test_replies_that_need_no_step_are_not_kept(model):
    list(model.generate_many(["a"] * 50, max_new_tokens=0))
    assert not responder_of(model).engine.parts.scheduler._queue


def test_a_message_nested_too_deeply_fails_alone(model):
    nested = []
    for _ in range(sys.getrecursionlimit()):
        nested = [nested]
    jobs = [([{"role": "user", "content": "a", "extra": nested}], {}), ("b", {})]
    first, second = model.generate_each(jobs)
    assert "nested" in str(first) and second.token_ids


@pytest.mark.parametrize("length", [9, 32, 73, 96])
def test_a_shared_system_prompt_is_prefilled_once(model, length):
    system, written = list(range(3, 3 + length)), []
    with responder_of(model).engine.watch(written.extend):
        list(model.generate_many([[*system, 100 + n] for n in range(20)], max_new_tokens=1))
    assert sum(span.end - span.start for span in written) == len(system) + 20


def random_job(rng, prefixes):
    prompt = rng.choice(prefixes)[: rng.randrange(90)] + rng.choices(range(3, 384), k=3)
    options = {"seed": rng.randrange(99), "max_new_tokens": rng.randrange(1, 50)}
    extra = [
        {},
        {"temperature": 0},
        {"repetition_penalty": 1.3},
        {"stop": "e"},
        {"regex": "[a-z ]+"},
    ]
    return prompt, options | rng.choice(extra)


@pytest.mark.parametrize("seed", range(8))
def test_every_result_is_that_of_a_solo_run_on_a_cold_cache(tiny_artifact, model, seed):
    rng, artifact = random.Random(seed), Artifact.open(tiny_artifact)
    prefixes = [rng.choices(range(3, 384), k=90) for _ in range(2)]
    jobs = [random_job(rng, prefixes) for _ in range(24)]
    abandoned = [(random_job(rng, prefixes), rng.randrange(5)) for _ in range(12)]

    threads = 1 + seed % 3
    program = load_program(artifact, threads)
    program.max_step_tokens = rng.choice([1, 7, 33, 256])
    tokenizer = open_tokenizer("huggingface", artifact.read("tokenizer"))
    cache_tokens = rng.choice([160, 320, 4096])
    busy = nibblelm.Model(artifact.manifest, program, tokenizer, threads, 160, cache_tokens)

    def abandon(job, pieces):
        stream = busy.stream(job[0], **job[1])
        list(islice(stream, pieces))
        stream.close()

    with ThreadPoolExecutor(4) as pool:
        batch = pool.submit(lambda: list(busy.generate_each(jobs[:12], batch_size=1 + seed)))
        singles, cancelled = [], []
        for (prompt, options), each in zip(jobs[12:], abandoned, strict=True):
            singles.append(pool.submit(busy.generate, prompt, **options))
            cancelled.append(pool.submit(abandon, *each))
    assert not any(future.exception() for future in cancelled)

    results = batch.result() + [future.result() for future in singles]
    for (prompt, options), result in zip(jobs, results, strict=True):
        model.clear_cache()
        assert uncached(result) == model.generate(prompt, **options)
