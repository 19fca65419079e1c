"""Run a command, and print the seconds to its first byte of output and its peak memory.

    python -m benchmarks.first_output nibblelm generate smol.pte

This is a process of its own, and a small one, since on Linux a child's peak starts at its parent's.
"""

import json
import resource
import subprocess
import sys
from tempfile import TemporaryFile
from time import perf_counter


def main() -> None:
    command = sys.argv[1:] or sys.exit(__doc__)
    with TemporaryFile("w+", errors="replace") as log:
        began = perf_counter()
        with subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log
        ) as process:
            first = process.stdout.read(1)
            seconds = perf_counter() - began
            process.stdout.read()
        if process.returncode or not first:
            log.seek(0)
            sys.exit(f"{log.read()}{command[0]} failed, or printed nothing.")
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    unit = 1 if sys.platform == "darwin" else 1024
    print(json.dumps({"seconds": seconds, "megabytes": peak * unit / 1e6}))


if __name__ == "__main__":
    main()
