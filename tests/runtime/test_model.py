"""The Python interface, on real artifacts."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import nibblelm
from nibblelm import NibbleError
from nibblelm.artifact.reader import Artifact
from nibblelm.runtime.engine.loop import Engine
from nibblelm.runtime.engine.scoring import request_logits
from nibblelm.runtime.model import responder_of
from nibblelm.runtime.profile import measuring
from nibblelm.runtime.programs.loading import load_program
from nibblelm.text.tokenizer import open_tokenizer
from tests.runtime.fakes import FakeProgram

SAMPLED = {"max_new_tokens": 24, "temperature": 1.5, "seed": 3, "ignore_eos": True}


@pytest.fixture
def model(tiny_artifact):
    return nibblelm.load(tiny_artifact, threads=1, context=128)


@pytest.fixture
def reciting(tiny_artifact):
    """Makes a model that continues a one-token prompt with the given text."""
    artifact = Artifact.open(tiny_artifact)
    manifest = artifact.manifest
    tokenizer = open_tokenizer(manifest.text.tokenizer, artifact.read("tokenizer"))

    def make(*parts):
        script, rows = tokenizer.encode_parts(list(parts)), np.eye(manifest.vocab_size)
        program = FakeProgram(logits=lambda tokens: 100 * rows[script[len(tokens) - 1]])
        return nibblelm.Model(manifest, program, tokenizer, threads=1, context=len(script) + 1)

    return make


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)


def test_importing_the_package_loads_no_library():
    python("import sys, nibblelm; assert not {'numpy', 'tokenizers', 'msgspec'} & {*sys.modules}")


@pytest.mark.real_model
def test_unseeded_processes_differ_and_stay_quiet_and_light(tiny_artifact):
    code = f"""
import sys, nibblelm
model = nibblelm.load({str(tiny_artifact)!r}, threads=1)
print(model.generate("the", max_new_tokens=16, temperature=5, ignore_eos=True).token_ids)
assert not {{"torch", "numpy", "jinja2", "sentencepiece"}} & {{*sys.modules}}
"""
    runs = [python(code) for _ in range(5)]
    assert len({run.stdout for run in runs}) == 5
    assert {run.stderr for run in runs} == {""}


def test_a_stream_joins_to_what_generate_returns(model):
    done = model.generate("the cat", **SAMPLED)
    model.clear_cache()
    stream = model.stream("the cat", **SAMPLED)
    assert "".join(stream) == done.text
    assert stream.completion == done
    assert (len(done.token_ids), done.finish_reason, done.cached_tokens) == (24, "length", 0)
    assert done.prompt_tokens == len(model.tokenize("the cat"))
    assert min(done.timings.first_token_seconds, done.timings.decode_seconds) > 0


def test_greedy_tokens_are_the_argmax_of_the_logits(model):
    done = model.generate([5, 6, 7], max_new_tokens=40, temperature=0, ignore_eos=True)
    assert model.logits([5, 6, 7, *done.token_ids])[2:-1].argmax(1).tolist() == done.token_ids


def test_every_stop_id_ends_a_reply_and_does_not_show(model, reciting):
    assert len(model.manifest.text.stop_ids) > 1
    for stop_id in model.manifest.text.stop_ids:
        done = reciting("one", stop_id, " two").generate([5])
        assert (done.text, done.finish_reason) == ("one", "stop")
        assert stop_id not in done.token_ids
        done = reciting("one", stop_id, " two").generate([5], ignore_eos=True)
        assert (done.text, done.finish_reason) == ("one two", "length")


@pytest.mark.parametrize(
    ("stop", "text", "reason"),
    [('"', "the end.", "stop"), (["x", "e en"], "th", "stop"), ("so on", 'the end." so', "length")],
)
def test_stop_strings(reciting, stop, text, reason):
    stream = reciting('the end." so').stream([5], stop=stop)
    assert "".join(stream) == stream.completion.text == text
    assert stream.completion.finish_reason == reason


def test_a_turn_after_a_reply_cut_short_equals_a_cold_run(model):
    prompt = list(range(5, 45))
    reply = model.generate(prompt, **SAMPLED).token_ids
    model.clear_cache()
    stream = model.stream(prompt, **SAMPLED)
    for _ in range(3):
        next(stream)
    stream.close()
    with pytest.raises(NibbleError, match="read to its end"):
        _ = stream.completion
    warm = model.generate([*prompt, *reply, 9], **SAMPLED)
    assert len(prompt) + 2 <= warm.cached_tokens < len(prompt) + len(reply) - 1
    model.clear_cache()
    assert model.generate([*prompt, *reply, 9], **SAMPLED) == replace(warm, cached_tokens=0)


def test_concurrent_replies_equal_their_solo_runs(model):
    prompts = [[*range(5, 40), 50 + n] for n in range(8)]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda prompt: model.generate(prompt, **SAMPLED), prompts))
    for prompt, done in zip(prompts, together, strict=True):
        model.clear_cache()
        assert model.generate(prompt, **SAMPLED) == replace(done, cached_tokens=0)


@pytest.mark.parametrize(("chunk", "threads"), [(1, 1), (7, 2), (32, 3), (33, 1), (256, 2)])
def test_logits_are_bit_identical_however_they_are_computed(model, tiny_artifact, chunk, threads):
    vocab_size = model.manifest.vocab_size
    tokens, others = np.random.default_rng(0).integers(vocab_size, size=(2, 100)).tolist()
    expected = model.logits(tokens)

    program = load_program(Artifact.open(tiny_artifact), threads)
    program.max_step_tokens = chunk
    engine = Engine(program, 512)
    for start in (0, 32, 45, 99):
        request, logits = request_logits(tokens, vocab_size, start)
        engine.submit(request_logits(others[: 5 + start % 7], vocab_size, 0)[0])  # shares the batch
        engine.submit(request)
        engine.run_until(lambda request=request: request.finished)
        assert request.reused == start
        assert logits.tobytes() == expected[start:].tobytes()


@pytest.mark.parametrize("token_id", [-1, 2**70, "a"])
def test_token_bytes_refuses_what_is_no_id(model, token_id):
    with pytest.raises(nibblelm.NibbleError, match="not a token id"):
        model.token_bytes(token_id)


def test_the_context_bounds_prompts_and_replies(model):
    done = model.generate([5] * 120, max_new_tokens=None, ignore_eos=True)
    assert (len(done.token_ids), done.finish_reason) == (8, "length")
    assert model.generate([5], max_new_tokens=0).token_ids == []
    assert model.logits([5] * 128).shape == (128, model.manifest.vocab_size)
    with pytest.raises(NibbleError, match=r"300 tokens.*context holds 128"):
        model.stream([5] * 300)


def test_the_context_is_checked_at_load(tiny_artifact):
    model = nibblelm.load(tiny_artifact)
    assert model.context == model.manifest.default_context
    for context in (0, model.manifest.max_context + 1):
        with pytest.raises(NibbleError, match="context"):
            nibblelm.load(tiny_artifact, context=context)


@pytest.mark.real_model
def test_smollm2_reads_raw_text_and_messages(smol_artifact):
    model = nibblelm.load(smol_artifact)
    assert model.generate("Hi", max_new_tokens=1).prompt_tokens == 1
    chat = [{"role": "user", "content": "Hi"}]
    first = model.generate(chat, temperature=0)
    assert (first.prompt_tokens, first.finish_reason) == (31, "stop")
    assert first.text and "<|" not in first.text

    chat += [{"role": "assistant", "content": first.text}, {"role": "user", "content": "Thanks"}]
    assert model.generate(chat, max_new_tokens=1).cached_tokens == 31 + len(first.token_ids)


def test_reasoning_comes_apart_from_the_text_and_is_not_cut_by_stop_strings(reciting):
    model = reciting("<think>one. two</think>\n three. four")
    stream = model.stream([5], temperature=0, stop=".")
    assert "".join(part.text for part in stream.parts() if part.is_reasoning) == "one. two"
    assert (stream.completion.reasoning, stream.completion.text) == ("one. two", "three")
    assert "".join(model.stream([5], temperature=0)) == "three. four"
    assert reciting("three").generate([5], temperature=0).reasoning is None


def test_a_prompt_may_open_the_reasoning(model):
    done = model.generate("why<think>\n", max_new_tokens=5, seed=0, ignore_eos=True)
    assert done.reasoning and not done.text


def test_the_cache_keeps_within_its_size(tiny_artifact):
    page_mb = load_program(Artifact.open(tiny_artifact), 1).page_bytes / 1e6
    model = nibblelm.load(tiny_artifact, cache_size=3.5 * page_mb)
    assert model.context == 96
    first, second = [5] * 80, [6] * 80
    done = [model.generate(ids, max_new_tokens=1) for ids in (first, first, second, first)]
    assert [each.cached_tokens for each in done] == [0, 79, 0, 0]
    with pytest.raises(NibbleError, match="128 tokens needs a cache of 1 MB"):
        nibblelm.load(tiny_artifact, cache_size=3.5 * page_mb, context=128)


def test_a_profile_accounts_for_all_the_time(model):
    with measuring(responder_of(model).engine) as profile:
        model.generate([5, 6, 7], max_new_tokens=10, ignore_eos=True)
    assert profile.tokens == 12
    assert {"linear_v1", "attention_v1", "sampling", "detokenizing"} < profile.parts.keys()
    assert min(profile.parts.values()) > 0
    assert sum(profile.parts.values()) == pytest.approx(profile.total)


def test_only_raw_text_has_a_default_length(tiny_artifact):
    model, chat = nibblelm.load(tiny_artifact, context=300), [{"role": "user", "content": "Hi"}]
    assert len(model.generate("Hi", ignore_eos=True).token_ids) == 200
    answer = model.generate(chat, ignore_eos=True)
    assert answer.prompt_tokens + len(answer.token_ids) == 300
    assert model.generate("Hi", regex="~{250}").text == "~" * 250


def test_a_whole_float_is_an_integer(tiny_artifact):
    model, options = nibblelm.load(tiny_artifact), {"max_new_tokens": 8, "seed": 3, "top_k": 5}
    floats = {name: float(value) for name, value in options.items()}
    assert (
        model.generate([1.0, 7.0], **floats).token_ids
        == model.generate([1, 7], **options).token_ids
    )
    for value in (8.5, float("inf"), float("nan"), True):
        with pytest.raises(nibblelm.OptionError, match="whole number"):
            model.generate([1], max_new_tokens=value)


@pytest.mark.parametrize("as_chat", [False, True])
def test_a_huge_prompt_is_refused_after_a_look_at_its_start(tiny_artifact, monkeypatch, as_chat):
    from nibblelm.text.tokenizer import HuggingFaceTokenizer

    model, read, encode = nibblelm.load(tiny_artifact), [], HuggingFaceTokenizer.encode
    monkeypatch.setattr(
        HuggingFaceTokenizer, "encode", lambda it, text: read.append(len(text)) or encode(it, text)
    )
    text = "🦜" * 200_000
    with pytest.raises(nibblelm.PromptTooLongError, match=r"over [\d,]+ tokens"):
        model.generate([{"role": "user", "content": text}] if as_chat else text)
    assert sum(read) < 5000
    assert len(model.prompt_ids(" assistant" * 1500)) < model.context  # long, and yet it fits
