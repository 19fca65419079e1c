"""How libnibblelm loads a file, refuses one, and runs its acceptance test."""

import json
import os
import shutil
import zipfile
import zlib
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest

import nibblelm
from tests.library import binding
from tests.library.binding import LibraryError, Model, Session

pytestmark = pytest.mark.real_model  # for its build

RELEASED = Path(__file__).parents[1] / "fixtures/format1"
MEMBER = "extra/nibblelm/library.bin"


def text_of(source):
    return Session(Model(source)).generate("Once", seed=1, max_new_tokens=20, ignore_eos=True).text


def test_a_model_describes_itself(tiny_artifact):
    model, python = Model(tiny_artifact, threads=0), nibblelm.load(tiny_artifact)
    info, manifest = model.info, python.manifest
    assert (info.name.decode(), info.kernels.decode()) == (manifest.model, python.kernels)
    assert (info.threads, info.default_context) == (python.threads, python.context)
    assert tuple(info.stop_tokens[: info.stop_token_count]) == manifest.text.stop_ids
    assert binding.library().nibblelm_version().decode() == version("nibblelm")


def test_a_struct_from_an_older_header_is_neither_read_nor_written_past_its_size(tiny_artifact):
    model, info = Model(tiny_artifact), binding.Info(vocab_size=-5)
    info.size = binding.Info.vocab_size.offset
    binding.call("model_describe", model.handle, binding.c.byref(info))
    assert (info.threads, info.vocab_size) == (1, -5)
    assert Session(model).generate("Once", size=16, max_new_tokens=1, top_p=9).finish


@pytest.mark.parametrize("name", ["fused-library", "fused-widths"])
def test_a_stored_file_gives_the_ids_and_logits_that_it_first_gave(name):
    expected = json.loads((RELEASED / f"{name}.json").read_text())
    session = Session(model := Model(RELEASED / f"{name}.pte"))
    assert model.tokenize(expected["text"]) == expected["ids"]
    error = session.logits(expected["ids"])[300:308] - expected["logits"][-1]
    assert np.linalg.norm(error) < 0.05 * np.linalg.norm(expected["logits"][-1])
    reply = session.chat(expected["messages"][0]["content"], max_new_tokens=1)
    assert reply.prompt_tokens == len(expected["message_ids"])
    assert all(passed for passed, _ in model.check().values())


def test_it_loads_from_within_another_file(tiny_artifact, tmp_path):
    content, package = tiny_artifact.read_bytes(), tmp_path / "app.apk"
    package.write_bytes(b"x" * 5004 + content + b"y" * 99)
    with package.open("rb") as file:
        assert text_of((file.fileno(), 5004, len(content))) == text_of(tiny_artifact)
        for place in [(5003, len(content)), (5004, len(content) + 100), (-4, 0)]:
            with pytest.raises(LibraryError, match="offset"):
                Model((file.fileno(), *place))


def test_the_librarys_member_can_be_mapped(tiny_artifact):
    with zipfile.ZipFile(tiny_artifact) as archive:
        assert tiny_artifact.read_bytes().index(archive.read(MEMBER)) % 64 == 0


def test_what_it_cannot_run_is_refused_with_the_cause(tiny_artifact, tmp_path):
    content = tiny_artifact.read_bytes()
    os.mkfifo(tmp_path / "pipe")
    files = {
        "empty": (b"", binding.BAD_FILE, "it is empty"),
        "gguf": (b"GGUF" * 99, binding.BAD_FILE, "not a .pte"),
        "cut": (content[:-5000], binding.BAD_FILE, "truncated"),
        "old": ((RELEASED / "fused.pte").read_bytes(), binding.UNSUPPORTED, "Export it again"),
        "newer": (content.replace(b"encoding:int4", b"encoding:int9"), binding.UNSUPPORTED, "int9"),
        "missing": (None, binding.UNREADABLE, "No such file"),
        "pipe": (None, binding.UNREADABLE, "cannot be mapped"),
        ".": (None, binding.UNREADABLE, "directory"),
    }
    for name, (data, status, cause) in files.items():
        if data is not None:
            (tmp_path / name).write_bytes(data)
        with pytest.raises(LibraryError, match=cause) as refusal:
            Model(tmp_path / name)
        assert refusal.value.status == status


def test_without_a_compiled_tokenizer_it_takes_ids_and_says_why(
    export_afresh, tiny_checkpoint, tmp_path
):
    folder = shutil.copytree(tiny_checkpoint, tmp_path / "model")
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer | {"normalizer": {"type": "Nmt"}}))
    with pytest.warns(match="will take only token ids.*Nmt"):
        path = export_afresh(folder)
    session, python = Session(Model(path)), nibblelm.load(path, threads=1)
    assert (
        session.logits(python.tokenize("Once")) == python.logits(python.tokenize("Once"))[-1]
    ).all()
    with pytest.raises(LibraryError, match=r"only token ids.*Nmt"):
        session.chat("Hello")


@pytest.mark.parametrize("family", ["llama", "gemma4_text", "qwen3_5_text"])
def test_its_check_measures_what_pythons_does(artifact_of, family):
    verdicts = Model(artifact_of(family)).check()
    report = nibblelm.check(artifact_of(family), fidelity_only=True, threads=1)
    figures = [
        float(word.strip(";")) for word in verdicts["probes"][1].split() if word[0].isdigit()
    ]
    expected = [report.simulation_kl, report.simulation_kl_limit, report.float_kl, 0.6]
    assert figures == pytest.approx(expected, rel=0.02, abs=2e-5)
    assert all(verdicts[name][0] for name in ("checksums", "decode", "tokenizer"))
    assert verdicts["long"][0] == next(it.passed for it in report.verdicts if it.name == "long")


def test_its_check_notices_a_changed_file_and_a_wrong_result(tiny_artifact, tmp_path):
    content, path = bytearray(tiny_artifact.read_bytes()), tmp_path / "damaged.pte"
    size = nibblelm.load(tiny_artifact).manifest.program.bytes
    before = zlib.crc32(content[:size]).to_bytes(4, "little")
    content[size // 2 : size // 2 + 3000] = bytes(3000)
    path.write_bytes(content)
    assert Model(path).check() == {"checksums": (False, "the file has changed since export")}

    # With checksums that agree, it stands for a device that computes wrongly.
    with zipfile.ZipFile(tiny_artifact) as archive:
        member, crc = archive.read(MEMBER), archive.getinfo(MEMBER).CRC.to_bytes(4, "little")
    sealed = member.replace(before, zlib.crc32(content[:size]).to_bytes(4, "little"))
    content = content.replace(member, sealed)
    path.write_bytes(content.replace(crc, zlib.crc32(sealed).to_bytes(4, "little")))
    verdicts = Model(path).check()
    assert verdicts["checksums"][0] and not verdicts["probes"][0]
    assert Model(tiny_artifact).check()["probes"][0]
