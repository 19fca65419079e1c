"""Attention: its inputs are computed in a delegate, and the cache is kept by stock operators."""

import torch
from torch import Tensor

from nibblelm.export.xnnpack.graph import Node
from nibblelm.export.xnnpack.layers import linear, rms_norm
from nibblelm.export.xnnpack.program import TOKENS, Program, Value
from nibblelm.models.spec import ModelSpec
from nibblelm.models.weights import Layer
from nibblelm.quant.matrix import Matrix


class Attention:
    """Serves every layer in turn, with the same buffers. Heads are [1, tokens, heads, head_dim]."""

    def __init__(self, program: Program, spec: ModelSpec, tokens: Value, position: Value) -> None:
        self._program, self._spec = program, spec
        self._start = program.integer("aten::_local_scalar_dense", position)
        count = program.integer("aten::sym_size.int", tokens, 1)
        end = program.integer("executorch_prim::add.Scalar", self._start, count)
        self._rope = Rope(program, spec.rope_frequencies(), self._start, end)
        self._q, self._k, self._v, self._mixed = (
            program.variable(1, TOKENS, heads, spec.head_dim)
            for heads in (spec.n_heads, spec.n_kv_heads, spec.n_kv_heads, spec.n_heads)
        )
        self._unused = program.variable(1)

    def project(self, x: Node, layer: Layer[Matrix]) -> dict[Value, Node]:
        """What the graph of `x` must fill before `attend` runs."""
        spec = self._spec
        x = rms_norm(x, layer.attention_norm, spec.norm_eps)

        def heads(first: int, count: int) -> Node:
            rows = slice(first * spec.head_dim, (first + count) * spec.head_dim)
            return linear(x, layer.qkv, rows).reshape(1, TOKENS, count, spec.head_dim)

        qk = heads(0, spec.n_heads + spec.n_kv_heads)
        if layer.q_norm is not None and layer.k_norm is not None:
            gains = [layer.q_norm] * spec.n_heads + [layer.k_norm] * spec.n_kv_heads
            qk = rms_norm(qk, torch.stack(gains), spec.norm_eps)
        if spec.has_rope(layer.index):
            qk = self._rope.turn(qk)
        return {
            self._q: qk.narrow(2, 0, spec.n_heads),
            self._k: qk.narrow(2, spec.n_heads, spec.n_kv_heads),
            self._v: heads(spec.n_heads + spec.n_kv_heads, spec.n_kv_heads),
        }

    def attend(self) -> Value:
        keys, values = self._cached(self._k), self._cached(self._v)
        mask, dropout, is_causal = None, 0.0, True
        return self._program.call(
            "llama::custom_sdpa.out",
            *(self._q, keys, values, self._start),
            *(mask, dropout, is_causal, self._spec.attention_scale),
            out=self._mixed,
        )

    def _cached(self, new: Value) -> Value:
        program = self._program
        cache = program.variable(1, program.max_tokens, *new.shape[2:])
        program.call("llama::update_cache.out", new, cache, self._start, out=self._unused)
        return cache


class Rope:
    """The rows of two tables for the positions from `start` to `end`, looked up once a call."""

    def __init__(self, program: Program, frequencies: Tensor, start: Value, end: Value) -> None:
        angles = torch.outer(torch.arange(program.max_tokens, dtype=torch.float32), frequencies)

        def rows(first: Tensor, second: Tensor) -> Value:
            table = program.constant(torch.cat([first, second], dim=1)[None, :, None])
            out = program.variable(1, TOKENS, *table.shape[2:])
            return program.call("aten::slice_copy.Tensor_out", table, 1, start, end, 1, out=out)

        self._cos = rows(angles.cos(), angles.cos())
        self._sin = rows(-angles.sin(), angles.sin())

    def turn(self, heads: Node) -> Node:
        half = heads.shape[3] // 2
        swapped = heads.narrow(3, half, half).join(heads.narrow(3, 0, half))
        return heads * heads.graph.read(self._cos) + swapped * heads.graph.read(self._sin)
