"""A GGUF file wherever a command takes a model, on this machine or on a Hub of the test's own."""

import json
import shutil

import pytest
from gguf import GGMLQuantizationType as Type

import nibblelm.export
from nibblelm.artifact.reader import Artifact
from tests.gguf_files import convert
from tests.hub import publish, serving_hub
from tests.tiny import WORDS

GREEDY = ("--max-new-tokens", 8, "--temperature", 0)
FIRST, SECOND = (f"hf:owner/repo/q4/tiny-0000{part}-of-00003.gguf" for part in (1, 2))


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    with serving_hub(tmp_path, monkeypatch) as server:
        yield server


@pytest.fixture
def parts(tiny_checkpoint, tmp_path):
    model = convert(tiny_checkpoint).quantize(Type.Q4_0)
    model.keys["general.license"] = "mit"
    model.write(tmp_path / "q4/tiny.gguf", split_max_tensors=8)
    return sorted((tmp_path / "q4").iterdir())


@pytest.fixture
def exported(monkeypatch, tiny_artifact):
    """Stands in for the export itself, and lists its sources."""
    sources = []

    def export_model(source, output, **options):
        sources.append(source)
        shutil.copy(tiny_artifact, output)

    monkeypatch.setattr(nibblelm.export, "export_model", export_model)
    return sources


def test_first_use_notices_a_change_in_any_part(cli, parts, exported):
    for target in ([parts[0]], [parts[2]], ["--gguf-path", parts[1]]):
        assert cli("generate", *target, *GREEDY).status == 0
    assert len(exported) == 1
    parts[2].write_bytes(parts[2].read_bytes())
    assert cli("generate", parts[0], *GREEDY).status == 0 and len(exported) == 2
    assert cli("generate", parts[0].parent, *GREEDY).status == 0 and len(exported) == 3
    parts[1].unlink()
    cli("generate", parts[0], *GREEDY).assert_refused(f"{parts[1]} does not exist")


def test_no_part_may_be_overwritten(cli, parts):
    content = parts[2].read_bytes()
    cli("export", parts[0], "--output-pte-path", parts[2]).assert_refused(parts[2], status=2)
    assert parts[2].read_bytes() == content


def test_commands_for_exported_files_say_so(cli, parts, hub):
    cli("inspect", parts[0]).assert_refused("is a GGUF file")
    cli("check", FIRST).assert_refused("names a model")
    assert not hub.requests


def test_names_that_lack_something(cli, parts, hub, tmp_path):
    output = ("--output-pte-path", tmp_path / "tiny.pte")
    cli("export", "models/absent.gguf", *output).assert_refused("absent.gguf does not exist")
    assert not hub.requests
    publish(hub, "owner/tiny-GGUF", parts[0].parent)
    cli("export", "owner/tiny-GGUF", *output).assert_refused("hf:owner/tiny-GGUF/FILE.gguf")


def test_all_parts_are_downloaded_listed_and_removed(cli, parts, hub, exported):
    publish(hub, "owner/repo/q4", parts[0].parent)
    assert cli("download", SECOND).status == 0
    assert sorted(hub.sent) == [part.name for part in parts]
    assert cli("where", SECOND).out.endswith(f"q4/{parts[0].name}\n")
    assert cli("generate", SECOND, *GREEDY).status == 0
    hub.requests.clear()
    assert cli("generate", FIRST, *GREEDY).status == 0
    assert (len(exported), hub.requests) == (1, [])
    listed = json.loads(cli("list", "--json").out.splitlines()[-1])
    size = sum(part.stat().st_size for part in parts)
    assert (listed["name"], listed["downloaded_bytes"], len(listed["exports"])) == (FIRST, size, 1)
    assert cli("remove", SECOND).status == 0
    assert not list(hub.downloads.rglob("*.gguf")) and not list(hub.downloads.glob("*/blobs/*"))


def test_a_part_that_the_hub_lacks(cli, parts, hub):
    parts[2].unlink()
    publish(hub, "owner/repo/q4", parts[0].parent)
    cli("generate", FIRST).assert_refused(f"has no q4/{parts[2].name}")
    cli("where", FIRST).assert_refused("is not downloaded")


@pytest.mark.real_model
def test_export_from_the_hub_and_eval_against_the_file(cli, parts, hub, tmp_path):
    publish(hub, "owner/repo/q4", parts[0].parent)
    path, text = tmp_path / "tiny.pte", tmp_path / "text.txt"
    done = cli("export", FIRST, "--output-pte-path", path, "--no-check")
    assert "own quantized weights were kept" in done.err and "Warning" not in done.err
    manifest = Artifact.open(path).manifest
    source = manifest.source
    assert (manifest.model, source.model, source.commit, source.license) == (
        "tiny",
        FIRST,
        hub.commit,
        "mit",
    )
    text.write_text(WORDS * 4, encoding="utf-8")
    done = cli("eval", path, "--text", text, "--reference", parts[1], "--chunk-size", 64, "--json")
    assert 0 < json.loads(done.out)["text"]["reference"]["kl"] < 0.005
