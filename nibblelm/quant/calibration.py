"""Rounding a whole model, a block at a time, for the inputs that it meets on some text."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache

import torch
from torch import Tensor

from nibblelm.models.decoder import block_forward, embed, head_inputs
from nibblelm.models.device import CPU
from nibblelm.models.mixers.mixer import Carry, Mixer
from nibblelm.models.spec import Block
from nibblelm.models.weights import BlockWeights, Head, Linear, Weights
from nibblelm.progress import Progress
from nibblelm.quant.codecs import IntegerCodec, ScaleRule
from nibblelm.quant.gptq import ColumnRounder
from nibblelm.quant.hadamard import hadamard
from nibblelm.quant.hessian import CHUNK_SEQUENCES, Hessian, damp, transformed
from nibblelm.quant.kernel_linear import fastest_linear, int8_linear
from nibblelm.quant.matrix import Matrix, QuantizedMatrix, RangedMatrix
from nibblelm.quant.plan import Format
from nibblelm.quant.rounding import checked, round_to_format
from nibblelm.quant.sensitivity import Sensitivity
from nibblelm.quant.store import WeightStore

# With this many tokens for each input, half of the refit's step fits only the calibration text.
REFIT_TOKENS_PER_INPUT = 10
LEAST_REFIT_TOKENS_PER_INPUT = 2  # with fewer, the step is too small to be worth its time
RIDGE = 0.3  # what the refit learns of quiet inputs does not carry over to other text


@dataclass(frozen=True)
class Calibrator:
    """Each linear is fitted to inputs that have passed through those already rounded.

    An 8-bit copy of the model runs beside it, and stands in for the float one. The linears that
    write the residual stream are refitted to take back some of its drift from that copy's.
    """

    weights: Weights[Tensor]
    plan: Mapping[str, Format]
    rule: ScaleRule
    sensitivity: Sensitivity = field(default_factory=Sensitivity)
    device: torch.device = CPU  # for the forward passes and the Hessians

    def fill(self, store: WeightStore, tokens: Tensor, progress: Progress) -> None:
        weights = self.weights
        x, carry = embed(weights, tokens, self.device)
        # A post-norm stands between a linear and the drift that it would have to take back.
        reference = x.clone() if weights.spec.can_rotate_stream else None
        for block in weights.spec.walk(progress, "Calibrating layers"):
            own = weights.block(block)
            if reference is not None:
                self._advance(reference, block, own)
            x = self._fit_block(store, block, own, x, carry, reference)
        del reference, carry

        for _ in progress(1, "Calibrating the head"):
            self._fit_tables(store, head_inputs(weights, x))

    def _advance(self, reference: Tensor, block: Block[Mixer], own: BlockWeights[Tensor]) -> None:
        """Take the reference stream through a block, in place."""
        products = {name: int8_linear(it, self.device) for name, it in own.linears.items()}
        for x in reference.split(CHUNK_SEQUENCES):
            x[:] = block_forward(
                x, {}, block, own, self.weights.spec, lambda it, x: products[it](x)
            )

    def _fit_block(
        self,
        store: WeightStore,
        block: Block[Mixer],
        own: BlockWeights[Tensor],
        stream: Tensor,
        carry: Carry,
        reference: Tensor | None,  # after the block
    ) -> Tensor:
        spec, fitted = self.weights.spec, {}

        def fit_and_apply(name: str, x: Tensor) -> Tensor:
            weight, bias, wanted = own.linears[name].weight, own.linears[name].bias, None
            if reference is not None and block.mixer.linears(spec.dim)[name].stream == "writes":
                wanted = (reference - stream).sub_(0 if bias is None else bias.to(x))
            fitted[name] = Linear(self._fit_linear(block.name_of(name), weight, x, wanted), bias)
            return fastest_linear(fitted[name], self.device)(x)

        result = block_forward(stream, carry, block, own, spec, fit_and_apply)
        store.save(block, BlockWeights(fitted, own.floats))
        return result

    def _fit_linear(self, name: str, weight: Tensor, x: Tensor, wanted: Tensor | None) -> Matrix:
        """For [batch, T, width] inputs, and moved towards the `wanted` outputs if there are any."""
        if self.plan[name].group_size is None:
            return self._round(name, weight, None)
        hessian = Hessian.of(x)
        regularized = hessian.regularized(is_mixed=not self.plan[name].hadamard)
        if wanted is not None and hessian.tokens > LEAST_REFIT_TOKENS_PER_INPUT * x.shape[-1]:
            weight = _refit(weight, x, wanted, hessian, regularized)
        del hessian
        return self._round(name, weight, regularized)

    def _fit_tables(self, store: WeightStore, x: Tensor) -> None:
        """From the head's inputs. A tied table is fitted to both of its uses."""
        head, lookup = self.weights.head(), self.sensitivity.lookup
        inputs = Hessian.of(x)
        is_mixed = not self.plan["embedding" if head.weight is None else "head"].hadamard
        hessian = inputs.regularized(is_mixed) * (self.sensitivity.head_weight / inputs.tokens)
        if head.weight is None:
            lookup = hessian if lookup is None else hessian + lookup
            store.save("head", head)
        else:
            store.save("head", Head(head.norm, self._round("head", head.weight, hessian)))
        del head
        store.save("embedding", self._round("embedding", self.weights.embedding(), lookup))
        store.save("table_basis", self.weights.table_basis())

    def _round(self, name: str, weight: Tensor, hessian: Tensor | None) -> Matrix:
        target, coupling = self.plan[name], self.sensitivity.couplings.get(name)
        if hessian is None or target.group_size is None:
            return checked(name, round_to_format(weight, target, self.rule))
        weight, hessian = hadamard(weight, target.hadamard), transformed(hessian, target.hadamard)
        rounder = cache(lambda group_size: ColumnRounder(hessian, group_size, self.rule))

        def round_rows(rows: Tensor, format: Format) -> QuantizedMatrix:
            assert isinstance(format.codec, IntegerCodec)
            own = rounder(format.group_size)
            if coupling is None:
                matrix = own.round(rows, format.codec)
            else:
                matrix = own.round_coupled(rows, coupling.float(), format.codec)
            return replace(matrix, hadamard=target.hadamard)

        ranges = tuple(round_rows(weight[rows], it) for rows, it in target.slices())
        return checked(name, RangedMatrix(ranges) if target.ranges else ranges[0])


def _refit(weight: Tensor, x: Tensor, wanted: Tensor, seen: Hessian, regularized: Tensor) -> Tensor:
    """Least squares on all but the first tokens, whose drift is too large to be a guide."""
    wanted[:, 0] = 0
    misses = (x.flatten(0, 1).T @ wanted.flatten(0, 1)).cpu() - seen.later @ weight.T
    step = torch.cholesky_solve(misses, torch.linalg.cholesky(damp(regularized.clone(), RIDGE)))
    return weight + step.T * (seen.tokens / (seen.tokens + REFIT_TOKENS_PER_INPUT * len(misses)))
