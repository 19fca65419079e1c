"""Show what an exported file holds."""

from __future__ import annotations

import json
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING

from nibblelm.cli import flags, target
from nibblelm.cli.output import megabytes, print_json, show, table

if TYPE_CHECKING:
    from nibblelm.runtime.footprint import Footprint

USAGE = "ARTIFACT [options]"
EXAMPLES = """\
  nibblelm inspect smol.pte
  nibblelm inspect smol.pte --context 4096
  nibblelm inspect smol.pte --json | jq .recipe
"""


def add_arguments(parser: ArgumentParser) -> None:
    target.add_artifact(parser)
    add = parser.add_argument
    add("--context", type=flags.positive, metavar="N", help="estimate the memory for N tokens")
    add("--kv-cache", choices=["fp16", "int8"], help="for that estimate (default: the file's)")
    flags.add_json(parser, "the whole manifest")


def run(args: Namespace) -> None:
    from nibblelm.artifact.reader import Artifact
    from nibblelm.cli.summary import labelled, summary
    from nibblelm.cli.widths import width_rows
    from nibblelm.runtime.footprint import footprint

    path = target.artifact(args.artifact, args, to_run=False)
    manifest = (artifact := Artifact.open(path)).manifest
    context = args.context or (args.kv_cache and manifest.default_context)
    memory = footprint(artifact, context, args.kv_cache) if context else None
    if args.json:
        estimate = {"memory": {"peak": memory.peak, **memory._asdict()}} if memory else {}
        print_json(asdict(manifest) | estimate)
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
        *(labelled("Peak memory", list(memory_rows(memory, context))) if memory else ()),
    ]
    show(table(rows))


def memory_rows(memory: Footprint, context: int) -> Iterator[str]:
    yield f"about {megabytes(memory.peak)} with a context of {context:,} tokens"
    yield (
        f"{megabytes(memory.weights)} of weights, {megabytes(memory.cache)} of KV cache "
        f"and {megabytes(memory.rest)} for the rest"
    )
    if memory.cache_growth:
        yield f"{megabytes(memory.cache_growth)} more if many prompts fill the default KV cache"
