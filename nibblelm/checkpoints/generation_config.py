"""What generation_config.json asks for: each setting is kept, or named in a note."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import msgspec

from nibblelm.artifact.manifest import SAMPLING_KEYS, TextConfig
from nibblelm.checkpoints.config import convert
from nibblelm.checkpoints.download import ModelFiles
from nibblelm.errors import OptionError
from nibblelm.files import read_json
from nibblelm.options import Options

# The settings that change transformers' text and that nibblelm lacks, with the value that is "off".
# Limits on length and time are left out, since they belong to a request.
_UNSUPPORTED: dict[str, float] = {
    **dict.fromkeys(("encoder_repetition_penalty", "guidance_scale", "num_beams", "typical_p"), 1),
    **dict.fromkeys(("begin_suppress_tokens", "constraints", "dola_layers", "epsilon_cutoff"), 0),
    **dict.fromkeys(("eta_cutoff", "exponential_decay_length_penalty", "force_words_ids"), 0),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "min_length"), 0),
    **dict.fromkeys(("min_new_tokens", "no_repeat_ngram_size", "penalty_alpha", "top_h"), 0),
    **dict.fromkeys(("encoder_no_repeat_ngram_size", "sequence_bias", "token_healing"), 0),
    "watermarking_config": 0,
}


class _Generation(msgspec.Struct, frozen=True):
    bos_token_id: int | list[int] | None = None
    eos_token_id: int | list[int] | None = None
    pad_token_id: int | list[int] | None = None
    stop_strings: str | list[str] | None = None
    suppress_tokens: list[int] | None = None
    bad_words_ids: list[list[int]] | None = None
    do_sample: bool | None = None
    temperature: float | None = None
    top_k: int | float | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None


def with_generation_config(
    text: TextConfig, files: ModelFiles, vocab_size: int, note: Callable[[str], None]
) -> TextConfig:
    path = files.find("generation_config.json") or files.find("config.json")
    if path is None:
        if not text.stop_ids:
            raise files.missing("tokenizer_config.json that names an eos_token")
        return text
    raw, where = read_json(path, dict[str, Any]), f"{path.name} of {files.name}"
    if isinstance(inner := raw.get("text_config"), dict):  # of a model with a vision tower
        raw = inner | {key: value for key, value in raw.items() if value is not None}
    generation = convert(raw, _Generation, where)

    def with_rows(ids: list[int], use: str) -> tuple[int, ...]:
        if outside := [str(token) for token in ids if not 0 <= token < vocab_size]:
            note(f"{where} {use} {', '.join(outside)}, which the model lacks. That is passed over.")
        return tuple(dict.fromkeys(token for token in ids if 0 <= token < vocab_size))

    stop_ids = with_rows([*_listed(generation.eos_token_id), *text.stop_ids], "stops at the id")
    words = generation.bad_words_ids or []
    # As in transformers, a bad word that is a stop token is let through.
    bad_tokens = [word[0] for word in words if len(word) == 1 and word[0] not in stop_ids]
    ignored = [key for key, off in _UNSUPPORTED.items() if raw.get(key) and raw[key] != off]
    ignored += ["bad_words_ids of several tokens"] * any(len(word) > 1 for word in words)
    if ignored:
        note(f"{where} sets {', '.join(ignored)}, which nibblelm does not apply.")
    hidden = {*_listed(generation.bos_token_id), *_listed(generation.pad_token_id)}
    return replace(
        text,
        stop_ids=stop_ids,
        stop_strings=tuple(filter(None, _listed(generation.stop_strings))),
        suppressed_ids=with_rows(
            [*_listed(generation.suppress_tokens), *bad_tokens], "bans the id"
        ),
        shown_ids=tuple(token for token in text.shown_ids if token not in hidden),
        sampling=_sampling(generation, where, note),
    )


def _sampling(
    generation: _Generation, where: str, note: Callable[[str], None]
) -> dict[str, int | float]:
    sampling = valid_sampling(msgspec.structs.asdict(generation), where, note)
    return sampling | {"temperature": 0.0} if generation.do_sample is False else sampling


def valid_sampling(
    stated: Mapping[str, Any], where: str, note: Callable[[str], None]
) -> dict[str, int | float]:
    sampling = {}
    for key in SAMPLING_KEYS:
        if (value := stated[key]) is not None:
            value = max(int(value), 0) if key == "top_k" else value  # vLLM's "off" is -1
            try:
                Options.from_keywords({key: value})
                sampling[key] = value
            except OptionError as error:
                note(f"A setting in {where} is ignored: {error}")
    return sampling


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
