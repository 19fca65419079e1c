"""The steps of `nibblelm batch`: check everything, open the output, and answer the rows."""

import sys
from argparse import Namespace
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

from nibblelm.batch import rows
from nibblelm.batch.cluster import connected
from nibblelm.batch.record import record_path
from nibblelm.batch.results import Results, describe_origin, open_results
from nibblelm.batch.rows import Result, Settings
from nibblelm.batch.source import Line, Source, open_source, read_lines
from nibblelm.cli import flags, profile, target
from nibblelm.cli.output import notify, progress_bars
from nibblelm.errors import NibbleError
from nibblelm.extras import require_extra
from nibblelm.progress import silent
from nibblelm.runtime.batching import check_batch_size
from nibblelm.runtime.model import Model, load

Answer = Callable[[Iterable[Line], Settings, int], Generator[Result, None, None]]


def run_batch(args: Namespace) -> None:
    if args.file is None:
        if args.model is None or args.pte_path is None:
            raise flags.UsageError("name a TARGET and a FILE of prompts")
        args.model, args.file = None, Path(args.model)
    check_output(args)
    check_batch_size(args.batch_size)
    options = flags.sampling_options(args) | flags.template_options(args)
    seed = options.pop("seed", 0)
    stdout = sys.stdout.buffer  # before Ray's is diverted
    start = start_here if args.ray is None else start_on_ray
    with open_source(args.file, args.format) as source, start(args) as (model, answer):
        settings = Settings(source.format, options, seed, args.system, args.chat)
        check_settings(args, model, source, settings)
        end = source.rows if args.limit is None else min(args.limit, source.rows)
        with open_output(args, model, source, settings, stdout) as results:
            if results.rows and results.rows >= end:
                notify(f"Nothing to do: {args.output} already has all {results.rows:,} rows.")
            else:
                if results.rows:
                    notify(f"Resuming after {results.rows:,} rows.")
                lines = islice(read_lines(source.path), results.rows, end)
                with (
                    profile.reporting(args, model),
                    closing(answer(lines, settings, args.batch_size)) as answers,
                ):
                    write_results(answers, end - results.rows, results)
    report(results)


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
        rows.check_some_row_runs(model, read_lines(source.path), settings)


def open_output(
    args: Namespace, model: Model, source: Source, settings: Settings, stdout: BinaryIO
) -> AbstractContextManager[Results]:
    if args.output is None:
        return nullcontext(Results(stdout))
    origin = describe_origin(model, source, settings)
    return open_results(args.output, origin, args.overwrite)
