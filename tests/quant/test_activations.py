import numpy as np
import torch

from nibblelm.quant.activations import round_activations


def test_ties_go_to_even_and_blocks_are_independent():
    x = torch.zeros(70)
    x[:5] = torch.tensor([127, 0.5, 1.5, 2.5, -3.5])
    x[64:66] = torch.tensor([-254, 3.2])
    expected = [127, 0, 2, 2, -4] + [0] * 59 + [-254, 4, 0, 0, 0, 0]
    assert round_activations(x).tolist() == expected


def test_matches_float32_arithmetic_exactly():
    x = np.random.default_rng(0).standard_normal((2000, 32), dtype=np.float32)
    peak, top = np.abs(x).max(-1, keepdims=True), np.float32(127)
    expected = np.rint(x * (top / peak)) * (peak / top)
    assert np.array_equal(round_activations(torch.from_numpy(x)).numpy(), expected)
