"""Measure an exported file's quality: on a text, on your own cases, or on lm-eval's tasks."""

from __future__ import annotations

import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING

from nibblelm.cli import flags, target
from nibblelm.cli.output import print_json, progress_bars, show, table
from nibblelm.errors import NibbleError
from nibblelm.extras import import_extra, require_extra

if TYPE_CHECKING:
    from nibblelm.verify.cases import CasesScore
    from nibblelm.verify.float_reference import FloatReference
    from nibblelm.verify.perplexity import TextScore
    from nibblelm.verify.tasks import TaskScore

USAGE = "TARGET (--text FILE | --cases FILE | --tasks TASK ...) [options]"
EXAMPLES = """\
  nibblelm eval smol.pte --text book.txt --reference smollm2 --max-kl 0.1
  nibblelm eval smol.pte --cases cases.jsonl --min-match 0.9 --json
  nibblelm eval stories15M --pte-path m.pte --tasks wikitext --limit 5
"""

# Each of these flags would do nothing without the other.
NEEDS = {
    "reference": "text",
    "chunks": "text",
    "chunk_size": "text",
    "max_kl": "reference",
    "min_match": "cases",
    "max_new_tokens": "cases",
    "limit": "tasks",
}


def share(text: str) -> float:
    if not 0 <= float(text) <= 1:
        raise ArgumentTypeError(f"must be from 0 to 1, not {text}")
    return float(text)


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("on a text").add_argument
    add(
        "--text",
        type=Path,
        action=flags.Once,
        metavar="FILE",
        help="measure perplexity on this text",
    )
    add("--reference", metavar="MODEL", help="and KL and top-1 agreement with this float model")
    add("--chunks", type=flags.positive, metavar="N", help="score at most N chunks (default: 8)")
    add("--chunk-size", type=flags.positive, metavar="N", help="tokens a chunk (default: 512)")
    add("--max-kl", type=flags.nats, metavar="KL", help="fail if the KL is above this")
    add = parser.add_argument_group("on cases").add_argument
    add(
        "--cases",
        type=Path,
        action=flags.Once,
        metavar="FILE",
        help="JSON Lines of prompts and expected answers",
    )
    add("--max-new-tokens", type=flags.positive, metavar="N", help="a reply's most (default: 64)")
    add("--min-match", type=share, metavar="SHARE", help="fail if a smaller share of cases match")
    add = parser.add_argument_group("on lm-eval's tasks").add_argument
    add(
        "--tasks",
        nargs="+",
        action="extend",
        metavar="TASK",
        help="names or YAML files; needs the `tasks` extra",
    )
    add("--limit", type=flags.positive, metavar="N", help="documents a task (default: all)")
    flags.add_json(parser, "all results")
    target.add_arguments(parser)
    parser.add_argument(
        "--max-seq-length", dest="context", type=flags.positive, metavar="N", help="as --context"
    )


def run(args: Namespace) -> None:
    check_usage(args)

    from dataclasses import asdict

    from nibblelm.files import read_text
    from nibblelm.verify.cases import DEFAULT_MAX_NEW_TOKENS, read_cases, score_cases
    from nibblelm.verify.perplexity import DEFAULT_CHUNKS, score_text

    text = None if args.text is None else read_text(args.text)
    cases = None if args.cases is None else read_cases(args.cases)
    if args.reference is not None:
        target.check_device(args)
    model = target.load(args)
    reference = None if args.reference is None else open_reference(args)
    on_text, on_cases, on_tasks = None, None, None
    with progress_bars() as progress, redirect_stdout(sys.stderr):  # lm-eval prints as it works
        if text is not None:
            [on_text] = score_text(
                [model],
                text,
                reference=reference,
                chunks=args.chunks or DEFAULT_CHUNKS,
                chunk_size=args.chunk_size,
                progress=progress,
            )
        if cases is not None:
            limit = args.max_new_tokens or DEFAULT_MAX_NEW_TOKENS
            on_cases = score_cases(model, cases, max_new_tokens=limit, progress=progress)
        if args.tasks:
            from nibblelm.verify.tasks import score_tasks

            tasks = [task for word in args.tasks for task in word.split(",") if task]
            on_tasks = score_tasks(model, tasks, limit=args.limit, progress=progress)

    failures = list(missed_gates(args, on_text, on_cases))
    if args.json:
        print_json(
            {
                "passed": not failures,
                "failures": failures,
                "text": on_text and asdict(on_text),
                "cases": on_cases and asdict(on_cases),
                "tasks": None if on_tasks is None else list(map(asdict, on_tasks)),
            }
        )
    else:
        rows = [*text_rows(on_text), *case_rows(on_cases), *task_rows(on_tasks)]
        show(table(rows))
    if failures:
        raise NibbleError(" ".join(failures))


def check_usage(args: Namespace) -> None:
    if args.text is None and args.cases is None and args.tasks is None:
        raise flags.UsageError("say what to measure on: --text, --cases or --tasks")
    for name, needed in NEEDS.items():
        if getattr(args, name) is not None and getattr(args, needed) is None:
            raise flags.UsageError(f"--{name.replace('_', '-')} needs --{needed}")
    if args.reference is not None:
        import_extra("--reference", "export", "torch", "safetensors")
    if args.tasks is not None:
        require_extra("--tasks", "tasks", "lm_eval")


def open_reference(args: Namespace) -> FloatReference:
    import torch

    from nibblelm.checkpoints.source import ModelSource
    from nibblelm.verify.float_reference import FloatReference

    if args.threads is not None:
        torch.set_num_threads(args.threads)
    source = ModelSource(
        args.reference,
        tokenizer_path=args.tokenizer_path,
        params_path=args.params_path,
        lora=args.lora,
        hf_token=args.hf_token,
        model_directory=args.model_directory,
    )
    return FloatReference(source, args.device)


def missed_gates(
    args: Namespace, text: TextScore | None, cases: CasesScore | None
) -> Iterator[str]:
    if text and text.reference and args.max_kl is not None and text.reference.kl > args.max_kl:
        yield f"The KL is {text.reference.kl:.4g}, above --max-kl {args.max_kl:g}."
    if cases and args.min_match is not None and cases.match < args.min_match:
        yield f"{cases.matched} of {cases.total} cases match, below --min-match {args.min_match:g}."


def text_rows(score: TextScore | None) -> Iterator[tuple[str, str]]:
    if score is None:
        return
    yield "Scored", f"{score.scored_tokens:,} tokens (chunks: {score.chunks} of {score.chunk_size})"
    yield "Perplexity", f"{score.perplexity:,.3f}"
    if reference := score.reference:
        yield "Float perplexity", f"{reference.perplexity:,.3f}"
        yield "KL", f"{reference.kl:.4f} ± {reference.kl_error:.4f} nats"
        yield "Top-1 agreement", f"{reference.top1_agreement:.1%}"


def case_rows(score: CasesScore | None) -> Iterator[tuple[str, str]]:
    if score is None:
        return
    for result in score.results:
        if not result.matched:
            name = result.index + 1 if result.id is None else result.id
            expected = " or ".join(map(repr, result.expected))
            cut = " (cut at its length limit)" if result.finish_reason == "length" else ""
            yield f"Case {name}", f"expected {expected}, got {result.text!r}{cut}"
    yield "Matched", f"{score.matched:,} of {score.total:,} cases ({score.match:.1%})"


def task_rows(scores: list[TaskScore] | None) -> Iterator[tuple[str, str]]:
    for score in scores or ():
        filter = "" if score.filter == "none" else f" ({score.filter})"
        error = "" if score.error is None else f" ± {score.error:.4f}"
        yield f"{score.task} {score.metric}{filter}", f"{score.value:,.4f}{error}"
