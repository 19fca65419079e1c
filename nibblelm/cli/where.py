"""Print the path of a downloaded model or file, or of a model's exports."""

import os
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from nibblelm.checkpoints.source import HUB_PREFIX, ModelSource
from nibblelm.cli import flags
from nibblelm.cli.output import show
from nibblelm.errors import NibbleError
from nibblelm.store import names

USAGE = "NAME [options]"
EXAMPLES = """\
  nibblelm where smollm2
  nibblelm where smollm2 --exports
"""


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="NAME", help="a MODEL, or hf:OWNER/REPO/FILE")
    either = parser.add_mutually_exclusive_group()
    either.add_argument(
        "--exports", action="store_true", help="print the files exported from it, one a line"
    )
    flags.add_revision(either)
    flags.add_model_directory(parser)


def run(args: Namespace) -> None:
    from nibblelm.store.downloads import find_download
    from nibblelm.store.exports import exports_of

    if args.exports:
        exports = exports_of(names.full_name(names.locate(args.model)))
        if not exports:
            raise NibbleError(f"{args.model} has no export in the cache. Its first use makes one.")
        _print_paths(*exports)
        return
    origin = names.locate_model(ModelSource(args.model, revision=args.revision))
    if isinstance(origin, Path):
        _print_paths(origin.resolve())
        return
    path = find_download(origin, args.model_directory, args.revision)
    if path is None:
        name = args.model + (f" --revision {args.revision}" if args.revision else "")
        raise NibbleError(f"{name} is not downloaded. Run `nibblelm download {name}`.")
    _print_paths(path if path.is_dir() or args.model.startswith(HUB_PREFIX) else path.parent)


def _print_paths(*paths: Path) -> None:
    if sys.stdout.isatty():
        show("\n".join(map(str, paths)))
    else:  # a script needs a path's own bytes, which may not be text
        sys.stdout.buffer.writelines(os.fsencode(path) + b"\n" for path in paths)
