"""The tokens that calibration runs on: the model's own samples, or a user's file."""

import os
import random
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nibblelm.artifact.manifest import Calibration
from nibblelm.checkpoints.checkpoint import Checkpoint
from nibblelm.errors import NibbleError
from nibblelm.export.calibration_prompts import QUESTIONS, TEXTS
from nibblelm.files import JSON_SUFFIXES, read_json_lines, read_text
from nibblelm.models.spec import ModelSpec
from nibblelm.progress import Progress
from nibblelm.runtime.machine import memory_limit
from nibblelm.runtime.model import load
from nibblelm.text.prompts import Prompt, PromptEncoder, is_chat
from nibblelm.text.tokenizer import open_tokenizer

SEQUENCE_TOKENS = 256
MOST_TOKENS = 2**18  # that can be asked for. All their activations are in memory at once.
TOKENS_PER_INPUT = 16  # of the widest linear, beyond which more tokens gain little
SMALL_MODEL = 500_000_000  # parameters
QUICK_WORK = 8 * 10**12  # tokens times parameters: about five minutes of one core
SAMPLING = {"max_new_tokens": None, "temperature": 1, "top_k": 0, "top_p": 0.98, "ignore_eos": True}
CACHE_MB, BATCH_SEQUENCES = 850, 16
LEAST_TOKENS = 2048  # fewer leave most directions of a layer's inputs unseen
MAX_FILE_BYTES = 16 << 20


@dataclass(frozen=True)
class CalibrationRequest:
    text: str | os.PathLike[str] = "auto"  # auto, off or a file
    tokens: int | None = None  # None leaves it to the model's size

    def __post_init__(self) -> None:
        if self.tokens is None:
            return
        if not (isinstance(self.tokens, int) and SEQUENCE_TOKENS <= self.tokens <= MOST_TOKENS):
            raise NibbleError(
                f"--calibration-tokens must be a whole number from {SEQUENCE_TOKENS} to "
                f"{MOST_TOKENS:,}, not {self.tokens}."
            )
        if self.text == "off":
            raise NibbleError("--calibration-tokens cannot go with --calibrate off.")

    @property
    def is_plain(self) -> bool:
        """Whether it asks for nothing that would be missed in an uncalibrated export."""
        return self.text in ("auto", "off") and self.tokens is None

    def shortfall(self, done: Calibration) -> Iterator[str]:
        if self.tokens and done.tokens <= self.tokens - SEQUENCE_TOKENS:
            yield f"{self.text} has text for only {done.tokens:,} of the calibration tokens."


def default_tokens(spec: ModelSpec) -> int:
    widest = max(
        it.columns for block in spec.blocks for it in block.mixer.linears(spec.dim).values()
    )
    most = 2**15 if spec.parameters <= SMALL_MODEL else 2**14
    return min(max(TOKENS_PER_INPUT * widest, 2 * LEAST_TOKENS), most)


def quick_tokens(spec: ModelSpec) -> int:
    """For someone who is waiting for a first reply."""
    if spec.parameters <= SMALL_MODEL:
        return default_tokens(spec)
    affordable = QUICK_WORK // spec.parameters // SEQUENCE_TOKENS * SEQUENCE_TOKENS
    return min(max(affordable, 2 * LEAST_TOKENS), default_tokens(spec))


@dataclass(frozen=True)
class _Row:
    text: str | None = None
    prompt: str | None = None
    messages: list[dict[str, Any]] | None = None


def sample_tokens(
    checkpoint: Checkpoint, artifact: Path, tokens: int, progress: Progress
) -> Tensor:
    """[sequences, tokens] that `artifact`, a quick export of `checkpoint`, writes by itself."""
    encoder, length = _encoder(checkpoint), min(SEQUENCE_TOKENS, checkpoint.spec.context)
    openers = [encoder.encode(text) for text in TEXTS]
    with suppress(NibbleError):  # the model has no template, or one that refuses a lone question
        openers += [encoder.encode([{"role": "user", "content": text}]) for text in QUESTIONS]

    # Shuffled in rounds, so that any share of the sequences has all kinds of text.
    count, shuffler = tokens // length, random.Random(0)
    rounds = (shuffler.sample(openers, len(openers)) for _ in range(0, count, len(openers)))
    prompts = [opener[: length // 2] for turn in rounds for opener in turn][:count]
    jobs = ((prompt, {**SAMPLING, "seed": seed}) for seed, prompt in enumerate(prompts))
    cache_size = min(CACHE_MB, memory_limit() / 5e6)
    model = load(artifact, context=length, cache_size=cache_size, speculate=False)
    results = model.generate_each(jobs, batch_size=BATCH_SEQUENCES)

    sequences = list[list[int]]()
    for _ in progress(-(-count // BATCH_SEQUENCES), "Sampling calibration text"):
        for result in islice(results, BATCH_SEQUENCES):
            if isinstance(result, NibbleError):
                raise result
            sequences.append(prompts[len(sequences)] + result.token_ids)
    return torch.tensor(sequences)


def read_tokens(checkpoint: Checkpoint, path: Path, tokens: int) -> Tensor:
    """[sequences, tokens] spread evenly over a file of text, or of JSON Lines."""
    if not path.is_file():
        raise NibbleError(f"--calibrate takes auto, off or a file, and there is no file {path}.")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise NibbleError(
            f"{path} is over the limit of {MAX_FILE_BYTES >> 20} MiB for calibration text. "
            f"Only {tokens:,} tokens are used, so give a sample of it."
        )
    encoder, bos = _encoder(checkpoint), checkpoint.text.bos_id
    ids: list[int] = []
    for number, document in enumerate(_documents(path), 1):
        try:
            ids += _encode(encoder, document) if document else []
        except NibbleError as error:
            raise NibbleError(f"Row {number} of {path}: {error}") from None
    if len(ids) < (least := min(tokens, LEAST_TOKENS)):
        raise NibbleError(
            f"{path} holds {len(ids):,} tokens, and calibration needs at least {least:,}. "
            "Add text, or use --calibrate auto."
        )
    length = min(SEQUENCE_TOKENS, checkpoint.spec.context)
    count = min(tokens, len(ids)) // length
    starts = (index * len(ids) // count for index in range(count))
    sequences = torch.tensor([ids[start : start + length] for start in starts])
    if bos is not None:
        sequences[:, 0] = bos
    return sequences


def _encode(encoder: PromptEncoder, document: Prompt) -> list[int]:
    last: Any = document[-1]
    is_answered = is_chat(document) and last.get("role") == "assistant"
    return encoder.encode(document, {"add_generation_prompt": False} if is_answered else None)


def _documents(path: Path) -> list[Prompt | None]:
    if path.suffix.lower() not in JSON_SUFFIXES:
        return [read_text(path)]
    rows = list(read_json_lines(path, str | _Row))
    if _Row() in rows:
        raise NibbleError(
            f"Row {rows.index(_Row()) + 1} of {path} has no 'text', 'prompt' or 'messages'."
        )
    return [row if isinstance(row, str) else row.text or row.prompt or row.messages for row in rows]


def _encoder(checkpoint: Checkpoint) -> PromptEncoder:
    """One that takes a document of any length, since it is cut into sequences afterwards."""
    tokenizer = open_tokenizer(checkpoint.text.tokenizer, checkpoint.tokenizer_file)
    return PromptEncoder(tokenizer, checkpoint.text, checkpoint.spec.vocab_size, 2 * MAX_FILE_BYTES)
