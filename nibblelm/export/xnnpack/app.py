"""What an app needs beside the program, since the stock runner knows no template or archive."""

import json
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from nibblelm.artifact.manifest import TextConfig
from nibblelm.checkpoints.checkpoint import Checkpoint
from nibblelm.export.backend import Warn
from nibblelm.export.probes import QUESTION
from nibblelm.export.xnnpack import agreement
from nibblelm.export.xnnpack.agreement import Difference, Sample
from nibblelm.export.xnnpack.app_tokenizer import AppTokenizer, UnicodeForm, spelling
from nibblelm.text.prompts import PromptEncoder
from nibblelm.text.tokenizer import open_tokenizer
from nibblelm.text.turns import Turns, turns_of

_NO_THINKING = {"enable_thinking": False, "thinking": False}  # as Qwen and Granite name it


@dataclass(frozen=True)
class GoldenPrompt:
    text: str
    num_bos: int
    ids: list[int]


@dataclass(frozen=True)
class AppSettings:
    model: str
    tokenizer: str
    max_context: int
    num_bos: int
    stop_ids: tuple[int, ...]
    stop_strings: list[str]
    unicode_form: UnicodeForm | None
    turns: Turns | None
    turns_without_thinking: Turns | None
    golden_prompt: GoldenPrompt
    stock_tokenizer_agrees: bool
    stock_tokenizer_differences: list[Difference]


def app_files(output: Path, checkpoint: Checkpoint, context: int, warn: Warn) -> dict[Path, bytes]:
    config = checkpoint.text
    tokenizer = open_tokenizer(config.tokenizer, checkpoint.tokenizer_file)
    app = AppTokenizer(checkpoint.tokenizer_file, config, tokenizer)

    def encoder(config: TextConfig) -> PromptEncoder:
        return PromptEncoder(tokenizer, config, checkpoint.spec.vocab_size, context=sys.maxsize)

    unthinking = _without_thinking(config)
    model_turns, model_unthinking = turns_of(config, tokenizer), turns_of(unthinking, tokenizer)
    turns = model_turns and app.turns(model_turns)
    turns_without_thinking = None
    if model_unthinking and model_unthinking != model_turns:
        turns_without_thinking = app.turns(model_unthinking)

    question = _first_prompt(model_turns)
    ids = (encoder(config).encode_rendered if turns else encoder(config).encode_text)(question)
    num_bos = len(ids) - len(tokenizer.encode(question))
    golden = GoldenPrompt(_first_prompt(turns), num_bos, ids)

    samples = [Sample("the golden prompt", golden.text, num_bos, ids)]
    samples += agreement.text_samples(encoder(config), app, int(config.bos_id is not None))
    for name, markers, its_config in (
        ("a chat", turns, config),
        ("a chat without thinking", turns_without_thinking, unthinking),
    ):
        if markers:
            chat = encoder(its_config)
            samples += agreement.chat_samples(name, markers, chat, tokenizer, app, num_bos)
    differences = agreement.differences(app, tokenizer, samples, config.stop_ids)

    tokenizer_path, settings_path = output.with_suffix(app.suffix), output.with_suffix(".app.json")
    if differences:
        warn(_warning(differences, settings_path))
    settings = AppSettings(
        model=output.name,
        tokenizer=tokenizer_path.name,
        max_context=context,
        num_bos=num_bos,
        stop_ids=config.stop_ids,
        stop_strings=[
            *(text for token in config.stop_ids if (text := spelling(token, tokenizer))),
            *config.stop_strings,
        ],
        unicode_form=app.unicode_form,
        turns=turns,
        turns_without_thinking=turns_without_thinking,
        golden_prompt=golden,
        stock_tokenizer_agrees=not differences,
        stock_tokenizer_differences=differences,
    )
    document = json.dumps(msgspec.to_builtins(settings), indent=2) + "\n"
    return {tokenizer_path: app.data, settings_path: document.encode()}


def _without_thinking(config: TextConfig) -> TextConfig:
    return replace(config, template_args=config.template_args | _NO_THINKING)


def _first_prompt(turns: Turns | None) -> str:
    return turns.first_user.before + QUESTION + turns.first_user.after if turns else QUESTION


def _warning(differences: list[Difference], settings_path: Path) -> str:
    if differences[0].step == "loading":
        return (
            "ExecuTorch's own tokenizer fails on this model's tokenizer file, so a stock app "
            "cannot use it. Have the app tokenize with the model's own library."
        )
    faults = [
        f"{fault} for {', '.join(map(repr, names))}"
        for step, fault in (("encoding", "other ids"), ("decoding", "other text"))
        if (names := [it.name for it in differences if it.step == step])
    ]
    return (
        f"ExecuTorch's own tokenizer gives {', and '.join(faults)}, so a stock app may answer "
        f"worse than nibblelm does. {settings_path.name} lists those texts. If they matter, have "
        "the app tokenize with the model's own library."
    )
