"""What is not a float checkpoint is refused as what it is, and a sound file is not blamed."""

import json
import os
import shutil
import subprocess
import sys
import zipfile

import pytest
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from nibblelm.checkpoints import huggingface
from nibblelm.checkpoints.loader import open_checkpoint
from nibblelm.checkpoints.source import ModelSource
from nibblelm.errors import NibbleError
from nibblelm.extras import MissingExtraError, import_extra
from tests.tiny import make_llama2c_checkpoint


@pytest.fixture
def folder(tmp_path, tiny_checkpoint):
    return shutil.copytree(tiny_checkpoint, tmp_path / "model")


def assert_refused(model, message):
    with pytest.raises(NibbleError, match=message):
        open_checkpoint(ModelSource(str(model)))


def test_exported_files(tmp_path, tiny_artifact):
    with zipfile.ZipFile(tmp_path / "model.pt2", "w") as package:
        package.writestr("archive/archive_format", "pt2")
    for name in (tiny_artifact, tmp_path / "model.pt2", "hf:owner/repo/model.pte"):
        assert_refused(name, "is an exported file")


@pytest.mark.parametrize(
    ("fields", "tool"),
    [
        ({"quantization": {"bits": 4}}, "MLX"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
    ],
)
def test_a_config_that_is_quantized(folder, fields, tool):
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | fields))
    assert_refused(folder, f"{tool}.*already quantized")


def test_tensors_that_are_quantized(folder):
    weights = folder / "model.safetensors"
    packed = {
        "model.embed_tokens.weight": torch.ones(2),
        "model.embed_tokens.scales": torch.ones(2),
    }
    save_file(load_file(weights) | packed, folder / "packed")
    (folder / "packed").replace(weights)
    assert_refused(folder, "already quantized")


@pytest.mark.parametrize("reason", ["Cannot allocate memory", "Permission denied"])
def test_a_failure_of_the_system_is_not_damage(folder, tmp_path, monkeypatch, reason):
    def failing(kind):
        def fail(*args, **options):
            raise kind(f"unable to map the file: {reason} (12)")

        return fail

    pickled = make_llama2c_checkpoint(tmp_path / "stories")
    monkeypatch.setattr(torch, "load", failing(RuntimeError))
    monkeypatch.setattr(huggingface, "safe_open", failing(SafetensorError))
    for model in (folder, pickled):
        assert_refused(model, f"^Cannot read .*: {reason}.$")


def test_a_models_name_is_plain_text_and_not_the_users(folder, monkeypatch):
    odd = folder.rename(folder.with_name("é\x1b[0m\n"))
    assert open_checkpoint(ModelSource(str(odd))).name == "é\ufffd[0m\ufffd"
    monkeypatch.setenv("HOME", str(odd))
    assert open_checkpoint(ModelSource(str(odd))).name == "model"


@pytest.mark.parametrize("code", ["raise OSError('no library')", "import absent", "def ("])
def test_the_package_that_fails_to_import_is_named(tmp_path, monkeypatch, code):
    for name, content in {"outer": "import inner", "inner": code}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").write_text(content)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(MissingExtraError, match="needs inner, which is installed"):
        import_extra("this", "export", "outer", "inner")


def test_importing_the_exporter_names_a_broken_torch(tmp_path):
    (tmp_path / "torch.py").write_text("raise OSError('libgomp is missing')")
    done = subprocess.run(
        [sys.executable, "-c", "import nibblelm.export"],
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert "needs torch, which is installed" in done.stderr.splitlines()[-1]
