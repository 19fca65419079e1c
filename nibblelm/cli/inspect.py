"""Show what an exported file holds."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path

from nibblelm.cli import flags
from nibblelm.cli.output import print_json, table

EXAMPLES = """\
  nibblelm inspect smol.pte
  nibblelm inspect smol.pte --json | jq .recipe
"""


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("artifact", type=Path, metavar="ARTIFACT", help="an exported file")
    flags.add_json(parser, "the whole manifest")


def run(args: Namespace) -> None:
    from dataclasses import asdict

    from nibblelm.cli.summary import summary
    from nibblelm.runtime.artifact import Artifact

    manifest = Artifact.open(args.artifact).manifest
    if args.json:
        print_json(asdict(manifest))
        return
    text = manifest.text
    rows = [
        *summary(args.artifact, manifest),
        ("Recipe", json.dumps(manifest.recipe)),
        ("Layers", str(len(manifest.cache))),
        ("Context", f"{manifest.default_context:,} by default, {manifest.max_context:,} at most"),
        ("Tokenizer", f"{text.tokenizer}, {manifest.vocab_size:,} tokens"),
        ("Stop tokens", ", ".join(map(str, text.stop_ids)) or "none"),
        ("Chat template", "yes" if text.chat_template else "none"),
        ("Format", f"{manifest.format_version}, written by {manifest.exported_by}"),
    ]
    print(table(rows))
