"""The decoder's step as a graph of fused operators."""

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from nibblelm.export.fused import operators as ops
from nibblelm.export.fused.lowerings import LOWERINGS, FusedLinear, Panels, StepInputs
from nibblelm.models.mixers.attention import Attention
from nibblelm.models.weights import Linear, Weights
from nibblelm.progress import Progress
from nibblelm.quant.matrix import Matrix
from nibblelm.quant.packing import pack

MAX_STEP_TOKENS = 256

# Bounds that a program must state. They cost nothing: the runtime owns these buffers.
_MAX_PAGES = 1 << 22
_MAX_PAGE_BYTES = 1 << 30


class FusedDecoder(nn.Module):
    def __init__(self, weights: Weights[Matrix], progress: Progress) -> None:
        super().__init__()
        self.spec = spec = weights.spec
        attentions = spec.mixers(Attention).values()
        self.ropes = list(dict.fromkeys((it.rope, it.head_dim) for it in attentions if it.rope))
        for number, (rope, head_dim) in enumerate(self.ropes):
            self.register_buffer(f"frequencies_{number}", rope.frequencies(head_dim))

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

        self.blocks = nn.ModuleList(
            LOWERINGS[type(block.mixer)](spec, block, weights.block(block))
            for block in spec.walk(progress, "Packing layers")
        )

    def matrix_bytes(self) -> dict[str, int]:
        """What each matrix takes, by the names that manifests use."""
        matrices = {"embedding": self.table or self.head.weight, "head": self.head.weight}
        for block, module in zip(self.spec.blocks, self.blocks, strict=True):
            for name in block.mixer.linears(self.spec.dim):
                matrices[block.name_of(name)] = getattr(module, name).weight
        return {name: matrix.panels.numel() for name, matrix in matrices.items()}

    def forward(
        self,
        tokens: Tensor,  # [tokens]
        positions: Tensor,  # [tokens]
        sequences: Tensor,  # [tokens]
        page_table: Tensor,  # [sequences, pages]
        logit_rows: Tensor,  # [rows]
        cache: Tensor,  # [pages, layers, bytes]
    ) -> Tensor:
        spec, table = self.spec, self.table or self.head.weight
        x = ops.embedding_v1(
            spec.vocab_size, spec.dim, tokens, *table.arguments, spec.embedding_scale
        )
        if self.to_stream is not None:
            x = self.to_stream(x)
        angles = {
            rope: ops.rope_v1(positions, self.get_buffer(f"frequencies_{number}"))
            for number, rope in enumerate(self.ropes)
        }
        step = StepInputs(cache, page_table, sequences, positions, logit_rows, angles)
        for block in self.blocks:
            x = block(x, step)
        logits: Tensor = self.head(x if self.to_head is None else self.to_head(x))
        return logits


def trace(decoder: FusedDecoder) -> ExportedProgram:
    layers = len(decoder.spec.cached_blocks)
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
