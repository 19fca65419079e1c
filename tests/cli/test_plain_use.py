"""What the guards on files must not cost a user who does nothing wrong."""

import errno
import fcntl
import os
import subprocess
import sys

import pytest

from nibblelm import NibbleError
from nibblelm.batch.json_output import JsonOutput
from nibblelm.batch.results import open_results
from nibblelm.chat.transcript import Transcript, save_transcript
from nibblelm.checkpoints.source import ModelSource
from nibblelm.files import replacing
from nibblelm.store.inputs import local_files


def failing(code):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    return fail


# Each would add to the start of every run. NumPy alone takes longer than a small model's load.
SLOW_TO_IMPORT = {
    *("numpy", "torch", "tokenizers", "sentencepiece", "jinja2", "llguidance"),
    *("huggingface_hub", "rich", "prompt_toolkit"),
    *("asyncio", "ctypes", "importlib.metadata", "logging", "subprocess"),
}


def test_the_first_token_waits_for_no_slow_import(tiny_artifact, tmp_path):
    """The output goes to a file, since that is the case with the most checks."""
    command = [sys.executable, "-X", "importtime", "-m", "nibblelm", "generate", tiny_artifact]
    command += ["--prompt", "a", "--max-new-tokens", "1", "--threads", "1", "--json"]
    with (tmp_path / "log").open("w") as log:
        subprocess.run(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, check=True)
    before, token, _ = (tmp_path / "log").read_text().partition('{"text"')
    imported = {line.rpartition("|")[2].strip() for line in before.splitlines()}
    assert token
    assert "nibblelm._native" in imported
    assert imported & SLOW_TO_IMPORT == set()


def test_files_that_only_lie_nearby_are_not_inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("config.json", "model.pte"):
        (tmp_path / name).touch()
    assert local_files(ModelSource()) == local_files(ModelSource("model.pte")) == []
    assert [path.name for path in local_files(ModelSource("."))] == ["config.json"]


def test_a_batch_runs_on_a_file_system_without_locks(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", failing(errno.ENOLCK))
    with open_results(tmp_path / "results", JsonOutput(), {}, overwrite=False) as results:
        results.write({"index": 0})
    assert (tmp_path / "results").read_text() == '{"index": 0}\n'


def test_a_file_whose_owner_a_container_does_not_know_is_rewritten(tmp_path, monkeypatch):
    path = tmp_path / "file"
    path.touch(0o600)
    monkeypatch.setattr(os, "chown", failing(errno.EINVAL))
    with replacing(path) as draft:
        draft.write_text("new")
    assert (path.read_text(), path.stat().st_mode & 0o777) == ("new", 0o600)


def test_a_folder_that_is_made_opens_no_way_to_another_file(tmp_path):
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(NibbleError, match="not a saved chat"):
        save_transcript(Transcript(), tmp_path / "notes")
    with pytest.raises(FileNotFoundError):
        save_transcript(Transcript(), tmp_path / "new/../notes")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
