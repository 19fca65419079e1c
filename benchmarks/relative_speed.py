"""Run several files of one model in turn, and give each one's speed as a share of the first's.

python -m benchmarks.relative_speed smol.pte smol-4.5.pte smol-quality.pte
"""

import argparse
from pathlib import Path
from statistics import median

from benchmarks.engines import Nibblelm
from benchmarks.rows import ROWS
from nibblelm.cli.flags import positive
from nibblelm.runtime.threads import choose_threads


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.relative_speed", description=__doc__
    )
    add = parser.add_argument
    add("artifacts", type=Path, nargs="+", metavar="FILE")
    add("--rounds", type=positive, default=15, metavar="N", help="default: %(default)s")
    add("--threads", type=positive, default=choose_threads(None), metavar="N")
    args = parser.parse_args()

    for name in ("decode", "prefill-256"):
        engines = (Nibblelm(path, args.threads) for path in args.artifacts)
        rounds = list(zip(*(it.figures(ROWS[name], args.rounds) for it in engines), strict=True))
        for index, path in enumerate(args.artifacts):
            rate, ratios = median(it[index] for it in rounds), [it[index] / it[0] for it in rounds]
            print(
                f"{name:12} {path.name:24} {rate:8,.0f} tokens/s  "
                f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
            )


if __name__ == "__main__":
    main()
