"""The decoder's step as a graph of fused operators."""

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from nibblelm.export import operators as ops
from nibblelm.export.fused.packing import PackedMatrix, into_panels, pack
from nibblelm.models.spec import ModelSpec
from nibblelm.models.weights import Layer, Linear, Weights
from nibblelm.progress import Progress
from nibblelm.quant.matrix import Matrix

MAX_STEP_TOKENS = 256

# Bounds that a program must state. They cost nothing: the runtime owns these buffers.
_MAX_PAGES = 1 << 22
_MAX_PAGE_BYTES = 1 << 30


class Panels(nn.Module):
    panels: Tensor

    def __init__(self, packed: PackedMatrix) -> None:
        super().__init__()
        self.register_buffer("panels", packed.panels)
        self.encoding, self.group_size = packed.encoding, packed.group_size

    @property
    def arguments(self) -> tuple[Tensor, int, int]:
        return self.panels, self.encoding, self.group_size


class FusedLinear(nn.Module):
    """RMSNorm, the product and the bias, then SwiGLU or the residual."""

    gain: Tensor | None
    bias: Tensor | None

    def __init__(
        self,
        linear: Linear[Matrix],
        outputs: int,
        *,
        gain: Tensor | None = None,
        eps: float = 0.0,
        swiglu: bool = False,
    ) -> None:
        super().__init__()
        self.outputs, self.eps, self.swiglu = outputs, eps, swiglu
        self.weight = Panels(pack(linear.weight, swiglu=swiglu))
        bias = linear.bias
        if bias is not None:
            bias = into_panels(bias[:, None], swiglu=swiglu).flatten()
        self.register_buffer("bias", bias)
        self.register_buffer("gain", gain)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        weight = self.weight.arguments
        return ops.linear_v1(
            x, self.outputs, self.swiglu, *weight, self.gain, self.eps, self.bias, residual
        )


class FusedLayer(nn.Module):
    q_gain: Tensor | None
    k_gain: Tensor | None

    def __init__(self, spec: ModelSpec, layer: Layer[Matrix]) -> None:
        super().__init__()
        qkv_width, eps = (spec.n_heads + 2 * spec.n_kv_heads) * spec.head_dim, spec.norm_eps
        self.qkv = FusedLinear(layer.qkv, qkv_width, gain=layer.attention_norm, eps=eps)
        self.register_buffer("q_gain", layer.q_norm)
        self.register_buffer("k_gain", layer.k_norm)
        self.out = FusedLinear(layer.out, spec.dim)
        self.gate_up = FusedLinear(
            layer.gate_up, spec.hidden_dim, gain=layer.ffn_norm, eps=eps, swiglu=True
        )
        self.down = FusedLinear(layer.down, spec.dim)


class FusedDecoder(nn.Module):
    frequencies: Tensor

    def __init__(self, weights: Weights[Matrix], progress: Progress) -> None:
        super().__init__()
        self.spec = spec = weights.spec
        self.register_buffer("frequencies", spec.rope_frequencies())

        # The tables come first, since packing one takes more memory than any layer does.
        head, basis = weights.head(), weights.table_basis()
        table = Linear(weights.embedding() if head.weight is None else head.weight)
        self.to_stream = self.to_head = None
        if basis is None:
            self.head = FusedLinear(table, spec.vocab_size, gain=head.norm, eps=spec.norm_eps)
        else:
            self.to_stream = FusedLinear(Linear(basis.to_stream), spec.dim)
            self.to_head = FusedLinear(
                Linear(basis.to_head), spec.dim, gain=head.norm, eps=spec.norm_eps
            )
            self.head = FusedLinear(table, spec.vocab_size)
        del head, table
        self.table = None if spec.tied else Panels(pack(weights.embedding()))

        self.layers = nn.ModuleList(
            FusedLayer(spec, weights.layer(index))
            for index in progress(spec.n_layers, "Packing layers")
        )

    def matrix_bytes(self) -> dict[str, int]:
        """What each matrix takes, by the names that manifests use."""
        names = {"table": "embedding", "head.weight": "embedding" if self.spec.tied else "head"}
        return {
            names.get(name, name.removesuffix(".weight")): module.panels.numel()
            for name, module in self.named_modules()
            if isinstance(module, Panels)
        }

    def forward(
        self,
        tokens: Tensor,  # [tokens]
        positions: Tensor,  # [tokens]
        sequences: Tensor,  # [tokens]
        page_table: Tensor,  # [sequences, pages]
        logit_rows: Tensor,  # [rows]
        cache: Tensor,  # [pages, layers, bytes]
    ) -> Tensor:
        spec = self.spec
        heads = (spec.n_heads, spec.n_kv_heads, spec.head_dim, spec.attention_scale)
        table = self.table or self.head.weight

        x = ops.embedding_v1(
            spec.vocab_size, spec.dim, tokens, *table.arguments, spec.embedding_scale
        )
        if self.to_stream is not None:
            x = self.to_stream(x)
        rope = ops.rope_v1(positions, self.frequencies)
        for index, layer in enumerate(self.layers):
            assert isinstance(layer, FusedLayer)
            mixed = ops.attention_v1(
                *heads,
                layer.qkv(x),
                rope if spec.has_rope(index) else None,
                cache,
                index,
                page_table,
                sequences,
                positions,
                spec.window_of(index) or 0,
                layer.q_gain,
                layer.k_gain,
                spec.norm_eps,
            )
            if index == spec.n_layers - 1:  # the cache is complete, so other rows are done with
                x, mixed = ops.select_rows_v1(x, logit_rows), ops.select_rows_v1(mixed, logit_rows)
            x = layer.out(mixed, residual=x)
            x = layer.down(layer.gate_up(x), residual=x)
        logits: Tensor = self.head(x if self.to_head is None else self.to_head(x))
        return logits


def trace(decoder: FusedDecoder) -> ExportedProgram:
    layers = decoder.spec.n_layers
    tokens = {0: Dim("tokens", max=MAX_STEP_TOKENS)}
    shapes = {
        "tokens": tokens,
        "positions": tokens,
        "sequences": tokens,
        "page_table": {0: Dim("sequences", max=MAX_STEP_TOKENS), 1: Dim("width", max=_MAX_PAGES)},
        "logit_rows": {0: Dim("rows", max=MAX_STEP_TOKENS)},
        "cache": {0: Dim("pages", max=_MAX_PAGES), 2: Dim("bytes", max=_MAX_PAGE_BYTES // layers)},
    }
    indices = [torch.zeros(size, dtype=torch.int32) for size in (7, 7, 7, (3, 4), 2)]
    cache = torch.zeros(5, layers, 64, dtype=torch.uint8)
    return torch.export.export(decoder, (*indices, cache), dynamic_shapes=shapes)


def operator_features(program: ExportedProgram) -> frozenset[str]:
    names = (node.target.name() for node in program.graph.nodes if node.op == "call_function")
    return frozenset(name.replace("nibblelm::", "operator:") for name in names)
