"""Products through our own kernels, which are several times faster than PyTorch's float ones."""

import os
from collections.abc import Callable

import torch
from torch import Tensor

from nibblelm._native import call_operator
from nibblelm.models.decoder import float_linear
from nibblelm.models.device import CPU
from nibblelm.models.weights import Linear
from nibblelm.quant.matrix import Matrix, RangedMatrix, as_float, ranges_of
from nibblelm.quant.packing import pack_ranges
from nibblelm.runtime.threads import choose_threads

STEP_TOKENS = 256


def fastest_linear(linear: Linear[Matrix], device: torch.device) -> Callable[[Tensor], Tensor]:
    """A function of [..., width] inputs. The kernels round them, and other devices do not."""
    matrix, bias = linear.weight, linear.bias
    if device != CPU or isinstance(matrix, Tensor):
        floats = Linear(as_float(matrix).to(device), bias)
        return lambda x: float_linear(x, floats)

    packed, rows = pack_ranges(RangedMatrix(ranges_of(matrix))), matrix.rows
    weight = (packed.panels.numpy(), packed.ranges.numpy())
    arguments = (rows, *weight, None, 0.0, None, None, matrix.hadamard)
    threads = min(torch.get_num_threads(), choose_threads(None))
    kernels = os.environ.get("NIBBLELM_KERNELS", "")

    def product(x: Tensor) -> Tensor:
        y = x.new_empty(*x.shape[:-1], rows)
        steps = (it.flatten(0, -2).contiguous().split(STEP_TOKENS) for it in (x, y))
        for inputs, outputs in zip(*steps, strict=True):
            call = (inputs.numpy(), *arguments)
            outputs.numpy()[:] = call_operator("linear_v4", call, threads, kernels)
        return y if bias is None else y.add_(bias)

    return product
