"""The decoder as a program, in which one delegate spans from each attention to the next."""

from collections.abc import Callable
from pathlib import Path

import torch
from executorch.exir.scalar_type import ScalarType
from torch import Tensor

from nibblelm.export.backend import ProgramSettings, WrittenProgram
from nibblelm.export.xnnpack.attention import AttentionLowering, constant_bytes
from nibblelm.export.xnnpack.encodings import ENCODINGS
from nibblelm.export.xnnpack.graph import Graph, Node
from nibblelm.export.xnnpack.layers import MLPLowering, Step, rms_norm
from nibblelm.export.xnnpack.program import TOKENS, Program, Value
from nibblelm.export.xnnpack.window import sliding_windows
from nibblelm.models.decoder import head_matrix
from nibblelm.models.mixers.attention import Attention
from nibblelm.models.mixers.gated_mlp import GatedMLP
from nibblelm.models.mixers.mixer import Mixer
from nibblelm.models.spec import ModelSpec
from nibblelm.models.weights import Weights
from nibblelm.progress import Progress
from nibblelm.quant.matrix import Matrix, QuantizedMatrix

LOWERINGS: dict[type[Mixer], Callable[[Step], Callable[..., Node]]] = {
    Attention: AttentionLowering,
    GatedMLP: MLPLowering,
}
_LAYER_BYTES = 16_000  # an upper bound on a layer's graph, instructions and padding
_POST_NORM_BYTES = 4_000  # with a share of GELU, and of a window


def write_program(
    weights: Weights[Matrix], settings: ProgramSettings, path: Path, progress: Progress
) -> WrittenProgram:
    spec, basis = weights.spec, weights.table_basis()
    program = Program(max_tokens=settings.context)
    tokens = program.variable(1, TOKENS, dtype=torch.int64)
    position = program.variable(1, dtype=torch.int64)
    kinds = dict.fromkeys(type(block.mixer) for block in spec.blocks)
    lowerings = {kind: LOWERINGS[kind](Step(program, spec, tokens, position)) for kind in kinds}

    rows, table_bytes = _look_up(program, weights.embedding(), tokens)
    sizes = {"embedding": table_bytes}
    graph = Graph(program)
    x = graph.read(rows).narrow(2, 0, spec.dim)
    if spec.embedding_scale != 1:
        x = x * torch.tensor([spec.embedding_scale])
    if basis is not None:
        x = graph.linear(x, basis.to_stream)

    for block in spec.walk(progress, "Writing layers"):
        own = weights.block(block)
        x = lowerings[type(block.mixer)](x, block, own)
        sizes |= {block.name_of(name): _linear_bytes(it.weight) for name, it in own.linears.items()}

    logits = program.variable(1, spec.vocab_size)
    x.graph.run({logits: _head(x.reshape(1, spec.dim), weights)})
    name = "embedding" if spec.tied else "head"
    sizes[name] = sizes.get(name, 0) + _linear_bytes(head_matrix(weights))

    program.write(path, [tokens, position], logits, _runner_facts(spec, settings))
    memory = path.stat().st_size + program.planned_bytes + _workspace_bytes(spec, settings.context)
    features = ["cache:masked"] if sliding_windows(spec, settings.context) else []
    return WrittenProgram(frozenset(features), settings.context, sizes, memory)


def overhead_bytes(spec: ModelSpec, context: int) -> int:
    post_norms = sum(block.has_post_norm for block in spec.blocks)
    graphs = (spec.n_layers + 1) * _LAYER_BYTES + post_norms * _POST_NORM_BYTES
    return constant_bytes(spec, context) + graphs


def _look_up(program: Program, table: Matrix, tokens: Value) -> tuple[Value, int]:
    """The tokens' rows, with any padding, and the bytes that the embedding table takes."""
    if isinstance(table, Tensor):
        out = program.variable(1, TOKENS, table.shape[1], dtype=table.dtype)
        arguments = (program.constant(table), tokens, -1, False, False)
        return program.call("aten::embedding.out", *arguments, out=out), table.nbytes

    assert isinstance(table, QuantizedMatrix)
    encoding = ENCODINGS[table.codec]
    codes = encoding.pack(table.codes, first_is_low=False)  # the opposite of XNNPACK's order
    rows = program.call(
        f"quantized_decomposed::{encoding.lookup}.dtype_out",
        *(program.constant(codes), program.constant(table.scales), None),
        *(table.codec.lowest, table.codec.highest, tokens, int(ScalarType.FLOAT)),
        out=program.variable(1, TOKENS, table.codes.shape[1]),
    )
    return rows, codes.nbytes + table.scales.nbytes


def _head(x: Node, weights: Weights[Matrix]) -> Node:
    x, basis = rms_norm(x, weights.head().norm, weights.spec.norm_eps), weights.table_basis()
    if basis is not None:
        x = x.graph.linear(x, basis.to_head)
    x = x.graph.linear(x, head_matrix(weights))
    if cap := weights.spec.logit_cap:
        x = (x * torch.tensor([1 / cap])).tanh() * torch.tensor([cap])
    return x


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
    assert isinstance(weight, QuantizedMatrix)
    scale_bytes = ENCODINGS[weight.codec].scale_type.itemsize
    return weight.codes.numel() * weight.codec.bits // 8 + weight.scales.numel() * scale_bytes


def _workspace_bytes(spec: ModelSpec, tokens: int) -> int:
    """About what XNNPACK holds at once in its widest block. All delegates share it."""
    blocks = (block.mixer.linears(spec.dim).values() for block in spec.blocks)
    return 4 * tokens * max(sum(it.rows + it.columns for it in linears) for linears in blocks)
