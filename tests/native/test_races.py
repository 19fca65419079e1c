import subprocess
from pathlib import Path

import pytest

from tests.sanitizers import build


@pytest.mark.slow
@pytest.mark.parametrize("threads", [2, 3, 4])
def test_the_threaded_kernels_have_no_data_race(threads):
    program = build(Path(__file__).parent, "thread", "compare_tiles") / "compare_tiles"
    # ThreadSanitizer cannot start under some kernels' random address layouts.
    command = ["setarch", "--addr-no-randomize", program, str(threads)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "compared portable: 0 differences" in done.stdout
