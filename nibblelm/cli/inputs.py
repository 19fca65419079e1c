"""What a command reads: the files that its flags name, and text that is piped in."""

import os
import select
import stat
import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from nibblelm.checkpoints.source import ModelSource
from nibblelm.cli.flags import UsageError
from nibblelm.cli.output import notify
from nibblelm.errors import NibbleError
from nibblelm.store.inputs import local_files

OUTPUTS = ("output", "output_pte_path", "output_aoti_package_path")
# Any Path among the arguments is read. So are these, where they name a file or a model.
MODELS = ("model", "artifact", "draft", "reference")
MAYBE_FILES = ("quantize", "calibrate", "json_schema", "tasks")
PATIENCE_SECONDS = 2


def protect(args: Namespace) -> None:
    """Refuse a command whose output, stdout included, is a file that it reads."""
    outputs = [path for name in OUTPUTS if (path := getattr(args, name, None))]
    if not outputs and _kind_of(sys.stdout) != stat.S_IFREG:
        return

    from nibblelm.files import refuse_overwriting

    try:
        refuse_overwriting([*outputs, sys.stdout], [sys.stdin, *_files_read(args)])
    except NibbleError as error:
        raise UsageError(str(error)) from None


def with_piped_text(prompt: str | None) -> str | None:
    """The prompt, and on the next line whatever is piped or redirected into the command."""
    if _kind_of(sys.stdin) not in (stat.S_IFIFO, stat.S_IFREG, stat.S_IFSOCK):
        return prompt

    from nibblelm.files import read_stream

    if not select.select([sys.stdin], [], [], PATIENCE_SECONDS)[0]:
        notify("Waiting for the text on standard input. To send none, add `< /dev/null`.")
    if not (text := read_stream(sys.stdin.buffer, "Standard input").rstrip("\n")):
        return prompt
    return f"{prompt}\n{text}" if prompt else text


def _files_read(args: Namespace) -> Iterator[Path]:
    given = {name: value for name, value in vars(args).items() if value and name not in OUTPUTS}
    for name, value in given.items():
        if isinstance(value, Path) or name in (*MODELS, *MAYBE_FILES):
            yield from map(Path, value if isinstance(value, list) else [value])
    places = ("checkpoint_path", "tokenizer_path", "lora", "model_directory")
    for model in {given.get(name) for name in MODELS}:
        yield from local_files(ModelSource(model, **{name: given.get(name) for name in places}))


def _kind_of(stream: TextIO) -> int | None:
    try:
        return stat.S_IFMT(os.fstat(stream.fileno()).st_mode)
    except OSError:  # a stand-in with no descriptor, as in a notebook
        return None
