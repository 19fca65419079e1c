"""Time one process for each question, under a long system prompt, with and without --prompt-cache.

    python -m benchmarks.prompt_cache smol.pte

The system prompt is the start of docs/architecture.md, cut to --tokens. Each process has a
question of its own. The runs take turns, and each figure is a median.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter

import nibblelm

SOURCE = Path(__file__).parents[1] / "docs/architecture.md"


def ask(command: list[str], number: int) -> tuple[float, float]:
    """The seconds to the first token: from the start of the process, and from the request."""
    question = f"{number}. What does the runtime do, in one sentence?"
    command = [*command, "--prompt", question, "--max-new-tokens", "1", "--json"]
    began = perf_counter()
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as process:
        line = process.stdout.readline()
        seconds = perf_counter() - began
    if process.returncode:
        sys.exit(f"This failed: {' '.join(command)}")
    return seconds, json.loads(line)["timings"]["first_token_seconds"]


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.prompt_cache",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("artifact")
    parser.add_argument("--tokens", type=int, default=1400)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=7)
    args = parser.parse_args()
    with nibblelm.load(args.artifact) as model:
        ids = model.tokenize(SOURCE.read_text(encoding="utf-8"), literal=True)[: args.tokens]
        system = b"".join(map(model.token_bytes, ids)).decode(errors="ignore")
    chat = [sys.executable, "-m", "nibblelm", "chat", args.artifact, "--system", system]
    chat += ["--threads", str(args.threads)]

    runs: dict[str, list[tuple[float, float]]] = {"no cache": [], "first": [], "second": []}
    for repeat in range(args.repeats):
        with TemporaryDirectory() as folder:
            for number, name in enumerate(runs, 3 * repeat):
                flags = [] if name == "no cache" else ["--prompt-cache", folder]
                runs[name].append(ask([*chat, *flags], number))
            size = sum(it.stat().st_size for it in Path(folder).rglob("*") if it.is_file())

    print(f"{'Process':<10}{'From its start':>22}{'From the request':>22}")
    medians = {name: list(map(median, zip(*times, strict=True))) for name, times in runs.items()}
    for name, times in medians.items():
        pairs = zip(times, medians["no cache"], strict=True)
        print(f"{name:<10}" + "".join(f"{it:>12.3f} s {plain / it:>6.1f}x" for it, plain in pairs))
    print(f"The cache takes {size / 1e6:,.1f} MB.")


if __name__ == "__main__":
    main()
