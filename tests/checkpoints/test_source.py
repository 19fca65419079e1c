"""Aliases, and the files that a cached export is keyed on."""

import pytest

from nibblelm.checkpoints.source import ModelSource
from nibblelm.errors import NibbleError
from nibblelm.store.exports import CachedExport
from nibblelm.store.names import locate


@pytest.mark.parametrize(
    ("alias", "repo_id"),
    [
        ("llama2", "meta-llama/Llama-2-7b-chat-hf"),
        ("Llama3.2-1B", "meta-llama/Llama-3.2-1B-Instruct"),
        ("meta-llama/Meta-Llama-3.2-3B", "meta-llama/Llama-3.2-3B"),
        ("deepseek-r1:8b", "deepseek-ai/DeepSeek-R1-Distill-Llama-8B"),
    ],
)
def test_torchchats_aliases(alias, repo_id):
    assert locate(alias).repo_id == repo_id


def test_refused_alias_gives_way_to_a_folder(tmp_path, monkeypatch):
    alias = "llama3.2-11B"
    with pytest.raises(NibbleError, match=r"use llama3\.1"):
        locate(alias)
    monkeypatch.chdir(tmp_path)
    (tmp_path / alias).mkdir()
    assert locate(alias).is_dir()


@pytest.mark.parametrize("model", ["meta", "meta/consolidated.00.pth"])
def test_cache_key_covers_every_input_and_nothing_else(tmp_path, model):
    inputs = [
        *(f"meta/{name}" for name in ("consolidated.00.pth", "consolidated.01.pth", "params.json")),
        *(f"lora/{name}" for name in ("adapter_config.json", "adapter_model.safetensors")),
        *("meta/tokenizer.model", "lora/chat_template.jinja"),
    ]
    for name in inputs:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    plain = CachedExport(ModelSource(str(tmp_path / model)))
    export = CachedExport(ModelSource(str(tmp_path / model), lora=tmp_path / "lora"))
    assert export._settings("off") != plain._settings("off")
    for name in [*inputs, "meta/log.txt", "lora/optimizer.pt"]:
        before = export._inputs("off")
        (tmp_path / name).write_text("changed")
        assert (export._inputs("off") != before) == (name in inputs), name
