"""Groups of flags that commands share, each with the function that reads it back."""

import argparse
import json
import re
from argparse import Action, ArgumentError, ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path
from typing import Any

from nibblelm.checkpoints.source import ModelSource
from nibblelm.errors import NibbleError


class UsageError(Exception):
    """Flags that parse one by one but make no sense together."""


class Once(Action):
    """For a flag whose values one might expect to add up. argparse would keep only the last."""

    def __call__(
        self, parser: ArgumentParser, args: Namespace, value: Any, flag: str | None = None
    ) -> None:
        if getattr(args, self.dest) not in (None, value):
            raise ArgumentError(self, "was given twice, and only one can be used")
        setattr(args, self.dest, value)


def count(text: str) -> int:
    if int(text) < 0:
        raise ArgumentTypeError(f"must be 0 or more, not {text}")
    return int(text)


def positive(text: str) -> int:
    if int(text) < 1:
        raise ArgumentTypeError(f"must be 1 or more, not {text}")
    return int(text)


def nats(text: str) -> float:
    if not float(text) >= 0:  # NaN too, which would pass or fail every comparison
        raise ArgumentTypeError(f"must be 0 or more, not {text}")
    return float(text)


def add_json(parser: ArgumentParser, what: str) -> None:
    parser.add_argument("--json", action="store_true", help=f"print {what} as JSON")


def add_source(parser: ArgumentParser, description: str | None = None) -> None:
    group = parser.add_argument_group("checkpoint", description)
    add = group.add_argument
    file = group.add_mutually_exclusive_group().add_argument
    file("--checkpoint-path", type=Path, metavar="FILE", help="a checkpoint in place of MODEL")
    file("--gguf-path", dest="checkpoint_path", type=Path, metavar="FILE", help="likewise, a GGUF")
    add("--tokenizer-path", type=Path, metavar="FILE", help="default: beside the checkpoint")
    add("--params-path", type=Path, metavar="FILE", help="default: beside the checkpoint")
    add("--lora", type=Path, action=Once, metavar="FOLDER", help="a PEFT adapter to merge")
    add_revision(group)
    add_login(group)
    add_model_directory(group)


def add_revision(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--revision", metavar="REV", help="a branch, tag or commit on Hugging Face (default: main)"
    )


def add_login(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--hf-token", metavar="TOKEN", help="for gated models (default: your saved login)"
    )


def add_model_directory(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--model-directory", type=Path, metavar="DIR", help="where downloads are kept"
    )


def model_source(args: Namespace) -> ModelSource:
    if args.model is None and args.checkpoint_path is None:
        raise UsageError("name a MODEL, or give --checkpoint-path")
    return ModelSource(
        model=args.model,
        checkpoint_path=args.checkpoint_path,
        tokenizer_path=args.tokenizer_path,
        params_path=args.params_path,
        lora=args.lora,
        revision=args.revision,
        hf_token=args.hf_token,
        model_directory=args.model_directory,
    )


def device(text: str) -> str:
    if not re.fullmatch(r"cpu|fast|mps|cuda(:[0-9]+)?", text.lower()):
        raise ArgumentTypeError(f"must be cpu, cuda, cuda:N, mps or fast, not {text}")
    return text.lower()


def add_device(parser: ArgumentParser, what: str) -> None:
    parser.add_argument(
        "--device",
        type=device,
        help=f"where {what}: cpu (the default), cuda, cuda:N, mps, or fast for a GPU if any",
    )


def names_gpu(args: Namespace) -> bool:
    return args.device not in (None, "cpu", "fast")


def add_threads(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--threads", type=positive, metavar="N", help="default: the cores this process may use"
    )


def read_schema(text: str) -> Any:
    from nibblelm.files import read_text

    try:
        return json.loads(text if text.lstrip().startswith("{") else read_text(Path(text)))
    except (NibbleError, OSError, ValueError, RecursionError) as error:
        raise UsageError(
            f"argument --json-schema: must be a JSON object, inline or in a file: {error}"
        ) from None


def labels(text: str) -> list[str]:
    """As a row of CSV, so that quotes let a label hold a comma."""
    import csv

    try:
        [row] = csv.reader([text], skipinitialspace=True, strict=True)
    except csv.Error as error:
        raise ArgumentTypeError(f"must be labels with commas between them: {error}") from None
    if len(row) < 2:
        raise ArgumentTypeError(
            f"must be two or more labels with commas between them, not {text!r}"
        )
    return [label.strip() for label in row]


SAMPLING: dict[str, dict[str, Any]] = {
    "max_new_tokens": {"type": count, "metavar": "N", "help": "stop after this many tokens"},
    "temperature": {"type": float, "metavar": "T", "help": "0 is greedy"},
    "top_k": {"type": count, "metavar": "K", "help": "keep the K likeliest tokens; 0 keeps all"},
    "top_p": {"type": float, "metavar": "P", "help": "keep the likeliest tokens that sum to P"},
    "min_p": {"type": float, "metavar": "P", "help": "drop tokens under P times the likeliest"},
    "repetition_penalty": {"type": float, "metavar": "R", "help": "above 1 discourages repeats"},
    "seed": {"type": count, "metavar": "N", "help": "make the text repeatable"},
    "stop": {"action": "append", "metavar": "TEXT", "help": "end before TEXT; may be repeated"},
    "json_schema": {"action": Once, "metavar": "JSON", "help": "a schema, or its file, to obey"},
    "regex": {"action": Once, "metavar": "PATTERN", "help": "write only text that matches it all"},
    "choices": {"action": Once, "type": labels, "metavar": "A,B,C", "help": "pick the likeliest"},
}


def add_sampling(parser: ArgumentParser, **defaults: float) -> None:
    group = parser.add_argument_group("sampling")
    for name, settings in SAMPLING.items():
        flag = group.add_argument(f"--{name.replace('_', '-')}", **settings)
        if name in defaults:
            flag.default = defaults[name]
            flag.help = f"{flag.help} (default: %(default)s)"


def sampling_options(args: Namespace) -> dict[str, Any]:
    from nibblelm.options import Options

    options = {name: value for name in SAMPLING if (value := getattr(args, name)) is not None}
    if args.json_schema is not None:
        options["json_schema"] = read_schema(args.json_schema)
        if options["json_schema"] is None:
            raise UsageError("argument --json-schema: must be a JSON object, not null")
    try:
        Options(**options)
    except NibbleError as error:
        raise UsageError(str(error)) from None
    return options


def add_system(parser: ArgumentParser, what: str = "the system prompt") -> None:
    add = parser.add_mutually_exclusive_group().add_argument
    add("--system", metavar="TEXT", help=what)
    add("--system-file", type=Path, metavar="FILE", help="likewise, from a file")


def system_prompt(args: Namespace) -> str | None:
    from nibblelm.files import read_text

    if args.system_file is None:
        return None if args.system is None else str(args.system)
    if not (text := read_text(args.system_file).rstrip("\n")).strip():  # as "$(cat FILE)" gives it
        raise NibbleError(f"The system prompt {args.system_file} is empty.")
    return text


def template_argument(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals or not key.isidentifier():
        raise ArgumentTypeError(f"must be KEY=VALUE, not {text!r}")
    try:
        # "False" would otherwise be a string, which a template takes for true.
        return key, json.loads(value.lower() if value.lower() in ("true", "false") else value)
    except (ValueError, RecursionError):
        return key, value


def add_template(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("chat template").add_argument
    add("--chat-template", type=Path, metavar="FILE", help="Jinja, in place of the model's own")
    add(
        "--template-arg",
        type=template_argument,
        action="append",
        metavar="KEY=VALUE",
        help="a variable for it, as JSON or text, such as enable_thinking=false; may be repeated",
    )


def chat_template(args: Namespace) -> str | None:
    from nibblelm.files import read_text

    path = getattr(args, "chat_template", None)
    template = None if path is None else read_text(path)
    if template is not None and not template.strip():
        raise NibbleError(f"The chat template {path} is empty.")
    return template


def template_options(args: Namespace) -> dict[str, Any]:
    return {"template_args": dict(args.template_arg)} if args.template_arg else {}
