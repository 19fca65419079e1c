import subprocess
import sys
from pathlib import Path

import pytest

from ci import exports

SCRIPT = Path(__file__).parents[2] / "ci" / "readme"
EXPORT = "nibblelm export HuggingFaceTB/SmolLM2-135M-Instruct --output-pte-path smol.pte"


@pytest.mark.parametrize(
    ("language", "code", "status", "finding"),
    [
        ("sh", f"{EXPORT}\ngrep exported smol.pte  # a comment", 0, "ok: 2 examples"),
        ("sh", "false | cat", 1, "status 1"),
        ("sh", "nibblelm server m.pte --no-such-flag", 1, "the server began with: usage"),
        ("python", "raise SystemExit(3)", 1, "status 3"),
        ("sh", "make demo", 2, "no examples"),
    ],
)
def test_it_passes_only_if_the_examples_run(tmp_path, monkeypatch, language, code, status, finding):
    monkeypatch.setattr(exports, "export", lambda _, path: path.write_text("exported"))
    exports.exported("default", tmp_path)
    (readme := tmp_path / "README.md").write_text(f"```{language}\n{code}\n```\n")
    command = [sys.executable, SCRIPT, readme, "--artifacts", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == status
    assert finding in done.stdout + done.stderr
