import random
from dataclasses import replace

import numpy as np
import pytest
import torch

import nibblelm
from nibblelm.artifact.reader import Artifact
from nibblelm.checkpoints.source import ModelSource
from nibblelm.models.decoder import decoder_logits
from nibblelm.quant.activations import round_inputs
from nibblelm.quant.rotation import RotatedWeights
from nibblelm.quant.simulation import simulated_logits
from nibblelm.verify.divergence import kl_divergence, log_softmax
from nibblelm.verify.float_reference import FloatReference
from nibblelm.verify.matrix_costs import CostEstimator
from nibblelm.verify.stored_matrices import StoredMatrices
from tests.faults import Parts
from tests.tiny import WORDS, make_hf_model

CHUNKS = np.random.default_rng(0).integers(3, 384, (32, 64))


class WithOneStored:
    """Float weights, but for one matrix."""

    def __init__(self, weights, name, matrix):
        self.spec, self.table_basis = weights.spec, weights.table_basis
        self._weights, self._stored = weights, {name: matrix}

    def embedding(self):
        return self._stored.get("embedding", self._weights.embedding())

    def layer_rows(self, tokens):
        stored = self._stored.get("layer_embedding")
        return self._weights.layer_rows(tokens) if stored is None else stored(tokens)

    def head(self):
        head = self._weights.head()
        return replace(head, weight=self._stored.get("head", head.weight))

    def block(self, block):
        own = self._weights.block(block)
        linears = {
            part: replace(linear, weight=self._stored.get(block.name_of(part), linear.weight))
            for part, linear in own.linears.items()
        }
        return replace(own, linears=linears)


def estimate(path, folder):
    reference = FloatReference(ModelSource(str(folder)))
    return CostEstimator(Artifact.open(path), reference).estimate(CHUNKS)


@pytest.fixture(params=["calibrated and tied", "untied with biases", "gemma4_text"])
def exported(request, export, tiny_checkpoint, folder_of, tmp_path):
    if request.param == "gemma4_text":  # its layers pass on more than the stream
        return export(folder_of(request.param), quantize="int8"), folder_of(request.param)
    if request.param == "untied with biases":
        folder = make_hf_model(tmp_path, tie_word_embeddings=False, attention_bias=True)
        return export(folder), folder
    (tmp_path / "text.txt").write_text(" ".join(random.Random(0).choices(WORDS.split(), k=4000)))
    return export(tiny_checkpoint, calibrate=tmp_path / "text.txt"), tiny_checkpoint


@pytest.mark.real_model
def test_estimates_match_the_kl_of_one_matrix_at_a_time(exported):
    path, folder = exported
    artifact, weights = Artifact.open(path), FloatReference(ModelSource(str(folder))).checkpoint
    tokens, stored = torch.tensor(CHUNKS[:, :-1]), StoredMatrices(artifact)
    expected = log_softmax(decoder_logits(weights, tokens)[:, 32:].numpy())
    if artifact.manifest.calibration:
        weights = RotatedWeights(weights, basis=stored.table_basis())

    def kl(logits):
        return kl_divergence(expected, log_softmax(np.asarray(logits)[:, 32:])).mean()

    costs = estimate(path, folder)
    assert {it.name for it in costs.matrices} == {it.name for it in artifact.manifest.matrices}
    assert costs.scored_tokens == 32 * 31
    for cost in costs.matrices:
        is_table = cost.name == "layer_embedding"
        one = WithOneStored(
            weights, cost.name, stored.layer_rows if is_table else stored.read(cost.name)
        )
        direct = kl(simulated_logits(one, tokens, round_inputs))
        assert cost.estimated_kl == pytest.approx(direct, rel=0.25), cost.name
    model = nibblelm.load(path, threads=1)
    whole = kl([model.logits(chunk.tolist()) for chunk in tokens])
    assert costs.estimated_kl == pytest.approx(whole, rel=0.4)  # costs do not quite add up


@pytest.mark.parametrize("name", ["layers.0.down", "layers.1.qkv", "layers.1.gate_up"])
def test_a_damaged_matrix_comes_first(tiny_artifact, tiny_checkpoint, tmp_path, name):
    parts = Parts(tiny_artifact)
    program = parts.with_matrices(lambda it: replace(it, scales=it.scales.roll(1, 0).abs()), name)
    path = parts.write(tmp_path / "damaged.pte", program=program)
    first, second, *_ = estimate(path, tiny_checkpoint).matrices
    assert first.name == name
    assert first.estimated_kl > 5 * second.estimated_kl


def test_float_matrices_cost_nothing(tiny_float_artifact, tiny_checkpoint):
    assert estimate(tiny_float_artifact, tiny_checkpoint).estimated_kl < 1e-8


def test_a_reference_of_another_shape_is_refused(tiny_artifact, tmp_path):
    with pytest.raises(nibblelm.NibbleError, match="other matrices"):
        estimate(tiny_artifact, make_hf_model(tmp_path, num_hidden_layers=3))
