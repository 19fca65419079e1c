"""The model's tokenizer, rewritten in the part of tokenizer.json that ExecuTorch reads rightly."""

import json
import re
from collections.abc import Iterator
from typing import Literal, get_args

from nibblelm.artifact.manifest import TextConfig
from nibblelm.checkpoints.sentencepiece_json import SPACE, Json, as_tokenizer_json, replacement
from nibblelm.text.tokenizer import Tokenizer
from nibblelm.text.turns import Markers, Turns

UnicodeForm = Literal["NFC", "NFD", "NFKC", "NFKD"]

# ExecuTorch can put a space before every stretch of text between added tokens, or before none.
# So a marker has this character, the word joiner, wherever the model expects no such space.
JOINER = "\u2060"

_START = "\ufdd0"  # marks a stretch's start while normalizing; no text holds a noncharacter
_SLOT = "\ufdd1"  # stands for a message
_UNICODE_FORMS = get_args(UnicodeForm)


class AppTokenizer:
    """The file that an app is given, and how the app must write its prompts for that file."""

    def __init__(self, data: bytes, config: TextConfig, tokenizer: Tokenizer) -> None:
        self.data, self.suffix = data, ".tokenizer.json"
        self.unicode_form: UnicodeForm | None = None  # which the app must bring its text into
        self._tokenizer = tokenizer
        self._added: dict[str, Json] = {}
        self._adds_space = False
        self._adds_second_space = self._read_as(" a") == b"  a"

        if config.tokenizer == "huggingface":
            original = {"added_tokens": []} | json.loads(data)
        elif (original := as_tokenizer_json(data, tokenizer.control_ids)) is None:
            self.suffix = ".tokenizer.model"
            return
        file = original | self._rewritten(original)
        if config.bos_id is not None:
            file["post_processor"] = _adding_bos(spelling(config.bos_id, tokenizer), config.bos_id)
        self._added = {token["content"]: token for token in file["added_tokens"]}
        if file != original:
            self.data = json.dumps(file, ensure_ascii=False, separators=(",", ":")).encode()

    def turns(self, turns: Turns) -> Turns:
        """The markers with which this file gives the ids that the model gets from `turns`."""

        def adapted(markers: Markers, then: str = "", follows_reply: bool = False) -> Markers:
            text = self._adapted(markers.before + _SLOT + markers.after + then, follows_reply)
            return Markers(*text.split(_SLOT)[:2])

        return Turns(
            first_user=adapted(turns.first_user),
            next_user=turns.next_user and adapted(turns.next_user, follows_reply=True),
            system=turns.system and adapted(turns.system, then=_SLOT),
        )

    def _rewritten(self, file: Json) -> Json:
        """The sections of `file` that ExecuTorch would misread, as they should be."""
        normalizers = list(_steps(file.get("normalizer"), "normalizers"))
        splitters = list(_steps(file.get("pre_tokenizer"), "pretokenizers"))
        changes: Json = {}

        # Its NFC drops accents, voicing marks and Korean vowels, and it lacks the other forms.
        forms = [step["type"] for step in normalizers if step["type"] in _UNICODE_FORMS]
        self.unicode_form = forms[-1] if forms else None
        kept = [step for step in normalizers if step["type"] not in _UNICODE_FORMS]

        marking = replacement(" ", SPACE)
        if marking in kept or any(step["type"] == "Metaspace" for step in splitters):
            self._adds_space = self._read_as("a") == b" a"
            kept = [step for step in kept if step != marking and step["type"] != "Prepend"]
            kept += [marking, *self._first_space()]
            # It decodes each token alone, so the usual `Strip` would take every word's space.
            bytes_too = [{"type": "ByteFallback"}] if file["model"].get("byte_fallback") else []
            changes["decoder"] = _sequence([replacement(SPACE, " "), *bytes_too], "decoders")
            # No merge can make or use an added token there, and runs of spaces need theirs.
            changes["added_tokens"] = [
                token for token in file["added_tokens"] if token["content"].strip(SPACE)
            ]
        if kept != normalizers or (file.get("normalizer") and not kept):
            changes["normalizer"] = _sequence(kept, "normalizers")
        if (known := [it for step in splitters for it in _known_splitters(step)]) != splitters:
            changes["pre_tokenizer"] = _sequence(known, "pretokenizers")
        return changes

    def _first_space(self) -> list[Json]:
        """Normalizers that put a space before a stretch of text, unless it starts with JOINER.

        They cannot use `^`, which ExecuTorch matches again after each match.
        """
        if not self._adds_space:
            return []
        return [
            {"type": "Prepend", "prepend": _START},
            replacement(_START + JOINER, ""),
            *([] if self._adds_second_space else [replacement(_START + SPACE, SPACE)]),
            replacement(_START, SPACE),
        ]

    def _adapted(self, text: str, follows_reply: bool) -> str:
        longest_first = sorted(self._added, key=len, reverse=True)
        # Stretches of text, with an added token between each two.
        parts = re.split(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})", text)
        for at in range(0, len(parts), 2):
            stretch, previous = parts[at], parts[at - 1] if at else None
            # ExecuTorch ignores that a token may swallow the whitespace beside it.
            if previous and self._added[previous].get("rstrip"):
                stretch = stretch.lstrip()
            if at + 1 < len(parts) and self._added[parts[at + 1]].get("lstrip"):
                stretch = stretch.rstrip()
            joined = (
                not self._read_as(previous + "a").endswith(b" a") if previous else follows_reply
            )
            parts[at] = JOINER + stretch if joined and self._would_space(stretch) else stretch
        return "".join(parts)

    def _would_space(self, stretch: str) -> bool:
        return self._adds_space and bool(stretch) and (self._adds_second_space or stretch[0] != " ")

    def _read_as(self, text: str) -> bytes:
        return b"".join(map(self._tokenizer.token_bytes, self._tokenizer.encode(text)))


def spelling(token: int, tokenizer: Tokenizer) -> str:
    """A token's text. Unlike our runtime, ExecuTorch's runner writes out control tokens too."""
    controls = (text for text, index in tokenizer.control_ids.items() if index == token)
    return next(controls, None) or tokenizer.token_bytes(token).decode(errors="replace")


def _known_splitters(step: Json) -> list[Json]:
    """ExecuTorch has no `Metaspace`, and its `Split` drops what a regex does not match."""
    if step["type"] == "Metaspace":
        return [_matches(f"{SPACE}[^{SPACE}]*|[^{SPACE}]+")] if step.get("split", True) else []
    if step["type"] == "Split" and step["behavior"] == "Isolated" and "Regex" in step["pattern"]:
        regex = step["pattern"]["Regex"]
        return [_matches(rf"{regex}|(?:(?!{regex})[\s\S])+")]
    return [step]


def _matches(regex: str) -> Json:
    return {"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated", "invert": False}


def _adding_bos(text: str, index: int) -> Json:
    """The runner's `num_bos` does nothing but switch on this step, whatever it adds."""
    single = [{"SpecialToken": {"id": text, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    return {
        "type": "TemplateProcessing",
        "single": single,
        "pair": [*single, {"Sequence": {"id": "B", "type_id": 0}}],
        "special_tokens": {text: {"id": text, "ids": [index], "tokens": [text]}},
    }


def _steps(section: Json | None, key: str) -> Iterator[Json]:
    if section and section["type"] == "Sequence":
        for step in section[key]:
            yield from _steps(step, key)
    elif section:
        yield section


def _sequence(steps: list[Json], key: str) -> Json | None:
    return {"type": "Sequence", key: steps} if steps else None
