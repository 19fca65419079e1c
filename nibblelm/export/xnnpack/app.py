"""What an app needs beside the program, since the stock runner knows no template or archive."""

import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from tempfile import NamedTemporaryFile

import msgspec

from nibblelm.checkpoints.checkpoint import Checkpoint
from nibblelm.export.backend import Warn
from nibblelm.export.probes import QUESTION, TEXTS
from nibblelm.export.xnnpack import stock_tokenizer
from nibblelm.text.prompts import PromptEncoder
from nibblelm.text.tokenizer import open_tokenizer
from nibblelm.text.turns import Markers, Turns, turns_of

_TOKENIZER_SUFFIXES = {"huggingface": ".tokenizer.json", "sentencepiece": ".tokenizer.model"}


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
    turns: Turns | None
    golden_prompt: GoldenPrompt
    stock_tokenizer_agrees: bool


def app_files(output: Path, checkpoint: Checkpoint, context: int, warn: Warn) -> dict[Path, bytes]:
    config, spec = checkpoint.text, checkpoint.spec
    tokenizer = open_tokenizer(config.tokenizer, checkpoint.tokenizer_file)
    encode = PromptEncoder(tokenizer, config, spec.vocab_size, spec.context).encode_text

    def prompt(text: str) -> GoldenPrompt:
        ids = encode(text)
        return GoldenPrompt(text, len(ids) - len(tokenizer.encode(text)), ids)

    turns = turns_of(config, tokenizer)
    markers = Markers("", "") if turns is None else turns.first_user
    golden = prompt(markers.before + QUESTION + markers.after)
    prompts = {"the golden prompt": golden}
    prompts |= {f"the {name} probe": prompt(text) for name, text in TEXTS.items()}

    if fault := _stock_fault(checkpoint, prompts):
        warn(
            f"ExecuTorch's own tokenizer {fault}, so a stock app may answer worse than nibblelm "
            "does. Have the app tokenize with the model's own library."
        )
    tokenizer_path = output.with_suffix(_TOKENIZER_SUFFIXES[config.tokenizer])
    settings = AppSettings(
        model=output.name,
        tokenizer=tokenizer_path.name,
        max_context=context,
        num_bos=golden.num_bos,
        stop_ids=config.stop_ids,
        turns=turns,
        golden_prompt=golden,
        stock_tokenizer_agrees=fault is None,
    )
    document = json.dumps(msgspec.to_builtins(settings), indent=2) + "\n"
    return {
        tokenizer_path: checkpoint.tokenizer_file,
        output.with_suffix(".app.json"): document.encode(),
    }


def _stock_fault(checkpoint: Checkpoint, prompts: dict[str, GoldenPrompt]) -> str | None:
    kind = checkpoint.text.tokenizer
    with NamedTemporaryFile(suffix=_TOKENIZER_SUFFIXES[kind]) as file:
        file.write(checkpoint.tokenizer_file)
        file.flush()
        request = [kind, file.name, [(prompt.text, prompt.num_bos) for prompt in prompts.values()]]
        command = [sys.executable, "-P", stock_tokenizer.__file__]
        done = subprocess.run(command, input=json.dumps(request).encode(), capture_output=True)
    if done.returncode != 0:
        return "fails on this model's tokenizer file"
    stock_ids = json.loads(done.stdout.splitlines()[-1])
    differing = [
        name for name, ids in zip(prompts, stock_ids, strict=True) if ids != prompts[name].ids
    ]
    return f"gives other ids than the model's for {', '.join(differing)}" if differing else None
