"""Choosing a device, and that all which runs on one gives there what it gives on the CPU."""

import numpy as np
import pytest
import torch

from nibblelm.checkpoints.loader import open_checkpoint
from nibblelm.checkpoints.source import ModelSource
from nibblelm.errors import NibbleError
from nibblelm.export import export_model, pipeline
from nibblelm.models.device import CPU, choose_device
from nibblelm.quant.plan import plan_formats
from nibblelm.quant.recipe import parse_recipe
from nibblelm.quant.rotation import RotatedWeights
from nibblelm.quant.sensitivity import measure_sensitivity
from nibblelm.verify import eager, float_reference
from tests.pretend_gpu import DEVICE, PretendGpu
from tests.tiny import WORDS, make_hf_model

TOKENS = torch.randint(384, (2, 40), generator=torch.Generator().manual_seed(0))


def machine(monkeypatch, cudas=0, mps=False):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: cudas)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)


@pytest.mark.parametrize(
    ("name", "gpus", "chosen"),
    [
        (None, {"cudas": 1}, "cpu"),
        ("fast", {}, "cpu"),
        ("fast", {"cudas": 2}, "cuda:0"),
        ("fast", {"mps": True}, "mps"),
        ("CUDA", {"cudas": 1}, "cuda"),
        ("cuda:1", {"cudas": 2}, "cuda:1"),
    ],
)
def test_a_name_chooses_among_the_devices_present(monkeypatch, name, gpus, chosen):
    machine(monkeypatch, **gpus)
    assert choose_device(name) == torch.device(chosen)


@pytest.mark.parametrize("name", ["cuda:1", "mps", "tpu"])
def test_an_absent_device_is_refused_with_those_present(monkeypatch, name):
    machine(monkeypatch, cudas=1)
    with pytest.raises(NibbleError, match=f"no device '{name}'.* cpu, cuda:0"):
        choose_device(name)


@pytest.fixture(scope="module")
def biased(tmp_path_factory):
    """With biases, head norms and a window, so that every tensor of the decoder is used."""
    folder = tmp_path_factory.mktemp("biased")
    window = {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1}
    return make_hf_model(folder, model_type="qwen3", attention_bias=True, **window)


@pytest.fixture(autouse=True)
def cuda_is_pretended(monkeypatch):
    for module in (eager, float_reference, pipeline):
        monkeypatch.setattr(module, "choose_device", {"cpu": CPU, "cuda": DEVICE}.get)


def on_both(compute):
    with PretendGpu() as gpu:
        remote = compute("cuda")
    assert gpu.products
    return remote, compute("cpu")


def test_the_pretended_device_refuses_what_a_gpu_would():
    with PretendGpu():
        square = torch.eye(2).to(DEVICE)
        for mistake in (lambda x: x + torch.eye(2), torch.Tensor.double, torch.linalg.cholesky):
            with pytest.raises(AssertionError):
                mistake(square)


def test_eager(biased):
    def compute(device):
        model, ids = eager.load_eager(biased, device=device, threads=1), TOKENS[0].tolist()
        return np.concatenate([model.logits(ids[:36]), model.logits(ids, start=35)])

    np.testing.assert_allclose(*on_both(compute), atol=1e-4)


def test_the_float_reference(biased):
    def compute(device):
        reference = float_reference.FloatReference(ModelSource(str(biased)), device)
        return list(reference.logits(TOKENS.numpy(), 20))

    np.testing.assert_allclose(*on_both(compute), atol=1e-4)


def test_sensitivity(biased):
    weights = RotatedWeights(open_checkpoint(ModelSource(str(biased))))

    def compute(device):
        place = pipeline.choose_device(device)
        plan = plan_formats(parse_recipe("int4"), weights.spec, torch.float32)
        found = measure_sensitivity(weights, TOKENS, plan, lambda steps, _: range(steps), place)
        return {name: float(losses.sum()) for name, losses in found.losses.items()}

    remote, local = on_both(compute)
    assert remote == pytest.approx(local, rel=0.03)  # on the CPU, the products are in int8


@pytest.mark.real_model
def test_a_calibrated_export(biased, tmp_path, monkeypatch):
    (tmp_path / "text.txt").write_text(WORDS * 40, encoding="utf-8")
    gpu, quantize = PretendGpu(), pipeline.quantize_model

    def quantize_there(*args, **options):
        with gpu:  # not around the whole export, since torch.export has modes of its own
            return quantize(*args, **options)

    monkeypatch.setattr(pipeline, "quantize_model", quantize_there)
    options = {"quantize": "quality", "calibrate": tmp_path / "text.txt", "max_kl": 0.1}
    export_model(biased, tmp_path / "m.pte", device="cuda", **options)
    assert gpu.products
