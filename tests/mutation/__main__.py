"""`python -m tests.mutation FIRST END` tries those mutants, and counts the outcomes."""

import argparse
import gc
import importlib.util
import sys
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

import nibblelm


def use_extensions_in(folder):
    for name in ("_native", "_xnnpack"):
        (file,) = folder.glob(f"{name}.*")
        spec = importlib.util.spec_from_file_location(f"nibblelm.{name}", file)
        sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        setattr(nibblelm, name, module)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("end", type=int)
    parser.add_argument("--sanitized", type=Path, help="a folder of instrumented extensions")
    args = parser.parse_args()
    if args.sanitized:
        use_extensions_in(args.sanitized)

    from nibblelm.text import sandbox
    from tests.mutation.mutants import FIXTURES, make_mutant
    from tests.mutation.trial import died_in_executorch, try_in_child, use

    for sound in FIXTURES.glob("*.pte"):  # so that no child has anything left to import
        use(sound, 0)
    sandbox.MAX_SECONDS = 0.2
    gc.freeze()

    counts = Counter()
    with TemporaryDirectory() as folder:
        for number in range(args.first, args.end):
            mutant = make_mutant(number)
            if mutant.forges_xnnpack and not args.sanitized:
                continue  # only a sanitizer's report can tell whose crash it is
            path = Path(folder, "mutant" + mutant.suffix)
            path.write_bytes(mutant.content)
            outcome, output = try_in_child(path, number)
            if outcome == "crashed" and mutant.forges_xnnpack and died_in_executorch(output):
                outcome = "crashed in ExecuTorch"
            elif outcome not in ("ran", "refused"):
                print(f"Mutant {mutant.name}: {outcome}\n{output[:3000]}", flush=True)
            counts[outcome] += 1
    print(", ".join(f"{count:,} {outcome}" for outcome, count in counts.most_common()))
    return not counts.keys() <= {"ran", "refused", "crashed in ExecuTorch"}


if __name__ == "__main__":
    sys.exit(main())
