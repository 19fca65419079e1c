import numpy as np
import pytest
import torch

from nibblelm.checkpoints.loader import open_checkpoint
from nibblelm.checkpoints.source import ModelSource
from nibblelm.models.backward import logit_gradient
from nibblelm.models.decoder import decoder_logits
from nibblelm.progress import silent
from nibblelm.quant.activations import round_inputs
from nibblelm.quant.calibration import Calibrator
from nibblelm.quant.codecs import FP32, INT4
from nibblelm.quant.packing import PANEL_SCALES
from nibblelm.quant.plan import Format
from nibblelm.quant.rotation import RotatedWeights
from nibblelm.quant.rounding import RoundedWeights
from nibblelm.quant.sensitivity import Sensitivity, _coupling, measure_sensitivity
from nibblelm.quant.simulation import simulated_logits
from nibblelm.quant.store import WeightStore

SEEN, UNSEEN = torch.randint(384, (2, 32, 64), generator=torch.Generator().manual_seed(0))
INT4_NOISE = 0.007


@pytest.fixture(scope="module")
def weights(tiny_checkpoint):
    return RotatedWeights(open_checkpoint(ModelSource(str(tiny_checkpoint))))


@pytest.fixture(scope="module")
def plan(weights):
    return dict.fromkeys(weights.spec.matrix_shapes(), Format(INT4, 32))


@pytest.fixture(scope="module")
def sensitivity(weights, plan):
    return measure_sensitivity(weights, SEEN, plan, silent)


def kl(weights, rounded, round_inputs):
    exact = decoder_logits(weights, UNSEEN).log_softmax(-1)
    logits = simulated_logits(rounded, UNSEEN, round_inputs)
    return float((exact.exp() * (exact - logits.log_softmax(-1))).sum(-1).mean())


def test_the_logits_gradients_vary_as_the_kl_curves(weights):
    logits = torch.tensor([2.0, 0.5, 0.0, -1.0, -3.0])
    p, generator = logits.softmax(-1), torch.Generator().manual_seed(0)
    g = torch.cat(
        [logit_gradient(logits.expand(4, 5), weights.spec, generator) for _ in range(2000)]
    )
    torch.testing.assert_close(g.T @ g / len(g), p.diag() - p.outer(p), atol=0.01, rtol=0)


def test_estimated_losses_follow_the_kl_of_rounding_each_matrix_alone(weights, plan, sensitivity):
    def measure(name):
        alone = dict.fromkeys(plan, Format(FP32)) | {name: plan[name]}
        return kl(weights, RoundedWeights(weights, alone, PANEL_SCALES), lambda x, matrix: x)

    measured = np.log([measure(name) for name in plan])
    estimated = np.log([INT4_NOISE * float(sensitivity.losses[name].sum()) for name in plan])
    assert np.corrcoef(measured, estimated)[0, 1] > 0.9
    assert np.abs(measured - estimated).max() < np.log(3)


def test_a_coupling_is_trusted_only_if_it_is_more_than_chance():
    chance = torch.randn(4, 100, 1500, generator=torch.Generator().manual_seed(0))
    assert _coupling(chance)[1] > 0.99
    coupling, share = _coupling(chance[..., :750].repeat_interleave(2, dim=-1))
    assert coupling.shape == (2, 768, 768) and share < 0.95


def test_rounding_with_it_brings_unseen_text_closer_to_float(weights, plan, sensitivity, tmp_path):
    def measure(sensitivity):
        store = WeightStore(weights.spec, tmp_path)
        Calibrator(weights, plan, PANEL_SCALES, sensitivity).fill(store, SEEN, silent)
        return kl(weights, store, round_inputs)

    assert measure(sensitivity) < 0.95 * measure(Sensitivity())
