"""The decoder's step as a graph of fused operators."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram, ShapesCollection

from nibblelm.artifact.manifest import LAYER_TABLE, StateLayer
from nibblelm.export.fused import operators as ops
from nibblelm.export.fused.lowerings import LOWERINGS, StepInputs
from nibblelm.export.fused.matrices import FusedLinear, pack_layer_table, panels_of
from nibblelm.models.mixers.attention import Attention
from nibblelm.models.mixers.per_layer_input import EMBEDDED
from nibblelm.models.weights import Linear, Weights
from nibblelm.progress import Progress
from nibblelm.quant.matrix import Matrix

MAX_STEP_TOKENS = 256

# Bounds that a program must state. They cost nothing: the runtime owns these buffers.
_MAX_PAGES = 1 << 22
_MAX_PAGE_BYTES = 1 << 30


class FusedDecoder(nn.Module):
    def __init__(self, weights: Weights[Matrix], progress: Progress) -> None:
        super().__init__()
        self.spec = spec = weights.spec
        attentions = spec.mixers(Attention).values()
        self.rotaries = list(dict.fromkeys(it.rotary for it in attentions if it.rotary))
        for number, rotary in enumerate(self.rotaries):
            self.register_buffer(f"frequencies_{number}", rotary.frequencies())
            self.register_buffer(f"magnitudes_{number}", rotary.magnitudes())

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
        self.table = None if spec.tied else panels_of(weights.embedding())
        self.layer_table = pack_layer_table(weights, progress) if spec.layer_table_width else None

        self.blocks = nn.ModuleList(
            LOWERINGS[type(block.mixer)](spec, block, weights.block(block))
            for block in spec.walk(progress, "Packing layers")
        )

    def matrix_bytes(self) -> dict[str, int]:
        """What each matrix takes, by the names that manifests use."""
        matrices = {"embedding": self.table or self.head.weight, "head": self.head.weight}
        for block, module in zip(self.spec.blocks, self.blocks, strict=True):
            linears: Any = module.get_submodule("linears").named_children()
            matrices |= {block.name_of(name): linear.weight for name, linear in linears}
        matrices |= {LAYER_TABLE: self.layer_table} if self.layer_table else {}
        return {name: matrix.panels.numel() for name, matrix in matrices.items()}

    def forward(
        self,
        tokens: Tensor,  # [tokens]
        positions: Tensor,  # [tokens]
        sequences: Tensor,  # [tokens]
        page_table: Tensor,  # [sequences, pages]
        logit_rows: Tensor,  # [rows]
        cache: Tensor,  # [pages, layers, bytes]
        *further_groups: Tensor,  # a table and a cache for each
    ) -> Tensor:
        spec, table = self.spec, self.table or self.head.weight
        x = table.look_up(spec.vocab_size, spec.dim, tokens, spec.embedding_scale)
        if self.to_stream is not None:
            x = self.to_stream(x)
        tables, caches = (page_table, *further_groups[::2]), (cache, *further_groups[1::2])
        groups = dict(zip(spec.cache_groups, zip(tables, caches, strict=True), strict=True))
        angles = {it: self._angles(number, positions) for number, it in enumerate(self.rotaries)}
        step = StepInputs(
            tokens,
            positions,
            sequences,
            logit_rows,
            groups,
            angles,
            self.layer_table,
            {EMBEDDED: x},
        )
        for block in self.blocks:
            x = block(x, step)
        logits: Tensor = self.head(x if self.to_head is None else self.to_head(x))
        return ops.soft_cap_v1(logits, spec.logit_cap) if spec.logit_cap else logits

    def _angles(self, number: int, positions: Tensor) -> Tensor:
        frequencies = self.get_buffer(f"frequencies_{number}")
        if (magnitudes := self._buffers[f"magnitudes_{number}"]) is None:
            return ops.rope_v1(positions, frequencies)
        return ops.rope_v2(positions, frequencies, magnitudes)


def trace(decoder: FusedDecoder) -> ExportedProgram:
    shapes = ShapesCollection()

    def example(sizes: tuple[int, ...], *varying: Dim | None, dtype: torch.dtype) -> Tensor:
        tensor = torch.zeros(sizes, dtype=dtype)
        shapes[tensor] = {axis: size for axis, size in enumerate(varying) if size}
        return tensor

    indices = partial(example, dtype=torch.int32)
    tokens, sequences, rows = (
        Dim(it, max=MAX_STEP_TOKENS) for it in ("tokens", "sequences", "rows")
    )
    groups = []
    for number, (layer, layers) in enumerate(decoder.spec.cache_groups.items()):
        width, pages = (Dim(f"{it}_{number}", max=_MAX_PAGES) for it in ("width", "pages"))
        size = Dim(f"bytes_{number}", max=_MAX_PAGE_BYTES // layers)
        is_state = isinstance(layer, StateLayer)
        groups.append(indices((7, 2), tokens) if is_state else indices((3, 4), sequences, width))
        groups.append(example((5, layers, 64), pages, None, size, dtype=torch.uint8))
    each_token = (indices((7,), tokens) for _ in range(3))
    inputs = (*each_token, groups[0], indices((2,), rows), *groups[1:])
    return torch.export.export(
        decoder, inputs, dynamic_shapes=shapes.dynamic_shapes(decoder, inputs)
    )


def operator_features(program: ExportedProgram) -> frozenset[str]:
    names = (node.target.name() for node in program.graph.nodes if node.op == "call_function")
    return frozenset(name.replace("nibblelm::", "operator:") for name in names)
