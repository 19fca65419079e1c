"""Measure size and KL of one model's artifacts and GGUF files, on the same tokens of a text.

    python -m benchmarks.quality smollm2 wiki.txt --artifacts int4=smol.pte quality=smol-q.pte \\
        --llama-perplexity build/bin/llama-perplexity --f16 smol-f16.gguf --ggufs Q4_0=smol.gguf

Artifacts are held to the checkpoint in fp32, which runs once for them all. GGUF files are held to
the f16 GGUF, by llama-perplexity. benchmarks.plot_quality draws the results.
"""

import argparse
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import nibblelm
from benchmarks.engines import run
from benchmarks.records import merge_records
from nibblelm.checkpoints.source import HUB_ALIASES, ModelSource
from nibblelm.cli.flags import positive
from nibblelm.errors import NibbleError
from nibblelm.files import read_text
from nibblelm.runtime.threads import choose_threads
from nibblelm.verify.perplexity import DEFAULT_CHUNK_SIZE, DEFAULT_CHUNKS, score_text


@dataclass(frozen=True)
class Result:
    model: str
    text: str  # the file's name
    engine: str  # nibblelm or llama.cpp
    label: str
    bytes: int
    scored_tokens: int
    kl: float
    top1_agreement: float
    perplexity: float
    reference_perplexity: float

    @property
    def key(self) -> tuple[str, ...]:
        return self.model, self.text, self.engine, self.label


def measure_artifacts(args: argparse.Namespace) -> Iterator[Result]:
    import torch

    from nibblelm.verify.float_reference import FloatReference

    torch.set_num_threads(args.threads)
    scores = score_text(
        [nibblelm.load(path, threads=args.threads) for _, path in args.artifacts],
        read_text(args.text),
        reference=FloatReference(ModelSource(args.model)),
        chunks=args.chunks,
        chunk_size=args.chunk_size,
    )
    for (label, path), score in zip(args.artifacts, scores, strict=True):
        yield Result(
            args.model,
            args.text.name,
            "nibblelm",
            label,
            bytes=path.stat().st_size,
            scored_tokens=score.scored_tokens,
            kl=score.reference.kl,
            top1_agreement=score.reference.top1_agreement,
            perplexity=score.perplexity,
            reference_perplexity=score.reference.perplexity,
        )


def measure_ggufs(args: argparse.Namespace) -> Iterator[Result]:
    size = args.chunk_size
    with TemporaryDirectory() as folder:
        command = [args.llama_perplexity, "--kl-divergence-base", Path(folder, "logits")]
        command += ["-c", size, "-b", size, "-t", args.threads, "-ngl", 0]
        run(*command, "-m", args.f16, "-f", args.text, "--chunks", args.chunks)
        for label, path in args.ggufs:
            report = run(*command, "-m", path, "--kl-divergence")
            chunks = len(re.findall(r"^ *\d+ +\d+\.\d+ ±", report, re.MULTILINE))
            yield Result(
                args.model,
                args.text.name,
                "llama.cpp",
                label,
                bytes=path.stat().st_size,
                scored_tokens=chunks * (size - 1 - size // 2),
                kl=figure(report, "Mean +KLD"),
                top1_agreement=figure(report, "Same top p") / 100,
                perplexity=figure(report, r"Mean PPL\(Q\)"),
                reference_perplexity=figure(report, r"Mean PPL\(base\)"),
            )


def figure(report: str, name: str) -> float:
    if found := re.search(rf"^{name} *: *(-?[\d.]+)", report, re.MULTILINE):
        return float(found[1])
    raise NibbleError(f"llama-perplexity printed no {name!r}. Is the text two chunks long?")


def measure(args: argparse.Namespace) -> None:
    print(f"{args.model} on {args.text.name}\n")
    print(f"| {'':28} |      MB |     KL | Top-1 | Perplexity | Reference's |")
    print(f"|{'-' * 30}|--------:|-------:|------:|-----------:|------------:|")
    for files, engine in ((args.artifacts, measure_artifacts), (args.ggufs, measure_ggufs)):
        for result in engine(args) if files else ():
            print(
                f"| {f'{result.engine} {result.label}':28} | {result.bytes / 1e6:7,.1f} "
                f"| {result.kl:6.4f} | {result.top1_agreement:5.1%} | {result.perplexity:10.3f} "
                f"| {result.reference_perplexity:11.3f} |",
                flush=True,
            )
            if args.results:
                merge_records(args.results, Result, [result])


def labelled(word: str) -> tuple[str, Path]:
    label, _, name = word.rpartition("=")
    if not Path(name).is_file():
        raise argparse.ArgumentTypeError(f"{name} is not a file")
    return label or Path(name).stem, Path(name)


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.quality",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("model", help="an alias, a Hugging Face id or a folder")
    add("text", type=Path)
    add("--artifacts", type=labelled, nargs="+", metavar="[LABEL=]FILE")
    add("--ggufs", type=labelled, nargs="+", metavar="[LABEL=]FILE")
    add("--f16", metavar="FILE", help="the GGUF that the others are held to")
    add("--llama-perplexity", metavar="PATH")
    add("--results", type=Path, metavar="FILE", help="a JSON file to merge the results into")
    sizes = {
        "chunks": DEFAULT_CHUNKS,
        "chunk-size": DEFAULT_CHUNK_SIZE,
        "threads": choose_threads(None),
    }
    for name, default in sizes.items():
        add(f"--{name}", type=positive, default=default, metavar="N", help="default: %(default)s")
    args = parser.parse_args()
    if not args.artifacts and not args.ggufs:
        parser.error("give --artifacts, --ggufs or both")
    if args.ggufs and not (args.f16 and args.llama_perplexity):
        parser.error("--ggufs needs --f16 and --llama-perplexity")
    args.model = HUB_ALIASES.get(args.model.lower(), args.model)
    try:
        measure(args)
    except (NibbleError, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
