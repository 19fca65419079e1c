"""The float decoder: the definition that every back end is held to. All arithmetic is fp32."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from nibblelm.models.spec import ModelSpec
from nibblelm.models.weights import Layer, Linear, Weights

M = TypeVar("M")


def float_linear(x: Tensor, linear: Linear[Tensor]) -> Tensor:
    return functional.linear(x, linear.weight.float(), linear.bias)


def rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * gain


def rope(x: Tensor, frequencies: Tensor) -> Tensor:
    """Turn each head of [batch, heads, T, head_dim] by its position, counted from 0."""
    angles = torch.outer(torch.arange(x.shape[2], dtype=torch.float32), frequencies)
    cos, sin = angles.cos(), angles.sin()
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def attention(qkv: Tensor, spec: ModelSpec) -> Tensor:
    """Causal grouped-query attention: [batch, T, q + k + v] -> [batch, T, q]."""
    heads = torch.unflatten(qkv, -1, (-1, spec.head_dim)).transpose(1, 2)
    q, k, v = heads.split_with_sizes([spec.n_heads, spec.n_kv_heads, spec.n_kv_heads], dim=1)
    frequencies = spec.rope_frequencies()
    q, k = rope(q, frequencies), rope(k, frequencies)
    mixed = functional.scaled_dot_product_attention(
        q, k, v, is_causal=True, scale=spec.attention_scale, enable_gqa=True
    )
    return mixed.transpose(1, 2).flatten(2)


def layer_forward(
    x: Tensor, layer: Layer[M], spec: ModelSpec, linear: Callable[[Tensor, Linear[M]], Tensor]
) -> Tensor:
    """One layer on the residual stream, [batch, T, dim].

    Every product with a weight goes through `linear`, so a caller can record its inputs or
    compute it as a quantized kernel would.
    """
    qkv = linear(rms_norm(x, layer.attention_norm, spec.norm_eps), layer.qkv)
    x = x + linear(attention(qkv, spec), layer.out)
    gate, up = linear(rms_norm(x, layer.ffn_norm, spec.norm_eps), layer.gate_up).chunk(2, dim=-1)
    return x + linear(functional.silu(gate) * up, layer.down)


def decoder_logits(weights: Weights[Tensor], tokens: Tensor) -> Tensor:
    """[batch, T] token ids -> [batch, T, vocabulary], with one layer in memory at a time."""
    spec = weights.spec
    x = weights.embedding()[tokens].float()
    for index in range(spec.n_layers):
        x = layer_forward(x, weights.layer(index), spec, float_linear)
    head = weights.head()
    table = weights.embedding() if head.weight is None else head.weight
    return float_linear(rms_norm(x, head.norm, spec.norm_eps), Linear(table))
