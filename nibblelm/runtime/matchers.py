"""llguidance's matchers for one vocabulary: compiling them, and bounding what they cost."""

import re
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any
from weakref import ref

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from nibblelm.errors import OptionError
from nibblelm.runtime.grammar_trial import plain_tokenizer
from nibblelm.runtime.host import native_section
from nibblelm.runtime.reasoning import CLOSE

TokenSet = NDArray[np.bool_]  # one flag for each token of the vocabulary

LIMITS = LLParserLimits(
    initial_lexer_fuel=1_000_000,
    step_lexer_fuel=200_000,
    max_lexer_states=250_000,
    max_items_in_row=2_000,
    step_max_items=50_000,
    max_grammar_size=500_000,
    verbose_errors=False,
)
MAX_MASK_SECONDS = 0.5  # of CPU time
MAX_POOL_BYTES = 256 << 20

# A matcher keeps every lexer state that it has built, and does not tell its size. But it cannot
# fill memory without spending CPU time, at about these rates for the costliest patterns.
_MASKING_BYTES_PER_SECOND, _COPYING_BYTES_PER_SECOND = 200 << 20, 2 << 30
_TOKENS_PER_REFUEL = 256  # consuming tokens spends the lexer's fuel, and only a mask renews it

_CAUSES = {  # by what llguidance says
    "NoExtension": "no text can satisfy it, as when a part refers only to itself.",
    "precomputation failed": f"it is over the limit of {LIMITS.initial_lexer_fuel:,} steps to "
    "prepare its patterns. Make them simpler.",
    "too many expressions": f"it is over the limit of {LIMITS.step_lexer_fuel:,} steps to match "
    "one token. Use fewer nested or overlapping repetitions.",
    "schema too large": "it is over the limit of 50,000 parts, once allOf and $ref are expanded.",
    "too many states": f"it is over the limit of {LIMITS.max_lexer_states:,} lexer states.",
}


class Vocabulary:
    """What each token adds to a reply's text, and llguidance's index of that."""

    def __init__(self, pieces: list[bytes], stop_ids: tuple[int, ...]) -> None:
        self.pieces = pieces = [b"" if at in stop_ids else it for at, it in enumerate(pieces)]
        self.space = len(pieces)  # one more token, since a model's own may have no lone space
        special_ids = [token for token, piece in enumerate(pieces) if not piece]
        tokenizer: Any = plain_tokenizer([*pieces, b" "], special_ids, stop_ids[0])
        self.index = LLTokenizer(tokenizer, eos_token=list(stop_ids))

        texts = [piece.decode(errors="replace") for piece in pieces]
        self.blank = _flags(text.isspace() for text in texts)
        self.spaced = _flags(text[:1] == " " for text in texts)
        self.starts_blank = _flags(text[:1].isspace() for text in texts)
        self.indented = _flags(text.removeprefix(" ")[:1].isspace() for text in texts)
        self.starts_tag = _flags(text[:1] == "<" for text in texts)
        # For each start of the tag that closes a thought, the tokens that end it and write on.
        closers = [(token, text) for token, text in enumerate(texts) if re.search(r">\s*\S", text)]
        self.overrunning = {
            start.encode(): [at for at, it in closers if (start + it).partition(CLOSE)[2].strip()]
            for start in (CLOSE[:length] for length in range(len(CLOSE)))
        }


class CompiledGrammar:
    """A `spaced_grammar`, which any number of replies share. Its own matcher never moves."""

    def __init__(self, option: str, grammar: str, vocabulary: Vocabulary) -> None:
        self.option = option
        self._vocab_size = len(vocabulary.pieces)
        self.matcher = LLMatcher(vocabulary.index, grammar, log_level=0, limits=LIMITS)
        self.spaced_first_tokens = self.next_tokens(self.matcher)
        after_space = self.matcher.deep_copy()
        after_space.consume_token(vocabulary.space)
        self.first_tokens = self.next_tokens(after_space)

    def next_tokens(self, matcher: LLMatcher) -> TokenSet:
        with native_section():
            bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        if matcher.is_error():
            error = matcher.get_error().removesuffix("<non-verbose/>").strip()
            raise self.refusal(next((it for key, it in _CAUSES.items() if key in error), error))
        return np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(np.bool_)

    def refusal(self, cause: str) -> OptionError:
        return OptionError(f"{self.option} cannot be used: {cause}")


@dataclass
class _Copy:
    matcher: LLMatcher
    size: float  # in bytes, estimated
    consumed: int = 0  # tokens


class MatcherPool:
    """The matchers of a model's replies, within one budget however many replies there are.

    A reply's matcher is only a cache: a fresh copy catches up from the reply's tokens.
    """

    def __init__(self) -> None:
        self._copies: dict[ref[object], _Copy] = {}

    def next_tokens(self, reply: object, grammar: CompiledGrammar, tokens: list[int]) -> TokenSet:
        began = time.thread_time()
        # It is out of the pool while it changes, so no interrupt can leave it half changed.
        copy = self._copies.pop(ref(reply), None)
        if copy is None:
            matcher = grammar.matcher.deep_copy()
            copy = _Copy(matcher, (time.thread_time() - began) * _COPYING_BYTES_PER_SECOND)
        while True:
            if batch := tokens[copy.consumed : copy.consumed + _TOKENS_PER_REFUEL]:
                copy.matcher.consume_tokens(batch)
                copy.consumed += len(batch)
            allowed = grammar.next_tokens(copy.matcher)
            seconds = time.thread_time() - began
            if seconds > MAX_MASK_SECONDS:
                raise grammar.refusal(
                    f"it is over the limit of {MAX_MASK_SECONDS} seconds to match one token."
                )
            if copy.consumed == len(tokens):
                break
        copy.size += seconds * _MASKING_BYTES_PER_SECOND
        self._keep(reply, copy)
        return allowed

    def _keep(self, reply: object, copy: _Copy) -> None:
        copies = {owner: it for owner, it in self._copies.copy().items() if owner() is not None}
        copies[ref(reply)] = copy
        while sum(it.size for it in copies.values()) > MAX_POOL_BYTES:
            del copies[max(copies, key=lambda owner: copies[owner].size)]
        self._copies = copies


def _flags(values: Iterable[bool]) -> TokenSet:
    return np.fromiter(values, np.bool_)
