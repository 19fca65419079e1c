"""The lookup in an embedding table, and the linears."""

from torch import Tensor
from torch.nn import functional

from nibblelm.export.fused.operators.library import operator
from nibblelm.models.weights import Linear
from nibblelm.quant.activations import round_inputs
from nibblelm.quant.hadamard import hadamard as transform
from nibblelm.quant.matrix import Matrix, as_float
from nibblelm.quant.packing import PackedMatrix, PackedRanges, from_panels, unpack, unpack_ranges
from nibblelm.quant.simulation import simulated_linear


@operator(lambda rows, width, tokens, *_: (tokens.shape[0], width))
def embedding_v1(
    rows: int,
    width: int,
    tokens: Tensor,
    weight: Tensor,
    encoding: int,
    group_size: int,
    scale: float,
) -> Tensor:
    table = unpack(PackedMatrix(weight, encoding, group_size), rows, width)
    return as_float(table)[tokens] * scale


@operator(lambda rows, width, tokens, *_: (tokens.shape[0], width))
def embedding_v2(
    rows: int, width: int, tokens: Tensor, weight: Tensor, ranges: Tensor, scale: float
) -> Tensor:
    return as_float(unpack_ranges(PackedRanges(weight, ranges), rows, width))[tokens] * scale


@operator(lambda x, outputs, *_: (x.shape[0], outputs))
def linear_v1(
    x: Tensor,
    outputs: int,
    swiglu: bool,
    weight: Tensor,
    encoding: int,
    group_size: int,
    norm_gain: Tensor | None,
    norm_eps: float,
    bias: Tensor | None,
    residual: Tensor | None,
) -> Tensor:
    matrix = (weight, encoding, group_size)
    return linear_v2(x, outputs, swiglu, *matrix, norm_gain, norm_eps, bias, residual, 0)


@operator(lambda x, outputs, *_: (x.shape[0], outputs))
def linear_v2(
    x: Tensor,
    outputs: int,
    swiglu: bool,
    weight: Tensor,
    encoding: int,
    group_size: int,
    norm_gain: Tensor | None,
    norm_eps: float,
    bias: Tensor | None,
    residual: Tensor | None,
    hadamard: int,
) -> Tensor:
    matrix, norm = (weight, encoding, group_size), (norm_gain, norm_eps)
    return linear_v3(x, outputs, swiglu, *matrix, *norm, bias, residual, hadamard, False)


@operator(lambda x, outputs, *_: (x.shape[0], outputs))
def linear_v3(
    x: Tensor,
    outputs: int,
    swiglu: bool,
    weight: Tensor,
    encoding: int,
    group_size: int,
    norm_gain: Tensor | None,
    norm_eps: float,
    bias: Tensor | None,
    residual: Tensor | None,
    hadamard: int,
    gelu: bool,
) -> Tensor:
    rows, width = 2 * outputs if swiglu else outputs, x.shape[1]
    matrix = unpack(PackedMatrix(weight, encoding, group_size), rows, width, swiglu=swiglu)
    y = _product(x, matrix, norm_gain, norm_eps, hadamard)
    if bias is not None:
        y = y + from_panels(bias.view(len(weight), -1, 1), rows, swiglu=swiglu).flatten()
    if swiglu:
        gate, up = y.chunk(2, dim=1)
        y = up * (functional.gelu(gate, approximate="tanh") if gelu else functional.silu(gate))
    return y if residual is None else y + residual


@operator(lambda x, outputs, *_: (x.shape[0], outputs))
def linear_v4(
    x: Tensor,
    outputs: int,
    weight: Tensor,
    ranges: Tensor,
    norm_gain: Tensor | None,
    norm_eps: float,
    bias: Tensor | None,
    residual: Tensor | None,
    hadamard: int,
) -> Tensor:
    matrix = unpack_ranges(PackedRanges(weight, ranges), outputs, x.shape[1])
    y = _product(x, matrix, norm_gain, norm_eps, hadamard)
    if bias is not None:
        y = y + bias[:outputs]
    return y if residual is None else y + residual


def _product(x: Tensor, matrix: Matrix, gain: Tensor | None, eps: float, hadamard: int) -> Tensor:
    if gain is not None:
        x = functional.rms_norm(x, [x.shape[1]], gain, eps)
    return simulated_linear(transform(x, hadamard), Linear(matrix), round_inputs)
