"""The steps of `nibblelm batch`: check everything, open the output, and answer the rows."""

import sys
from argparse import Namespace
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from nibblelm.batch import rows
from nibblelm.batch.cluster import connected
from nibblelm.batch.input_format import TABLES
from nibblelm.batch.json_output import JsonOutput
from nibblelm.batch.lines import Line
from nibblelm.batch.record import record_path
from nibblelm.batch.results import Output, Results, describe_origin, open_results
from nibblelm.batch.rows import Result, Settings
from nibblelm.batch.source import Source, open_source
from nibblelm.batch.table_output import TableOutput
from nibblelm.batch.template import MissingColumnError, Template
from nibblelm.cli import flags, profile, target
from nibblelm.cli.output import notify, progress_bars
from nibblelm.errors import NibbleError
from nibblelm.extras import require_extra
from nibblelm.progress import silent
from nibblelm.runtime.batching import check_batch_size
from nibblelm.runtime.model import Model, load

Answer = Callable[[Iterable[Line], Settings, int], Generator[Result, None, None]]

WORKBOOKS = (".xlsx", ".xls", ".ods")


def run_batch(args: Namespace) -> None:
    if args.file is None:
        if args.model is None or args.pte_path is None:
            raise flags.UsageError("name a TARGET and a FILE of prompts")
        args.model, args.file = None, Path(args.model)
    check_output(args)
    check_batch_size(args.batch_size)
    options = flags.sampling_options(args) | flags.template_options(args)
    seed = options.pop("seed", 0)
    shared = Settings(options=options, seed=seed, system=flags.system_prompt(args), chat=args.chat)
    template = read_template(args)
    with open_source(args.file, args.format, template.columns if template else ()) as source:
        template = fit_template(template, source)
        settings = replace(shared, format=source.format, template=template, output=table_kind(args))
        results = answer_rows(args, source, settings)
    report(results)


def answer_rows(args: Namespace, source: Source, settings: Settings) -> Results:
    total = sum(1 for _ in source.lines())  # which finds a damaged table before the model loads
    end = total if args.limit is None else min(args.limit, total)
    output = TableOutput(source, settings) if settings.output else JsonOutput()
    announce_surprises(source, settings, output)
    stdout = sys.stdout.buffer  # before Ray's is diverted
    start = start_here if args.ray is None else start_on_ray
    with start(args) as (model, answer):
        check_settings(args, model, source, settings)
        if args.output is None:
            opened: AbstractContextManager[Results] = nullcontext(Results(stdout, output))
        else:
            origin = describe_origin(model, source, settings)
            opened = open_results(args.output, output, origin, args.overwrite)
        with opened as results:
            if results.rows and results.rows >= end:
                notify(f"Nothing to do: {args.output} already has all {results.rows:,} rows.")
                return results
            if results.rows:
                notify(f"Resuming after {results.rows:,} rows.")
            lines = islice(source.lines(), results.rows, end)
            with (
                profile.reporting(args, model),
                closing(answer(lines, settings, args.batch_size)) as answers,
            ):
                write_results(answers, end - results.rows, results)
    return results


def read_template(args: Namespace) -> Template | None:
    try:
        return None if args.template is None else Template.parse(args.template)
    except NibbleError as error:
        raise flags.UsageError(f"argument --template: {error}") from None


def fit_template(template: Template | None, source: Source) -> Template | None:
    """A table that is given none has its prompts in the column `prompt`."""
    if source.table is None and not (template and source.header):
        return template  # if no row has a key, the rows' own errors will say why
    try:
        return (template or Template.parse("{prompt}")).for_header(source.header)
    except MissingColumnError as error:
        hints = [
            "Name them as {column} in --template, and write a brace of your own twice."
            if template
            else 'Say how a row of this CSV or TSV becomes a prompt: --template "Review: {column}".'
        ]
        if source.table:
            hints += [
                f"Line {source.table.header_line:,} was read as the header, so delete any title "
                "above the real one. If each line is a prompt, add --format text."
            ]
        raise NibbleError(f"{error}\n{' '.join(hints)}") from None


def table_kind(args: Namespace) -> str | None:
    kind = args.output.suffix.lower()[1:] if args.output and not args.json else None
    return kind if kind in TABLES else None


def announce_surprises(source: Source, settings: Settings, output: Output) -> None:
    if source.table and (empty := source.table.count_empty_rows()):
        notify(f"Rows whose cells are all empty are left out. The input has {empty:,}.")
    if settings.template and rows.row_options(dict.fromkeys(source.header, ""), settings):
        notify("The key 'choices' of a row is taken as its labels.")
    if isinstance(output, TableOutput):
        for usual, name in output.renamed.items():
            notify(f"The input has a column {usual!r} already, so the new one is {name!r}.")


def write_results(answers: Iterator[Result], count: int, results: Results) -> None:
    with progress_bars() as bars:
        progress = silent if results.file.isatty() else bars  # a bar would overwrite rows
        for _ in progress(count, "Answering"):
            results.write(next(answers))


def report(results: Results) -> None:
    if results.cut:
        notify(
            f"{results.cut:,} of {results.rows:,} rows were cut at their length limit. "
            "For whole replies, raise --max-new-tokens or --context."
        )
    if results.failed:
        raise NibbleError(
            f"{results.failed:,} of {results.rows:,} rows failed, and have an error in place of "
            f"their text. The first is at {results.first_error}"
        )


@contextmanager
def start_here(args: Namespace) -> Iterator[tuple[Model, Answer]]:
    model = target.load(args)
    yield model, partial(rows.answer_lines, model)


@contextmanager
def start_on_ray(args: Namespace) -> Iterator[tuple[Model, Answer]]:
    """The model is opened here too, which finds a bad file or flag before any worker starts."""
    for flag in ("eager", "profile", "draft"):
        if getattr(args, flag):
            raise flags.UsageError(f"--{flag} works in one process. Leave out either it or --ray")
    require_extra("--ray", "ray", "ray", "pyarrow", "pandas")
    options: dict[str, Any] = {
        "chat_template": flags.chat_template(args),
        "cache_size": args.cache_size,
        "kv_cache": args.kv_cache,
        "speculate": args.speculate,
    }
    with connected(args.ray):
        from nibblelm.batch.ray_job import RayJob

        path = target.resolve(args)
        model = load(path, threads=1, context=args.context, **options)
        options |= {"threads": args.threads, "context": model.context}
        yield model, RayJob(path, options, notify).answer


def check_output(args: Namespace) -> None:
    if args.output is None:
        for flag in ("resume", "overwrite"):
            if getattr(args, flag):
                raise flags.UsageError(f"--{flag} needs --output, the file of results")
    elif args.output.suffix.lower() in WORKBOOKS:
        raise flags.UsageError("--output cannot be a workbook. Name a .csv file, which Excel opens")
    elif args.resume and args.output.exists() and not args.output.is_file():
        raise NibbleError(f"{args.output} is not a regular file, so it cannot be resumed.")
    elif (record := record_path(args.output)).exists() and record.resolve() == args.file.resolve():
        raise flags.UsageError(f"the record of --output would overwrite {record}, the input")


def check_settings(args: Namespace, model: Model, source: Source, settings: Settings) -> None:
    """Find a mistyped flag before the output is touched."""
    rows.check_shared_options(model, settings)
    if args.chat_template is not None:
        rows.check_template(model)
    if args.output is not None:
        rows.check_some_row_runs(model, source.lines(), settings)
