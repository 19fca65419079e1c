"""TARGET: the flags that say what to run, and the artifact that they come to."""

from __future__ import annotations

import sys
from argparse import Action, ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

import nibblelm
from nibblelm.cli import flags
from nibblelm.cli.export import prepare_to_export
from nibblelm.cli.output import progress_bars
from nibblelm.models.source import ModelSource
from nibblelm.store import names

if TYPE_CHECKING:
    from nibblelm.runtime.model import Model

EXPORT_FLAGS = ("quantize", "dtype", "calibrate")


def add_arguments(parser: ArgumentParser) -> Action:
    """What to run, and with how many threads and how much memory. Returns TARGET's action."""
    add = parser.add_argument
    positional = add(
        "model",
        nargs="?",
        metavar="TARGET",
        help="an exported file, hf:OWNER/REPO/FILE, or a MODEL, which is exported on first use",
    )
    add("--pte-path", type=Path, metavar="FILE", help="an exported file; TARGET is then not used")
    add("--context", type=flags.positive, metavar="N", help="tokens to hold (default: the file's)")
    add("--cache-size", type=flags.positive, metavar="MB", help="the most memory for the KV cache")
    flags.add_threads(parser)
    flags.add_device(parser)
    add = parser.add_argument_group("for a MODEL", "As for `nibblelm export`.").add_argument
    add("--quantize", "--quant", metavar="RECIPE", help="default: int4")
    add("--dtype", help="for what stays in float (default: the checkpoint's)")
    add("--calibrate", metavar="auto|off|FILE", help="default: auto, but off above 500M parameters")
    flags.add_source(parser, "Beside an exported file, no checkpoint is downloaded or opened.")
    return positional


def add_artifact(parser: ArgumentParser) -> None:
    """For the commands that take an exported file, and no MODEL."""
    parser.add_argument(
        "artifact", metavar="ARTIFACT", help="an exported file, or hf:OWNER/REPO/FILE"
    )
    add_login(parser)
    add_model_directory(parser)


def add_login(parser: ArgumentParser) -> None:
    parser.add_argument("--hf-token", metavar="TOKEN", help="default: your saved login")


def add_model_directory(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--model-directory", type=Path, metavar="DIR", help="where downloads are kept"
    )


def load(args: Namespace) -> Model:
    chat_template = flags.chat_template(args)  # first, since an export may take minutes
    return nibblelm.load(
        resolve(args),
        threads=args.threads,
        context=args.context,
        cache_size=args.cache_size,
        chat_template=chat_template,
    )


def resolve(args: Namespace) -> Path:
    """The file to run, which is downloaded or exported first if need be."""
    if not (args.pte_path or args.model or args.checkpoint_path):
        raise flags.UsageError("name a TARGET: an exported file, or a model such as smollm2")
    if args.pte_path:
        name = str(args.pte_path)
    elif args.model and names.is_artifact(args.model):
        name = args.model
    else:
        return _exported(args)
    for flag in EXPORT_FLAGS:
        if getattr(args, flag) is not None:
            notify(f"--{flag} has no effect on {name}, which is already exported.")
    return artifact(name, args)


def artifact(name: str, args: Namespace) -> Path:
    if not name.startswith(names.HUB_PREFIX):
        return Path(name)

    from nibblelm.store.downloads import download_artifact, find_download

    origin = names.hub_artifact(name)
    source = ModelSource(hf_token=args.hf_token, model_directory=args.model_directory)
    return find_download(origin, args.model_directory) or download_artifact(origin, source)


def notify(message: str) -> None:
    print(message, file=sys.stderr)


def _exported(args: Namespace) -> Path:
    from nibblelm.store.exports import CachedExport

    export = CachedExport(flags.model_source(args), args.quantize, args.dtype, args.calibrate)
    if found := export.find(notify):
        return found
    prepare_to_export(f"the first use of {names.full_name(export.origin)} exports it, which")
    with progress_bars() as progress:
        return export.make(notify, progress)
