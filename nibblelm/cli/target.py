"""TARGET: the flags that say what to run, and the artifact that they come to."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

import nibblelm
from nibblelm.cli import flags

if TYPE_CHECKING:
    from nibblelm.runtime.model import Model


def add_arguments(parser: ArgumentParser) -> None:
    """What to run, and with how many threads and how much context."""
    add = parser.add_argument
    add("model", nargs="?", metavar="TARGET", help="an exported file")
    add("--pte-path", type=Path, metavar="FILE", help="an exported file; TARGET is then not used")
    add("--context", type=flags.positive, metavar="N", help="tokens to hold (default: the file's)")
    add("--cache-size", type=flags.positive, metavar="MB", help="the most memory for the KV cache")
    flags.add_threads(parser)
    flags.add_device(parser)
    flags.add_source(parser, "Accepted beside --pte-path, and neither downloaded nor opened.")


def load(args: Namespace) -> Model:
    return nibblelm.load(resolve(args), threads=args.threads, context=args.context)


def resolve(args: Namespace) -> Path:
    path = args.pte_path or args.model
    if path is None:
        raise flags.UsageError(
            "name a file made by `nibblelm export`, as TARGET or with --pte-path"
        )
    return Path(path)
