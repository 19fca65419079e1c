import json
import os
import shutil
import sys
import zipfile

import pytest

import nibblelm
from nibblelm.artifact.archive import append_members
from nibblelm.artifact.reader import Artifact
from nibblelm.errors import NibbleError


def with_manifest(source, target, change):
    artifact = Artifact.open(source)
    manifest = json.loads(artifact.read("manifest.json"))
    target.write_bytes(source.read_bytes()[: artifact.manifest.program.bytes])
    change(manifest)
    members = {
        "manifest.json": json.dumps(manifest).encode(),
        "tokenizer": artifact.read("tokenizer"),
    }
    append_members(target, members)
    return target


@pytest.mark.parametrize("kept", [0.001, 0.5, 0.99, 0.9999])
def test_a_truncated_copy_is_named_as_such(tiny_artifact, tmp_path, kept):
    content = tiny_artifact.read_bytes()
    (tmp_path / "cut.pte").write_bytes(content[: int(len(content) * kept)])
    with pytest.raises(NibbleError, match=r"cut\.pte is damaged: it is truncated"):
        nibblelm.load(tmp_path / "cut.pte")


def test_a_copy_that_lost_its_middle_is_refused(tiny_artifact, tmp_path):
    content = tiny_artifact.read_bytes()
    (tmp_path / "gap.pte").write_bytes(content[:30_000] + content[31_024:])
    with pytest.raises(NibbleError, match=r"gap\.pte is damaged: its program has .* bytes"):
        nibblelm.load(tmp_path / "gap.pte")


def test_foreign_files_are_told_apart(tiny_artifact, tmp_path):
    path = tmp_path / "other.pte"
    path.write_bytes(b"GGUF" + bytes(100))
    with pytest.raises(NibbleError, match="not a nibblelm artifact"):
        Artifact.open(path)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("data.pkl", b"")
    with pytest.raises(NibbleError, match="not a nibblelm artifact"):
        Artifact.open(path)
    path.write_bytes(
        tiny_artifact.read_bytes()[: Artifact.open(tiny_artifact).manifest.program.bytes]
    )
    with pytest.raises(NibbleError, match="another tool made it"):
        Artifact.open(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.update(format_version=2), "format version 2, .* reads version 1"),
        (lambda m: m.pop("format_version"), "format version none, .* reads version 1"),
        (lambda m: m.pop("max_context"), "invalid for format version 1.*max_context"),
        (lambda m: m["features"].append("encoding:int7"), "lacks: encoding:int7"),
        (lambda m: m.update(vocab_size=m["vocab_size"] + 1), "another shape"),
        (lambda m: m["cache"].pop(), "damaged"),
    ],
)
def test_a_manifest_that_cannot_be_honoured_is_refused(tiny_artifact, tmp_path, change, message):
    path = with_manifest(tiny_artifact, tmp_path / "changed.pte", change)
    with pytest.raises(NibbleError, match=message):
        nibblelm.load(path).generate("Hi", max_new_tokens=1)


def test_unknown_manifest_keys_are_allowed(tiny_artifact, tmp_path):
    path = with_manifest(tiny_artifact, tmp_path / "more.pte", lambda m: m.update(remark="new"))
    assert Artifact.open(path).manifest == Artifact.open(tiny_artifact).manifest


def test_kernels_can_be_chosen_by_name(tiny_artifact, monkeypatch):
    monkeypatch.setenv("NIBBLELM_KERNELS", "portable")
    assert nibblelm.load(tiny_artifact).kernels == "portable"
    monkeypatch.setenv("NIBBLELM_KERNELS", "mmx")
    with pytest.raises(NibbleError, match=r"no kernels named 'mmx'.*portable"):
        nibblelm.load(tiny_artifact)


@pytest.mark.skipif(sys.platform == "darwin", reason="its file names must be UTF-8")
def test_a_file_name_need_not_be_utf8(tiny_artifact, tmp_path):
    path = shutil.copy(tiny_artifact, tmp_path / os.fsdecode(b"caf\xe9.pte"))
    assert nibblelm.load(path).manifest == Artifact.open(tiny_artifact).manifest
