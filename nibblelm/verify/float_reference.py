"""The float model that `eval` holds an artifact to, run in bounded memory."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray

from nibblelm.checkpoints.loader import open_checkpoint
from nibblelm.checkpoints.source import ModelSource
from nibblelm.errors import NibbleError
from nibblelm.models.decoder import decoder_states, head_matrix
from nibblelm.models.device import choose_device
from nibblelm.runtime.model import Model
from nibblelm.text.prompts import PromptEncoder
from nibblelm.text.tokenizer import open_tokenizer

# So many tokens go through a layer each time it is loaded, which bounds the activations.
_PASS_TOKENS = 4096


class FloatReference:
    def __init__(self, source: ModelSource, device: str | None = None) -> None:
        self._device = choose_device(device)
        self._checkpoint = checkpoint = open_checkpoint(source)
        tokenizer = open_tokenizer(checkpoint.text.tokenizer, checkpoint.tokenizer_file)
        spec = checkpoint.spec
        self._encoder = PromptEncoder(tokenizer, checkpoint.text, spec.vocab_size, spec.context)

    def check_matches(self, model: Model, text: str, tokens: list[int]) -> None:
        """Refuse a model whose ids mean other things than the reference's."""
        if (
            model.manifest.vocab_size != self._checkpoint.spec.vocab_size
            or self._encoder.encode_text(text, literal=True) != tokens
        ):
            raise NibbleError(
                f"{self._checkpoint.name} has another vocabulary than the artifact. The reference "
                f"should be the model that it was exported from, {model.manifest.model}."
            )

    def logits(self, chunks: NDArray[np.int64], start: int) -> Iterator[NDArray[np.float32]]:
        """For each row of [chunks, T] ids, the [T - start, vocabulary] logits from `start` on."""
        head = head_matrix(self._checkpoint).to(self._device, torch.float32)
        for batch in torch.tensor(chunks).split(max(1, _PASS_TOKENS // chunks.shape[1])):
            for states in decoder_states(self._checkpoint, batch, self._device):
                yield (states[start:] @ head.T).cpu().numpy()
