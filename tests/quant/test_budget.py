from dataclasses import replace

import pytest
import torch

from nibblelm.checkpoints.loader import open_checkpoint
from nibblelm.checkpoints.source import ModelSource
from nibblelm.export.xnnpack import XNNPACK
from nibblelm.quant.budget import Allocator
from nibblelm.quant.plan import ANY_FORMAT, for_rotated_model, plan_formats
from nibblelm.quant.recipe import parse_recipe


@pytest.fixture(scope="module")
def spec(tiny_checkpoint):
    return replace(open_checkpoint(ModelSource(str(tiny_checkpoint))).spec, vocab_size=5000)


def int4_plan(spec, storage=ANY_FORMAT):
    plan = plan_formats(parse_recipe("int4"), spec, torch.float32, storage)
    return for_rotated_model(plan, spec, storage)


def size(plan, spec, storage=ANY_FORMAT):
    shapes = spec.matrix_shapes()
    return sum(storage.cost(spec, name, plan[name], shapes[name]) for name in plan)


def widths(format):
    return [(rows.start, it.codec.bits) for rows, it in format.slices()]


def no_losses(spec):
    return {name: torch.zeros(rows) for name, (rows, _) in spec.matrix_shapes().items()}


@pytest.mark.parametrize("storage", [ANY_FORMAT, XNNPACK.storage])
@pytest.mark.parametrize("seed", range(10))
def test_a_budget_is_kept_in_formats_that_the_back_end_has(spec, storage, seed):
    torch.manual_seed(seed)
    plan = int4_plan(spec, storage)
    allocator = Allocator(plan, plan, spec, storage)
    losses = {
        name: torch.rand_like(it) * torch.rand(1) ** 4 for name, it in no_losses(spec).items()
    }
    spare = int(torch.randint(size(plan, spec) // 2, ()))
    spent = allocator.spend(spare, losses)

    assert size(spent, spec, storage) <= size(allocator.narrowest(), spec, storage) + spare
    for name, format in spent.items():
        assert not format.codecs & set(storage.lacking)
        assert format.hadamard == plan[name].hadamard
        if format.ranges:
            assert storage.has_ranges and sum(rows for rows, _ in format.ranges) == 5000
            assert all(rows.start % 32 == 0 for rows, _ in format.slices())


def test_bytes_go_to_the_greatest_loss_for_each_byte(spec):
    plan, losses = int4_plan(spec), no_losses(spec)
    allocator = Allocator(plan, plan, spec)
    losses["layers.1.out"] += 1 / 64
    losses["embedding"][3200:3712] = 4 / 512  # in 8 times the bytes
    bit = 64 * 64 // 8

    assert allocator.spend(bit - 1, losses) == allocator.narrowest()
    assert allocator.spend(bit, losses)["layers.1.out"].codec.bits == 4
    assert widths(allocator.spend(9 * bit, losses)["embedding"]) == [(0, 3), (3200, 4), (3712, 3)]
    assert {it.codec.bits for it in allocator.spend(10**9, losses).values()} == {8}


def test_tokens_that_calibration_never_saw_keep_4_bits_where_all_could(spec):
    plan, losses = int4_plan(spec), no_losses(spec)
    allocator = Allocator(plan, plan, spec)
    losses = {name: it + (name != "embedding") for name, it in losses.items()}
    spare = size(plan, spec) - size(allocator.narrowest(), spec)
    assert widths(allocator.spend(spare, losses)["embedding"]) == [(None, 4)]
    assert min(bits for _, bits in widths(allocator.spend(spare - 1, losses)["embedding"])) == 3
