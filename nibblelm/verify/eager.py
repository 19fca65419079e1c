"""The float decoder behind the runtime's protocol: a reference to compare an artifact with."""

import math
import os
from functools import partial
from itertools import groupby

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nibblelm.artifact.manifest import (
    Manifest,
    ProgramInfo,
    StoredMatrix,
)
from nibblelm.checkpoints.chat_settings import TextOverrides, settle_chat
from nibblelm.checkpoints.checkpoint import Checkpoint
from nibblelm.checkpoints.loader import open_checkpoint
from nibblelm.checkpoints.source import ModelSource
from nibblelm.models import decoder
from nibblelm.models.device import CPU, choose_device, memory_of
from nibblelm.models.in_memory import InMemoryWeights
from nibblelm.models.mixers.mixer import Run
from nibblelm.models.weights import Linear
from nibblelm.runtime.capacity import choose_capacity
from nibblelm.runtime.model import Model
from nibblelm.runtime.programs.program import Step
from nibblelm.runtime.threads import choose_threads
from nibblelm.text.tokenizer import open_tokenizer

DEFAULT_CONTEXT = 8192  # unless the model's is shorter


class EagerProgram:
    kv_cache = "fp32"
    page_tokens = 32
    max_step_tokens = 256
    fixed_cache = False
    last_row_only = False

    def __init__(self, weights: InMemoryWeights, threads: int) -> None:
        spec = weights.spec
        torch.set_num_threads(threads)
        self._weights = weights
        self._device = weights.device
        (layer,) = {block.mixer.cache for block in spec.blocks if block.mixer.cache}
        self._layers = {block: number for number, block in enumerate(spec.cached_blocks)}
        self._slot_shape = (len(self._layers), 2, layer.kv_heads, layer.head_dim)  # k and v
        self.kernels = f"PyTorch on {weights.device}"
        self.threads = threads
        self.page_bytes = 4 * self.page_tokens * torch.Size(self._slot_shape).numel()

    def allocate_cache(self, pages: int) -> None:
        with memory_of(self._device, "the cache. Ask for a smaller context"):
            shape = (pages * self.page_tokens, *self._slot_shape)
            self._cache = torch.empty(shape, device=self._device)

    def copy_page(self, source: int, target: int) -> None:
        pages = self._cache.view(-1, self.page_tokens, *self._slot_shape)
        pages[target] = pages[source]

    def time_operators(self, on: bool) -> dict[str, float]:
        return {}

    @torch.no_grad()
    def step(self, step: Step) -> NDArray[np.float32]:
        weights, spans = self._weights, self._spans(step)
        x = decoder.embed(weights, torch.tensor([step.tokens]))
        for block in weights.spec.blocks:
            remember = partial(self._remember, self._layers.get(block))
            runs = [Run(rows, start, partial(remember, slots)) for rows, start, slots in spans]
            x = decoder.block_forward(x, block, weights.block(block), weights.spec, runs=runs)
        x = decoder.head_inputs(weights, x[0, torch.tensor(step.logit_rows, dtype=torch.int64)])
        return decoder.float_linear(x, Linear(decoder.head_matrix(weights))).cpu().numpy()

    def _spans(self, step: Step) -> list[tuple[slice, int, Tensor]]:
        """Each sequence's rows, its first position, and the slots of all its positions so far."""
        spans = []
        for sequence, group in groupby(range(len(step.tokens)), step.sequences.__getitem__):
            rows = list(group)
            start, pages = step.positions[rows[0]], torch.tensor(step.page_tables[sequence])
            slots = (pages[:, None] * self.page_tokens + torch.arange(self.page_tokens)).flatten()
            slots = slots[: start + len(rows)].to(self._device)
            spans.append((slice(rows[0], rows[-1] + 1), start, slots))
        return spans

    def _remember(self, layer: int | None, slots: Tensor, *new: Tensor) -> tuple[Tensor, ...]:
        cache = self._cache[:, layer]  # [slots, 2, kv_heads, head_dim]
        cache[slots[-new[0].shape[2] :]] = torch.cat(new).permute(2, 0, 1, 3)
        return cache[slots].permute(1, 2, 0, 3).chunk(2)


def load_eager(
    model: str | os.PathLike[str] | ModelSource,
    *,
    device: str | None = None,
    threads: int | None = None,
    context: int | None = None,
    cache_size: float | None = None,
    chat_template: str | None = None,
) -> Model:
    """As `nibblelm.load`, for a model that is not exported. It runs unquantized, on `device`."""
    place = choose_device(device)
    source = model if isinstance(model, ModelSource) else ModelSource(os.fspath(model))
    checkpoint = settle_chat(open_checkpoint(source), TextOverrides(chat_template))
    return eager_model(checkpoint, place, threads, context, cache_size)


def eager_model(
    checkpoint: Checkpoint,
    place: torch.device = CPU,
    threads: int | None = None,
    context: int | None = None,
    cache_size: float | None = None,
) -> Model:
    threads = choose_threads(threads)
    text = checkpoint.text
    tokenizer = open_tokenizer(text.tokenizer, checkpoint.tokenizer_file, text.shown_ids)
    with memory_of(place, "the model in fp32. Export it, and run the file"):
        weights = InMemoryWeights(checkpoint, place)
    program, manifest = EagerProgram(weights, threads), _describe(checkpoint, weights.sha256)
    spare = None if place.type == "cpu" else math.inf  # a GPU refuses what it cannot hold
    capacity = choose_capacity(manifest, program, context, cache_size, spare)
    return Model(manifest, program, tokenizer, threads, *capacity)


def _describe(checkpoint: Checkpoint, sha256: str) -> Manifest:
    spec = checkpoint.spec
    matrices = tuple(
        StoredMatrix(name, "fp32", rows, columns, None, None, 4 * rows * columns)
        for name, (rows, columns) in spec.matrix_shapes().items()
    )
    size = sum(matrix.bytes for matrix in matrices)
    return checkpoint.describe(
        min(spec.context, DEFAULT_CONTEXT),
        features=(),
        backend="eager",
        program=ProgramInfo(size, sha256, EagerProgram.max_step_tokens),
        max_context=spec.context,
        recipe={},
        activations="fp32",
        matrices=matrices,
    )
