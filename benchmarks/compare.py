"""Run nibblelm and llama.cpp in turn, and set both beside the limits of this machine.

    python -m benchmarks.compare smol.pte --llama-bench build/bin/llama-bench --gguf smol-Q4_0.gguf

Our figures include sampling and detokenizing, and llama-bench's do not. llama.cpp gets the better
of its medians with and without flash attention.
"""

import argparse
import json
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.limits import Limits, measure_limits
from nibblelm.cli.flags import positive
from nibblelm.errors import NibbleError
from nibblelm.runtime.artifact import Artifact
from nibblelm.runtime.manifest import Manifest
from nibblelm.verify.speed import weight_bytes_per_token


class Case(NamedTuple):
    phase: str
    tokens: int
    depth: int

    def __str__(self) -> str:
        return f"{self.phase} {self.tokens}" + (f" at depth {self.depth}" if self.depth else "")


Rates = dict[Case, float]


def run(*command: object) -> str:
    done = subprocess.run([str(word) for word in command], capture_output=True, encoding="utf-8")
    if done.returncode:
        raise NibbleError(f"{command[0]} failed:\n{done.stderr[-2000:]}")
    return done.stdout


def run_nibblelm(args: argparse.Namespace) -> Rates:
    command = [sys.executable, "-m", "nibblelm", "bench", args.artifact, "--json"]
    command += ["--threads", args.threads, "--repeats", 1]
    command += ["--prefill", args.prefill, "--decode", args.decode, "--depth", 0, args.depth]
    return {
        Case(row["phase"], row["tokens"], row["depth"]): row["tokens_per_second"]
        for row in json.loads(run(*command))["results"]
    }


def run_llama(args: argparse.Namespace, flash_attention: int) -> Rates:
    command = [args.llama_bench, "-m", args.gguf, "-o", "jsonl", "-ngl", 0]
    command += ["-t", args.threads, "-r", 1, "-fa", flash_attention, "-n", args.decode]
    lines = run(*command, "-p", args.prefill) + run(*command, "-p", 0, "-d", args.depth)
    rates = {}
    for row in map(json.loads, lines.splitlines()):
        phase = "prefill" if row["n_prompt"] else "decode"
        rates[Case(phase, row["n_prompt"] or row["n_gen"], row["n_depth"])] = row["avg_ts"]
    return rates


def ceiling(case: Case, manifest: Manifest, limits: Limits) -> float:
    """Tokens a second if only the linears' products (prefill) or reading (decode) took time."""
    if case.phase == "prefill":
        layers = [matrix for matrix in manifest.matrices if matrix.name.startswith("layers.")]
        return limits.int8_macs_per_second / sum(matrix.rows * matrix.columns for matrix in layers)
    position_bytes = sum(4 * layer.kv_heads * layer.head_dim for layer in manifest.cache)  # fp16
    cache_bytes = position_bytes * (case.depth + case.tokens / 2)
    return limits.bytes_per_second / (weight_bytes_per_token(manifest) + cache_bytes)


def medians(rounds: list[Rates]) -> Rates:
    return {case: median(rates[case] for rates in rounds) for case in rounds[0]}


def compare(args: argparse.Namespace) -> None:
    manifest = Artifact.open(args.artifact).manifest
    buffer_bytes = weight_bytes_per_token(manifest)
    our_rounds, probes = [], []
    llama_rounds = defaultdict(list)
    for index in range(args.rounds):
        print(f"Round {index + 1} of {args.rounds}", file=sys.stderr)
        our_rounds.append(run_nibblelm(args))
        for flash_attention in (0, 1):
            llama_rounds[flash_attention].append(run_llama(args, flash_attention))
        probes.append(measure_limits(args.threads, buffer_bytes))
    limits = Limits(  # the best seen, since a busy machine can only lower them
        probes[0].instructions,
        max(probe.int8_macs_per_second for probe in probes),
        max(probe.bytes_per_second for probe in probes),
    )

    print(f"{manifest.model}, {args.threads} threads: tokens a second, medians of {args.rounds}\n")
    print(f"| {'':24} | nibblelm | llama.cpp | -fa | Ratio |   Limit | Our share |")
    print(f"|{'-' * 26}|---------:|----------:|----:|------:|--------:|----------:|")
    for case, ours in medians(our_rounds).items():
        llama, flash = max((medians(rounds)[case], flash) for flash, rounds in llama_rounds.items())
        limit = ceiling(case, manifest, limits)
        print(
            f"| {case!s:24} | {ours:8,.1f} | {llama:9,.1f} | {flash:3} | {ours / llama:5.2f} "
            f"| {limit:7,.0f} | {ours / limit:9.0%} |"
        )
    print(
        f"\nPrefill's limit is the int8 peak: {limits.int8_macs_per_second / 1e9:,.0f} G "
        f"multiply-adds a second with {limits.instructions}.\n"
        f"Decode's limit is the memory bandwidth: {limits.bytes_per_second / 1e9:,.1f} GB/s "
        f"over {buffer_bytes / 1e6:,.0f} MB."
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.compare",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("artifact", type=Path, help="an exported file")
    add("--llama-bench", required=True, metavar="PATH", help="built for this CPU")
    add("--gguf", required=True, metavar="PATH", help="the same model, for llama.cpp")
    sizes = {"threads": 2, "rounds": 5, "prefill": 256, "decode": 128, "depth": 2048}
    for name, default in sizes.items():
        add(f"--{name}", type=positive, default=default, metavar="N", help="default: %(default)s")
    try:
        compare(parser.parse_args())
    except (NibbleError, OSError, subprocess.CalledProcessError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
