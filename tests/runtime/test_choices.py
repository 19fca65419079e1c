"""The option `choices`, against sums over `Model.logits`, and on models with set odds."""

import random

import numpy as np
import pytest

import nibblelm
from nibblelm.artifact.reader import Artifact
from nibblelm.runtime.engine.prefix_cache import CacheScope
from nibblelm.runtime.model import responder_of
from nibblelm.text.labels import LabelSpeller, _continues_word
from nibblelm.text.tokenizer import open_tokenizer
from tests.families import WITH_TAILS
from tests.runtime.fakes import FakeProgram
from tests.text.test_text import byte_level, metaspace
from tests.tiny import CHATML

PROMPT = "the cat sat on the mat. " * 8 + "Answer:"


@pytest.fixture
def model(tiny_artifact):
    return nibblelm.load(tiny_artifact, threads=1, context=256)


@pytest.fixture
def saying(tiny_artifact):
    """Makes a model that continues "Answer:" with one of some texts, at the given odds."""
    artifact = Artifact.open(tiny_artifact)
    manifest = artifact.manifest
    tokenizer = open_tokenizer(manifest.text.tokenizer, artifact.read("tokenizer"))

    def make(odds):
        start, end = tokenizer.encode("Answer:"), manifest.text.stop_ids[0]
        paths = {(*start, *tokenizer.encode(text), end): it for text, it in odds.items()}

        def logits(tokens):
            weights = np.full(manifest.vocab_size, 1e-12)
            for path, weight in paths.items():
                if list(path[: len(tokens)]) == tokens and len(path) > len(tokens):
                    weights[path[len(tokens)]] += weight
            return np.log(weights)

        return nibblelm.Model(manifest, FakeProgram(logits=logits), tokenizer, 1, context=64)

    return make


@pytest.mark.parametrize(
    ("odds", "expected"),
    [
        # A pattern would take the first token that the two unlikely labels share.
        ({" not good": 3, " not bad": 3, " fine": 4}, {"not good": 3, "not bad": 3, "fine": 4}),
        ({" Yes": 2, "yes": 1, " yes.": 3, "No, never": 4}, {"yes": 6, "no": 4}),
        ({" yes": 7, " no": 3}, {"YES": 7, "No": 3}),
        ({" 1": 1, " 10": 6, " 100": 90, " 2": 3}, {"1": 1, "10": 6, "2": 3}),
        ({" category": 90, " cat": 2, " dog": 8}, {"cat": 2, "dog": 8}),
        ({" a b c": 5, " a b": 3, " a": 2}, {"a": 2, "a b": 3, "a b c": 5}),
        ({" Not Spam": 7, " Spam": 3}, {"not spam": 7, "spam": 3}),
        ({" us": 3, " US": 7}, {"us": 3, "US": 7}),
        ({" a lot": 90, " A": 4, " B": 6}, {"A": 4, "B": 6}),
    ],
)
@pytest.mark.parametrize("prompt", ["Answer:", "Answer: "])
def test_a_label_has_the_odds_of_all_the_ways_to_write_it(saying, prompt, odds, expected):
    done = saying(odds).generate(prompt, choices=list(expected))
    assert done.choices == pytest.approx({it: expected[it] / 10 for it in expected}, abs=1e-4)
    assert list(done.choices) == list(expected)
    assert (done.text, done.finish_reason) == (max(expected, key=expected.get), "stop")


@pytest.mark.parametrize(
    ("piece", "continues"),
    [
        ("s", True),
        ("0", True),
        ("é", True),
        ("ть", True),
        ("的", False),
        (" s", False),
        ("", False),
    ],
)
def test_a_word_goes_on_in_any_script_that_has_spaces(piece, continues):
    assert _continues_word(piece.encode()) == continues


def by_logits(model, prompt, labels):
    ids, vocabulary = model.prompt_ids(prompt), range(model.manifest.vocab_size)
    ends_word = [not model.token_bytes(it)[:1].isalnum() for it in vocabulary]

    def probability(text):
        rest = model.tokenize(text)
        rows = np.exp(model.logits(ids + rest)[len(ids) - 1 :].astype(float))
        rows /= rows.sum(axis=1, keepdims=True)
        return rows[range(len(rest)), rest].prod() * rows[-1, ends_word].sum()

    cases = [{it, it.capitalize(), it.title()} for it in labels]
    totals = [sum(probability(space + it) for space in ("", " ") for it in own) for own in cases]
    return dict(zip(labels, np.divide(totals, sum(totals)), strict=True))


@pytest.mark.real_model
@pytest.mark.parametrize(
    "backend", ["fused", pytest.param("xnnpack", marks=pytest.mark.real_model)]
)
def test_the_probabilities_are_the_models_own(export, tiny_checkpoint, backend):
    model = nibblelm.load(export(tiny_checkpoint, backend=backend), threads=1)
    labels = ["cat", "dog", "mat", "sun", "hat", "the end"]  # more spellings than run at once
    for prompt in (PROMPT, [{"role": "user", "content": PROMPT}]):
        found = model.generate(prompt, choices=labels).choices
        assert found == pytest.approx(by_logits(model, prompt, labels), rel=0.02)


@pytest.mark.real_model
@pytest.mark.parametrize("family", ["llama", *WITH_TAILS])
@pytest.mark.parametrize("scope", [None, CacheScope(b"salt")])
def test_the_prompt_is_read_once(artifact_of, family, scope):
    model, spans = nibblelm.load(artifact_of(family), threads=1), []
    responder, prompt = responder_of(model), random.Random(0).choices(range(3, 384), k=300)
    with responder.engine.watch(spans.extend):
        [reply] = responder.make_replies(prompt, {"choices": list("uvwxyz")}, 1, scope)
        list(reply.follow())
    assert sum(min(end, 300) - min(start, 300) for _, start, end in spans) == 300


def test_a_batch_gives_what_each_prompt_gives_alone(model):
    prompts = [PROMPT[start:] for start in range(0, 100, 7)]
    together = list(model.generate_many(prompts, choices=["cat", "dog"]))
    for prompt, done in zip(prompts, together, strict=True):
        model.clear_cache()
        assert model.generate(prompt, choices=["cat", "dog"]).choices == done.choices


def test_a_reasoning_model_answers_without_a_thought(tiny_artifact):
    def seen(template):
        model = nibblelm.load(tiny_artifact, threads=1, chat_template=template)
        return model.generate([{"role": "user", "content": "Hi"}], choices=["cat", "dog"]).choices

    closed = seen(CHATML + "{{ '<think>\\n\\n</think>\\n\\n' }}")
    assert seen(CHATML + "{{ '<think>\\n' }}") == pytest.approx(closed, rel=0.2)
    switch = "{{ '<think>\\n\\n</think>\\n\\n' if enable_thinking is false }}"
    assert seen(CHATML + switch) == closed != seen(CHATML)


def test_a_closed_stream_leaves_nothing_running(model):
    reply = responder_of(model).make_reply(PROMPT, {"choices": list("abcdefghij")})
    reply.start()
    reply.cancel()
    assert reply.has_news() and reply.read() == [] and reply.completion.choices is None
    spans = []
    with responder_of(model).engine.watch(spans.extend):
        model.generate([5], max_new_tokens=1)
    assert len(spans) == 1


@pytest.mark.parametrize("make", [byte_level, metaspace])
def test_spellings_read_back_as_their_labels(make):
    tokenizer = open_tokenizer("huggingface", make().to_str().encode())
    spellings = LabelSpeller(tokenizer, 10_000).spellings(["a a"])
    texts = {b"".join(map(tokenizer.token_bytes, it)) for it in spellings}
    assert {b"a a", b" a a"} <= texts


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"choices": "yes,no"}, "a list of strings"),
        ({"choices": []}, "from 1 to 256"),
        ({"choices": ["yes", " "]}, "blank"),
        ({"choices": [1, 2]}, "texts"),
        ({"choices": ["\udcff"]}, "texts"),
        ({"choices": ["yes", " yes"]}, "more than once"),
        ({"choices": ["yes"], "regex": "no"}, "not both"),
        ({"choices": ["yes"], "logprobs": 0}, "samples no tokens"),
    ],
)
def test_bad_labels_are_refused(model, options, cause):
    with pytest.raises(nibblelm.OptionError, match=cause):
        model.generate("Hi", **options)


def test_the_longest_label_must_fit_the_context(model):
    with pytest.raises(nibblelm.PromptTooLongError):
        model.generate([5] * 250, choices=["cat", "x y z x y z x y z"])
