"""Products through our own kernels, which are several times faster than PyTorch's float ones."""

import os
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from nibblelm._native import call_operator
from nibblelm.models.decoder import float_linear
from nibblelm.models.device import CPU
from nibblelm.models.weights import Linear
from nibblelm.quant.codecs import INT8
from nibblelm.quant.matrix import BLOCK, Matrix, RangedMatrix, as_float, ranges_of
from nibblelm.quant.packing import PANEL_SCALES, pack_ranges
from nibblelm.quant.rounding import round_matrix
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
    settings = kernel_settings()

    def product(x: Tensor) -> Tensor:
        y = x.new_empty(*x.shape[:-1], rows)
        steps = (it.flatten(0, -2).contiguous().split(STEP_TOKENS) for it in (x, y))
        for inputs, outputs in zip(*steps, strict=True):
            call = (inputs.numpy(), *arguments)
            outputs.numpy()[:] = call_operator("linear_v4", call, *settings)
        return y if bias is None else y.add_(bias)

    return product


def int8_linear(linear: Linear[Tensor], device: torch.device) -> Callable[[Tensor], Tensor]:
    """Nearly the float product, and one that gradients can pass through."""
    if device != CPU:
        return fastest_linear(linear, device)

    def product(weight: Tensor, bias: Tensor | None = None) -> Callable[[Tensor], Tensor]:
        return fastest_linear(Linear(round_matrix(weight, INT8, BLOCK, PANEL_SCALES), bias), device)

    forward = product(linear.weight, linear.bias)
    backward = cache(lambda: product(linear.weight.T))
    return lambda x: _Product.apply(x, forward, backward)  # type: ignore[no-untyped-call]


def kernel_settings() -> tuple[int, str]:
    """The threads and the set of kernels for native work that runs between PyTorch's."""
    threads = min(torch.get_num_threads(), choose_threads(None))
    return threads, os.environ.get("NIBBLELM_KERNELS", "")


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, forward: Any, backward: Any) -> Any:
        context.transposed = backward
        return forward(x.detach())

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        return context.transposed()(gradient), None, None
