"""Run nibblelm and llama.cpp in turn, and set both beside the limits of this machine.

    python -m benchmarks.compare smol.pte --llama build/bin --gguf smol-Q4_0.gguf
    python -m benchmarks.compare smol.pte --llama build/bin --gguf smol-Q4_0.gguf \\
        --rows decode prefill-256 --results benchmarks/results/speed.json

Our rates include sampling and detokenizing, and llama.cpp's do not. It gets the better of its
medians with and without flash attention. benchmarks.plot_speed draws the results.
"""

import argparse
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from statistics import median

from benchmarks.engines import LlamaCpp, Nibblelm
from benchmarks.limits import Limits, best_limits, limits_probe
from benchmarks.records import merge_records
from benchmarks.rows import ROWS, Decode, Prefill, Result, Row, better_setting
from nibblelm.artifact.manifest import Manifest
from nibblelm.artifact.reader import Artifact
from nibblelm.cli.flags import positive
from nibblelm.errors import NibbleError
from nibblelm.runtime.programs.loading import load_program
from nibblelm.verify.speed import weight_bytes_per_token


def alternate(row: Row, args: argparse.Namespace) -> dict[str, list[float]]:
    """Each round's figure for nibblelm, and for llama.cpp by its flash attention setting."""
    first, *rest = [
        (setting, LlamaCpp(args.llama, args.gguf, args.threads, setting))
        for setting in args.flash_attention
    ]
    # We run in the middle, next to whichever setting turns out the better.
    engines = dict([first, ("nibblelm", Nibblelm(args.artifact, args.threads)), *rest])
    figures: dict[str, list[float]] = {name: [] for name in engines}
    with ExitStack() as stack:
        sources = {
            name: stack.enter_context(closing(engine.figures(row, args.rounds)))
            for name, engine in engines.items()
        }
        for number in range(1, args.rounds + 1):
            for name, source in sources.items():
                figures[name].append(round(next(source), 4))
            latest = ", ".join(f"{name} {figures[name][-1]:g}" for name in figures)
            print(f"{row}, round {number} of {args.rounds}: {latest}", file=sys.stderr)
    return figures


def measure(args: argparse.Namespace, artifact: Artifact) -> list[Result]:
    manifest, kernels = artifact.manifest, load_program(artifact, args.threads).kernels
    results, probes = [], []
    with limits_probe(args.threads, weight_bytes_per_token(manifest)) as probe:
        for name in args.rows:
            row = ROWS[name]
            figures = alternate(row, args)
            ours = figures.pop("nibblelm")
            setting = better_setting(row, figures)
            results.append(
                Result(manifest.model, name, args.threads, kernels, ours, figures[setting], setting)
            )
            if isinstance(row, Prefill | Decode):
                probes.append(probe())
    limits = best_limits(probes) if probes else None
    return [replace(result, limits=limits) for result in results]


def ceiling(row: Row, manifest: Manifest, limits: Limits) -> float | None:
    """Tokens a second if only the linears' products (prefill) or reading (decode) took time."""
    if isinstance(row, Prefill):
        layers = [matrix for matrix in manifest.matrices if matrix.name.startswith("layers.")]
        return limits.int8_macs_per_second / sum(matrix.rows * matrix.columns for matrix in layers)
    if isinstance(row, Decode):
        fp16_bytes = sum(4 * layer.kv_heads * layer.head_dim for layer in manifest.cache)
        cache_bytes = fp16_bytes * (row.depth + row.steps / 2)
        return limits.bytes_per_second / (weight_bytes_per_token(manifest) + cache_bytes)
    return None


def report(results: list[Result], manifest: Manifest) -> Iterator[str]:
    first, limits = results[0], results[0].limits
    yield f"{first.model}, {first.kernels}, {first.threads} threads, medians of {len(first.ours)}\n"
    yield f"| {'':40} | nibblelm | llama.cpp | -fa | {'Ratio (range)':>19} |   Limit | Our share |"
    yield f"|{'-' * 42}|---------:|----------:|----:|{'-' * 20}:|--------:|----------:|"
    for result in results:
        row, ours, ratios = ROWS[result.row], median(result.ours), result.ratios
        digits = 3 if row.unit == "seconds" else 1
        limit = limits and ceiling(row, manifest, limits)
        yield (
            f"| {f'{row}, {row.unit}':40} | {ours:8,.{digits}f} "
            f"| {median(result.llama):9,.{digits}f} | {result.flash_attention:>3} "
            f"| {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}) "
            + (f"| {limit:7,.0f} | {ours / limit:9.0%} |" if limit else f"| {'':7} | {'':9} |")
        )
    if limits is None:
        return
    yield (
        f"\nPrefill's limit is the int8 peak: {limits.int8_macs_per_second / 1e9:,.0f} G "
        f"multiply-adds a second with {limits.instructions}.\n"
        f"Decode's limit is the memory bandwidth: {limits.bytes_per_second / 1e9:,.1f} GB/s "
        f"over {weight_bytes_per_token(manifest) / 1e6:,.0f} MB."
    )


def compare(args: argparse.Namespace) -> None:
    artifact = Artifact.open(args.artifact)
    context = artifact.manifest.max_context
    if too_long := [name for name in args.rows if ROWS[name].context > context]:
        raise NibbleError(
            f"{args.artifact} holds {context:,} tokens, too few for {', '.join(too_long)}. "
            "Choose others with --rows."
        )
    results = measure(args, artifact)
    print(*report(results, artifact.manifest), sep="\n")
    if args.results:
        merge_records(args.results, Result, results)


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.compare",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("artifact", type=Path, help="an exported file")
    add("--llama", type=Path, required=True, metavar="DIR", help="its programs, built for this CPU")
    add("--gguf", type=Path, required=True, metavar="FILE", help="the same model, for llama.cpp")
    add("--rows", nargs="+", choices=ROWS, default=[*ROWS], metavar="ROW", help="of %(choices)s")
    settings = ["off", "on"]
    add("--flash-attention", nargs="+", choices=settings, default=settings, help="default: both")
    add("--results", type=Path, metavar="FILE", help="a JSON file to merge the results into")
    for name, default in {"threads": 2, "rounds": 5}.items():
        add(f"--{name}", type=positive, default=default, metavar="N", help="default: %(default)s")
    try:
        compare(parser.parse_args())
    except (NibbleError, OSError, subprocess.CalledProcessError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
