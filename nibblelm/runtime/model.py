"""The Python interface: load an artifact, then generate from it."""

import os
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nibblelm.errors import NibbleError
from nibblelm.runtime.artifact import Artifact
from nibblelm.runtime.completion import Completion, Stream, read_reply
from nibblelm.runtime.engine import Engine
from nibblelm.runtime.manifest import Manifest
from nibblelm.runtime.options import Options, check_integer
from nibblelm.runtime.program import Program
from nibblelm.runtime.prompts import Prompt, PromptEncoder, is_chat
from nibblelm.runtime.requests import Generation, Scoring
from nibblelm.runtime.sampler import Sampler
from nibblelm.runtime.stops import StopFilter
from nibblelm.runtime.threads import choose_threads
from nibblelm.runtime.tokenizer import Detokenizer, Tokenizer, open_tokenizer


class Model:
    """A loaded artifact, from `load`. Several threads may call it at once, and are batched."""

    def __init__(
        self, manifest: Manifest, program: Program, tokenizer: Tokenizer, threads: int, context: int
    ) -> None:
        self.manifest = manifest
        self.threads = threads
        self.context = context
        self.kernels = program.kernels
        self._tokenizer = tokenizer
        self._prompts = PromptEncoder(tokenizer, manifest.text, manifest.vocab_size, context)
        self._engine = Engine(program, cache_tokens=context)

    def generate(self, prompt: Prompt, **options: Any) -> Completion:
        """Continue a string or token ids, or answer a list of {"role", "content"} messages.

        The options are max_new_tokens, temperature, top_k, top_p, min_p, repetition_penalty,
        seed, stop and ignore_eos.
        """
        stream = self.stream(prompt, **options)
        try:
            deque(stream, maxlen=0)
        finally:
            stream.close()
        return stream.completion

    def stream(self, prompt: Prompt, **options: Any) -> Stream:
        """As `generate`, piece by piece. Arguments are checked now; work starts on first read."""
        settings = Options.from_keywords(options)
        ids = self._prompts.encode(prompt)
        limit = self.context if settings.max_new_tokens is None else int(settings.max_new_tokens)
        request = Generation(
            ids,
            Sampler(settings, len(ids), self.manifest.vocab_size),
            max_length=min(len(ids) + limit, self.context),
            stop_ids=frozenset(() if settings.ignore_eos else self.manifest.text.stop_ids),
        )
        starts_text = is_chat(prompt) or not any(map(self._tokenizer.token_bytes, ids))
        detokenizer = Detokenizer(self._tokenizer, starts_text)
        stops = StopFilter(settings.stop_strings)
        return Stream(read_reply(self._engine, request, detokenizer, stops))

    def logits(self, token_ids: Sequence[int], *, start: int = 0) -> NDArray[np.float32]:
        """[tokens, vocabulary] logits. Row i scores the token that follows `token_ids[i]`.

        The rows before `start` are left out, so those tokens may come from the cache.
        """
        ids = self._prompts.check_ids(token_ids, reserve=0)
        check_integer("start", start, least=0)
        if start >= len(ids):
            raise NibbleError(f"start is {start:,}, but there are only {len(ids):,} tokens.")
        request = Scoring(ids, self.manifest.vocab_size, int(start))
        try:
            self._engine.submit(request)
            self._engine.run_until(lambda: request.finished)
        finally:
            request.finished = True
        if request.error:
            raise request.error
        return request.logits

    def tokenize(self, text: str, *, literal: bool = False) -> list[int]:
        """The ids of `text` as a raw prompt, with a BOS if the model wants one.

        With `literal`, what spells a control token stays text.
        """
        return self._prompts.encode_text(text, literal)

    def clear_cache(self) -> None:
        """Forget all cached prefixes, so that the next prompt is computed in full."""
        self._engine.clear_cache()


def load(
    path: str | os.PathLike[str], *, threads: int | None = None, context: int | None = None
) -> Model:
    """Open an artifact. `context` is the most tokens that a prompt and its reply may add up to."""
    threads = choose_threads(threads)
    artifact = Artifact.open(Path(path))
    manifest = artifact.manifest
    if context is None:
        context = manifest.default_context
    check_integer("context", context, least=1)
    if context > manifest.max_context:
        raise NibbleError(
            f"A context of {context:,} tokens is more than this model's {manifest.max_context:,}."
        )
    tokenizer = open_tokenizer(manifest.text.tokenizer, artifact.read("tokenizer"))
    return Model(manifest, artifact.load_program(threads), tokenizer, threads, int(context))
