"""Keeping a reply within a JSON schema, a regular expression or a grammar, through llguidance."""

import json
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from nibblelm.errors import OptionError
from nibblelm.runtime.options import Options
from nibblelm.runtime.reasoning import CLOSE
from nibblelm.runtime.tokenizer import Detokenizer, Tokenizer

T = TypeVar("T")

MAX_GRAMMAR_CHARACTERS = 100_000
# Given a free choice of spaces, a small model may write nothing else.
JSON_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

# llguidance compiles by recursion, and an overflow would end the process. The deepest grammars
# need about 600 bytes of stack for each character. What is not touched costs no memory.
_BASE_STACK_BYTES, _STACK_BYTES_PER_CHARACTER = 8 << 20, 2048
_stack_size_lock = threading.Lock()


class Constraint:
    """Masks one sequence's logits. Like a sampler, it may be asked twice about one position."""

    def __init__(self, matcher: LLMatcher, prompt_tokens: int, thought: Detokenizer | None) -> None:
        self._matcher = matcher
        self._start = prompt_tokens  # where the constrained text begins, as far as is known
        self._consumed: int | None = prompt_tokens  # None while the matcher is being changed
        self._thought = thought  # reads a thought that the prompt has opened, which is left free
        self._thought_end = ""

    def mask(self, logits: NDArray[np.float32], tokens: list[int]) -> None:
        while self._thought is not None:
            if self._start == len(tokens):
                return
            text = self._thought_end + self._thought.push(tokens[self._start])
            self._thought = None if CLOSE in text else self._thought
            self._thought_end, self._start, self._consumed = text[-16:], self._start + 1, None

        consumed, self._consumed = self._consumed, None
        if consumed is None:
            self._matcher.reset()
        self._matcher.consume_tokens(tokens[consumed or self._start :])
        self._consumed = len(tokens)
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():
            raise OptionError(f"The constraint could not be followed: {_cause(self._matcher)}")
        forbidden = np.unpackbits(~bits, count=len(logits), bitorder="little").view(np.bool_)
        np.putmask(logits, forbidden, -np.inf)


class ConstraintCompiler:
    """Indexes a vocabulary once, for all of a model's constraints."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, stop_ids: tuple[int, ...]) -> None:
        if not stop_ids:
            raise OptionError("This model has no stop token to end a constrained reply with.")
        self._tokenizer = tokenizer
        vocabulary = TokenizerWrapper(_Vocabulary(tokenizer, vocab_size, stop_ids))
        self._index = LLTokenizer(vocabulary, eos_token=list(stop_ids))

    def compile(self, options: Options, prompt_tokens: int, in_thought: bool) -> Constraint:
        name = options.constraint
        try:
            source = _source(options)
            stack_bytes = _BASE_STACK_BYTES + _STACK_BYTES_PER_CHARACTER * len(source)
            matcher = _with_stack(stack_bytes, lambda: self._matcher(_grammar(options, source)))
        except (TypeError, ValueError, RecursionError) as error:
            raise OptionError(f"{name} cannot be used: {error}") from None
        if matcher.is_error():
            raise OptionError(f"{name} cannot be used: {_cause(matcher)}")
        thought = Detokenizer(self._tokenizer, starts_text=False) if in_thought else None
        return Constraint(matcher, prompt_tokens, thought)

    def _matcher(self, grammar: str) -> LLMatcher:
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._index, grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()  # fails if no text can even begin
        return matcher


def _with_stack(size: int, function: Callable[[], T]) -> T:
    """Not through an executor, which refuses work once the main thread has ended."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:  # a panic in Rust is no Exception
            outcome.set_exception(error)

    with _stack_size_lock:  # the size is a setting of the process, read as a thread starts
        usual = threading.stack_size(size >> 20 << 20)  # macOS wants whole pages
        try:
            threading.Thread(target=run, daemon=True).start()
        finally:
            threading.stack_size(usual)
    return outcome.result()


def _cause(matcher: LLMatcher) -> str:
    error = matcher.get_error()
    if "NoExtension" in error:
        return "no text can satisfy it, as when a part refers only to itself."
    return error


def _source(options: Options) -> str:
    source = options.grammar if options.regex is None else options.regex
    if source is None:
        source = json.dumps(options.json_schema)
    if len(source) > MAX_GRAMMAR_CHARACTERS:
        raise ValueError(f"it is over the limit of {MAX_GRAMMAR_CHARACTERS:,} characters")
    return source


def _grammar(options: Options, source: str) -> str:
    if options.regex is not None:
        return LLMatcher.grammar_from_regex(source)
    if options.grammar is not None:
        return LLMatcher.grammar_from_lark(source)
    return LLMatcher.grammar_from_json_schema(source, JSON_LAYOUT)


class _Vocabulary:
    """A tokenizer as llguidance wants it."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, stop_ids: tuple[int, ...]) -> None:
        self.tokens = [tokenizer.token_bytes(token) for token in range(vocab_size)]
        self.eos_token_id = stop_ids[0]
        self.special_token_ids = [
            token for token, data in enumerate(self.tokens) if not data or token in stop_ids
        ]
        self._tokenizer = tokenizer
        # Texts here continue a reply, so one character goes first to take any added space.
        self._lead = "\n" if tokenizer.adds_first_space else ""
        self._lead_tokens = len(tokenizer.encode(self._lead))

    def __call__(self, data: bytes) -> list[int]:
        return self._tokenizer.encode_parts([self._lead + data.decode()])[self._lead_tokens :]
