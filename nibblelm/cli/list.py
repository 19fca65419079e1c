"""List the models that have an alias, and what is downloaded or exported on this machine."""

from argparse import ArgumentParser, Namespace

from nibblelm.checkpoints.source import HUB_MODELS, STORIES
from nibblelm.cli import flags
from nibblelm.cli.output import megabytes, print_json, show

USAGE = "[options]"
EXAMPLES = """\
  nibblelm list
  nibblelm list --json | jq .exports
"""


def add_arguments(parser: ArgumentParser) -> None:
    flags.add_json(parser, "each model")
    flags.add_model_directory(parser)


def run(args: Namespace) -> None:
    from nibblelm.store.downloads import download_sizes
    from nibblelm.store.exports import exported_models, exports_of

    aliases = {name: names.split()[0] for name, names in HUB_MODELS.items()}
    aliases |= {name: name for name in STORIES}
    exported = exported_models()
    downloads = download_sizes(args.model_directory)
    rows = [("Name", "Alias", "Downloaded", "Exports")]
    for name in [*aliases, *sorted({*exported, *downloads} - aliases.keys())]:
        alias, downloaded = aliases.get(name), downloads.get(name)
        sizes = {path: path.stat().st_size for path in exports_of(name)}
        if args.json:
            exports = [{"path": str(path), "bytes": size} for path, size in sizes.items()]
            print_json(
                {"name": name, "alias": alias, "downloaded_bytes": downloaded, "exports": exports}
            )
        download = "" if downloaded is None else megabytes(downloaded)
        rows.append((name, alias or "", download, ", ".join(map(megabytes, sizes.values()))))
    if not args.json:
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        show("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows))
