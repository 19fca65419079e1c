"""What a matrix's inputs are like, as a Hessian: the sum of each token's outer product."""

from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from nibblelm.errors import NibbleError
from nibblelm.quant.hadamard import hadamard

FIRST_TOKEN_SHARE = 0.1
# Inputs that no rotation has mixed are mostly quiet, so a sample shows each one's energy far better
# than how they vary together. Their Hessian's diagonal is raised by this share.
SHRINKAGE = 0.15
# As shares of the mean diagonal. Other text has other inputs, and the fewer tokens there are for
# each input, the more of a Hessian is chance.
LEAST_DAMPING, DAMPING_PER_INPUT = 0.05, 0.25
GRAM_COLUMNS = 192
CHUNK_SEQUENCES = 8  # whose temporaries are small enough to be reused


@dataclass(frozen=True)
class Hessian:
    """Summed over `tokens`, and on the CPU."""

    later: Tensor  # of all but each sequence's first token
    firsts: Tensor  # [sequences, width]
    tokens: int

    @classmethod
    def of(cls, x: Tensor) -> "Hessian":
        """From [batch, T, width]."""
        parts = (gram(it[:, 1:].flatten(0, 1)) for it in x.split(CHUNK_SEQUENCES))
        return cls(reduce(Tensor.add_, parts).cpu(), first_tokens(x).cpu(), x[..., 0].numel())

    def regularized(self, is_mixed: bool = True) -> Tensor:
        """Positive definite, and trusted only as far as its tokens allow."""
        total = torch.addmm(self.later, self.firsts.T, self.firsts)
        total.diagonal().mul_(1 if is_mixed else 1 + SHRINKAGE)
        return damp(total, LEAST_DAMPING + DAMPING_PER_INPUT * len(total) / self.tokens)


def gram(x: Tensor) -> Tensor:
    """xᵀx for [tokens, width]. It is symmetric, so only half is computed."""
    width = x.shape[1]
    product = x.new_empty(width, width)
    for start in range(0, width, GRAM_COLUMNS):
        end = start + GRAM_COLUMNS
        strip = x[:, start:].T @ x[:, start:end]
        product[start:, start:end], product[start:end, start:] = strip, strip.T
    return product


def first_tokens(x: Tensor) -> Tensor:
    """Each sequence's first token of [batch, T, width], scaled to a fixed share of its energy.

    Every later token attends to the first, so an error there is felt everywhere. Left as they are,
    its inputs would count for too little after a norm, and drown all others where they are huge.
    """
    energy: Tensor = x.norm(dim=-1, keepdim=True).square()
    weights = (FIRST_TOKEN_SHARE * energy[:, 1:].sum(1) / energy[:, 0]).nan_to_num(posinf=0)
    return x[:, 0] * weights.sqrt()


def damp(hessians: Tensor, share: float) -> Tensor:
    """Adds a share of the mean diagonal to the diagonal of [..., n, n], in place."""
    diagonal = hessians.diagonal(dim1=-2, dim2=-1)
    damping = share * diagonal.mean() + torch.finfo().tiny ** 0.5
    if not damping.isfinite():
        raise NibbleError(
            "The model's activations overflow on the calibration text. "
            "Check the checkpoint, or export with --calibrate off."
        )
    diagonal.add_(damping)
    return hessians


def transformed(hessian: Tensor, size: int) -> Tensor:
    """For inputs that have been through a Hadamard transform."""
    return hadamard(hadamard(hessian, size).T, size)


def factor(hessians: Tensor) -> tuple[Tensor, Tensor]:
    """L and pivots, such that [..., n, n] is Lᵀ·diag(pivots)·L, with L unit lower triangular."""
    # It is symmetric, and transposed it lies as LAPACK wants it, which saves two slow copies.
    lower = torch.linalg.cholesky(hessians.flip(-2, -1).mT).mT.flip(-2, -1)
    roots = lower.diagonal(dim1=-2, dim2=-1).clone()
    return lower.div_(roots[..., None]).contiguous(), roots.square()
