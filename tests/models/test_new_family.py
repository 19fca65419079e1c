"""A family of known mixers is one new file."""

import runpy

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

import nibblelm
from nibblelm.models import families
from tests.tiny import make_hf_model

# Seed-OSS is a Llama with biases on q, k and v, and a field of its own for the output's.
SEED_OSS = """
from dataclasses import replace

from nibblelm.models.families import llama


class Config(llama.Config, frozen=True, kw_only=True):
    ARCHITECTURE = "SeedOssForCausalLM"

    attention_out_bias: bool = False

    def attention(self, layer):
        return replace(super().attention(layer), out_bias=self.attention_out_bias)
"""


@pytest.fixture
def seed_oss(tmp_path, monkeypatch):
    """As if the file lay among the other families, and the package were imported again."""
    assert "seed_oss" not in families.FAMILIES
    (tmp_path / "seed_oss.py").write_text(SEED_OSS)
    folders = {"__path__": [*families.__path__, str(tmp_path)]}
    found = runpy.run_path(families.__file__, folders, families.__name__)["FAMILIES"]
    monkeypatch.setitem(families.FAMILIES, "seed_oss", found["seed_oss"])


@pytest.mark.real_model
@pytest.mark.parametrize("backend", ["fused", "xnnpack"])
def test_a_family_needs_only_its_file(seed_oss, export, tmp_path, backend):
    model = make_hf_model(tmp_path / "model", model_type="seed_oss", head_dim=16)
    path = export(model, quantize="none", backend=backend)

    tokens = torch.randint(384, (1, 100), generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        expected = AutoModelForCausalLM.from_pretrained(model)(tokens).logits[0].numpy()
    error = nibblelm.load(path).logits(tokens[0].tolist()) - expected
    assert (np.linalg.norm(error, axis=1) / np.linalg.norm(expected, axis=1)).max() < 0.01
