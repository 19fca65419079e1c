"""The tokenizer.json that a folder amounts to, once its configs have had their say."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import msgspec
from sentencepiece import SentencePieceProcessor
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from nibblelm.checkpoints import tiktoken
from nibblelm.checkpoints.sentencepiece_json import SPACE, as_tokenizer_json
from nibblelm.checkpoints.tokenizer_config import (
    GPT_2,
    LLAMA,
    QWEN_2,
    QWEN_3_5,
    ListedToken,
    TokenizerConfig,
)
from nibblelm.errors import NibbleError
from nibblelm.files import read_json, read_text
from nibblelm.text.tokenizer import is_ordinary

Note = Callable[[str], None]

QWEN_WORD_PATTERN = tiktoken.WORD_PATTERN.replace(r"\p{N}{1,3}", r"\p{N}")
MARKED_WORD_PATTERN = QWEN_WORD_PATTERN.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(
    r"[^\s\p{L}", r"[^\s\p{L}\p{M}"
)
_WORD_PATTERNS = {QWEN_2: QWEN_WORD_PATTERN, QWEN_3_5: MARKED_WORD_PATTERN}
_BYTE_LEVEL = (GPT_2, *_WORD_PATTERNS)


def open_json(path: Path) -> tuple[str, Tokenizer]:
    if tiktoken.holds_ranks(path):
        tokenizer = tiktoken.convert_ranks(path)
        return tokenizer.to_str(), tokenizer
    content = read_text(path)
    try:
        return content, Tokenizer.from_str(content)
    except Exception as error:  # tokenizers raises nothing more specific
        raise NibbleError(f"Cannot read the tokenizer {path}: {error}") from None


def from_merges(vocabulary: Path, merges: Path, config: TokenizerConfig) -> Tokenizer:
    """The two files do not say how text is cut into words. The tokenizer's class does."""
    if config.kind not in _BYTE_LEVEL:
        raise NibbleError(
            f"{vocabulary.name} and {merges.name} can be read only where tokenizer_class is "
            f"{QWEN_2} or {GPT_2}. Save the tokenizer with transformers to get a tokenizer.json."
        )
    ids, lines = read_json(vocabulary, dict[str, int]), read_text(merges).split("\n")
    pairs: list[Any] = [
        tuple(it.split()) for it in lines if it.strip() and not it.startswith("#version")
    ]
    try:
        tokenizer = Tokenizer(models.BPE(ids, pairs))
    except Exception as error:  # as above
        raise NibbleError(f"{merges} does not fit {vocabulary.name}: {error}") from None
    adds_space = bool(config.fields.add_prefix_space)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=adds_space)
    if pattern := _WORD_PATTERNS.get(config.kind):
        tokenizer.normalizer = normalizers.NFC()
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [
                pre_tokenizers.Split(Regex(pattern), "isolated"),
                pre_tokenizers.ByteLevel(add_prefix_space=adds_space, use_regex=False),
            ]
        )
    return tokenizer


def from_sentencepiece(
    pieces: SentencePieceProcessor, config: TokenizerConfig, note: Note
) -> Tokenizer | None:
    """None for a unigram model."""
    ids = range(pieces.get_piece_size())
    controls = {
        pieces.id_to_piece(it): it for it in [pieces.unk_id(), *filter(pieces.is_control, ids)]
    }
    file = as_tokenizer_json(pieces.serialized_model_proto(), controls)
    if file is None:
        return None
    steps = file["normalizer"]["normalizers"]
    adds_space = any(step["type"] == "Prepend" for step in steps)
    cleaning = [step for step in steps[:-1] if step["type"] != "Prepend"]
    is_llama = config.kind == LLAMA
    if is_llama or config.fields.legacy is False:
        file["normalizer"] = {"type": "Sequence", "normalizers": cleaning} if cleaning else None
    tokenizer = Tokenizer.from_str(json.dumps(file))
    tokenizer.decoder = _piece_decoder(adds_space)
    if is_llama:
        _space_as_llama(tokenizer, config)
        made = [file["model"]["vocab"][left + right] for left, right in file["model"]["merges"]]
        if cleaning or made != sorted(made):
            note(
                "Without a tokenizer.json, text is normalized and merged as tokenizer.model says. "
                "transformers 5 departs from that file, for example in runs of spaces."
            )
    elif config.fields.legacy is False:
        tokenizer.pre_tokenizer = _metaspace("first" if adds_space else "never")
    return tokenizer


def respace(tokenizer: Tokenizer, config: TokenizerConfig, note: Note) -> bool:
    """Put spaces in front of text as the config asks, and say whether that changed anything.

    transformers 4 and 5 both obey `add_prefix_space`. Only 5 lets `legacy` overrule the file.
    """
    asked, splitter = config.fields.add_prefix_space, tokenizer.pre_tokenizer
    if config.kind in _BYTE_LEVEL and asked and splitter is not None:
        is_sequence = isinstance(splitter, pre_tokenizers.Sequence)
        last = list(splitter)[-1] if is_sequence else splitter
        if isinstance(last, pre_tokenizers.ByteLevel) and not last.add_prefix_space:
            last.add_prefix_space = True
            return True
    if config.kind != LLAMA or tokenizer.token_to_id(SPACE) is None:
        return False
    rebuilt = Tokenizer.from_str(tokenizer.to_str()) if asked is None else tokenizer
    before = _spacing(tokenizer)
    rebuilt.normalizer = None
    _space_as_llama(rebuilt, config)
    if asked is None and _spacing(rebuilt) != before:
        note(
            "A space goes in front of text, and after a special token, as tokenizer.json says and "
            "as in transformers 4. transformers 5 goes by `legacy` instead. If the model was "
            "trained with 5, save its tokenizer with that version."
        )
    return asked is not None


def add_listed_tokens(
    tokenizer: Tokenizer, config: TokenizerConfig, implied: Iterable[str], note: Note
) -> bool:
    """Add those that only the configs list, and say whether there were any."""
    known = {it.content: it for it in tokenizer.get_added_tokens_decoder().values()}
    listed = {token.content: token for _, token in sorted(config.added.items())}
    if not config.is_current:  # added_tokens.json has no flags, so the tokenizer's own stand
        listed = {text: token for text, token in listed.items() if text not in known}
    for token in (*config.named.values(), *map(ListedToken, implied), *config.extra):
        if token.content not in known:
            # Padding with "!" must not hide every exclamation mark.
            is_text = (
                is_ordinary(token.content) and tokenizer.token_to_id(token.content) is not None
            )
            normalized = bool(token.normalized)
            plain = msgspec.structs.replace(token, special=not is_text, normalized=normalized)
            listed.setdefault(token.content, plain)
    # A normalizer that puts a space in front would put one in front of the token too.
    normalizer = tokenizer.normalizer
    prepends = normalizer is not None and normalizer.normalize_str("a") == SPACE + "a"
    tokens = [
        _added_token(it, prepends and text not in known) for text, it in listed.items() if text
    ]
    changed = [it for it in tokens if repr(it) != repr(known.get(it.content))]
    tokenizer.add_tokens(changed)
    for index, token in sorted(config.added.items()):
        if (given := tokenizer.token_to_id(token.content)) != index:
            note(
                f"{token.content} is listed with the id {index}, but gets {given}, as it does in "
                "transformers. Check that the tokenizer's files were saved together."
            )
            break
    return bool(changed)


def without_tokens_from(first_id: int, content: str) -> str:
    file = json.loads(content)
    file["added_tokens"] = [token for token in file["added_tokens"] if token["id"] < first_id]
    return json.dumps(file | {"padding": None}, ensure_ascii=False)


def _added_token(token: ListedToken, is_raw: bool) -> AddedToken:
    normalized = not token.special if token.normalized is None else token.normalized
    flags: dict[str, Any] = msgspec.structs.asdict(token) | {
        "normalized": normalized and not is_raw
    }
    return AddedToken(flags.pop("content"), **flags)


def _space_as_llama(tokenizer: Tokenizer, config: TokenizerConfig) -> None:
    adds_space = config.fields.add_prefix_space is not False
    scheme = "always" if config.fields.legacy else "first"
    tokenizer.pre_tokenizer = _metaspace(scheme if adds_space else "never")
    tokenizer.decoder = _piece_decoder(adds_space)


def _spacing(tokenizer: Tokenizer) -> list[list[int]]:
    special = "".join(it.content for it in tokenizer.get_added_tokens_decoder().values())
    return [tokenizer.encode(it, add_special_tokens=False).ids for it in ("a", f"{special}a")]


def _metaspace(scheme: str) -> pre_tokenizers.Metaspace:
    return pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)


def _piece_decoder(drops_first_space: bool) -> decoders.Sequence:
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    return decoders.Sequence([*steps, decoders.Strip(" ", 1)] if drops_first_space else steps)
