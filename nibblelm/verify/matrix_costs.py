"""An estimate of the KL that each of a file's matrices would cost if all the others were float.

To second order, an error e in a linear's output costs ½·(g·e)², where g is that output's gradient
of the log-likelihood of tokens that the float model would draw. One backward pass, a layer at a
time, gives every g. The error is the real one: the file's stored matrix, applied to inputs that are
rounded as its kernels round them. Errors at different positions are taken as independent.
"""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nibblelm.artifact.manifest import LAYER_TABLE, StoredMatrix, ranges_in
from nibblelm.artifact.reader import Artifact
from nibblelm.errors import NibbleError
from nibblelm.models.backward import Trace, logit_gradient
from nibblelm.models.decoder import head_inputs, head_matrix, into_stream
from nibblelm.models.weights import Linear, Weights
from nibblelm.progress import Progress, silent
from nibblelm.quant.activations import round_inputs
from nibblelm.quant.matrix import Matrix, as_float, select_rows
from nibblelm.quant.rotation import RotatedWeights
from nibblelm.quant.simulation import HEAD_ROWS, simulated_linear
from nibblelm.verify.float_reference import FloatReference
from nibblelm.verify.perplexity import first_scored
from nibblelm.verify.stored_matrices import StoredMatrices

MAX_TOKENS = 2048  # enough to rank by; each block's inputs are kept for so many


@dataclass(frozen=True)
class MatrixCost:
    name: str  # as in the manifest
    encoding: str
    group_size: int | None
    bytes: int
    estimated_kl: float  # in nats a token


@dataclass(frozen=True)
class MatrixCosts:
    scored_tokens: int
    estimated_kl: float  # the sum over the matrices
    matrices: list[MatrixCost]  # the costliest first


class CostEstimator:
    def __init__(self, artifact: Artifact, reference: FloatReference) -> None:
        self._manifest = manifest = artifact.manifest
        self._stored = StoredMatrices(artifact)
        self._device, checkpoint = reference.device, reference.checkpoint
        shapes = {matrix.name: (matrix.rows, matrix.columns) for matrix in manifest.matrices}
        if shapes != checkpoint.spec.matrix_shapes():
            raise NibbleError(
                f"{reference.name} has other matrices than {artifact.path}. --layers needs the "
                f"model that the file was exported from, {manifest.model}."
            )
        self._weights: Weights[Tensor] = checkpoint
        if manifest.calibration:  # its bases depend only on the model, but for a tied table's
            self._weights = RotatedWeights(checkpoint, basis=self._stored.table_basis())

    def estimate(self, chunks: NDArray[np.int64], progress: Progress = silent) -> MatrixCosts:
        """On the positions that `score_text` scores, in the first of [chunks, size] token ids."""
        size = chunks.shape[1]
        tokens = torch.tensor(chunks[: max(1, MAX_TOKENS // size), :-1])
        scored = len(tokens) * (size - 1 - first_scored(size))
        totals = self._total_costs(tokens, first_scored(size), progress)
        costs = [
            MatrixCost(it.name, _encodings(it), it.group_size, it.bytes, totals[it.name] / scored)
            for it in self._manifest.matrices
        ]
        costs.sort(key=lambda cost: cost.estimated_kl, reverse=True)
        return MatrixCosts(scored, sum(cost.estimated_kl for cost in costs), costs)

    def _total_costs(self, tokens: Tensor, first: int, progress: Progress) -> dict[str, float]:
        weights, trace = self._weights, Trace(self._weights, tokens, self._device, progress)
        head_cost, gradient = self._through_head(trace.stream, first)
        costs = {"embedding": 0.0, self._head_name: head_cost}
        for call, g in trace.backward(gradient, progress, "Measuring matrices"):
            actual = _product(call.inputs, self._stored.read(call.name), call.linear.bias)
            costs[call.name] = _cost((g * (actual - call.outputs)).sum(-1))

        ids = tokens.flatten()
        stored = as_float(select_rows(self._stored.read("embedding"), ids))
        error = into_stream(weights, stored - weights.embedding()[ids].float())
        costs["embedding"] += _cost(
            (trace.embedding_gradient().cpu().flatten(0, 1) * error).sum(-1)
        )
        if weights.spec.layer_table_width:
            error = as_float(self._stored.layer_rows(ids)) - weights.layer_rows(ids)
            gradient = trace.layer_rows_gradient().cpu().flatten(0, 1)
            costs[LAYER_TABLE] = _cost((gradient * error).sum(-1))
        return costs

    @property
    def _head_name(self) -> str:
        return "embedding" if self._weights.spec.tied else "head"

    def _through_head(self, stream: Tensor, first: int) -> tuple[float, Tensor]:
        with torch.enable_grad():
            inputs = head_inputs(self._weights, stream.requires_grad_()[:, first:])
        table, stored = head_matrix(self._weights).to(stream), self._stored.read(self._head_name)
        generator, cost, gradients = torch.Generator().manual_seed(0), 0.0, []
        for x in inputs.detach():  # all the logits at once would be gigabytes
            logits = x @ table.T
            blocks = (slice(at, at + HEAD_ROWS) for at in range(0, len(table), HEAD_ROWS))
            actual = torch.cat([_product(x, select_rows(stored, rows)) for rows in blocks], -1)
            by_logit = logit_gradient(logits, self._weights.spec, generator)
            cost += _cost((by_logit * (actual - logits)).sum(-1))
            gradients.append(by_logit @ table)
        (gradient,) = torch.autograd.grad(inputs, stream, torch.stack(gradients))
        return cost, gradient


def _encodings(matrix: StoredMatrix) -> str:
    return "+".join(sorted({it.encoding for it in ranges_in(matrix)}))


def _product(x: Tensor, matrix: Matrix, bias: Tensor | None = None) -> Tensor:
    """As the kernels compute it."""
    return simulated_linear(x, Linear(matrix, bias), round_inputs)


def _cost(changes: Tensor) -> float:
    """From each position's first-order change in the log-likelihood."""
    return float(changes.square().sum() / 2)
