import numpy as np
import pytest
import torch

from nibblelm.artifact.acceptance import Predictions, is_looping


@pytest.mark.parametrize("seed", range(10))
def test_the_kl_of_top_tokens_is_a_lower_bound_that_becomes_exact(seed):
    generator = torch.Generator().manual_seed(seed)
    first, second = (3 * torch.randn(2, 20, 50, generator=generator)).log_softmax(-1)
    full = torch.nn.functional.kl_div(second, first, log_target=True, reduction="batchmean").item()
    few, every = (Predictions.of(first.numpy(), top) for top in (4, 50))
    assert full / 2 < few.kl_to(second.numpy()) < full
    assert every.kl_to(second.numpy()) == pytest.approx(full, rel=1e-3)
    assert few.kl_to(first.numpy()) < 1e-6


def test_a_certain_prediction_has_a_finite_kl():
    log_probs = np.array([[0, -1000, -2000]], np.float32)
    assert Predictions.of(log_probs, 1).kl_to(log_probs[:, ::-1]) == pytest.approx(2000)


def test_loops_are_told_from_text_that_repeats_some_words():
    assert is_looping([7] * 24)
    assert is_looping([9, 8, *[1, 2, 3, 4] * 5])
    assert not is_looping([token for item in range(10, 22) for token in (item, 0)])
    assert not is_looping([7])
