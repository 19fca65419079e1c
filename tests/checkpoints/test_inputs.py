"""Which files a model stands for, before it is opened and after."""

import pytest

from nibblelm.checkpoints.loader import open_checkpoint
from nibblelm.checkpoints.source import ModelSource
from nibblelm.store.inputs import local_files
from tests.tiny import make_hf_model, make_llama2c_checkpoint


@pytest.mark.parametrize("make", [make_hf_model, make_llama2c_checkpoint])
def test_the_files_are_those_that_are_read(tmp_path, make):
    source = ModelSource(str(make(tmp_path)))
    files = set(tmp_path.iterdir())
    (tmp_path / "notes.txt").touch()
    assert set(open_checkpoint(source).files) == set(local_files(source)) == files


def test_a_tokenizer_from_elsewhere_is_among_the_files(tmp_path, tiny_checkpoint):
    tokenizer = make_hf_model(tmp_path) / "tokenizer.json"
    source = ModelSource(str(tiny_checkpoint), tokenizer_path=tokenizer)
    assert tokenizer in open_checkpoint(source).files
    assert tokenizer in local_files(source)


def test_a_part_of_a_download_has_files(tmp_path):
    repository = tmp_path / "models--owner--tiny"
    for name, content in {"refs/main": "abc", "snapshots/abc/tokenizer.json": "{}"}.items():
        (repository / name).parent.mkdir(parents=True)
        (repository / name).write_text(content)
    source = ModelSource("owner/tiny", model_directory=tmp_path)
    assert local_files(source) == [repository / "snapshots/abc/tokenizer.json"]


@pytest.mark.parametrize("model", [None, "absent", "owner/absent", "llama3.2-11b", "x" * 5000])
def test_a_model_that_is_not_here_has_no_files(tmp_path, model):
    assert local_files(ModelSource(model, model_directory=tmp_path, lora=tmp_path / "no")) == []
