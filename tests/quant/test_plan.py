from dataclasses import replace

import pytest
import torch

from nibblelm.models.mixers.attention import Attention
from nibblelm.models.mixers.gated_mlp import GatedMLP
from nibblelm.models.spec import Block, ModelSpec
from nibblelm.quant.codecs import (
    BF16,
    INT4,
    INT8,
)
from nibblelm.quant.plan import Format, plan_formats
from nibblelm.quant.recipe import parse_recipe

LAYER = Attention(9, 3, 64, rope=None), GatedMLP(1536)
BLOCKS = tuple(Block(layer, mixer) for layer in range(30) for mixer in LAYER)
SMOL = ModelSpec("llama", 49152, 576, 8192, 1e-5, tied=True, blocks=BLOCKS)


def plan(recipe, **changes):
    return plan_formats(parse_recipe(recipe), replace(SMOL, **changes), torch.bfloat16)


def test_groups_that_do_not_fit_leave_no_layer_in_float():
    formats = plan({"linear:a8w4dq": {"groupsize": 128}})
    assert len(formats) == 1 + 30 * 4
    for name, actual in formats.items():
        assert actual == (Format(INT4, 128) if "down" in name else Format(INT4, 96, 128))


@pytest.mark.parametrize(
    ("width", "asked", "size", "reported"),
    [
        (288, 256, 96, 256),
        (288, 0, 288, None),
        (100, 64, 64, None),
        (100, 0, 128, None),
        (64, 256, 64, 256),
        (64, 8, 32, 8),
    ],
)
def test_group_sizes(width, asked, size, reported):
    formats = plan({"embedding": {"groupsize": asked}}, dim=width)
    assert formats["embedding"] == Format(INT8, size, reported)


def test_table_and_head():
    head = {"linear:int8": {"node_type": "output"}}
    assert plan(head)["embedding"] == plan(head, tied=False)["head"] == Format(INT8, 576)
    assert plan(head, tied=False)["embedding"] == plan(head)["layers.0.qkv"] == Format(BF16)
    assert plan(head | {"embedding": {"bitwidth": 4}})["embedding"] == Format(INT4, 576)
    assert "head" not in plan(head)
