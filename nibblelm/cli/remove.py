"""Delete what nibblelm downloaded and exported of a model. All other files stay."""

import shlex
from argparse import ArgumentParser, Namespace
from pathlib import Path

from nibblelm.cli import flags
from nibblelm.cli.output import megabytes, notify
from nibblelm.errors import NibbleError
from nibblelm.store import names

USAGE = "NAME [options]"
EXAMPLES = """\
  nibblelm remove smollm2
  nibblelm remove smollm2 --exports
  nibblelm remove hf:OWNER/REPO/model.pte
"""
MOST_NAMED = 10  # of the files that are left


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="NAME", help="a MODEL, or hf:OWNER/REPO/FILE")
    add("--exports", action="store_true", help="delete only its exports, and keep the download")
    flags.add_model_directory(parser)


def run(args: Namespace) -> None:
    from nibblelm.store.downloads import remove_download
    from nibblelm.store.exports import remove_exports

    origin = names.locate(args.model)
    name = names.full_name(origin)
    removals = {"exports": remove_exports(name, notify)}
    if isinstance(origin, names.OnHub) and not args.exports:
        removals["download"] = remove_download(origin, args.model_directory)
    for what, removal in removals.items():
        if removal.freed is not None:
            notify(f"Removed the {what} of {name}: {megabytes(removal.freed)}.")
        if removal.left:
            notify(_left(removal.left))
        if removal.left and what == "download" and isinstance(origin, names.OnHub):
            folder = args.model_directory
            where = f" --cache-dir {shlex.quote(str(folder))}" if folder else ""
            notify(
                "To delete the whole repository, with every program's files: "
                f"hf cache rm model/{origin.repo_id}{where}"
            )
    if all(removal.freed is None for removal in removals.values()):
        raise NibbleError(
            f"the caches hold no {' or '.join(removals)} of {name} that nibblelm made, and nothing "
            "else is ever deleted. `nibblelm list` shows what they hold."
        )


def _left(paths: list[Path]) -> str:
    lines = [
        "Left these, which nibblelm has no record of making for this name, or which have changed "
        "or lie behind a link:",
        *map(str, paths[:MOST_NAMED]),
    ]
    if len(paths) > MOST_NAMED:
        lines.append(f"and {len(paths) - MOST_NAMED} more")
    return "\n  ".join(lines)
