import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from sentencepiece import SentencePieceProcessor
from transformers import AutoModelForCausalLM, AutoTokenizer

import nibblelm
from nibblelm.checkpoints.source import ModelSource
from nibblelm.verify import float_reference
from nibblelm.verify.divergence import kl_divergence, log_softmax
from nibblelm.verify.float_reference import FloatReference
from nibblelm.verify.perplexity import score_text
from tests.tiny import WORDS, make_hf_model, make_llama2c_checkpoint

TEXT = " ".join(random.Random(1).choices([*WORDS.split(), "<|im_end|>", "<unk>"], k=400))


@pytest.fixture(scope="module")
def model(tiny_artifact):
    return nibblelm.load(tiny_artifact, threads=1)


@pytest.fixture(scope="module")
def reference(tiny_checkpoint):
    return FloatReference(ModelSource(str(tiny_checkpoint)))


@settings(derandomize=True, max_examples=30, deadline=None)
@given(arrays(np.float32, (2, 3, 9), elements=st.floats(-200, 200, width=32)))
def test_divergence_matches_torch(logits):
    p, q = torch.tensor(logits).double().log_softmax(-1)
    expected = torch.nn.functional.kl_div(q, p, log_target=True, reduction="none").sum(-1)
    np.testing.assert_allclose(kl_divergence(*log_softmax(logits)), expected, rtol=1e-4, atol=1e-4)


def test_figures_match_transformers(model, reference, tiny_checkpoint, monkeypatch):
    monkeypatch.setattr(float_reference, "_PASS_TOKENS", 128)  # so that it takes several passes
    tokenizer = AutoTokenizer.from_pretrained(tiny_checkpoint, split_special_tokens=True)
    chunks = torch.tensor(tokenizer(TEXT).input_ids[: 5 * 64]).view(5, 64)
    with torch.no_grad():
        floats = AutoModelForCausalLM.from_pretrained(tiny_checkpoint)(chunks).logits
    ours = torch.tensor(np.stack([model.logits(chunk.tolist()) for chunk in chunks]))
    p, q = (logits[:, 32:63].double().log_softmax(-1) for logits in (floats, ours))
    targets = chunks[:, 33:, None]

    [score] = score_text([model], TEXT, reference=reference, chunks=5, chunk_size=64)
    assert (score.chunks, score.scored_tokens) == (5, 5 * 31)
    close = score.reference
    expected = [
        (-q.gather(2, targets).mean()).exp(),
        (-p.gather(2, targets).mean()).exp(),
        (p.exp() * (p - q)).sum(-1).mean(),
        (p.argmax(-1) == q.argmax(-1)).double().mean(),
    ]
    figures = [score.perplexity, close.perplexity, close.kl, close.top1_agreement]
    np.testing.assert_allclose(figures, torch.stack(expected), rtol=2e-4)


def test_models_scored_together_keep_their_own_figures(model, reference, tiny_float_artifact):
    options = {"reference": reference, "chunk_size": 64}
    rounded, exact = score_text([model, nibblelm.load(tiny_float_artifact)], TEXT, **options)
    assert [rounded] == score_text([model], TEXT, **options)
    assert exact.reference.kl < 1e-4 < 1e-2 < rounded.reference.kl


@pytest.mark.real_model
def test_each_chunk_starts_with_a_bos_and_fits_a_short_context(export, tmp_path):
    model = nibblelm.load(export(make_llama2c_checkpoint(tmp_path)))
    ids = [1, *SentencePieceProcessor(str(tmp_path / "tokenizer.model")).encode(TEXT)]
    losses = []
    for chunk in ([1, *ids[1:256]], [1, *ids[257:512]]):
        logits = torch.tensor(model.logits(chunk)[128:255])
        losses.append(torch.nn.functional.cross_entropy(logits, torch.tensor(chunk[129:])))
    [score] = score_text([model], TEXT, chunks=2)
    assert score.chunk_size == 256
    assert score.perplexity == pytest.approx(np.exp(np.mean(losses)), rel=1e-4)


def test_only_whole_chunks_are_scored(model):
    [score] = score_text([model], TEXT, chunks=1000, chunk_size=100)
    assert score.chunks == len(model.tokenize(TEXT, literal=True)) // 100


def test_a_reference_with_another_vocabulary_is_refused(model, tmp_path):
    for other in (make_hf_model(tmp_path / "a", vocab_size=416), make_llama2c_checkpoint(tmp_path)):
        with pytest.raises(nibblelm.NibbleError, match="another vocabulary"):
            score_text([model], TEXT, reference=FloatReference(ModelSource(str(other))))


def test_logits_that_are_not_finite_are_refused(model, monkeypatch):
    monkeypatch.setattr(model, "logits", lambda *_, **__: np.full((31, 384), np.nan, np.float32))
    with pytest.raises(nibblelm.NibbleError, match="not finite"):
        score_text([model], TEXT, chunk_size=64)


def test_logits_from_a_start_are_the_same_rows_cached_or_not(model):
    ids = model.tokenize(TEXT)[:300]
    whole = model.logits(ids)
    for start in (299, 1, 32, 45):
        np.testing.assert_array_equal(model.logits(ids, start=start), whole[start:])
        model.clear_cache()
        np.testing.assert_array_equal(model.logits(ids, start=start), whole[start:])
    with pytest.raises(nibblelm.NibbleError, match="start"):
        model.logits(ids, start=300)
