"""Text to token ids and back, over a Hugging Face or a SentencePiece tokenizer."""

from __future__ import annotations

import codecs
import mmap
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cached_property, wraps
from itertools import accumulate, groupby
from operator import itemgetter
from typing import TYPE_CHECKING, ParamSpec, TypeVar

from nibblelm.errors import NibbleError
from nibblelm.host import blaming, native_section
from nibblelm.text.reasoning import THINK

if TYPE_CHECKING:
    import tokenizers

MAX_CONTROL_CHARACTERS = 256
REPLY_TAGS = (*THINK, "<tool_call>", "</tool_call>")

_PARSED_BYTES_PER_BYTE = 24  # the peak memory of parsing a tokenizer.json, with room to spare
_SPACE = "\u2581"  # how SentencePiece writes a space
_BYTE_PIECE = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# Byte-level BPE writes visible bytes as themselves, and the others as the characters from 256 on.
_VISIBLE = {*range(33, 127), *range(161, 173), *range(174, 256)}
BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {
    chr(256 + rank): byte for rank, byte in enumerate(sorted(set(range(256)) - _VISIBLE))
}

P = ParamSpec("P")
T = TypeVar("T")


def is_ordinary(token: str) -> bool:
    """Words alone, or punctuation alone, come up in any text, and so cannot mark a turn."""
    return re.fullmatch(r"[\w\s]+|[\s!-/:-@\[-`{-~]+", token) is not None


def _any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    """It matches the longest, as its one group."""
    ordered = sorted(spellings)
    return re.compile(f"({_as_tree(ordered) if ordered else '(?!)'})")


def _as_tree(spellings: list[str]) -> str:
    """As a flat list, Gemma's 6,000 numbered tokens would take a tenth of a second to compile."""
    stem = os.path.commonprefix(spellings)  # noqa: RUF071 (these are not paths)
    rests = [spelling[len(stem) :] for spelling in spellings]
    firsts: dict[str, str] = {}  # by the pattern that follows them
    for first, alike in groupby(filter(None, rests), itemgetter(0)):
        after = _as_tree([rest[1:] for rest in alike])
        firsts[after] = firsts.get(after, "") + re.escape(first)
    branches = "|".join(f"[{characters}]{after}" for after, characters in firsts.items())
    return re.escape(stem) + (f"(?:{branches}){'' if rests[0] else '?'}" if branches else "")


def unreadable(cause: str) -> NibbleError:
    return NibbleError(
        f"The artifact's tokenizer cannot be read ({cause}). Export the model again."
    )


def blaming_the_file(function: Callable[P, T]) -> Callable[P, T]:
    """Both libraries accept files that they later fail on, and with exceptions of any type."""

    @wraps(function)
    def guarded(*args: P.args, **keywords: P.kwargs) -> T:
        with native_section(), blaming(unreadable, Exception):
            return function(*args, **keywords)

    return guarded


class Tokenizer(ABC):
    """Adds no BOS or other token of its own."""

    control_ids: dict[str, int]  # by how each control token is spelt
    added_ids: dict[str, int]  # those, and the other added tokens that could mark a turn
    first_appended_id: int  # the tokens from here on were added after the vocabulary was learnt
    adds_first_space: bool  # whether encoding puts a space in front, which decoding must drop

    @abstractmethod
    def encode(self, text: str) -> list[int]:
        """Encode text, reading control tokens where it spells them."""

    @abstractmethod
    def encode_parts(self, parts: list[str | int], markers: Collection[int] = ()) -> list[int]:
        """Encode a mix of ids and text. The text yields no control token, and none of `markers`."""

    @abstractmethod
    def token_bytes(self, token: int) -> bytes:
        """What a token adds to a text: nothing, for a hidden control token or a spare id."""

    @cached_property
    def control_pattern(self) -> re.Pattern[str]:
        return _any_of(self.control_ids)

    @cached_property
    def added_pattern(self) -> re.Pattern[str]:
        return _any_of(self.added_ids)

    def split(self, text: str) -> list[str | int]:
        """Cut text at its control tokens, which become ids."""
        parts = self.control_pattern.split(text)
        return [self.control_ids[part] if at % 2 else part for at, part in enumerate(parts)]


class HuggingFaceTokenizer(Tokenizer):
    def __init__(self, data: bytes, shown_ids: Collection[int]) -> None:
        self._data, self._shown = data, frozenset(shown_ids)
        self.parsed = self._parse()
        self._added = added = self.parsed.get_added_tokens_decoder()
        self._controls = {index: token for index, token in added.items() if token.special}
        self.control_ids = {token.content: index for index, token in self._controls.items()}
        self.added_ids = self.control_ids | {
            token.content: index
            for index, token in added.items()
            if 0 < len(token.content) <= MAX_CONTROL_CHARACTERS and not is_ordinary(token.content)
        }
        self.first_appended_id = self.parsed.get_vocab_size(with_added_tokens=False)
        self._literal_copies: dict[frozenset[int], _LiteralCopy] = {}
        # Decoders nest in many ways, so ask what this one does rather than what it is.
        self._is_byte_level = self._decode("a", "\u0120a") == "a a"
        self._has_byte_pieces = self._decode("<0x41>") == "A"
        self.adds_first_space = self._decode(_SPACE + "a") == "a"

    @blaming_the_file
    def encode(self, text: str) -> list[int]:
        ids: list[int] = self.parsed.encode(text, add_special_tokens=False).ids
        return ids

    @blaming_the_file
    def encode_parts(self, parts: list[str | int], markers: Collection[int] = ()) -> list[int]:
        reserved = frozenset((*self._controls, *markers))
        if reserved not in self._literal_copies:
            tokens = {index: self._added[index] for index in reserved}
            self._literal_copies[reserved] = _LiteralCopy(self._parse(), tokens)
        return self._literal_copies[reserved].encode(parts)

    @blaming_the_file
    def token_bytes(self, token: int) -> bytes:
        piece = self.parsed.id_to_token(token)
        if piece is None or token in self._controls:
            return self._controls[token].content.encode() if piece and token in self._shown else b""
        if self._is_byte_level:
            try:
                return bytes(map(BYTE_OF.__getitem__, piece))
            except KeyError:  # an added token, which is plain text
                return str(piece).encode()
        if self._has_byte_pieces and (byte := _BYTE_PIECE.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        return self._decode("a", piece)[1:].encode()  # after a word, it keeps its leading space

    def _parse(self) -> tokenizers.Tokenizer:
        import tokenizers

        # Rust aborts the process when it cannot allocate, so ask for as much first.
        mmap.mmap(-1, _PARSED_BYTES_PER_BYTE * len(self._data) + 1, mmap.MAP_PRIVATE).close()
        tokenizer: tokenizers.Tokenizer = tokenizers.Tokenizer.from_buffer(self._data)
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    def _decode(self, *pieces: str) -> str:
        decoder = self.parsed.decoder
        return " ".join(pieces) if decoder is None else str(decoder.decode(list(pieces)))


class _LiteralCopy:
    """A tokenizer that knows some added tokens only under names that no text can guess.

    Encoding the parts one by one would not do: the spaces around such a token depend on it.
    """

    def __init__(
        self, tokenizer: tokenizers.Tokenizer, reserved: dict[int, tokenizers.AddedToken]
    ) -> None:
        from tokenizers import AddedToken

        self._tokenizer, self._reserved = tokenizer, reserved
        tokenizer.add_special_tokens([it.content for it in reserved.values() if not it.special])
        tokenizer.encode_special_tokens = True
        secret = os.urandom(16).hex()
        self._names = {index: f"<{secret}:{index}>" for index in reserved}
        tokenizer.add_tokens(
            [
                AddedToken(
                    self._names[index],
                    lstrip=token.lstrip,
                    rstrip=token.rstrip,
                    normalized=token.normalized,
                )
                for index, token in reserved.items()
            ]
        )
        vocabulary = tokenizer.get_vocab()
        self._real_ids = {vocabulary[name]: index for index, name in self._names.items()}

    def encode(self, parts: list[str | int]) -> list[int]:
        texts = [part if isinstance(part, str) else self._names[part] for part in parts]
        encoding = self._tokenizer.encode("".join(texts), add_special_tokens=False)
        tokens = encoding.ids
        if sum(it in self._real_ids for it in tokens) < sum(isinstance(it, int) for it in parts):
            return self.encode(self._spell_unread(parts, texts, encoding))
        model, ids = self._tokenizer.model, []
        for token in tokens:
            if token in self._reserved and not self._is_unknown(token):  # it is a word, too
                letters = model.id_to_token(token)
                ids += [piece.id for letter in letters for piece in model.tokenize(letter)]
            else:
                ids.append(self._real_ids.get(token, token))
        return ids

    def _spell_unread(
        self, parts: list[str | int], texts: list[str], encoding: tokenizers.Encoding
    ) -> list[str | int]:
        """Where a normalizer prepends a space, a normalized token is one only after a space."""
        tokens, spelt = encoding.ids, list(parts)
        for place, (part, end) in enumerate(zip(parts, accumulate(map(len, texts)), strict=True)):
            if isinstance(part, int):
                found = encoding.char_to_token(end - 2)
                if found is None or tokens[found] not in self._real_ids:
                    spelt[place] = self._reserved[part].content
        return spelt

    def _is_unknown(self, token: int) -> bool:
        return [piece.id for piece in self._tokenizer.model.tokenize("\U0010ffff")] == [token]


class SentencePieceTokenizer(Tokenizer):
    def __init__(self, data: bytes) -> None:
        from sentencepiece import SentencePieceProcessor

        self._model = model = SentencePieceProcessor(model_proto=data)
        self._pieces = model.get_piece_size()
        self._controls = {model.unk_id(), *filter(model.is_control, range(self._pieces))}
        self.control_ids = {model.id_to_piece(index): index for index in self._controls}
        self.added_ids, self.first_appended_id = self.control_ids, self._pieces
        self.adds_first_space = model.encode("a", out_type=str)[0].startswith(_SPACE)

    def encode(self, text: str) -> list[int]:
        return self.encode_parts(self.split(text))

    @blaming_the_file
    def encode_parts(self, parts: list[str | int], markers: Collection[int] = ()) -> list[int]:
        ids: list[int] = []
        for part in parts:
            ids += self._model.encode(part) if isinstance(part, str) else [part]
        return ids

    @blaming_the_file
    def token_bytes(self, token: int) -> bytes:
        if token >= self._pieces or token in self._controls:
            return b""
        piece: str = self._model.id_to_piece(token)
        if self._model.is_byte(token):
            return bytes.fromhex(piece[3:5])
        return piece.replace(_SPACE, " ").encode()


@blaming_the_file
def open_tokenizer(kind: str, data: bytes, shown_ids: Collection[int] = ()) -> Tokenizer:
    is_json = kind == "huggingface"
    tokenizer = HuggingFaceTokenizer(data, shown_ids) if is_json else SentencePieceTokenizer(data)
    return check_controls(tokenizer)


def check_controls(tokenizer: Tokenizer) -> Tokenizer:
    if not all(0 < len(spelling) <= MAX_CONTROL_CHARACTERS for spelling in tokenizer.control_ids):
        raise ValueError(f"a control token is empty or over {MAX_CONTROL_CHARACTERS} characters")
    return tokenizer


def reply_bytes(tokenizer: Tokenizer, token: int) -> bytes:
    """Some models have control tokens for the tags, and a reply's reader must see them."""
    tags = (tag.encode() for tag in REPLY_TAGS if tokenizer.control_ids.get(tag) == token)
    return tokenizer.token_bytes(token) or next(tags, b"")


class Detokenizer:
    """Turns tokens into text one at a time, keeping the bytes of an unfinished character."""

    def __init__(
        self, tokenizer: Tokenizer, starts_text: bool, shown: Mapping[str, int] | None = None
    ) -> None:
        """`shown` are tokens that give their text here, though a reply would hide them."""
        self._tokenizer = tokenizer
        self._shown = {token: text.encode() for text, token in (shown or {}).items()}
        self._drop_space = starts_text and tokenizer.adds_first_space
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def push(self, token: int) -> str:
        data = self._shown.get(token) or reply_bytes(self._tokenizer, token)
        if self._drop_space and data:
            data, self._drop_space = data.removeprefix(b" "), False
        return self._utf8.decode(data)

    def flush(self) -> str:
        return self._utf8.decode(b"", final=True)
