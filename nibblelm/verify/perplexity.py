"""How well artifacts predict a text, and how close they stay to a reference while they do.

The method is llama-perplexity's, so the figures compare with its own: the text is cut into chunks
that each start from an empty context, and only the second half of each is scored.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import repeat

import numpy as np
from numpy.typing import NDArray

from nibblelm.errors import NibbleError
from nibblelm.progress import Progress, silent
from nibblelm.runtime.model import Model
from nibblelm.verify.divergence import kl_divergence, log_softmax
from nibblelm.verify.reference import Reference

DEFAULT_CHUNKS = 8
DEFAULT_CHUNK_SIZE = 512

# Far above any real text's average, so the rest of a long file need not be tokenized.
_MAX_CHARACTERS_PER_TOKEN = 100


@dataclass(frozen=True)
class Closeness:
    perplexity: float  # the reference's own
    kl: float  # the mean of KL(reference ‖ artifact), in nats
    kl_error: float  # its standard error, taking the positions as independent
    top1_agreement: float  # the share of positions where both rank the same token first


@dataclass(frozen=True)
class TextScore:
    chunks: int
    chunk_size: int
    scored_tokens: int
    perplexity: float
    reference: Closeness | None


def score_text(
    models: Sequence[Model],
    text: str,
    *,
    reference: Reference | None = None,
    chunks: int = DEFAULT_CHUNKS,
    chunk_size: int | None = None,
    progress: Progress = silent,
) -> list[TextScore]:
    """Score each model on the first `chunks` chunks, or on as many whole ones as the text has.

    The reference runs once for all of them.
    """
    pieces = cut_text(models, text, reference, chunks, chunk_size)
    size = pieces.shape[1]
    first = first_scored(size)
    inputs, targets = pieces[:, :-1], pieces[:, first + 1 :]
    references = repeat(None) if reference is None else reference.logits(inputs, first)
    tallies = [_Tally() for _ in models]
    for index, logits in zip(progress(len(pieces), "Scoring chunks"), references, strict=False):
        expected = None if logits is None else _log_probabilities(logits, "The reference")
        for model, tally in zip(models, tallies, strict=True):
            actual = model.logits(inputs[index].tolist(), start=first)
            tally.add(targets[index], _log_probabilities(actual, "The artifact"), expected)
    return [tally.score(len(pieces), size) for tally in tallies]


def cut_text(
    models: Sequence[Model],
    text: str,
    reference: Reference | None,
    chunks: int,
    chunk_size: int | None,
) -> NDArray[np.int64]:
    """[chunks, size] token ids that mean the same to all these models, and fit their contexts."""
    context = min(it.context for it in (*models, reference) if it is not None)
    size = _choose_chunk_size(chunk_size, context)
    text = text[: chunks * size * _MAX_CHARACTERS_PER_TOKEN]
    tokens = models[0].tokenize(text, literal=True)
    if any(model.tokenize(text, literal=True) != tokens for model in models[1:]):
        raise NibbleError("The artifacts tokenize the text differently, so they do not compare.")
    if reference is not None and (
        any(model.manifest.vocab_size != reference.vocab_size for model in models)
        or reference.tokenize(text) != tokens
    ):
        raise NibbleError(
            f"{reference.name} has another vocabulary than the artifact, or tokenizes the text "
            f"differently, so KL has no meaning. Name {models[0].manifest.model} or an export of "
            "it as the reference, or compare the two with --cases alone."
        )
    return _cut(tokens, chunks, size, models[0].manifest.text.bos_id)


def first_scored(chunk_size: int) -> int:
    return chunk_size // 2


def _choose_chunk_size(asked: int | None, context: int) -> int:
    size = min(DEFAULT_CHUNK_SIZE, context) if asked is None else asked
    if not 3 <= size <= context:
        raise NibbleError(
            f"--chunk-size must be from 3 tokens to the context's {context:,}, not {size:,}."
        )
    return size


def _cut(tokens: list[int], count: int, size: int, bos_id: int | None) -> NDArray[np.int64]:
    """[chunks, size] token ids. A model that wants a BOS gets it in place of each first token."""
    count = min(count, len(tokens) // size)
    if count == 0:
        raise NibbleError(
            f"The text has {len(tokens):,} tokens, fewer than one chunk of {size:,}. "
            "Give a longer text or a smaller --chunk-size."
        )
    pieces = np.array(tokens[: count * size], np.int64).reshape(count, size)
    if bos_id is not None:
        pieces[:, 0] = bos_id
    return pieces


def _log_probabilities(logits: NDArray[np.float32], source: str) -> NDArray[np.float32]:
    if not np.isfinite(logits).all():
        raise NibbleError(f"{source} gives logits that are not finite, so it is broken.")
    return log_softmax(logits)


class _Tally:
    """One model's figures, a value for each scored position."""

    def __init__(self) -> None:
        self._losses: list[float] = []
        self._reference_losses: list[float] = []
        self._kls: list[float] = []
        self._agreements: list[bool] = []

    def add(
        self,
        targets: NDArray[np.int64],
        actual: NDArray[np.float32],
        expected: NDArray[np.float32] | None,
    ) -> None:
        rows = np.arange(len(targets))
        self._losses += (-actual[rows, targets]).tolist()
        if expected is not None:
            self._reference_losses += (-expected[rows, targets]).tolist()
            self._kls += kl_divergence(expected, actual).tolist()
            self._agreements += (expected.argmax(-1) == actual.argmax(-1)).tolist()

    def score(self, chunks: int, chunk_size: int) -> TextScore:
        closeness = None
        if self._kls:
            closeness = Closeness(
                perplexity=float(np.exp(np.mean(self._reference_losses))),
                kl=float(np.mean(self._kls)),
                kl_error=float(np.std(self._kls) / np.sqrt(len(self._kls))),
                top1_agreement=float(np.mean(self._agreements)),
            )
        perplexity = float(np.exp(np.mean(self._losses)))
        return TextScore(chunks, chunk_size, len(self._losses), perplexity, closeness)
