"""The tiny model as torchao and PEFT leave it, in memory and in folders."""

import shutil

import torch
from torchao.quantization import (
    Int8DynamicActivationIntxWeightConfig,
    IntxWeightOnlyConfig,
    PerAxis,
    PerGroup,
)
from transformers import AutoModelForCausalLM, TorchAoConfig

TOKENS = [40, 7, 199, 65, 12, 101]
A8W4 = Int8DynamicActivationIntxWeightConfig(torch.int4, PerGroup(32))


def weight_only(dtype, group_size=None, **options):
    granularity = PerGroup(group_size) if group_size else PerAxis(0)
    return IntxWeightOnlyConfig(dtype, granularity, **options)


def load_model(folder, scheme=None, dtype=torch.float32, **options):
    config = scheme and TorchAoConfig(quant_type=scheme, **options)
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, dtype=dtype)


def save_model(model, folder, original, pickled=False, **options):
    """With the tokenizer of the folder `original`."""
    model.save_pretrained(folder, **options)
    if pickled:
        (folder / "model.safetensors").unlink()
        torch.save(model.state_dict(), folder / "pytorch_model.bin")
    for path in original.glob("tokenizer*"):
        shutil.copy(path, folder)
    return folder


def as_floats(model, original):
    """The same weights, in a model that does not say that they are quantized."""
    floats = load_model(original, dtype=model.dtype)
    for name, weight in model.named_parameters():
        values = weight.dequantize() if hasattr(weight, "qdata") else weight.data
        floats.get_parameter(name).data = values
    return floats


@torch.no_grad()
def logits_of(model):
    return model(torch.tensor([TOKENS])).logits[0].float()


def distance(actual, expected):
    return float((torch.as_tensor(actual) - expected).norm() / expected.norm())
