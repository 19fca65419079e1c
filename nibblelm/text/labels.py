"""The ways in which a model might write each of some labels, and how likely each label then is."""

import math
import string
import unicodedata
from collections.abc import Mapping, Sequence

import numpy as np

from nibblelm.errors import OptionError
from nibblelm.text.tokenizer import Tokenizer

Spelling = tuple[int, ...]  # token ids

_ROUNDING = 1e-7  # what float32 cannot tell from nothing, beside 1


class LabelSpeller:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._line_break = tokenizer.encode("\n")
        # For each token, whether the word before it is whole, as "neg" is not before "ative".
        pieces = map(tokenizer.token_bytes, range(vocab_size))
        self.ends_word = np.array([not _continues_word(piece) for piece in pieces])

    def spellings(self, labels: Sequence[str]) -> dict[Spelling, str]:
        """Each with its label. What is one label as it was given is never a form of another."""
        found: dict[Spelling, str] = {}
        for label in labels:
            for spelling in self._with_and_without_space(label.strip()):
                if (other := found.setdefault(spelling, label)) != label:
                    raise OptionError(f"choices has {other!r} and {label!r}, which tokenize alike.")
        for label in sorted(labels):
            for text in _other_cases(label.strip()):
                for spelling in self._with_and_without_space(text):
                    found.setdefault(spelling, label)
        return found

    def probabilities(
        self, labels: Mapping[Spelling, str], logprobs: Mapping[Spelling, float]
    ) -> dict[str, float]:
        """`logprobs` are of a reply that starts with each spelling, as whole words."""
        own: dict[Spelling, float] = dict(logprobs)
        for spelling, logprob in logprobs.items():
            # A reply that starts "New York" starts "New" too, and counts only for the longer.
            for end in reversed(range(1, len(spelling))):
                if (shorter := spelling[:end]) in own and self.ends_word[spelling[end]]:
                    rest = -math.expm1(min(logprob - own[shorter], 0))
                    own[shorter] += math.log(max(rest, _ROUNDING))
                    break
        highest, totals = max(own.values()), dict.fromkeys(labels.values(), 0.0)
        for spelling, logprob in own.items():
            totals[labels[spelling]] += math.exp(logprob - highest)
        whole = sum(totals.values())
        return {label: total / whole for label, total in totals.items()}

    def _with_and_without_space(self, text: str) -> list[Spelling]:
        return [self._continuation(text), self._continuation(f" {text}")]

    def _continuation(self, text: str) -> Spelling:
        """Its ids within a text. At the start of one, SentencePiece would add a space."""
        ids, start = self._tokenizer.encode_parts([f"\n{text}"]), len(self._line_break)
        is_apart = ids[:start] == self._line_break
        ids = ids[start:] if is_apart else self._tokenizer.encode_parts([text])
        if not ids or max(ids) >= self._vocab_size:
            raise OptionError(f"choices has {text!r}, which this model cannot write.")
        return tuple(ids)


def _continues_word(piece: bytes) -> bool:
    """Chinese, Japanese and Korean characters, which are wide, follow a word with no space."""
    first = piece.decode(errors="replace")[:1]
    return first.isalnum() and unicodedata.east_asian_width(first) != "W"


def _other_cases(text: str) -> list[str]:
    """A lone capital, as in multiple choice, has no small form: "a" is a word."""
    capitals = [text[0].upper() + text[1:], text.capitalize(), string.capwords(text)]
    return [*capitals, text.lower()] if len(text) > 1 else capitals
