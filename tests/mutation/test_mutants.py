import os
import re
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.cmake import ROOT
from tests.sanitizers import address_environment, build


def count_outcomes(*arguments, env=None):
    command = [sys.executable, "-m", "tests.mutation", *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    print(done.stdout)
    assert done.returncode == 0, done.stderr
    counts = re.findall(r"([\d,]+) ([a-zA-Z ]+)", done.stdout)
    return Counter({outcome: int(count.replace(",", "")) for count, outcome in counts})


@pytest.mark.real_model
def test_a_few_mutants_run_or_are_refused():
    counts = count_outcomes(0, 120)
    assert min(counts["ran"], counts["refused"]) > 15


@pytest.mark.slow
def test_no_mutant_harms_our_code_under_sanitizers():
    folder = build(ROOT, "address,undefined", "_native", "_xnnpack")

    def shard(first):
        return count_outcomes(first, first + 500, "--sanitized", folder, env=address_environment())

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        counts = sum(pool.map(shard, range(0, 5000, 500)), Counter())
    assert sum(counts.values()) == 5000
    assert min(counts["ran"], counts["refused"]) > 500
