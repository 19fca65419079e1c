"""Telling whether a constrained reply was cut short."""

import numpy as np

from nibblelm.errors import NibbleError, OptionError
from nibblelm.options import Options
from nibblelm.runtime.completion import Completion
from nibblelm.runtime.responder import Responder
from nibblelm.text.reasoning import Phase


class CutShortError(NibbleError):
    """A constrained reply has ended before its constraint did."""


class MatchChecker:
    """Asks the constraint which tokens it would allow after a reply's text."""

    def __init__(self, responder: Responder) -> None:
        self._tokenizer, self._constraints = responder.tokenizer, responder.constraints
        self._vocab_size = responder.manifest.vocab_size
        self._stop_ids = responder.manifest.text.stop_ids

    def fault(self, completion: Completion, options: Options) -> CutShortError | None:
        """Why a reply does not satisfy its constraint, if it has one."""
        if options.constraint in (None, "choices"):  # a label is always whole
            return None
        if completion.finish_reason == "length":
            # A match whose last token was the last allowed has lost nothing.
            allowed = self._allowed_after(completion.text, options)
            if allowed and allowed <= set(self._stop_ids):
                return None
            return CutShortError(
                f"The reply was cut at {len(completion.token_ids):,} tokens, before the end of its "
                f"{options.constraint}. Raise max_new_tokens or the context."
            )
        written = b"".join(map(self._tokenizer.token_bytes, completion.token_ids))
        met_stop = any(stop.encode(errors="replace") in written for stop in options.stop_strings)
        spans_thought = options.grammar is not None and completion.reasoning is not None
        if not met_stop or spans_thought:  # the text alone is then not what had to match
            return None
        if self._allowed_after(completion.text, options).isdisjoint(self._stop_ids):
            return CutShortError(
                f"A stop string cut the reply before it matched its {options.constraint}."
            )
        return None

    def _allowed_after(self, text: str, options: Options) -> set[int]:
        tokenizer, logits = self._tokenizer, np.zeros(self._vocab_size, np.float32)
        lead = "\n" if tokenizer.adds_first_space else ""  # takes the space that would be added
        tokens = tokenizer.encode_parts([lead + text])[len(tokenizer.encode(lead)) :]
        try:
            constraint = self._constraints().compile(options, Phase.ANSWER, starts_text=False)
            constraint.masker(0)(logits.data, tokens)
        except OptionError:  # no match begins with this text
            return set()
        return set(np.flatnonzero(logits == 0).tolist())
