import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.sanitizers import address_environment, build

ROOT = Path(__file__).parents[2]


def count_outcomes(*arguments, env=None):
    command = [sys.executable, "-m", "tests.mutation", *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    print(done.stdout)
    assert done.returncode == 0, done.stderr
    counts = re.findall(r"([\d,]+) ([a-zA-Z ]+)", done.stdout)
    return {outcome: int(count.replace(",", "")) for count, outcome in counts}


@pytest.mark.real_model
def test_a_few_mutants_run_or_are_refused():
    counts = count_outcomes(0, 120)
    assert min(counts["ran"], counts["refused"]) > 15


@pytest.mark.slow
def test_no_mutant_harms_our_code_under_sanitizers():
    folder = build(ROOT, "address,undefined", "_native", "_xnnpack")
    counts = count_outcomes(0, 5000, "--sanitized", folder, env=address_environment())
    assert sum(counts.values()) == 5000
    assert min(counts["ran"], counts["refused"]) > 500
