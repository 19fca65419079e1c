"""The parts of a layer that XNNPACK computes. Activations are [1, tokens, width]."""

import torch
from torch import Tensor

from nibblelm.export.xnnpack.graph import Node
from nibblelm.models.spec import ModelSpec
from nibblelm.models.weights import Layer, Linear
from nibblelm.quant.matrix import Matrix, select_rows


def linear(x: Node, linear: Linear[Matrix], rows: slice = slice(None)) -> Node:
    """Taking rows of the matrix saves the copy that slicing the product would make."""
    bias = None if linear.bias is None else linear.bias[rows]
    return x.graph.linear(x, select_rows(linear.weight, rows), bias)


def rms_norm(x: Node, gain: Tensor, eps: float) -> Node:
    x = x * (x.square().mean() + torch.tensor([eps])).rsqrt()
    return x if (gain == 1).all() else x * gain  # calibration folds gains into the linears


def feed_forward(x: Node, layer: Layer[Matrix], spec: ModelSpec) -> Node:
    x = rms_norm(x, layer.ffn_norm, spec.norm_eps)
    gate = linear(x, layer.gate_up, slice(spec.hidden_dim))
    up = linear(x, layer.gate_up, slice(spec.hidden_dim, None))
    return linear(gate * gate.sigmoid() * up, layer.down)
