"""A model's tokenizer, and the settings for text that are scattered over the files beside it."""

from pathlib import Path
from typing import Any

import msgspec
from sentencepiece import SentencePieceProcessor
from tokenizers import Tokenizer

from nibblelm.artifact.manifest import SAMPLING_KEYS, TextConfig, TokenId
from nibblelm.checkpoints import chat_formats, tiktoken
from nibblelm.checkpoints.config import convert
from nibblelm.checkpoints.download import ModelFiles
from nibblelm.errors import NibbleError
from nibblelm.files import read_json, read_text

SPECIAL_TOKENS = ("bos_token", "eos_token", "unk_token", "pad_token")
META_SAMPLING = {"temperature": 0.6, "top_p": 0.9}  # as its reference code has them


class _Generation(msgspec.Struct, frozen=True):
    eos_token_id: TokenId | list[TokenId] | None = None
    do_sample: bool | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None


class _AddedToken(msgspec.Struct, frozen=True):
    content: str


class _NamedTemplate(msgspec.Struct, frozen=True):
    name: str
    template: str


class _TokenizerConfig(msgspec.Struct, frozen=True):
    bos_token: str | _AddedToken | None = None
    eos_token: str | _AddedToken | None = None
    unk_token: str | _AddedToken | None = None
    pad_token: str | _AddedToken | None = None
    add_bos_token: bool = True  # read only for SentencePiece; tokenizer.json speaks for itself
    chat_template: str | list[_NamedTemplate] | None = None


def read_huggingface_text(
    files: ModelFiles, tokenizer_path: Path | None, vocab_size: int
) -> tuple[TextConfig, bytes]:
    """The settings and the tokenizer's file, for a model as transformers saves it."""
    path = tokenizer_path or files.find("tokenizer.json") or files.find("tokenizer.model")
    if path is None:
        raise files.missing("tokenizer.json or tokenizer.model")
    fields = _optional_json(files, "special_tokens_map.json")
    fields |= _optional_json(files, "tokenizer_config.json")
    config = convert(fields, _TokenizerConfig, f"tokenizer_config.json of {files.name}")
    special = {
        name: token if isinstance(token, str) else token.content
        for name in SPECIAL_TOKENS
        if (token := getattr(config, name))
    }

    is_json = path.suffix.lower() == ".json" or tiktoken.holds_ranks(path)
    if is_json:
        content, tokenizer = _open_json_tokenizer(path, vocab_size)
        bos_id = _added_bos(tokenizer)
        eos_id = tokenizer.token_to_id(special.get("eos_token", ""))
    else:
        content, pieces = _open_sentencepiece(path, vocab_size)
        if files.find("added_tokens.json"):
            raise NibbleError(
                f"{files.name} adds tokens that {path.name} lacks. Save its tokenizer with "
                "transformers to get a tokenizer.json, which holds them all."
            )
        special = _sentencepiece_markers(pieces) | special
        bos_id = pieces.bos_id() if config.add_bos_token and pieces.bos_id() >= 0 else None
        eos_id = pieces.piece_to_id(special["eos_token"]) if "eos_token" in special else None

    generation_path = files.find("generation_config.json") or files.find("config.json")
    generation = read_json(generation_path, _Generation) if generation_path else _Generation()
    stated = generation.eos_token_id
    stops = [*(stated if isinstance(stated, list) else [stated]), eos_id]
    if generation_path is None and eos_id is None:
        raise files.missing("tokenizer_config.json that names an eos_token")
    text = TextConfig(
        tokenizer="huggingface" if is_json else "sentencepiece",
        bos_id=bos_id,
        stop_ids=tuple(dict.fromkeys(stop for stop in stops if stop is not None)),
        chat_template=_chat_template(files, config),
        special_tokens=special,
        sampling=_sampling(generation),
    )
    return text, content


def read_llama2c_text(path: Path, vocab_size: int) -> tuple[TextConfig, bytes]:
    content, pieces = _open_sentencepiece(path, vocab_size)
    if pieces.bos_id() < 0:
        raise NibbleError(f"{path} has no BOS token, so it is not a llama2.c tokenizer.")
    text = TextConfig(
        tokenizer="sentencepiece",
        bos_id=pieces.bos_id(),
        # The stories were trained with only a BOS between them, so that is how one ends.
        stop_ids=tuple(stop for stop in (pieces.eos_id(), pieces.bos_id()) if stop >= 0),
        special_tokens=_sentencepiece_markers(pieces),
    )
    return text, content


def read_meta_text(path: Path, vocab_size: int) -> tuple[TextConfig, bytes]:
    """Meta states no settings. Tiktoken ranks mean Llama 3's, and SentencePiece Llama 2's."""
    if not tiktoken.holds_ranks(path):
        content, pieces = _open_sentencepiece(path, vocab_size)
        if min(pieces.bos_id(), pieces.eos_id()) < 0:
            raise NibbleError(f"{path} lacks a BOS or EOS token, so it is not a Llama's tokenizer.")
        return TextConfig(
            tokenizer="sentencepiece",
            bos_id=pieces.bos_id(),
            stop_ids=(pieces.eos_id(),),
            chat_template=chat_formats.LLAMA_2,
            special_tokens=_sentencepiece_markers(pieces),
            sampling=META_SAMPLING,
        ), content
    content, tokenizer = _open_json_tokenizer(path, vocab_size)
    if (tokens := tokenizer.get_vocab_size()) != vocab_size:  # the special ids would be wrong
        raise NibbleError(
            f"{path} has {tokens} tokens with Llama 3's special ones, but the model has "
            f"{vocab_size}. Give the model's own tokenizer, whole, with --tokenizer-path."
        )
    ids = {token.content: index for index, token in tokenizer.get_added_tokens_decoder().items()}
    stops = (tiktoken.END_OF_TEXT, tiktoken.END_OF_MESSAGE, tiktoken.END_OF_TURN)
    return TextConfig(
        tokenizer="huggingface",
        bos_id=ids[tiktoken.BOS],
        stop_ids=tuple(ids[stop] for stop in stops),
        chat_template=chat_formats.LLAMA_3,
        special_tokens={"bos_token": tiktoken.BOS, "eos_token": tiktoken.END_OF_TURN},
        sampling=META_SAMPLING,
    ), content


def _optional_json(files: ModelFiles, filename: str) -> dict[str, Any]:
    path = files.find(filename)
    return read_json(path, dict[str, Any]) if path else {}


def _open_json_tokenizer(path: Path, vocab_size: int) -> tuple[bytes, Tokenizer]:
    if tiktoken.holds_ranks(path):
        tokenizer = tiktoken.convert_ranks(path)
        content = tokenizer.to_str()
    else:
        content = read_text(path)
        try:
            tokenizer = Tokenizer.from_str(content)
        except Exception as error:  # tokenizers raises nothing more specific
            raise NibbleError(f"Cannot read the tokenizer {path}: {error}") from None
    _check_fits(path, max(tokenizer.get_vocab().values(), default=0) + 1, vocab_size)
    return content.encode(), tokenizer


def _open_sentencepiece(path: Path, vocab_size: int) -> tuple[bytes, SentencePieceProcessor]:
    pieces = SentencePieceProcessor()
    try:
        content = path.read_bytes()
        pieces.LoadFromSerializedProto(content)
    except (OSError, RuntimeError) as error:
        raise NibbleError(f"Cannot read {path} as a SentencePiece model: {error}") from None
    _check_fits(path, pieces.vocab_size(), vocab_size)
    return content, pieces


def _check_fits(path: Path, tokens: int, vocab_size: int) -> None:
    """A model's table may be padded to a round size, but a larger gap means another's tokenizer."""
    remedy = "Give the model's own tokenizer with --tokenizer-path."
    if tokens > vocab_size:
        raise NibbleError(
            f"{path} has {tokens} tokens, but the model has only {vocab_size}. {remedy}"
        )
    if vocab_size - tokens > max(1024, vocab_size // 10):
        raise NibbleError(
            f"{path} has only {tokens} tokens, but the model has {vocab_size}. {remedy}"
        )


def _added_bos(tokenizer: Tokenizer) -> int | None:
    """The token that the post-processor puts before raw text, which is what transformers obeys."""
    tokenizer.no_padding()
    tokenizer.no_truncation()
    encoding = tokenizer.encode("a")
    return int(encoding.ids[0]) if encoding.sequence_ids[:1] == [None] else None


def _sentencepiece_markers(pieces: SentencePieceProcessor) -> dict[str, str]:
    ids = {"bos_token": pieces.bos_id(), "eos_token": pieces.eos_id()}
    return {name: pieces.id_to_piece(token) for name, token in ids.items() if token >= 0}


def _chat_template(files: ModelFiles, config: _TokenizerConfig) -> str | None:
    if path := files.find("chat_template.jinja"):
        return read_text(path)
    if isinstance(config.chat_template, list):
        return {named.name: named.template for named in config.chat_template}.get("default")
    return config.chat_template


def _sampling(generation: _Generation) -> dict[str, int | float]:
    stated = {
        key: value for key in SAMPLING_KEYS if (value := getattr(generation, key)) is not None
    }
    return stated | {"temperature": 0.0} if generation.do_sample is False else stated
