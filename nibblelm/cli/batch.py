"""Answer the rows of a spreadsheet or a file of prompts, many at a time."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from nibblelm.cli import flags, profile, target

USAGE = "TARGET FILE [options]"
EXAMPLES = """\
  nibblelm batch smol.pte reviews.csv --template "Review: {text}" --output labelled.csv \\
      --system "Is this review positive or negative?" --choices positive,negative
  nibblelm batch smol.pte prompts.jsonl --output results.jsonl
  nibblelm batch smol.pte prompts.jsonl --output results.jsonl --overwrite
  nibblelm batch smol.pte prompts.jsonl --output results.jsonl --ray auto
"""


def add_arguments(parser: ArgumentParser) -> None:
    model = target.add_arguments(parser)
    add = parser.add_argument
    file = add("file", type=Path, metavar="FILE", help="CSV, TSV, JSON Lines or text; - is stdin")
    # Left to itself, argparse takes TARGET for FILE when a flag stands between the two.
    for positional in (model, file):
        positional.nargs, positional.required = None, False
    add("--format", choices=["csv", "tsv", "jsonl", "text"], help="default: by FILE's name or rows")
    add("--template", action=flags.Once, metavar="TEXT", help="a prompt with {column} for a cell")
    add("--output", type=Path, metavar="FILE", help=".csv, .tsv or JSON Lines (default: stdout)")
    earlier = parser.add_mutually_exclusive_group().add_argument
    earlier("--resume", action="store_true", help="continue the run in --output (the default)")
    earlier("--overwrite", action="store_true", help="replace whatever --output holds")
    add("--limit", type=flags.count, metavar="N", help="only the first N rows")
    add("--chat", action="store_true", help="take each prompt as a user's message, not raw text")
    flags.add_system(parser, "a system prompt for rows without one; implies --chat")
    add("--batch-size", type=flags.positive, default=32, metavar="N", help="rows at a time (32)")
    add("--ray", metavar="ADDRESS", help="run on the Ray cluster at HOST:PORT, or auto")
    add("--json", action="store_true", help="write JSON Lines, whatever --output is named")
    flags.add_template(parser)
    flags.add_sampling(parser, max_new_tokens=1024, temperature=0)
    profile.add_flag(parser)


def run(args: Namespace) -> None:
    from nibblelm.cli.batch_run import run_batch

    run_batch(args)
