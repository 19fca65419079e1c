"""A file that is damaged before it is loaded, or changed while it is."""

import os
import shutil
import signal
import subprocess
import sys
import time

import pytest

import nibblelm
from nibblelm import NibbleError, _native
from nibblelm.artifact import integrity
from nibblelm.artifact.reader import Artifact


@pytest.fixture
def path(tiny_artifact, tmp_path, monkeypatch):
    monkeypatch.setenv("NIBBLELM_CACHE", str(tmp_path / "cache"))
    shutil.copyfile(tiny_artifact, path := tmp_path / "served.pte")
    while not integrity.Stamp.of(path).is_settled:
        time.sleep(0.01)
    return path


def flip_a_weight(path):
    """In place, and with the file's dates put back."""
    before, place = path.stat(), Artifact.open(path).manifest.program.bytes - 2000
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, place)[0] ^ 1]), place)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def answer(model):
    return model.generate([1, 5, 9], max_new_tokens=8, seed=0, ignore_eos=True).token_ids


@pytest.mark.real_model
def test_a_file_is_hashed_once_and_again_when_it_changes(path, monkeypatch):
    hashed, digest = [], integrity.ProgramFile.digest
    monkeypatch.setattr(integrity.ProgramFile, "digest", lambda it: hashed.append(1) or digest(it))
    for _ in range(3):
        answer(nibblelm.load(path, threads=1))
    assert len(hashed) == 1
    flip_a_weight(path)
    with pytest.raises(NibbleError, match=r"served\.pte is damaged: .* checksum"):
        nibblelm.load(path, threads=1)


def test_a_cache_that_cannot_be_written_costs_only_time(path, monkeypatch):
    monkeypatch.setenv("NIBBLELM_CACHE", str(path / "below a file"))
    nibblelm.load(path, threads=1)
    flip_a_weight(path)
    with pytest.raises(NibbleError, match="checksum"):
        nibblelm.load(path, threads=1)


def test_the_records_are_bounded(path, monkeypatch):
    monkeypatch.setattr(integrity, "MAX_RECORDS", 4)
    monkeypatch.setattr(integrity.Stamp, "is_settled", True)
    for number in range(12):
        nibblelm.load(shutil.copyfile(path, path.with_stem(str(number))), threads=1)
    assert 1 <= len(list((path.parent / "cache/verified").iterdir())) <= 4


@pytest.mark.parametrize("change", [flip_a_weight, lambda path: path.write_bytes(b"short")])
def test_a_loaded_file_that_is_overwritten_gives_an_error(path, change):
    model = nibblelm.load(path, threads=1)
    change(path)
    for _ in range(2):
        with pytest.raises(NibbleError, match=r"served\.pte was overwritten"):
            answer(model)


def test_what_leaves_the_weights_alone_leaves_the_model_running(path, tiny_artifact):
    model = nibblelm.load(path, threads=1)
    expected = answer(model)
    (other := path.with_name("other")).write_text("a new version")
    for change in (
        path.touch,
        lambda: shutil.copyfile(tiny_artifact, path),
        lambda: other.replace(path),
    ):
        change()
        model.clear_cache()
        assert answer(model) == expected


def test_an_xnnpack_file_is_not_needed_once_loaded(export, tiny_checkpoint):
    model = nibblelm.load(path := export(tiny_checkpoint, backend="xnnpack"), threads=1)
    expected = answer(model)
    path.write_bytes(b"")
    model.clear_cache()
    assert answer(model) == expected


def test_a_file_cut_short_within_a_step_is_an_error_and_no_signal(path, monkeypatch):
    model, step = nibblelm.load(path, threads=2), _native.FusedProgram.step
    monkeypatch.setattr(_native.FusedProgram, "step", lambda *a: os.truncate(path, 0) or step(*a))
    with pytest.raises(NibbleError, match="was overwritten"):
        answer(model)


def test_the_hosts_own_bus_error_still_ends_it(path):
    script = """if True:
        import mmap, sys, tempfile, nibblelm
        model, file = nibblelm.load(sys.argv[1]), tempfile.TemporaryFile()
        file.truncate(4096)
        theirs = mmap.mmap(file.fileno(), 4096)
        file.truncate(0)
        theirs[0]
    """
    done = subprocess.run([sys.executable, "-c", script, path], timeout=60, cwd=path.parent)
    assert done.returncode == -signal.SIGBUS
