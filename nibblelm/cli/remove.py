"""Delete a model's download and its exports from the caches. Your own files stay."""

from argparse import ArgumentParser, Namespace

from nibblelm.cli import flags, target
from nibblelm.cli.output import megabytes
from nibblelm.errors import NibbleError
from nibblelm.store import names

USAGE = "NAME [options]"
EXAMPLES = """\
  nibblelm remove smollm2
  nibblelm remove smollm2 --exports
  nibblelm remove hf:OWNER/REPO/model.pte
"""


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
    freed = {"exports": remove_exports(name, target.notify)}
    if isinstance(origin, names.OnHub) and not args.exports:
        freed["download"] = remove_download(origin, args.model_directory)
    removed = {what: size for what, size in freed.items() if size is not None}
    if not removed:
        raise NibbleError(
            f"the caches hold no {' or '.join(freed)} of {name}, and nothing else is ever deleted. "
            "`nibblelm list` shows what they hold."
        )
    for what, size in removed.items():
        target.notify(f"Removed the {what} of {name}: {megabytes(size)}.")
