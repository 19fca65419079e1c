"""Llama 3's tokenizer.model, a list of tiktoken ranks, as the tokenizer.json that runtimes read."""

import re
from base64 import b64decode
from codecs import BOM_UTF8
from pathlib import Path

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors

from nibblelm.errors import NibbleError
from nibblelm.text.tokenizer import BYTE_OF

# The file holds neither the pattern that cuts text into words nor the special tokens.
WORD_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
BOS, END_OF_TEXT = "<|begin_of_text|>", "<|end_of_text|>"
END_OF_MESSAGE, END_OF_TURN = "<|eom_id|>", "<|eot_id|>"
SPECIAL_TOKENS = (  # their ids follow the last rank
    BOS,
    END_OF_TEXT,
    "<|reserved_special_token_0|>",
    "<|reserved_special_token_1|>",
    "<|finetune_right_pad_id|>",
    "<|step_id|>",
    "<|start_header_id|>",
    "<|end_header_id|>",
    END_OF_MESSAGE,
    END_OF_TURN,
    "<|python_tag|>",
    "<|image|>",
    *(f"<|reserved_special_token_{number}|>" for number in range(2, 246)),
)
_CHARACTER_OF = {byte: character for character, byte in BYTE_OF.items()}


def holds_ranks(path: Path) -> bool:
    """SentencePiece's file has the same name, and is binary."""
    with path.open("rb") as file:
        start = file.read(256).removeprefix(BOM_UTF8)
    return re.match(rb"\s*[A-Za-z0-9+/]+=* \d+\s", start) is not None


def convert_ranks(path: Path) -> Tokenizer:
    ranks = _read_ranks(path)
    merges = [pair for token in ranks if (pair := _last_merge(token, ranks))]
    # As in tiktoken, a word that is a token stays one, whether or not merges lead to it.
    tokenizer = Tokenizer(models.BPE(ranks, merges, ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(WORD_PATTERN), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([AddedToken(token, special=True) for token in SPECIAL_TOKENS])
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{BOS} $A", special_tokens=[(BOS, len(ranks))]
    )
    return tokenizer


def _read_ranks(path: Path) -> dict[str, int]:
    """In order of rank, with each token spelt a character to a byte, as byte-level BPE does."""
    ranks = {}
    for number, line in enumerate(path.read_bytes().removeprefix(BOM_UTF8).splitlines(), 1):
        if not line.strip():
            continue
        try:
            token, rank = line.split()
            spelling = b64decode(token, validate=True).decode("latin-1").translate(_CHARACTER_OF)
            ranks[spelling] = int(rank)
        except ValueError:
            raise NibbleError(
                f"Line {number} of {path} is not a token and its rank. Download it again."
            ) from None
    if sorted(ranks.values()) != list(range(len(ranks))) or BYTE_OF.keys() - ranks.keys():
        raise NibbleError(f"{path} lacks some of its tokens. Download it again.")
    return dict(sorted(ranks.items(), key=lambda item: item[1]))


def _last_merge(token: str, ranks: dict[str, int]) -> tuple[str, str] | None:
    """The two parts that tiktoken joins into this token, if it ever does.

    A token's bytes merge in the same order in any text, so no other pair needs listing.
    """
    parts, never = list(token), len(ranks)
    while len(parts) > 2:
        rank, at = min(
            (ranks.get(parts[at] + parts[at + 1], never), at) for at in range(len(parts) - 1)
        )
        if rank == never:
            return None
        parts[at : at + 2] = [parts[at] + parts[at + 1]]
    return (parts[0], parts[1]) if len(parts) == 2 else None
