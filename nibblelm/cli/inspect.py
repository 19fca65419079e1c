"""Show what an exported file holds."""

import json
from argparse import ArgumentParser, Namespace

from nibblelm.cli import flags, target
from nibblelm.cli.output import print_json, show, table

USAGE = "ARTIFACT [options]"
EXAMPLES = """\
  nibblelm inspect smol.pte
  nibblelm inspect smol.pte --json | jq .recipe
"""


def add_arguments(parser: ArgumentParser) -> None:
    target.add_artifact(parser)
    flags.add_json(parser, "the whole manifest")


def run(args: Namespace) -> None:
    from nibblelm.artifact.reader import Artifact
    from nibblelm.cli.summary import summary
    from nibblelm.cli.widths import width_rows

    path = target.artifact(args.artifact, args, to_run=False)
    manifest = Artifact.open(path).manifest
    if args.json:
        print_json(manifest)
        return
    text = manifest.text
    rows = [
        *summary(path, manifest),
        *width_rows(manifest),
        ("Recipe", json.dumps(manifest.recipe)),
        ("Layers", str(manifest.spec.get("n_layers", len(manifest.cache)))),
        ("Context", f"{manifest.default_context:,} by default, {manifest.max_context:,} at most"),
        ("Tokenizer", f"{text.tokenizer}, {manifest.vocab_size:,} tokens"),
        ("Stop tokens", ", ".join(map(str, text.stop_ids)) or "none"),
        ("Chat template", "yes" if text.chat_template else "none"),
        ("Format", f"{manifest.format_version}, written by {manifest.exported_by}"),
    ]
    show(table(rows))
