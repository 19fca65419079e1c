"""The float decoder: the definition that every back end is held to. All arithmetic is fp32."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from nibblelm.models.device import CPU
from nibblelm.models.spec import ModelSpec
from nibblelm.models.weights import Layer, Linear, Weights

M = TypeVar("M")


def float_linear(x: Tensor, linear: Linear[Tensor]) -> Tensor:
    bias = None if linear.bias is None else linear.bias.to(x)
    return functional.linear(x, linear.weight.to(x), bias)


def rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * gain.to(x)


def rope(x: Tensor, frequencies: Tensor, start: int = 0) -> Tensor:
    """Turn each head of [batch, heads, T, head_dim] by its position, counted from `start`."""
    angles = torch.outer(torch.arange(start, start + x.shape[2], dtype=torch.float32), frequencies)
    cos, sin = angles.cos().to(x), angles.sin().to(x)
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def attention(qkv: Tensor, layer: Layer[M], spec: ModelSpec) -> Tensor:
    """Causal grouped-query attention: [batch, T, q + k + v] -> [batch, T, q]."""
    return attend(*attention_heads(qkv, layer, spec), layer, spec)


def attention_heads(
    qkv: Tensor, layer: Layer[M], spec: ModelSpec, start: int = 0
) -> tuple[Tensor, Tensor, Tensor]:
    """q, k and v, each [batch, heads, T, head_dim], for the positions from `start` on."""
    heads = torch.unflatten(qkv, -1, (-1, spec.head_dim)).transpose(1, 2)
    q, k, v = heads.split_with_sizes([spec.n_heads, spec.n_kv_heads, spec.n_kv_heads], dim=1)
    if layer.q_norm is not None and layer.k_norm is not None:
        q, k = rms_norm(q, layer.q_norm, spec.norm_eps), rms_norm(k, layer.k_norm, spec.norm_eps)
    if spec.has_rope(layer.index):
        frequencies = spec.rope_frequencies()
        q, k = rope(q, frequencies, start), rope(k, frequencies, start)
    return q, k, v


def attend(q: Tensor, k: Tensor, v: Tensor, layer: Layer[M], spec: ModelSpec) -> Tensor:
    """[batch, T, q]. The queries are those of the last T positions that k and v hold."""
    start, window = k.shape[2] - q.shape[2], spec.window_of(layer.index)
    seen = None
    if start or window:
        seen = q.new_ones(q.shape[2], k.shape[2], dtype=torch.bool).tril(start)
        seen = seen.triu(start + 1 - window) if window else seen
    mixed = functional.scaled_dot_product_attention(
        q, k, v, seen, is_causal=seen is None, scale=spec.attention_scale, enable_gqa=True
    )
    return mixed.transpose(1, 2).flatten(2)


def layer_forward(
    x: Tensor,
    layer: Layer[M],
    spec: ModelSpec,
    linear: Callable[[Tensor, Linear[M]], Tensor],
    attention: Callable[[Tensor, Layer[M], ModelSpec], Tensor] = attention,
) -> Tensor:
    """One layer on the residual stream, [batch, T, dim].

    Every product with a weight goes through `linear`, so a caller can record its inputs or
    compute it as a quantized kernel would. Another `attention` can keep a cache.
    """
    qkv = linear(rms_norm(x, layer.attention_norm, spec.norm_eps), layer.qkv)
    x = x + linear(attention(qkv, layer, spec), layer.out)
    gate, up = linear(rms_norm(x, layer.ffn_norm, spec.norm_eps), layer.gate_up).chunk(2, dim=-1)
    return x + linear(functional.silu(gate) * up, layer.down)


def embed(weights: Weights[Tensor], tokens: Tensor) -> Tensor:
    """[batch, T] token ids -> the residual stream, [batch, T, dim]."""
    rows, basis = weights.embedding()[tokens].float(), weights.table_basis()
    rows = rows * weights.spec.embedding_scale
    return rows if basis is None else float_linear(rows, Linear(basis.to_stream))


def head_inputs(weights: Weights[M], x: Tensor) -> Tensor:
    x, basis = rms_norm(x, weights.head().norm, weights.spec.norm_eps), weights.table_basis()
    return x if basis is None else float_linear(x, Linear(basis.to_head))


def head_matrix(weights: Weights[M]) -> M:
    weight = weights.head().weight
    return weights.embedding() if weight is None else weight


def decoder_states(weights: Weights[Tensor], tokens: Tensor, device: torch.device = CPU) -> Tensor:
    """[batch, T] token ids -> the head's inputs, with one layer in memory at a time."""
    x = embed(weights, tokens).to(device)
    for index in range(weights.spec.n_layers):
        x = layer_forward(x, weights.layer(index), weights.spec, float_linear)
    return head_inputs(weights, x)


def decoder_logits(weights: Weights[Tensor], tokens: Tensor) -> Tensor:
    """[batch, T] token ids -> [batch, T, vocabulary]."""
    return float_linear(decoder_states(weights, tokens), Linear(head_matrix(weights)))
