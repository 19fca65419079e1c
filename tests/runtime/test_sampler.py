import numpy as np
import pytest
import torch
import transformers

from nibblelm import NibbleError
from nibblelm.options import Options
from nibblelm.runtime.engine.sampler import Sampler


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1.0, "top_k": 0},
        {"temperature": 0.6, "top_k": 5},
        {"temperature": 1.5, "top_k": 0, "top_p": 0.7},
        {"temperature": 1.0, "top_k": 1000, "min_p": 0.2},
        {"temperature": 2.0, "top_k": 20, "top_p": 0.9, "min_p": 0.3, "repetition_penalty": 1.7},
    ],
    ids=str,
)
def test_the_distribution_is_that_of_transformers(settings):
    logits = 1.5 * np.random.default_rng(0).standard_normal(40, np.float32)
    prompt = [int(logits.argmax())] * 3 + [0, 1, 2, 3]
    options = Options(**settings)
    processors = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(options.repetition_penalty),
            transformers.TemperatureLogitsWarper(options.temperature),
            transformers.TopKLogitsWarper(options.top_k or 40),
            transformers.TopPLogitsWarper(options.top_p),
            transformers.MinPLogitsWarper(options.min_p),
        ]
    )
    expected = processors(torch.tensor([prompt]), torch.tensor(logits[None])).softmax(-1)[0].numpy()

    draws = 6000
    samplers = (Sampler(Options(**settings, seed=seed), len(prompt), 40) for seed in range(draws))
    counts = np.bincount([each.sample(logits.copy(), prompt) for each in samplers], minlength=40)
    assert not counts[expected == 0].any()
    assert (abs(counts - draws * expected) <= 4 * np.sqrt(draws * expected) + 2).all()


def test_each_distinct_token_is_penalized_once():
    tokens = [0, 0, 1]
    sampler = Sampler(Options(temperature=0, repetition_penalty=2), len(tokens), 4)
    for token in (0, 2, 2, 1):
        logits = np.array([8, -8, 6, 1], np.float32)
        sampler.sample(logits, tokens)
        assert logits.tolist() == [4, -16, 3 if 2 in tokens else 6, 1]
        tokens.append(token)


def test_presence_and_frequency_count_only_the_reply():
    options = Options(presence_penalty=0.5, frequency_penalty=2, logit_bias={"0": -3, 3: 1})
    sampler = Sampler(options, prompt_tokens=2, vocab_size=4)
    for tokens, expected in [([0, 1], [-3, 0, 0, 1]), ([0, 1, 2, 1, 2], [-3, -2.5, -4.5, 1])]:
        logits = np.zeros(4, np.float32)
        sampler.sample(logits, tokens)
        assert logits.tolist() == expected


def test_a_bias_outside_the_vocabulary_is_refused():
    with pytest.raises(NibbleError, match="logit_bias names token 4"):
        Sampler(Options(logit_bias={4: 1}), 1, vocab_size=4)


@pytest.mark.parametrize("count", [0, 3, 20])
def test_logprobs_are_the_models_own(count):
    logits = 5 * np.random.default_rng(0).standard_normal(12, np.float32)
    sampler = Sampler(Options(temperature=0.3, logit_bias={7: 100}, logprobs=count), 1, 12)
    for _ in range(2):  # a step may be repeated
        sampler.sample(logits.copy(), [0])
    (entry,) = sampler.logprobs
    expected = torch.tensor(logits).log_softmax(-1)
    scores, ids = expected.topk(min(count, 12))
    assert (entry.token_id, entry.logprob) == (7, pytest.approx(expected[7].item(), abs=1e-5))
    assert [token for token, _ in entry.top] == ids.tolist()
    assert [score for _, score in entry.top] == pytest.approx(scores.tolist(), abs=1e-5)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_new_tokens", -1),
        ("max_new_tokens", 2.5),
        ("temperature", -0.1),
        ("temperature", float("nan")),
        ("temperature", float("inf")),
        ("temperature", "hot"),
        ("top_k", -1),
        ("top_k", True),
        ("top_p", 1.1),
        ("min_p", 2),
        ("repetition_penalty", 0),
        ("presence_penalty", 2.5),
        ("frequency_penalty", "1"),
        ("logit_bias", [1]),
        ("logit_bias", {"the": 1}),
        ("logit_bias", {-1: 1}),
        ("logit_bias", {1: 101}),
        ("logprobs", True),
        ("logprobs", 21),
        ("grammar", 3),
        ("seed", "x"),
        ("stop", [""]),
        ("stop", 3),
        ("stop", b"x"),
        ("ignore_eos", "no"),
        ("max_tokens", 3),
    ],
)
def test_a_bad_option_is_refused_by_name(name, value):
    with pytest.raises(NibbleError, match=name):
        Options.from_keywords({name: value})
