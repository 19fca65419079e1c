"""The Python interface: load an artifact, then generate from it."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from copy import copy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from nibblelm.artifact.manifest import Manifest, with_template
from nibblelm.artifact.reader import Artifact
from nibblelm.errors import NibbleError
from nibblelm.host import native_section
from nibblelm.options import Options, check_integer
from nibblelm.runtime.batching import BATCH_SIZE, Job, complete_in_order
from nibblelm.runtime.capacity import choose_capacity
from nibblelm.runtime.completion import Completion, Stream
from nibblelm.runtime.engine.drafters import choose_drafter
from nibblelm.runtime.engine.loop import Engine
from nibblelm.runtime.engine.saved_prefixes import SavedPrefixes, open_saved_prefixes
from nibblelm.runtime.engine.speculation import Drafter, Drafts, Speculator
from nibblelm.runtime.programs.loading import load_program
from nibblelm.runtime.programs.program import Program
from nibblelm.runtime.responder import Responder
from nibblelm.runtime.threads import choose_threads
from nibblelm.text.compiled_tokenizer import tokenizer_of
from nibblelm.text.prompts import Prompt, PromptEncoder
from nibblelm.text.tokenizer import Tokenizer
from nibblelm.text.tools.caller import ToolCaller

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from nibblelm.runtime.async_stream import AsyncStream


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
        saved: SavedPrefixes | None = None,
    ) -> None:
        self.manifest = manifest
        self.threads = threads
        self.context = context
        self.kernels = program.kernels
        self.kv_cache = program.kv_cache
        speculator = None if drafter is None else Speculator(drafter, program.kernels)
        prompts = PromptEncoder(tokenizer, manifest.text, manifest.vocab_size, context)
        engine = Engine(program, cache_tokens or context, speculator, saved)
        tools = ToolCaller(prompts, tokenizer, manifest.text)
        self._responder = Responder(manifest, context, tokenizer, prompts, engine, tools)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Free the weights, the KV cache and the threads. Unfinished replies raise."""
        self._responder.engine.close()

    @property
    def drafts(self) -> Drafts | None:
        """Draft tokens proposed since loading, and accepted. None without speculation."""
        return self._responder.engine.drafts

    def generate(self, prompt: Prompt, **options: Any) -> Completion:
        """Continue a string or token ids, or answer a list of {"role", "content"} messages.

        The options are the fields of `nibblelm.options.Options`, which docs/python.md explains.
        """
        stream = self.stream(prompt, **options)
        try:
            deque(stream, maxlen=0)
        finally:
            stream.close()
        return stream.completion

    def stream(self, prompt: Prompt, **options: Any) -> Stream:
        """As `generate`, piece by piece. Arguments are checked now; work starts on first read."""
        reply = self._responder.make_reply(prompt, options)
        return Stream(reply.follow(), reply.cancel)

    async def agenerate(self, prompt: Prompt, **options: Any) -> Completion:
        """As `generate`, without blocking the event loop. Cancelling the task cancels the reply."""
        return await self.astream(prompt, **options)._finish()

    def astream(self, prompt: Prompt, **options: Any) -> AsyncStream:
        """As `stream`, for `async for`. Arguments are checked off the loop, so a read raises."""
        with native_section():
            from nibblelm.runtime.async_stream import AsyncStream  # which loads asyncio

        return AsyncStream(partial(self.stream, copy(prompt), **options))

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
        return complete_in_order(self._responder, jobs, batch_size)

    def logits(self, token_ids: Sequence[int], *, start: int = 0) -> NDArray[np.float32]:
        """[tokens, vocabulary] logits. Row i scores the token that follows `token_ids[i]`.

        The rows before `start` are left out, so those tokens may come from the cache.
        """
        with native_section():
            from nibblelm.runtime.engine.scoring import request_logits  # which loads NumPy

        ids = self._responder.prompts.check_ids(token_ids, reserve=0)
        check_integer("start", start, least=0)
        if start >= len(ids):
            raise NibbleError(f"start is {start:,}, but there are only {len(ids):,} tokens.")
        request, logits = request_logits(ids, self.manifest.vocab_size, int(start))
        try:
            self._responder.engine.submit(request)
            self._responder.engine.run_until(lambda: request.finished)
        finally:
            request.finished = True
        if request.error:
            raise request.error
        return logits

    def tokenize(self, text: str, *, literal: bool = False) -> list[int]:
        """The ids of `text` as a raw prompt, with a BOS if the model wants one.

        With `literal`, what spells a control token stays text.
        """
        return self._responder.prompts.encode_text(text, literal)

    def clear_cache(self) -> None:
        """Forget all cached prefixes, on disk too, so that the next prompt is computed in full."""
        self._responder.engine.clear_cache()

    def prompt_ids(
        self,
        prompt: Prompt,
        template_args: Mapping[str, Any] | None = None,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
    ) -> list[int]:
        """The ids that `generate` would start from, however far they run past the context."""
        turn = self._responder.tools.turn(prompt, Options(template_args=template_args, tools=tools))
        return turn.encoder.without_limit().encode(turn.prompt, turn.options.template_args)

    def token_bytes(self, token_id: int) -> bytes:
        """What a token adds to a text, which may be part of a character. A hidden token: b""."""
        (token_id,) = self._responder.prompts.check_ids([token_id], reserve=0)
        return self._responder.tokenizer.token_bytes(token_id)


def responder_of(model: Model) -> Responder:
    """For nibblelm's own use: what `Model` keeps out of its public face."""
    return model._responder


def load(
    path: str | os.PathLike[str],
    *,
    threads: int | None = None,
    context: int | None = None,
    cache_size: float | None = None,
    kv_cache: str | None = None,
    chat_template: str | None = None,
    speculate: bool | None = None,
    draft: str | os.PathLike[str] | None = None,
    prompt_cache: str | os.PathLike[str] | None = None,
    prompt_cache_size: float | None = None,
) -> Model:
    """Open an artifact.

    `context` is the most tokens that a prompt and its reply may add up to, `cache_size` the most
    megabytes that all sequences may hold together, and `chat_template` Jinja source to use in
    place of the model's. `kv_cache` is "fp16" or "int8", in place of the one that export chose.

    Speculative decoding looks up draft tokens in the context, wherever the file allows it, unless
    `speculate` is False. `draft` takes them from a smaller artifact. Neither changes a reply.

    `prompt_cache` is a folder in which prompts' prefixes are kept for later processes, and
    `prompt_cache_size` the most megabytes that they may take there.
    """
    threads = choose_threads(threads)
    artifact = Artifact.open(Path(path))
    text = with_template(artifact.manifest.text, chat_template)
    manifest = replace(artifact.manifest, text=text)
    tokenizer = tokenizer_of(artifact)
    program = load_program(artifact, threads, kv_cache)
    capacity = choose_capacity(manifest, program, context, cache_size)
    drafter = choose_drafter(artifact, program, capacity, speculate, draft)
    saved = open_saved_prefixes(manifest, program, prompt_cache, prompt_cache_size)
    return Model(manifest, program, tokenizer, program.threads, *capacity, drafter, saved)
