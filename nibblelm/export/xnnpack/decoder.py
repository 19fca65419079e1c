"""The decoder as a program, in which one delegate spans from each attention to the next."""

from pathlib import Path

import torch
from executorch.exir.scalar_type import ScalarType
from torch import Tensor

from nibblelm.export.backend import ProgramSettings, WrittenProgram
from nibblelm.export.xnnpack.attention import Attention
from nibblelm.export.xnnpack.graph import Graph, Node, nibbles
from nibblelm.export.xnnpack.layers import feed_forward, linear, rms_norm
from nibblelm.export.xnnpack.program import TOKENS, Program, Value
from nibblelm.models.decoder import head_matrix
from nibblelm.models.spec import ModelSpec
from nibblelm.models.weights import Weights
from nibblelm.progress import Progress
from nibblelm.quant.matrix import Matrix
from nibblelm.quant.rounding import CODE_RANGES

_LAYER_BYTES = 16_000  # an upper bound on a layer's graph, instructions and padding


def write_program(
    weights: Weights[Matrix], settings: ProgramSettings, path: Path, progress: Progress
) -> WrittenProgram:
    spec, basis = weights.spec, weights.table_basis()
    program = Program(max_tokens=settings.context)
    tokens = program.variable(1, TOKENS, dtype=torch.int64)
    position = program.variable(1, dtype=torch.int64)
    attention = Attention(program, spec, tokens, position)
    # A delegate may not write the tensor that it reads, so the residual stream alternates.
    streams = [program.variable(1, TOKENS, spec.dim) for _ in range(2)]

    rows, table_bytes = _look_up(program, weights.embedding(), tokens)
    sizes = {"embedding": table_bytes}
    graph = Graph(program)
    x = graph.read(rows).narrow(2, 0, spec.dim)
    if spec.embedding_scale != 1:
        x = x * torch.tensor([spec.embedding_scale])
    if basis is not None:
        x = graph.linear(x, basis.to_stream)

    for index in progress(spec.n_layers, "Writing layers"):
        layer = weights.layer(index)
        results = attention.project(x, layer)
        if (stream := graph.source(x)) is None:
            stream = streams[index % 2]
            results[stream] = x
        graph.run(results)
        mixed = attention.attend()
        if index == spec.n_layers - 1:  # the cache is complete, so other rows are done with
            stream, mixed = _last_row(program, stream), _last_row(program, mixed)
        graph = Graph(program)
        heads = graph.read(mixed).reshape(*mixed.shape[:2], spec.n_heads * spec.head_dim)
        x = graph.read(stream) + linear(heads, layer.out)
        x = x + feed_forward(x, layer, spec)
        for name, part in layer.linears().items():
            sizes[f"layers.{index}.{name}"] = _linear_bytes(part.weight)

    logits = program.variable(1, spec.vocab_size)
    graph.run({logits: _head(x.reshape(1, spec.dim), weights)})
    name = "embedding" if spec.tied else "head"
    sizes[name] = sizes.get(name, 0) + _linear_bytes(head_matrix(weights))

    program.write(path, [tokens, position], logits, _runner_facts(spec, settings))
    memory = path.stat().st_size + program.planned_bytes + _workspace_bytes(spec, settings.context)
    return WrittenProgram(frozenset(), settings.context, sizes, memory)


def overhead_bytes(spec: ModelSpec, context: int) -> int:
    rope_tables = 2 * context * spec.head_dim * 4
    head_gains = spec.qk_norm * spec.n_layers * (spec.n_heads + spec.n_kv_heads) * spec.head_dim * 4
    return rope_tables + head_gains + (spec.n_layers + 1) * _LAYER_BYTES


def _look_up(program: Program, table: Matrix, tokens: Value) -> tuple[Value, int]:
    """The tokens' rows, with any padding, and the bytes that the table takes."""
    if isinstance(table, Tensor):
        out = program.variable(1, TOKENS, table.shape[1], dtype=table.dtype)
        arguments = (program.constant(table), tokens, -1, False, False)
        return program.call("aten::embedding.out", *arguments, out=out), table.nbytes

    kind, codes = "byte", table.codes
    if table.bits == 4:  # in the opposite order to XNNPACK's
        kind, codes = "4bit", nibbles(high=codes[:, 0::2], low=codes[:, 1::2])
    rows = program.call(
        f"quantized_decomposed::embedding_{kind}.dtype_out",
        *(program.constant(codes), program.constant(table.scales), None),
        *(*CODE_RANGES[table.bits], tokens, int(ScalarType.FLOAT)),
        out=program.variable(1, TOKENS, table.codes.shape[1]),
    )
    return rows, codes.nbytes + table.scales.nbytes


def _last_row(program: Program, x: Value) -> Value:
    out = program.variable(1, 1, *x.shape[2:])
    return program.call("aten::slice_copy.Tensor_out", x, 1, -1, None, 1, out=out)


def _head(x: Node, weights: Weights[Matrix]) -> Node:
    x, basis = rms_norm(x, weights.head().norm, weights.spec.norm_eps), weights.table_basis()
    if basis is not None:
        x = x.graph.linear(x, basis.to_head)
    return x.graph.linear(x, head_matrix(weights))


def _runner_facts(spec: ModelSpec, settings: ProgramSettings) -> dict[str, list[int]]:
    """What the stock runner asks a program about itself."""
    text = settings.text
    return {
        # A chunk shorter than the context would tell it that the cache is a ring.
        "get_max_seq_len": [settings.context],
        "get_max_context_len": [settings.context],
        "get_vocab_size": [spec.vocab_size],
        "enable_dynamic_shape": [True],
        "use_kv_cache": [True],
        "use_sdpa_with_kv_cache": [True],
        "get_eos_ids": list(text.stop_ids),
        **({} if text.bos_id is None else {"get_bos_id": [text.bos_id]}),
    }


def _linear_bytes(weight: Matrix) -> int:
    if isinstance(weight, Tensor):
        return weight.nbytes
    scale_bytes = 2 if weight.bits == 4 else 4
    return weight.codes.numel() * weight.bits // 8 + weight.scales.numel() * scale_bytes


def _workspace_bytes(spec: ModelSpec, tokens: int) -> int:
    """About what XNNPACK holds at once in a feed-forward block. All delegates share it."""
    return tokens * (3 * spec.hidden_dim + 2 * spec.dim) * 4
