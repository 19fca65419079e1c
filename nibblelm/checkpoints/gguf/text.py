"""A GGUF file's tokenizer, chat template, stop tokens and sampling, by llama.cpp's rules."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from gguf import TokenType

from nibblelm.artifact.manifest import TextConfig
from nibblelm.checkpoints.generation_config import valid_sampling
from nibblelm.checkpoints.gguf.metadata import Harmless, Metadata
from nibblelm.checkpoints.gguf.tokenizer import CONTROL_TYPES, Vocabulary
from nibblelm.checkpoints.vocabulary import Note
from nibblelm.errors import NibbleError
from nibblelm.text.turns import TURN_OPENERS

# A file names one EOS, and so llama.cpp also stops at any token that is spelt in one of these ways.
_ENDINGS = {
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>"),
    *("<end_of_turn>", "<eos>", "<turn|>", "<|tool_response>", "</s>", "<EOT>", "[EOT]", "[EOS]"),
    *("<|eot|>", "<end_of_utterance>", "<\uff5cend\u2581of\u2581sentence\uff5c>"),
    *("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]", "<|file_sep|>"),
    *("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
}
_STOP_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_TEMPLATE_NAMES = {"bos": "bos", "eos": "eos", "unknown": "unk", "padding": "pad", "mask": "mask"}
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}  # where the file names none
_SAMPLING = {
    "temp": "temperature",
    "penalty_repeat": "repetition_penalty",
    **{key: key for key in ("top_k", "top_p", "min_p")},
}
_HARMLESS: Harmless = {
    "normalizer.*": (False,),
    "remove_extra_whitespaces": (False,),
    **dict.fromkeys(("*_token_id", "add_*_token", "token_type_count", "clean_spaces")),
    **dict.fromkeys(("scores", "merges")),  # each kind of tokenizer reads one of them
}


def read_text(
    metadata: Mapping[str, Any], where: str, vocab_size: int, note: Note
) -> tuple[TextConfig, bytes]:
    keys = Metadata(metadata, "tokenizer.ggml.", where)
    vocabulary = Vocabulary.read(keys)
    tokens = vocabulary.tokens
    if len(tokens) > vocab_size:
        raise NibbleError(f"{where} has {len(tokens)} tokens, but embeddings for {vocab_size}.")
    named = _named_ids(vocabulary)
    stops = _stop_ids(vocabulary, named)
    vocabulary = _with_controls(vocabulary, stops)
    hidden = set(named.values())
    text = TextConfig(
        tokenizer="huggingface",
        bos_id=_bos_id(vocabulary, named),
        stop_ids=stops,
        special_tokens={
            f"{name}_token": tokens[named[role]]
            for role, name in _TEMPLATE_NAMES.items()
            if role in named
        },
        sampling=_sampling(metadata, where, note),
        suppressed_ids=tuple(
            it for it in keys.get("suppress_tokens", list[int], []) if 0 <= it < vocab_size
        ),
        shown_ids=tuple(
            index
            for index, kind in enumerate(vocabulary.types)
            if kind == TokenType.CONTROL and index not in hidden and "unused" not in tokens[index]
        ),
    )
    if keys.get("add_eos_token", bool, False):
        note("llama.cpp ends raw text with an EOS here. A prompt gets none, so that it goes on.")
    # Gemma puts no space in front of text, whether or not its file says so.
    adds_space = not metadata["general.architecture"].startswith("gemma")
    content = vocabulary.as_json(adds_space, _stripping_ids(vocabulary, metadata), note)
    keys.refuse_unread(_HARMLESS)
    return with_templates(text, metadata, where, note), content.encode()


def with_templates(
    text: TextConfig, metadata: Mapping[str, Any], where: str, note: Note
) -> TextConfig:
    keys = Metadata(metadata, "tokenizer.", where)
    if unused := sorted(set(keys.get("chat_templates", list[str], [])) - {"tool_use"}):
        note(
            f"Only the default chat template and tool_use are kept, and not {', '.join(unused)}. "
            "To use another, give it with --chat-template."
        )
    return replace(
        text,
        chat_template=keys.get("chat_template", str, None) or None,
        tool_template=keys.get("chat_template.tool_use", str, None) or None,
    )


def _named_ids(vocabulary: Vocabulary) -> dict[str, int]:
    """By their roles. As in llama.cpp, an id that the vocabulary lacks names nothing."""
    usual = _SENTENCEPIECE_IDS if vocabulary.kind == "llama" else {}
    ids = {
        role: vocabulary.keys.get(f"{role}_token_id", int, usual.get(role, -1))
        for role in (*_TEMPLATE_NAMES, *_STOP_ROLES)
    }
    return {role: index for role, index in ids.items() if 0 <= index < len(vocabulary.tokens)}


def _stop_ids(vocabulary: Vocabulary, named: Mapping[str, int]) -> tuple[int, ...]:
    tokens = vocabulary.tokens
    spelt = {token: index for index, token in enumerate(tokens) if token in _ENDINGS}
    # For Qwen and Gemma this is only a tag of HTML, which must not end a reply.
    is_marker = "bos" in named and tokens[named["bos"]] == "<s>"
    if "</s>" in spelt and not is_marker and vocabulary.types[spelt["</s>"]] != TokenType.CONTROL:
        del spelt["</s>"]
    stops = (*(named[role] for role in _STOP_ROLES if role in named), *spelt.values())
    if not stops:
        raise NibbleError(f"{vocabulary.keys.where} names no token that ends a reply.")
    return tuple(dict.fromkeys(stops))


def _with_controls(vocabulary: Vocabulary, stops: tuple[int, ...]) -> Vocabulary:
    """Older converters left some of the tokens that frame a turn as ordinary ones."""
    types = list(vocabulary.types)
    for index, token in enumerate(vocabulary.tokens):
        is_ending = token in _ENDINGS and index in stops
        if (is_ending or token in TURN_OPENERS) and types[index] not in CONTROL_TYPES:
            types[index] = TokenType.CONTROL
    return replace(vocabulary, types=types)


def _bos_id(vocabulary: Vocabulary, named: Mapping[str, int]) -> int | None:
    keys, pre = vocabulary.keys, vocabulary.pre_tokenizer
    stated = keys.get("add_bos_token", bool, pre is None or pre.adds_bos)
    if not stated and vocabulary.kind != "gemma4":  # whose first files wrongly said no
        return None
    if "bos" not in named:
        raise NibbleError(f"{keys.where} starts text with a BOS token, but names none.")
    return named["bos"]


def _stripping_ids(vocabulary: Vocabulary, metadata: Mapping[str, Any]) -> set[int]:
    """Phi-3's markers take the whitespace after them. Only the model's name tells of that."""
    if not re.search("phi-?3", str(metadata.get("general.name")), re.IGNORECASE):
        return set()
    plain = ("<unk>", "<s>", "<|endoftext|>")
    return {index for index, token in enumerate(vocabulary.tokens) if token not in plain}


def _sampling(metadata: Mapping[str, Any], where: str, note: Note) -> dict[str, int | float]:
    keys = Metadata(metadata, "general.sampling.", where)
    stated = {
        ours: keys.get(key, int if key == "top_k" else float, None)
        for key, ours in _SAMPLING.items()
    }
    if ignored := [keys.prefix + key for key in keys.unread()]:
        note(f"{where} sets {', '.join(ignored)}, which nibblelm does not apply.")
    return valid_sampling(stated, where, note)
