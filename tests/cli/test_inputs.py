"""What a command reads stays whole, and none of it is silently left out."""

import json
import os
import shutil
import sys

import pytest

import nibblelm
from nibblelm import NibbleError
from nibblelm.export import ModelSource, export_model


@pytest.fixture
def folder(tmp_path, tiny_checkpoint, tiny_artifact, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny_checkpoint, "model")
    shutil.copy(tiny_artifact, "tiny.pte")
    for name, text in {"rows": "Hi\n", "object.json": "{}", "chat.jinja": "{{ messages }}"}.items():
        (tmp_path / name).write_text(text)
    return tmp_path


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


EXPORT = "export model --calibrate off --output-pte-path"
BATCH = "batch tiny.pte rows --overwrite --output"


@pytest.mark.parametrize("alias", [None, os.link, os.symlink])
@pytest.mark.parametrize(
    ("line", "read", "flags"),
    [
        (EXPORT, "model/model.safetensors", ""),
        (EXPORT, "model/tokenizer_config.json", ""),
        (EXPORT, "object.json", "--quantize object.json"),
        (EXPORT, "rows", "--probes rows"),
        (BATCH, "rows", ""),
        (BATCH, "tiny.pte", ""),
        (BATCH, "object.json", "--json-schema object.json"),
        (BATCH, "chat.jinja", "--chat-template chat.jinja"),
        ("batch model rows --overwrite --output", "model/config.json", ""),
    ],
)
def test_no_output_is_an_input(cli, folder, line, read, flags, alias):
    if alias:
        alias(read, "alias")
    before = contents(folder)
    outcome = cli(*line.split(), "alias" if alias else read, *flags.split())
    outcome.assert_refused("would overwrite", read, status=2)
    assert contents(folder) == before


@pytest.mark.parametrize(
    ("stream", "mode", "line"),
    [("stdin", "r", "- --overwrite --output rows"), ("stdout", "a", "rows")],
)
def test_nor_is_the_file_behind_a_stream(cli, folder, monkeypatch, stream, mode, line):
    with (folder / "rows").open(mode) as file, monkeypatch.context() as patch:
        patch.setattr(sys, stream, file)
        cli("batch", "tiny.pte", *line.split()).assert_refused("would overwrite", status=2)
    assert (folder / "rows").read_text() == "Hi\n"


def test_export_from_python_spares_its_inputs_also_from_the_apps_files(folder):
    shutil.copy("model/tokenizer.json", "phone.tokenizer.json")
    before, source = contents(folder), ModelSource("model", tokenizer_path="phone.tokenizer.json")
    for output, backend in (("model/model.safetensors", "fused"), ("phone.pte", "xnnpack")):
        with pytest.raises(NibbleError, match="would overwrite"):
            export_model(source, output, backend=backend, calibrate="off")
    assert contents(folder) == before


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("tiny.pte --lora model", "already exported"),
        ("model --lora one --lora two", "given twice"),
        ("tiny.pte --regex a --regex b", "given twice"),
    ],
)
def test_what_would_be_dropped_is_refused(cli, folder, flags, cause):
    cli("generate", *flags.split()).assert_refused(cause, status=2)


@pytest.mark.parametrize(
    ("command", "piped", "prompt"),
    [
        ("generate --prompt Read:", b"\xef\xbb\xbfone\r\ntwo\r\n", "Read:\none\ntwo"),
        ("generate", b"one\n", "one"),
        ("generate --prompt Read:", b"", "Read:"),
        ("chat --prompt Read:", b"/bye\n", [{"role": "user", "content": "Read:\n/bye"}]),
    ],
)
def test_piped_text_follows_the_prompt(cli, folder, monkeypatch, command, piped, prompt):
    reader, writer = os.pipe()
    os.write(writer, piped)
    os.close(writer)
    with os.fdopen(reader) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        outcome = cli(*command.split(), "tiny.pte", "--json", "--seed", 0, "--max-new-tokens", 6)
    done, expected = (
        json.loads(outcome.out),
        nibblelm.load("tiny.pte").generate(prompt, seed=0, max_new_tokens=6),
    )
    assert (done["prompt_tokens"], done["token_ids"]) == (
        expected.prompt_tokens,
        expected.token_ids,
    )
