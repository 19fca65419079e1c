"""The Python interface: load an artifact, then generate from it."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from nibblelm.errors import NibbleError
from nibblelm.runtime.artifact import Artifact
from nibblelm.runtime.capacity import choose_capacity
from nibblelm.runtime.completion import Completion, Stream
from nibblelm.runtime.drafters import choose_drafter
from nibblelm.runtime.engine import Engine, Span
from nibblelm.runtime.manifest import Manifest
from nibblelm.runtime.many import BATCH_SIZE, Job, complete_in_order
from nibblelm.runtime.options import Options, check_integer
from nibblelm.runtime.profile import Profile, measuring
from nibblelm.runtime.program import Program
from nibblelm.runtime.prompts import Prompt, PromptEncoder, is_chat
from nibblelm.runtime.reasoning import OPEN, Phase, ReasoningSplitter
from nibblelm.runtime.reply import Reply
from nibblelm.runtime.requests import Generation, Scoring
from nibblelm.runtime.sampler import Sampler
from nibblelm.runtime.speculation import Drafter, Drafts, Speculator
from nibblelm.runtime.stops import StopFilter
from nibblelm.runtime.threads import choose_threads
from nibblelm.runtime.tokenizer import Detokenizer, Tokenizer, open_tokenizer

if TYPE_CHECKING:
    from nibblelm.runtime.constraint import ConstraintCompiler


class Model:
    """A loaded artifact, from `load`. Several threads may call it at once, and are batched."""

    def __init__(
        self,
        manifest: Manifest,
        program: Program,
        tokenizer: Tokenizer,
        threads: int,
        context: int,
        cache_tokens: int | None = None,
        drafter: Drafter | None = None,
    ) -> None:
        self.manifest = manifest
        self.threads = threads
        self.context = context
        self.kernels = program.kernels
        self.kv_cache = program.kv_cache
        self._tokenizer = tokenizer
        self._prompts = PromptEncoder(tokenizer, manifest.text, manifest.vocab_size, context)
        self._speculator = None if drafter is None else Speculator(drafter)
        self._engine = Engine(program, cache_tokens or context, self._speculator)

    @property
    def drafts(self) -> Drafts | None:
        """How many tokens have been guessed since loading, and accepted. None if it never does."""
        return None if self._speculator is None else self._speculator.drafts

    def generate(self, prompt: Prompt, **options: Any) -> Completion:
        """Continue a string or token ids, or answer a list of {"role", "content"} messages.

        The options are max_new_tokens, temperature, top_k, top_p, min_p, repetition_penalty,
        presence_penalty, frequency_penalty, logit_bias, logprobs, seed, stop, ignore_eos,
        json_schema, regex, grammar and template_args.
        """
        stream = self.stream(prompt, **options)
        try:
            deque(stream, maxlen=0)
        finally:
            stream.close()
        return stream.completion

    def stream(self, prompt: Prompt, **options: Any) -> Stream:
        """As `generate`, piece by piece. Arguments are checked now; work starts on first read."""
        return Stream(self.make_reply(prompt, options).follow())

    def generate_many(
        self, prompts: Iterable[Prompt], *, batch_size: int = BATCH_SIZE, **options: Any
    ) -> Iterator[Completion]:
        """What `generate` gives for each prompt, in order, with `batch_size` running at once."""
        if isinstance(prompts, str):
            raise NibbleError("generate_many takes a list of prompts, not one string.")
        Options.from_keywords(options)
        jobs = ((prompt, options) for prompt in prompts)
        with closing(self.generate_each(jobs, batch_size=batch_size)) as results:
            for result in results:
                if isinstance(result, NibbleError):
                    raise result
                yield result

    def generate_each(
        self, jobs: Iterable[Job | NibbleError], *, batch_size: int = BATCH_SIZE
    ) -> Generator[Completion | NibbleError, None, None]:
        """As `generate_many`, for (prompt, options) pairs. Errors are yielded, not raised."""
        return complete_in_order(self._engine, self.make_reply, jobs, batch_size)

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

    def prompt_ids(
        self, prompt: Prompt, template_args: Mapping[str, Any] | None = None
    ) -> list[int]:
        """The ids that `generate` would start from."""
        return self._prompts.encode(prompt, template_args)

    def profile(self) -> AbstractContextManager[Profile]:
        """Measure where the time in a `with` block goes."""
        return measuring(self._engine)

    def watch(self, watcher: Callable[[list[Span]], None]) -> AbstractContextManager[None]:
        """Within a `with` block, tell `watcher` which positions each step wrote."""
        return self._engine.watch(watcher)

    def token_bytes(self, token_id: int) -> bytes:
        """What a token adds to a text, which may be part of a character. A control token: b""."""
        return self._tokenizer.token_bytes(token_id)

    def run_until(self, ready: Callable[[], bool]) -> None:
        """Move all started replies on. Not public: it and `make_reply` are for the server."""
        self._engine.run_until(ready)

    def make_reply(self, prompt: Prompt, options: Mapping[str, Any]) -> Reply:
        """Check, tokenize and compile all that a reply needs, without starting it."""
        settings = Options.from_keywords(options)
        ids = self.prompt_ids(prompt, settings.template_args)
        phase, mask = Phase.THOUGHT if self._opens_thought(ids) else Phase.START, None
        starts_text = is_chat(prompt) or not any(map(self._tokenizer.token_bytes, ids))
        if settings.constraint:
            mask = self._constraints.compile(settings, len(ids), phase is Phase.THOUGHT).mask
            # The text must be all that matched, unless a grammar lets it open with a thought.
            if phase is Phase.START and settings.grammar is None:
                phase, starts_text = Phase.ANSWER, False
        limit = self.context if settings.max_new_tokens is None else int(settings.max_new_tokens)
        request = Generation(
            ids,
            Sampler(settings, len(ids), self.manifest.vocab_size, mask),
            max_length=min(len(ids) + limit, self.context),
            stop_ids=frozenset(() if settings.ignore_eos else self.manifest.text.stop_ids),
        )
        return Reply(
            self._engine,
            request,
            Detokenizer(self._tokenizer, starts_text),
            ReasoningSplitter(phase),
            StopFilter(settings.stop_strings),
        )

    def _opens_thought(self, ids: list[int]) -> bool:
        """Some templates write the opening tag themselves, and a line break after it."""
        ending = map(Detokenizer(self._tokenizer, starts_text=False).push, ids[-len(OPEN) - 2 :])
        return "".join(ending).rstrip().endswith(OPEN)

    @cached_property
    def _constraints(self) -> ConstraintCompiler:
        from nibblelm.runtime.constraint import ConstraintCompiler

        manifest = self.manifest
        return ConstraintCompiler(self._tokenizer, manifest.vocab_size, manifest.text.stop_ids)


def load(
    path: str | os.PathLike[str],
    *,
    threads: int | None = None,
    context: int | None = None,
    cache_size: float | None = None,
    kv_cache: str | None = None,
    chat_template: str | None = None,
    speculate: bool = False,
    draft: str | os.PathLike[str] | None = None,
) -> Model:
    """Open an artifact.

    `context` is the most tokens that a prompt and its reply may add up to, `cache_size` the most
    megabytes that all sequences may hold together, and `chat_template` Jinja source to use in
    place of the model's. `kv_cache="int8"` nearly halves the cache's memory.

    `speculate` guesses tokens ahead by lookup in the context, and `draft` with a smaller artifact.
    Neither changes a reply.
    """
    threads = choose_threads(threads)
    artifact = Artifact.open(Path(path))
    manifest = artifact.manifest
    if chat_template is not None:
        manifest = replace(manifest, text=replace(manifest.text, chat_template=chat_template))
    tokenizer = open_tokenizer(manifest.text.tokenizer, artifact.read("tokenizer"))
    program = artifact.load_program(threads, kv_cache)
    capacity = choose_capacity(manifest, program, context, cache_size)
    drafter = None
    if speculate or draft is not None:
        drafter = choose_drafter(artifact, program, capacity, speculate, draft)
    return Model(manifest, program, tokenizer, program.threads, *capacity, drafter)
