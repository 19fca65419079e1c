"""Fetch a model, or an exported file, from Hugging Face for later use."""

from argparse import ArgumentParser, Namespace

from nibblelm.checkpoints.source import ModelSource
from nibblelm.cli import flags
from nibblelm.cli.output import notify
from nibblelm.errors import NibbleError
from nibblelm.extras import import_extra
from nibblelm.store import names

USAGE = "NAME [options]"
EXAMPLES = """\
  nibblelm download smollm2
  nibblelm download hf:OWNER/REPO/model.pte
"""


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="NAME", help="an alias, a Hugging Face id or hf:OWNER/REPO/FILE"
    )
    flags.add_revision(parser)
    flags.add_login(parser)
    flags.add_model_directory(parser)


def run(args: Namespace) -> None:
    from nibblelm.store.downloads import download_artifact

    source = ModelSource(
        args.model,
        revision=args.revision,
        hf_token=args.hf_token,
        model_directory=args.model_directory,
    )
    origin = names.locate_model(source)
    if not isinstance(origin, names.OnHub):
        raise NibbleError(f"{origin} is a path on this machine, so there is nothing to download.")
    if names.is_artifact(args.model):
        from nibblelm.artifact.reader import Artifact

        Artifact.open(download_artifact(origin, source)).verified()
    else:
        import_extra("using a checkpoint", "export", "torch", "safetensors")

        from nibblelm.checkpoints.loader import open_checkpoint

        # This fetches just what export reads, and refuses what it would.
        open_checkpoint(source, newest=True)
    pin = f" --revision {args.revision}" if args.revision else ""
    notify(f"{origin.name} is on this machine. `nibblelm where {args.model}{pin}` has its path.")
