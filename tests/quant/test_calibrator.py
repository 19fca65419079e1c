import pytest
import torch

from nibblelm.checkpoints.loader import open_checkpoint
from nibblelm.checkpoints.source import ModelSource
from nibblelm.models.decoder import decoder_logits
from nibblelm.models.device import CPU
from nibblelm.models.weights import Linear
from nibblelm.progress import silent
from nibblelm.quant import calibration
from nibblelm.quant.activations import round_inputs
from nibblelm.quant.codecs import INT4, INT4I, INT8
from nibblelm.quant.kernel_linear import fastest_linear
from nibblelm.quant.packing import PANEL_SCALES
from nibblelm.quant.plan import Format, for_rotated_model, plan_formats
from nibblelm.quant.recipe import parse_recipe
from nibblelm.quant.rotation import RotatedWeights
from nibblelm.quant.rounding import round_to_format
from nibblelm.quant.simulation import simulated_logits
from nibblelm.quant.store import WeightStore
from tests.tiny import make_hf_model

LAYERS_ONLY = {"embedding": {"bitwidth": 8}, "linear:a8w4dq": {"groupsize": 32}}


@pytest.mark.parametrize(
    "format", [Format(INT4, 32), Format(INT8, 64), Format(INT4I, 32, None, 64)]
)
def test_the_kernels_product_is_the_simulations(format):
    torch.manual_seed(0)
    x, bias = torch.randn(3, 64, 100).mT, torch.randn(40)  # more than one step, and not contiguous
    matrix = round_to_format(torch.randn(40, 64), format, PANEL_SCALES)
    expected = round_inputs(x, matrix) @ matrix.dequantize().T + bias
    actual = fastest_linear(Linear(matrix, bias), CPU)(x)
    assert actual.dist(expected) < 1e-3 * expected.norm()


def test_the_refit_brings_unseen_text_closer_to_float(tmp_path, monkeypatch):
    folder = make_hf_model(
        tmp_path / "model", attention_bias=True, mlp_bias=True, num_hidden_layers=4
    )
    weights = RotatedWeights(open_checkpoint(ModelSource(str(folder))))
    spec, generator = weights.spec, torch.Generator().manual_seed(0)
    plan = for_rotated_model(plan_formats(parse_recipe(LAYERS_ONLY), spec, torch.float32), spec)
    seen, unseen = torch.randint(384, (2, 40, 96), generator=generator)
    exact = decoder_logits(weights, unseen)

    def error():
        store = WeightStore(spec, tmp_path)
        calibration.Calibrator(weights, plan, PANEL_SCALES).fill(store, seen, silent)
        return (simulated_logits(store, unseen, round_inputs) - exact).square().mean()

    refitted = error()
    monkeypatch.setattr(calibration, "REFIT_TOKENS_PER_INPUT", 10**9)
    assert refitted < 0.95 * error()
