"""llguidance's matchers for one vocabulary: compiling them, and bounding what they cost."""

import re
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary, ref

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from nibblelm.errors import OptionError
from nibblelm.host import native_section
from nibblelm.text.constraints.grammar_trial import MAX_STACK_BYTES, plain_tokenizer
from nibblelm.text.constraints.large_stack import call_in_thread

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
MAX_MASK_SECONDS = 1  # of CPU time
MAX_WASTED_SECONDS = 2
# A lexer keeps every state that it builds, and does not tell its size. But the costliest patterns
# fill about 200 MB in a second, so a model keeps the lexers of only this much time spent on masks.
MAX_KEPT_SECONDS = 1
# llguidance compiles by recursion, so it gets more than its trial had. Untouched stack is free.
STACK_BYTES = MAX_STACK_BYTES + (16 << 20)
_TOKENS_PER_REFUEL = 256  # consuming tokens spends the lexer's fuel, and only a mask renews it

_TOO_SLOW = f"it is over the limit of {MAX_MASK_SECONDS} second to match one token."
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

    def __init__(self, pieces: list[bytes], stop_ids: tuple[int, ...], closing: str) -> None:
        """`closing` is the tag that ends a thought."""
        self.closing = closing.encode()
        self.pieces = pieces = [b"" if at in stop_ids else it for at, it in enumerate(pieces)]
        self.space = len(pieces)  # one more token, since a model's own may have no lone space
        special_ids = [token for token, piece in enumerate(pieces) if not piece]
        # Without names, some would pass for the start of any token that a grammar gives by its id.
        named = [piece or b"<[%d]>" % token for token, piece in enumerate(pieces)]
        tokenizer: Any = plain_tokenizer([*named, b" "], special_ids, stop_ids[0])
        self.index = LLTokenizer(tokenizer, eos_token=list(stop_ids))
        self.grammars: set[ref[CompiledGrammar]] = set()  # a WeakSet is unsafe between threads

        texts = [piece.decode(errors="replace") for piece in pieces]
        self.blank = _flags(text.isspace() for text in texts)
        self.spaced = _flags(text[:1] == " " for text in texts)
        self.starts_blank = _flags(text[:1].isspace() for text in texts)
        self.indented = _flags(text.removeprefix(" ")[:1].isspace() for text in texts)
        self.starts_tag = _flags(text[:1] == "<" for text in texts)
        # For each start of the tag that closes a thought, the tokens that end it and write on.
        closers = [(token, text) for token, text in enumerate(texts) if re.search(r">\s*\S", text)]
        self.overrunning = {
            start.encode(): [at for at, it in closers if (start + it).partition(closing)[2].strip()]
            for start in (closing[:length] for length in range(len(closing)))
        }


@dataclass
class _Lexer:
    """One compilation. Copies of its matcher, even deep ones, share its states and its errors."""

    start: LLMatcher  # never moves
    # Each reply's copy, and how many tokens that has consumed.
    matchers: WeakKeyDictionary[object, tuple[LLMatcher, int]] = field(
        default_factory=WeakKeyDictionary
    )
    seconds: float = 0  # spent on masks


class CompiledGrammar:
    """A `spaced_grammar`, which any number of replies share.

    Its lexer is only a cache: it can be compiled again, and each reply catches up from its tokens.
    """

    def __init__(
        self, option: str, grammar: str, watched: list[dict[str, Any]], vocabulary: Vocabulary
    ) -> None:
        self.option, self.watched = option, watched
        self.wasted_seconds = 0.0  # on masks that failed, since it was last asked for
        self._grammar, self._vocabulary = grammar, vocabulary
        self._lexer: _Lexer | None = self._compile()
        matcher = self._lexer.start.deep_copy()
        self.spaced_first_tokens = self._mask(matcher)
        matcher.consume_token(vocabulary.space)
        self.first_tokens = self._mask(matcher)
        vocabulary.grammars.add(ref(self, vocabulary.grammars.discard))

    def next_tokens(self, reply: object, tokens: list[int]) -> TokenSet:
        """Those that may follow `tokens`, which extend the ones last given for this reply."""
        if self.wasted_seconds > MAX_WASTED_SECONDS:  # or each of many replies would take its turn
            raise self.refusal(f"it is over the limit of {MAX_WASTED_SECONDS} seconds of failures.")
        began = time.monotonic()
        with native_section():
            try:
                if lexer := self._lexer:
                    try:
                        return self._follow(lexer, reply, tokens)
                    except OptionError:
                        if self._lexer:  # otherwise it was full, perhaps of other replies' states
                            raise
                self._lexer = lexer = call_in_thread(self._compile, STACK_BYTES, wait_out=True)
                return self._follow(lexer, reply, tokens)
            except OptionError:
                if not self._lexer:
                    self.wasted_seconds += time.monotonic() - began
                raise
            finally:
                self._free_largest_lexers()

    def refusal(self, cause: str) -> OptionError:
        return OptionError(f"{self.option} cannot be used: {cause}")

    def _compile(self) -> _Lexer:
        return _Lexer(LLMatcher(self._vocabulary.index, self._grammar, log_level=0, limits=LIMITS))

    def _follow(self, lexer: _Lexer, reply: object, tokens: list[int]) -> TokenSet:
        deadline = time.thread_time() + MAX_MASK_SECONDS
        # It is taken out while it changes, so no interrupt can leave it half changed.
        is_new = reply not in lexer.matchers
        matcher, consumed = (lexer.start.deep_copy(), 0) if is_new else lexer.matchers.pop(reply)
        while True:
            began = time.thread_time()
            if batch := tokens[consumed : consumed + _TOKENS_PER_REFUEL]:
                matcher.consume_tokens(batch)
                consumed += len(batch)
            allowed = self._mask(matcher)
            if time.thread_time() > deadline:
                self._lexer = None
                raise self.refusal(_TOO_SLOW)
            if consumed == len(tokens):
                lexer.seconds += time.thread_time() - began
                lexer.matchers[reply] = matcher, consumed
                return allowed

    def _mask(self, matcher: LLMatcher) -> TokenSet:
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        if matcher.is_error():
            error = matcher.get_error().removesuffix("<non-verbose/>").strip()
            if "lexer error" in error or "panic" in error:
                self._lexer = None
            raise self.refusal(next((it for key, it in _CAUSES.items() if key in error), error))
        count = len(self._vocabulary.pieces)
        return np.unpackbits(bits, count=count, bitorder="little").view(np.bool_)

    def _free_largest_lexers(self) -> None:
        grammars = (reference() for reference in self._vocabulary.grammars.copy())
        sizes = {it: lexer.seconds for it in grammars if it and (lexer := it._lexer)}
        while sizes and sum(sizes.values()) > MAX_KEPT_SECONDS:
            largest = max(sizes, key=sizes.__getitem__)
            largest._lexer = None
            del sizes[largest]


def _flags(values: Iterable[bool]) -> TokenSet:
    return np.fromiter(values, np.bool_)
