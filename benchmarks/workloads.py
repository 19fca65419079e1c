"""Measure whether chat, long replies and large batches stay as fast as a short generation.

    python -m benchmarks.workloads smol.pte
    python -m benchmarks.workloads smol.pte --only many --prompts 200

chat        decode and memory with a large context, against generate with a small one
overhead    a token's time outside the forward call, early and late in a long reply
vocabulary  the same for a random model with this one's body and a large vocabulary
many        speed and memory along a run of unrelated prompts, against one after another
shared      how often a system prompt that all rows share is prefilled
ten_times   CPU time and memory of a prompt, a batch file and a chat, and of ten times each

Each measurement has a new process, so that its memory is its own.
"""

import argparse
import random
import sys
from collections import deque
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from itertools import count, islice, pairwise
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any, TypeVar

import nibblelm
from benchmarks import tenfold
from nibblelm.artifact.reader import Artifact
from nibblelm.batch.lines import Line
from nibblelm.batch.rows import Settings, answer_lines
from nibblelm.cli.flags import positive
from nibblelm.cli.output import megabytes, table
from nibblelm.errors import NibbleError
from nibblelm.runtime.engine.loop import Span
from nibblelm.runtime.model import Model, responder_of
from nibblelm.runtime.profile import measuring
from nibblelm.verify.speed import decode_rate, peak_memory

T = TypeVar("T")
Rows = list[tuple[str, str]]

QUESTION = [{"role": "user", "content": "Tell me a long story about a lighthouse."}]
SYSTEM = "You sort the letters that a small library receives. Answer in one short sentence. " * 12
SIZES = {
    "threads": (2, "threads"),
    "rounds": (5, "turns that chat and generate each take"),
    "small_context": (256, "generate's context"),
    "large_context": (8192, "chat's context"),
    "tokens": (4000, "tokens in the long reply"),
    "vocabulary": (128_256, "tokens in the large vocabulary"),
    "prompts": (1000, "unrelated prompts"),
    "prompt_tokens": (16, "tokens in each of them"),
    "new_tokens": (64, "new tokens for each of them"),
    "sample": (50, "prompts to run one after another, and rows that share a system prompt"),
    "words": (400, "words in the usual prompt"),
    "rows": (100, "rows in the usual batch file"),
    "turns": (10, "turns in the usual chat"),
}


def in_new_process(function: Callable[..., T], *arguments: Any) -> T:
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def load_warm(path: Path, threads: int, context: int | None = None) -> Model:
    model = nibblelm.load(path, threads=threads, context=context, speculate=False)
    model.generate("Hello", max_new_tokens=8, ignore_eos=True)  # pages the weights in
    model.clear_cache()
    return model


def chat(args: argparse.Namespace) -> Rows:
    rounds = [
        [in_new_process(one_reply, args, as_chat) for as_chat in (False, True)]
        for _ in range(args.rounds)
    ]
    labels = f"generate, context {args.small_context:,}", f"chat, context {args.large_context:,}"
    rows, rates = [], []
    for label, runs in zip(labels, zip(*rounds, strict=True), strict=True):
        rate, memory = map(median, zip(*runs, strict=True))
        rows.append((label, f"{rate:,.1f} tokens/s, peak memory {megabytes(memory)}"))
        rates.append(rate)
    return [*rows, ("chat / generate", f"{rates[1] / rates[0]:.3f}")]


def one_reply(args: argparse.Namespace, as_chat: bool) -> tuple[float, int]:
    """Both kinds start from the same ids and fill the small context, each with its own sampling."""
    context = args.large_context if as_chat else args.small_context
    model = load_warm(args.artifact, args.threads, context)
    ids = model.prompt_ids(QUESTION)
    prompt, sampling = (QUESTION, model.manifest.text.sampling) if as_chat else (ids, {})
    new_tokens = args.small_context - len(ids)
    done = model.generate(prompt, max_new_tokens=new_tokens, ignore_eos=True, seed=0, **sampling)
    return decode_rate([done]).per_second, peak_memory()


def overhead(args: argparse.Namespace) -> Rows:
    return in_new_process(long_reply, args.artifact, args)


def long_reply(path: Path, args: argparse.Namespace) -> Rows:
    model = load_warm(path, args.threads)
    stream = model.stream("Once upon a time", max_new_tokens=args.tokens, ignore_eos=True, seed=0)
    next(stream)  # prefill
    rows = []
    for quarter in range(1, 5):
        with measuring(responder_of(model).engine) as profile:
            while profile.tokens < args.tokens // 4 and next(stream, None) is not None:
                pass
        if not profile.tokens:
            raise NibbleError(f"The context of {model.context:,} is too short for --tokens.")
        outside = profile.total - profile.forward
        figures = (
            f"{outside / profile.tokens * 1e6:,.0f} of {profile.total / profile.tokens * 1e6:,.0f} "
            f"us a token outside forward: {outside / profile.total:.1%}"
        )
        rows.append((f"quarter {quarter}, {profile.tokens:,} tokens", figures))
    return rows


def vocabulary(args: argparse.Namespace) -> Rows:
    with TemporaryDirectory() as folder:
        path = in_new_process(export_random_model, Path(folder), args)
        return in_new_process(long_reply, path, args)


def export_random_model(folder: Path, args: argparse.Namespace) -> Path:
    from nibblelm.export import export_model
    from tests.tiny import make_hf_model

    manifest = Artifact.open(args.artifact).manifest
    make_hf_model(
        folder,
        vocab_size=args.vocabulary,
        hidden_size=manifest.spec["dim"],
        intermediate_size=manifest.spec["hidden_dim"],
        num_hidden_layers=manifest.spec["n_layers"],
        num_attention_heads=manifest.spec["n_heads"],
        num_key_value_heads=manifest.spec["n_kv_heads"],
        max_position_embeddings=manifest.max_context,
    )
    export_model(folder, folder / "model.pte", calibrate="off", check=False)
    return folder / "model.pte"


def many(args: argparse.Namespace) -> Rows:
    return in_new_process(unrelated_prompts, args)


def unrelated_prompts(args: argparse.Namespace) -> Rows:
    model = load_warm(args.artifact, args.threads)
    ids, choose = range(model.manifest.vocab_size), random.Random(0).choices
    prompts = [choose(ids, k=args.prompt_tokens) for _ in range(args.prompts)]
    options = {"max_new_tokens": args.new_tokens, "temperature": 0, "ignore_eos": True}

    steps = [(0, perf_counter(), peak_memory())]  # tokens run so far, time and memory

    def note_step(spans: list[Span]) -> None:
        tokens = steps[-1][0] + sum(span.end - span.start for span in spans)
        steps.append((tokens, perf_counter(), peak_memory()))

    with responder_of(model).engine.watch(note_step):
        deque(model.generate_many(prompts, **options), maxlen=0)
    new_tokens, tokens_run = args.prompts * args.new_tokens, steps[-1][0]
    together = new_tokens / (perf_counter() - steps[0][1])

    # Results arrive a batch at a time, so a tenth is counted in tokens run, not in results.
    marks = [next(step for step in steps if 10 * step[0] >= n * tokens_run) for n in range(11)]
    rows = []
    for tenth, ((start, began, _), (end, ended, memory)) in enumerate(pairwise(marks), 1):
        if end > start:  # in a small run, one step may span a tenth
            rate = (end - start) / tokens_run * new_tokens / (ended - began)
            rows.append((f"tenth {tenth}", f"{rate:,.1f} new tokens/s, peak {megabytes(memory)}"))

    model.clear_cache()
    began = perf_counter()
    tokens = sum(len(model.generate(p, **options).token_ids) for p in islice(prompts, args.sample))
    alone = tokens / (perf_counter() - began)
    return [
        *rows,
        ("together", f"{together:,.1f} new tokens/s over {args.prompts:,} prompts"),
        ("one after another", f"{alone:,.1f} new tokens/s over {tokens // args.new_tokens:,}"),
        ("together / alone", f"{together / alone:.2f}"),
    ]


def shared(args: argparse.Namespace) -> Rows:
    model = load_warm(args.artifact, args.threads)
    lines = [Line(row, row + 1, f"{row} books are overdue.") for row in range(args.sample)]
    turns = [[{"role": "user", "content": text}] for text in ("a", "b")]
    one, other = (model.prompt_ids([{"role": "system", "content": SYSTEM}, *t]) for t in turns)
    prefix = next(at for at in count() if one[at] != other[at])
    spans: list[Span] = []
    with responder_of(model).engine.watch(spans.extend):
        settings = Settings("text", {"max_new_tokens": 8, "temperature": 0}, system=SYSTEM)
        results = list(answer_lines(model, lines, settings))
    written = sum(max(min(span.end, prefix) - span.start, 0) for span in spans)
    cached, total = (sum(r[name] for r in results) for name in ("cached_tokens", "prompt_tokens"))
    return [
        ("shared prefix", f"{prefix:,} tokens in each of {len(lines):,} rows"),
        ("prefilled", f"{written:,} tokens of it: {written / prefix:.2f} times"),
        ("from the cache", f"{cached:,} of {total:,} prompt tokens"),
    ]


def ten_times(args: argparse.Namespace) -> Rows:
    rows = []
    for job, unit in (tenfold.prompt, "words"), (tenfold.batch, "rows"), (tenfold.chat, "turns"):
        for size in (getattr(args, unit), 10 * getattr(args, unit)):
            cost = in_new_process(one_job, args, job, size)
            figures = (
                f"{cost.seconds:,.2f} s, {cost.forward_share:.1%} of it in forward; "
                f"ran {cost.tokens_run:,} tokens for {cost.tokens_needed:,}; "
                f"peak {megabytes(cost.peak_bytes)}, up {megabytes(cost.added_bytes)} "
                f"for a cache of {megabytes(cost.cache_bytes)}"
            )
            rows.append((f"{job.__name__} of {size:,} {unit}", figures))
    return rows


def one_job(args: argparse.Namespace, job: tenfold.Job, size: int) -> tenfold.Cost:
    return tenfold.measure(load_warm(args.artifact, args.threads), job, size)


PARTS = {part.__name__: part for part in (chat, overhead, vocabulary, many, shared, ten_times)}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.workloads",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("artifact", type=Path, help="an exported file with a chat template")
    add("--only", nargs="+", choices=PARTS, default=list(PARTS), help="the parts to run")
    for name, (default, what) in SIZES.items():
        flag = f"--{name.replace('_', '-')}"
        add(flag, type=positive, default=default, metavar="N", help=f"{what} (%(default)s)")
    args = parser.parse_args()
    try:
        model = nibblelm.load(args.artifact, threads=args.threads, speculate=False)
        print(f"{model.manifest.model}, {model.kernels} kernels, {model.threads} threads")
        for name in args.only:
            print(f"\n{name}\n{table(PARTS[name](args))}", flush=True)
    except (NibbleError, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
