"""A GGUF file's vocabulary as a tokenizer.json."""

import json
from collections import Counter
from dataclasses import dataclass
from typing import Literal

from gguf import TokenType

from nibblelm.checkpoints.gguf.metadata import Metadata
from nibblelm.checkpoints.sentencepiece_json import SPACE, Json, merges_by_score, replacement
from nibblelm.checkpoints.tiktoken import WORD_PATTERN
from nibblelm.checkpoints.vocabulary import MARKED_WORD_PATTERN, QWEN_WORD_PATTERN, Note
from nibblelm.errors import NibbleError

CONTROL_TYPES = (TokenType.CONTROL, TokenType.UNKNOWN)

_ADDED_TYPES = (*CONTROL_TYPES, TokenType.USER_DEFINED)
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _cased_words(ending: str, digits: str) -> str:
    """A pattern that starts a new word at a capital."""
    words = (rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}{a}{_LOWER}{b}{ending}" for a, b in ("*+", "+*"))
    return "|".join((*words, digits, r" ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"))


@dataclass(frozen=True)
class PreTokenizer:
    """What a name in `tokenizer.ggml.pre` stands for."""

    pattern: str | None = None  # of a word; None is GPT-2's
    splits_digits: bool = False
    keeps_whole_words: bool = False  # a word that is a token stays one, whatever the merges say
    adds_bos: bool = False  # unless the file says otherwise


_PRE_TOKENIZERS = {
    "gpt-2 phi-2 granite-docling": PreTokenizer(),
    "smollm starcoder refact": PreTokenizer(splits_digits=True),
    "llama-bpe llama3 llama-v3 falcon3 lfm2": PreTokenizer(
        WORD_PATTERN, keeps_whole_words=True, adds_bos=True
    ),
    "smaug-bpe dbrx": PreTokenizer(WORD_PATTERN),
    "qwen2 deepseek-r1-qwen": PreTokenizer(QWEN_WORD_PATTERN),
    "qwen35": PreTokenizer(MARKED_WORD_PATTERN),
    "tekken": PreTokenizer(_cased_words("", r"\p{N}"), keeps_whole_words=True, adds_bos=True),
    "gpt-4o": PreTokenizer(_cased_words("(?i:'s|'t|'re|'ve|'m|'ll|'d)?", r"\p{N}{1,3}")),
}
PRE_TOKENIZERS = {name: it for names, it in _PRE_TOKENIZERS.items() for name in names.split()}


@dataclass(frozen=True)
class Vocabulary:
    keys: Metadata  # those of tokenizer.ggml
    kind: str  # llama for SentencePiece, gpt2 for byte-level BPE, or gemma4
    pre_tokenizer: PreTokenizer | None  # only for gpt2
    tokens: list[str]
    types: list[int]

    @classmethod
    def read(cls, keys: Metadata) -> "Vocabulary":
        kind, pre = keys.get("model", str), keys.get("pre", str, "default")
        remedy = "Give the model's tokenizer.json with --tokenizer-path."
        if kind not in ("llama", "gpt2", "gemma4"):
            raise NibbleError(
                f"{keys.where} has the tokenizer {kind!r}, and nibblelm reads llama, gpt2 and "
                f"gemma4. {remedy}"
            )
        if kind == "gpt2" and pre not in PRE_TOKENIZERS:
            raise NibbleError(
                f"{keys.where} has the pre-tokenizer {pre!r}, so nibblelm cannot tell how it cuts "
                f"text into words. Known: {', '.join(sorted(PRE_TOKENIZERS))}. {remedy}"
            )
        listed = enumerate(keys.get("tokens", list[str]))
        tokens = [token or f"[EMPTY_{index}]" for index, token in listed]  # as in llama.cpp
        types = keys.get("token_type", list[int], [TokenType.NORMAL] * len(tokens))
        if len(set(tokens)) < len(tokens):
            [(twice, _)] = Counter(tokens).most_common(1)
            raise NibbleError(f"{keys.where} has the token {twice!r} twice. {remedy}")
        _require_one_each(keys, "token_type", len(types), len(tokens))
        return cls(keys, kind, PRE_TOKENIZERS[pre] if kind == "gpt2" else None, tokens, types)

    def as_json(self, adds_space: bool, strips_after: set[int], note: Note) -> str:
        """`adds_space` holds if the file is silent. `strips_after` take the spaces after them."""
        added = [
            {
                "id": index,
                "content": self.tokens[index],
                "special": kind in CONTROL_TYPES,
                "rstrip": index in strips_after,
                **dict.fromkeys(("single_word", "lstrip", "normalized"), False),
            }
            for index, kind in enumerate(self.types)
            if kind in _ADDED_TYPES
        ]
        ids = {token: index for index, token in enumerate(self.tokens[: self._learnt_count()])}
        merges = self._ranked_merges(note) if self.kind == "llama" else self._listed_merges(ids)
        adds_space = self.keys.get("add_space_prefix", bool, adds_space) and self.kind == "llama"
        file = _byte_level(it) if (it := self.pre_tokenizer) else self._pieces(adds_space)
        if self.keys.get("normalizer.nfc", bool, False):
            file["normalizer"].insert(0, {"type": "NFC"})
        steps = file["normalizer"]
        file["normalizer"] = {"type": "Sequence", "normalizers": steps} if steps else None
        file["model"] |= {"type": "BPE", "vocab": ids, "merges": merges}
        return json.dumps({"version": "1.0", "added_tokens": added, **file}, ensure_ascii=False)

    def _learnt_count(self) -> int:
        """The tokens before those that were appended, and before the padding that ends them."""
        count = len(self.types)
        for ending in ((TokenType.UNUSED,), _ADDED_TYPES):
            while count and self.types[count - 1] in ending:
                count -= 1
        return count

    def _listed_merges(self, ids: dict[str, int]) -> list[tuple[str, str]]:
        """Those that can ever apply. A merge is two tokens with a space between them."""
        cuts = ((merge, merge.find(" ", 1)) for merge in self.keys.get("merges", list[str]))
        pairs = ((merge[:cut], merge[cut + 1 :]) for merge, cut in cuts)
        return [(a, b) for a, b in pairs if a in ids and b in ids and a + b in ids]

    def _ranked_merges(self, note: Note) -> list[tuple[str, str]]:
        scores = self.keys.get("scores", list[float])
        _require_one_each(self.keys, "scores", len(scores), len(self.tokens))
        pieces = [index for index, kind in enumerate(self.types) if kind == TokenType.NORMAL]
        if len({scores[index] for index in pieces}) == 1:
            note(
                f"{self.keys.where} gives all tokens one score, so it has lost the order of its "
                "merges. The tokens' own order stands in for it, unlike in llama.cpp."
            )
            scores = [-index for index in range(len(scores))]
        return merges_by_score({self.tokens[index]: scores[index] for index in pieces})

    def _pieces(self, adds_space: bool) -> Json:
        """SentencePiece's way: spaces are marked, and an unknown character is spelt in bytes."""
        schemes = Literal["always", "first", "never"]
        scheme = self.keys.get("metaspace.prepend_scheme", schemes, None)
        steps, splitter = [replacement(" ", SPACE)], None
        if scheme == "first" and adds_space:
            splitter = {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme}
            steps, splitter = [], splitter | {"split": False}
        elif adds_space := adds_space and scheme != "never":
            steps.insert(0, {"type": "Prepend", "prepend": SPACE})
        decoders = [replacement(SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
        decoders += [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] * adds_space
        unknown = "<unk>" if "<unk>" in self.tokens else None
        return {
            "normalizer": steps,
            "pre_tokenizer": splitter,
            "decoder": {"type": "Sequence", "decoders": decoders},
            "model": {"byte_fallback": True, "unk_token": unknown, "fuse_unk": True},
        }


def _byte_level(pre: PreTokenizer) -> Json:
    to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    steps: list[Json] = [{"type": "Digits", "individual_digits": True}] if pre.splits_digits else []
    if pre.pattern:
        words = {"pattern": {"Regex": pre.pattern}, "behavior": "Isolated", "invert": False}
        steps.append({"type": "Split", **words})
    steps.append(to_bytes | {"use_regex": pre.pattern is None})
    return {
        "normalizer": [],
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "decoder": to_bytes,
        "model": {"ignore_merges": pre.keeps_whole_words},
    }


def _require_one_each(keys: Metadata, key: str, entries: int, tokens: int) -> None:
    if entries != tokens:
        raise NibbleError(
            f"{keys.prefix}{key} of {keys.where} has {entries} entries for {tokens} tokens."
        )
