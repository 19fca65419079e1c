"""A model's tokenizer, and the settings for text that are scattered over the files beside it."""

from dataclasses import replace
from pathlib import Path

from sentencepiece import SentencePieceProcessor
from tokenizers import Tokenizer

from nibblelm.artifact.manifest import TextConfig
from nibblelm.checkpoints import chat_formats, tiktoken, vocabulary
from nibblelm.checkpoints.download import ModelFiles
from nibblelm.checkpoints.generation_config import with_generation_config
from nibblelm.checkpoints.tokenizer_config import (
    LLAMA,
    STANDARD_TOKENS,
    TokenizerConfig,
    read_templates,
    read_tokenizer_config,
)
from nibblelm.checkpoints.vocabulary import Note
from nibblelm.errors import NibbleError

META_SAMPLING = {"temperature": 0.6, "top_p": 0.9}  # as its reference code has them

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


def read_huggingface_text(
    files: ModelFiles, tokenizer_path: Path | None, vocab_size: int
) -> tuple[TextConfig, bytes, tuple[str, ...]]:
    """The settings, the tokenizer's file and any notes, for a model as transformers saves it."""
    path = tokenizer_path or next(filter(None, map(files.find, _TOKENIZER_FILES)), None)
    if path is None:
        raise files.missing("tokenizer.json or tokenizer.model")
    config = read_tokenizer_config(files)
    notes, templates = list(config.notes), read_templates(files, config.fields)
    if unused := sorted(templates.keys() - {"default", "tool_use"}):
        notes.append(
            f"Only the chat templates named default and tool_use are kept, and not "
            f"{', '.join(unused)}. To use another, give it with --chat-template."
        )
    text = TextConfig(
        tokenizer="huggingface",
        bos_id=None,
        stop_ids=(),
        chat_template=templates.get("default"),
        special_tokens={name: token.content for name, token in config.named.items()},
        tool_template=templates.get("tool_use"),
        omits_chat_bos=True,
    )
    text, content = _with_tokenizer(text, path, files, config, vocab_size, notes.append)
    return with_generation_config(text, files, vocab_size, notes.append), content, tuple(notes)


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
    converted, tokenizer = vocabulary.open_json(path)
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
    ), converted.encode()


def _with_tokenizer(
    text: TextConfig,
    path: Path,
    files: ModelFiles,
    config: TokenizerConfig,
    vocab_size: int,
    note: Note,
) -> tuple[TextConfig, bytes]:
    """A tokenizer.json that its configs add nothing to is kept byte for byte."""
    content, implied = None, config.implied
    if path.name == "vocab.json":
        tokenizer = vocabulary.from_merges(path, files.require("merges.txt"), config)
        has_bos = bool(config.fields.add_bos_token)
    elif path.suffix.lower() == ".json" or tiktoken.holds_ranks(path):
        content, tokenizer = vocabulary.open_json(path)
        content, has_bos = None if vocabulary.respace(tokenizer, config, note) else content, None
    else:
        data, pieces = _open_sentencepiece(path, vocab_size)
        implied = _sentencepiece_markers(pieces) | {
            "unk_token": pieces.id_to_piece(pieces.unk_id())
        }
        has_bos = config.fields.add_bos_token is not False
        if (converted := vocabulary.from_sentencepiece(pieces, config, note)) is None:
            return _with_unigram(text, path, pieces, config, note), data
        tokenizer = converted
    implied = {name: it for name, it in implied.items() if tokenizer.token_to_id(it) is not None}
    if vocabulary.add_listed_tokens(tokenizer, config, implied.values(), note) or content is None:
        content = tokenizer.to_str()

    names = implied | text.special_tokens
    ids = {name: tokenizer.token_to_id(token) for name, token in names.items()}
    bos_id = _bos_id(tokenizer, config, ids.get("bos_token"), has_bos, note)
    hidden = {names.get(name) for name in STANDARD_TOKENS}
    hidden.update(config.fields.chat_control_tokens or ())
    added = sorted(tokenizer.get_added_tokens_decoder().items())
    text = replace(
        text,
        bos_id=bos_id,
        stop_ids=tuple(it for it in [ids.get("eos_token")] if it is not None and it < vocab_size),
        special_tokens=names,
        shown_ids=tuple(
            index
            for index, token in added
            if token.special and token.content not in hidden and index < vocab_size
        ),
    )

    # Only added tokens may lie past the end of the model's table.
    rowless = {index: token.content for index, token in added if index >= vocab_size}
    learnt = tokenizer.get_vocab(with_added_tokens=False).values()
    with_rows = (index for index, _ in added if index < vocab_size)
    _check_fits(path, max((*learnt, *with_rows), default=0) + 1, vocab_size)
    if rowless:
        note(_without_rows(text, rowless, path))
        content = vocabulary.without_tokens_from(vocab_size, content)
    return text, content.encode()


def _with_unigram(
    text: TextConfig,
    path: Path,
    pieces: SentencePieceProcessor,
    config: TokenizerConfig,
    note: Note,
) -> TextConfig:
    """SentencePiece itself runs such a model, and knows no tokens but its own."""
    for token in (*config.added.values(), *config.named.values(), *config.extra):
        if pieces.id_to_piece(pieces.piece_to_id(token.content)) != token.content:
            raise NibbleError(
                f"{path} is a unigram model that lacks {token.content}. Save its tokenizer with "
                "transformers to get a tokenizer.json, which holds all of its tokens."
            )
    if config.fields.legacy is False or config.fields.add_prefix_space is False:
        note(f"{path.name} is a unigram model, so `legacy` and `add_prefix_space` are not applied.")
    names = _sentencepiece_markers(pieces) | text.special_tokens
    has_bos = config.fields.add_bos_token is not False and pieces.bos_id() >= 0
    return replace(
        text,
        tokenizer="sentencepiece",
        bos_id=pieces.bos_id() if has_bos else None,
        stop_ids=(pieces.piece_to_id(names["eos_token"]),) if "eos_token" in names else (),
        special_tokens=names,
    )


def _bos_id(
    tokenizer: Tokenizer,
    config: TokenizerConfig,
    named_id: int | None,
    has_bos: bool | None,
    note: Note,
) -> int | None:
    """What starts raw text. Where `has_bos` is None, there is a tokenizer.json to ask."""
    tokenizer.no_padding()
    tokenizer.no_truncation()
    encoding, fields = tokenizer.encode("a"), config.fields
    owners = encoding.sequence_ids  # None for what the post-processor adds
    if owners[-1:] == [None] or (fields.add_eos_token and has_bos is not None):
        note("transformers ends raw text with an EOS here. A prompt gets none, so that it goes on.")
    if owners[:2] == [None, None]:
        note("transformers starts raw text with several tokens here. A prompt gets only the first.")
    if has_bos is not None:
        return named_id if has_bos else None
    added = int(encoding.ids[0]) if owners[:1] == [None] else None
    # Such models were trained with transformers 4, whose Llama tokenizer obeyed the config.
    is_llama = (fields.tokenizer_class or "").startswith(LLAMA) and named_id is not None
    if is_llama and fields.add_bos_token is (added is None):
        note(
            f"Raw text gets {'a' if fields.add_bos_token else 'no'} BOS, as add_bos_token says and "
            "as in transformers 4. transformers 5 follows tokenizer.json, which says otherwise."
        )
        return named_id if fields.add_bos_token else None
    return added


def _without_rows(text: TextConfig, rowless: dict[int, str], path: Path) -> str:
    """A note on tokens that the model has no embedding for, unless its prompts need one."""
    source = f"{text.chat_template} {text.tool_template}"
    written = {token for name, token in text.special_tokens.items() if name in source}
    for index, token in rowless.items():
        if token in source or token in written or index == text.bos_id:
            raise NibbleError(
                f"Prompts need the token {token}, which has the id {index} beside {path}, but the "
                "model has no embedding for it. Call resize_token_embeddings before training, or "
                "give the model's own tokenizer with --tokenizer-path."
            )
    first, *others = rowless.values()
    return (
        f"The model has no embedding for the added token {first}"
        f"{f' or for {len(others)} more' if others else ''}, so a prompt spells it out as text."
    )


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


def _sentencepiece_markers(pieces: SentencePieceProcessor) -> dict[str, str]:
    ids = {"bos_token": pieces.bos_id(), "eos_token": pieces.eos_id()}
    return {name: pieces.id_to_piece(token) for name, token in ids.items() if token >= 0}
