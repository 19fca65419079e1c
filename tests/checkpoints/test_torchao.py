"""torchao's checkpoints give the codes and scales that they hold, or are refused."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from torchao.quantization import (
    Float8WeightOnlyConfig,
    Int8WeightOnlyConfig,
    MappingType,
    PerTensor,
)

from nibblelm.checkpoints.loader import open_checkpoint
from nibblelm.checkpoints.source import ModelSource
from nibblelm.errors import NibbleError
from tests.trained import A8W4, load_model, save_model, weight_only


def opened(folder):
    return open_checkpoint(ModelSource(folder))


@pytest.mark.parametrize(
    ("scheme", "bits", "options"),
    [
        (A8W4, 4, {}),
        (A8W4, 4, {"pickled": True}),
        (A8W4, 4, {"max_shard_size": "10KB"}),
        (weight_only(torch.int8, 32), 8, {}),
        (Int8WeightOnlyConfig(), 8, {}),
        (Int8WeightOnlyConfig(granularity=PerTensor()), 8, {"pickled": True}),
    ],
)
def test_codes_and_scales_are_read(tiny_checkpoint, tmp_path, scheme, bits, options):
    model = load_model(tiny_checkpoint, scheme, torch.bfloat16)
    checkpoint = opened(save_model(model, tmp_path, tiny_checkpoint, **options))
    mlp = model.model.layers[1].mlp
    parts = mlp.gate_proj.weight, mlp.up_proj.weight
    expected = torch.cat([part.dequantize() for part in parts])
    matrix = checkpoint.grid_matrix("layers.1.gate_up")
    assert matrix.bits == bits
    assert torch.equal(matrix.codes, torch.cat([part.qdata for part in parts]))
    assert torch.equal(matrix.dequantize().bfloat16(), expected)
    assert torch.equal(checkpoint.matrix("layers.1.gate_up"), expected)
    assert checkpoint.spec.tied and checkpoint.grid_matrix("embedding") is None


@pytest.mark.parametrize(
    ("scheme", "cause"),
    [
        (weight_only(torch.int4, 32, mapping_type=MappingType.ASYMMETRIC), "is asymmetric"),
        (weight_only(torch.int3, 32), "is int3"),
        (Float8WeightOnlyConfig(), "Float8"),
    ],
)
@pytest.mark.parametrize("pickled", [False, True])
def test_other_schemes_are_refused(tiny_checkpoint, tmp_path, scheme, cause, pickled):
    save_model(load_model(tiny_checkpoint, scheme), tmp_path, tiny_checkpoint, pickled)
    with pytest.raises(NibbleError, match=f"{cause}.*export the float model"):
        opened(tmp_path)


@pytest.mark.parametrize("method", ["gptq", "bitsandbytes", "fp8", "compressed-tensors"])
def test_other_tools_are_refused_in_one_sentence(tiny_checkpoint, tmp_path, method):
    config = shutil.copytree(tiny_checkpoint, tmp_path / "model") / "config.json"
    fields = json.loads(config.read_text()) | {"quantization_config": {"quant_method": method}}
    config.write_text(json.dumps(fields))
    with pytest.raises(NibbleError, match=f"{method}.*export the float model") as refusal:
        opened(config.parent)
    assert ". " not in str(refusal.value)


def test_a_file_that_lost_its_metadata(tiny_checkpoint, tmp_path):
    save_model(load_model(tiny_checkpoint, A8W4), tmp_path, tiny_checkpoint)
    save_file(load_file(tmp_path / "model.safetensors"), tmp_path / "bare")
    (tmp_path / "bare").replace(tmp_path / "model.safetensors")
    with pytest.raises(NibbleError, match="lacks the metadata"):
        opened(tmp_path)
