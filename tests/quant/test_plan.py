from dataclasses import replace

import pytest
import torch

from nibblelm.models.spec import ModelSpec
from nibblelm.quant.plan import Format, plan_formats
from nibblelm.quant.recipe import parse_recipe

SMOL = ModelSpec("llama", 49152, 576, 1536, 30, 9, 3, 64, 8192, 1e-5, 1e5, tied=True)


def plan(recipe, **changes):
    return plan_formats(parse_recipe(recipe), replace(SMOL, **changes), torch.bfloat16)


def test_groups_that_do_not_fit_leave_no_layer_in_float():
    formats = plan({"linear:a8w4dq": {"groupsize": 128}})
    assert len(formats) == 1 + 30 * 4
    for name, actual in formats.items():
        assert actual == (Format("int4", 128) if "down" in name else Format("int4", 96, 128))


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
    assert formats["embedding"] == Format("int8", size, reported)


def test_table_and_head():
    head = {"linear:int8": {"node_type": "output"}}
    assert plan(head)["embedding"] == plan(head, tied=False)["head"] == Format("int8", 576)
    assert plan(head, tied=False)["embedding"] == plan(head)["layers.0.qkv"] == Format("bf16")
    assert plan(head | {"embedding": {"bitwidth": 4}})["embedding"] == Format("int4", 576)
    assert "head" not in plan(head)
