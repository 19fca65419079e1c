import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.real_model  # for its many processes

SCRIPT = Path(__file__).parents[2] / "ci" / "gibberish"


@pytest.fixture
def gibberish(tmp_path):
    def run(entries, *arguments, path=Path(sys.executable).parent):
        scores = tmp_path / "scores.json"
        scores.write_text(json.dumps(entries))
        command = [sys.executable, SCRIPT, "--scores", scores, "--folder", tmp_path, *arguments]
        done = subprocess.run(command, capture_output=True, text=True, env={"PATH": str(path)})
        return done.returncode, done.stdout + done.stderr, json.loads(scores.read_text())

    return run


def test_scores_are_recorded_and_then_held(gibberish, tiny_artifact, tmp_path):
    shutil.copy(tiny_artifact, tmp_path / "a.pte")
    entries = {"a": {"export": []}, "b": {"export": [], "kl": 7}}
    status, output, _ = gibberish(entries, "a", "--reuse")
    assert (status, "no score is recorded" in output) == (1, True)

    status, _, entries = gibberish(entries, "a", "--reuse", "--update")
    assert (status, entries["b"]["kl"]) == (0, 7)
    assert gibberish(entries, "a", "--reuse")[0] == 0

    entries["a"]["kl"] /= 1.3
    status, output, _ = gibberish(entries, "a", "--reuse")
    assert (status, "a: FAILED: KL" in output) == (1, True)


def test_it_fails_when_it_cannot_run(gibberish, tiny_artifact, tmp_path):
    shutil.copy(tiny_artifact, tmp_path / "a.pte")  # an earlier run's file must not stand in
    entries = {"a": {"export": ["--no-such-flag"], "kl": 7}}
    status, output, _ = gibberish(entries)
    assert (status, "`nibblelm export` ended" in output) == (1, True)
    status, output, _ = gibberish(entries, path=tmp_path)
    assert (status, "cannot run" in output) == (1, True)
    assert gibberish({})[0] == gibberish(entries, "b")[0] == 2
