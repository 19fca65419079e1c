"""From a row of logits to the next token."""

import struct
from collections.abc import Callable
from functools import partial

from nibblelm import _native
from nibblelm.errors import NibbleError
from nibblelm.host import native_section
from nibblelm.options import Options
from nibblelm.runtime.completion import TokenLogprob
from nibblelm.runtime.programs.program import Logits

Mask = Callable[[Logits, list[int]], None]  # sets forbidden logits to -inf


class Sampler:
    """Serves one sequence. Asked twice about one position it answers alike, so steps can repeat."""

    def __init__(
        self, options: Options, prompt_tokens: int, vocab_size: int, mask: Mask | None = None
    ) -> None:
        self._mask = mask
        self._native = _native.Sampler(
            prompt_tokens,
            vocab_size,
            temperature=float(options.temperature),
            top_k=min(int(options.top_k), vocab_size),
            top_p=float(options.top_p),
            min_p=float(options.min_p),
            repetition_penalty=float(options.repetition_penalty),
            presence_penalty=float(options.presence_penalty),
            frequency_penalty=float(options.frequency_penalty),
            seed_words=None if options.seed is None else _words(int(options.seed)),
        )
        self._prompt_tokens = prompt_tokens
        self._bias = None
        if options.logit_bias:
            with native_section():
                from nibblelm.runtime.engine.logit_options import LogitBias

            self._bias = LogitBias(options.logit_bias, vocab_size)
        self.logprobs: list[TokenLogprob] | None = None  # one for each new token
        if options.logprobs is not None:
            with native_section():
                from nibblelm.runtime.engine.logit_options import logprob

            self._logprob = partial(logprob, top_count=int(options.logprobs))
            self.logprobs = []

    def sample(self, logits: Logits, tokens: list[int]) -> int:
        """The token that follows `tokens`. Overwrites `logits`."""
        untouched = b"" if self.logprobs is None else logits.tobytes()
        self._native.penalize(logits, tokens)
        if self._bias is not None:
            self._bias.add_to(logits)
        if self._mask is not None:
            self._mask(logits, tokens)
        token = self._native.draw(logits, len(tokens))
        if token < 0:
            raise NibbleError(
                f"The logits after {len(tokens)} tokens are not finite. Either the model's "
                "arithmetic overflowed or the artifact is damaged: export it again."
            )
        if self.logprobs is not None:
            index = len(tokens) - self._prompt_tokens
            self.logprobs[index:] = [self._logprob(untouched, token)]
        return token


def _words(seed: int) -> list[int]:
    """Its digits in base 2**32, the lowest first."""
    size = -(-seed.bit_length() // 32)
    return list(struct.unpack(f"<{size}I", seed.to_bytes(4 * size, "little")))
