import pytest
import torch
from torch.nn import functional

from nibblelm import NibbleError
from nibblelm.quant.hadamard import hadamard
from nibblelm.quant.hessian import Hessian, factor, first_tokens, gram, transformed


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def test_the_gram_matrix_is_whole_across_its_strips():
    x = torch.randn(50, 1100)
    torch.testing.assert_close(gram(x), x.T @ x)


def test_the_factors_multiply_back_to_each_hessian():
    hessians = torch.stack([gram(torch.randn(200, 48)) for _ in range(3)])
    lower, pivots = factor(hessians)
    torch.testing.assert_close(lower.mT * pivots[:, None] @ lower, hessians, rtol=1e-3, atol=1e-2)
    assert torch.equal(lower.triu(), torch.eye(48).expand(3, -1, -1))


def test_a_transformed_hessian_is_that_of_transformed_inputs():
    x = torch.randn(100, 64)
    torch.testing.assert_close(transformed(gram(x), 32), gram(hadamard(x, 32)), atol=1e-3, rtol=0)


def test_a_hessian_of_few_tokens_is_trusted_less():
    def damping(tokens):  # inputs that were never seen have nothing else
        x = functional.pad(torch.randn(1, tokens, 255), (0, 1))
        diagonal = Hessian.of(x).regularized().diagonal()
        return diagonal[-1] / diagonal.mean()

    assert damping(256) > 0.2 and 0.05 < damping(8192) < 0.06


def test_a_first_token_gets_a_fixed_share_however_large_it_is():
    x = torch.ones(3, 11, 4) * torch.tensor([1e4, 1e-2, 0.0])[:, None, None]
    x[:, 1:] = 1
    torch.testing.assert_close(first_tokens(x).square().sum(-1), torch.tensor([4.0, 4.0, 0.0]))


@pytest.mark.parametrize("value", [1e30, float("nan")])
def test_inputs_that_overflow_are_refused(value):
    x = torch.randn(2, 50, 64)
    x[1, 3, 5] = value
    with pytest.raises(NibbleError, match="activations overflow"):
        Hessian.of(x).regularized()
