"""Downloading, from a Hub on the loopback interface."""

import hashlib
import io
import json
import shutil
from http.client import IncompleteRead

import pytest
from huggingface_hub import constants

from nibblelm.checkpoints import download
from nibblelm.checkpoints.loader import open_checkpoint
from nibblelm.checkpoints.source import HUB_ALIASES, STORIES_REPOSITORY, ModelSource
from nibblelm.errors import NibbleError
from tests.hub import HANG_UP, fetch_as_another_tool, publish, serving_hub
from tests.tiny import make_hf_model, make_llama2c_checkpoint

TINY = ModelSource("owner/tiny")


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch, tiny_checkpoint):
    with serving_hub(tmp_path, monkeypatch) as server:
        publish(server, TINY.model, tiny_checkpoint)
        yield server


@pytest.mark.parametrize("is_mirror", [False, True])
def test_config_comes_first_and_only_needed_files_follow(hub, tiny_checkpoint, is_mirror):
    hub.is_mirror, name = is_mirror, HUB_ALIASES["smollm2"]
    publish(hub, name, tiny_checkpoint)
    (hub.root / name / "pytorch_model.bin").touch()
    checkpoint = open_checkpoint(ModelSource("SmolLM2"))
    assert checkpoint.name == name
    assert hub.sent == [path.name for path in checkpoint.files]
    assert hub.sent == [
        "config.json",
        "tokenizer.json",
        "tokenizer_config.json",
        "generation_config.json",
        "model.safetensors",
    ]


@pytest.mark.parametrize("is_mirror", [False, True])
def test_a_whole_download_opens_in_an_outage_and_offline(hub, monkeypatch, is_mirror):
    hub.is_mirror = is_mirror
    text = open_checkpoint(TINY).text
    hub.commit = "b" * 40
    fetch_as_another_tool(TINY.model, "config.json")
    hub.status = lambda path: 503
    assert open_checkpoint(TINY).text == text
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert open_checkpoint(TINY).text == text
    with pytest.raises(NibbleError, match="HF_HUB_OFFLINE is set"):
        open_checkpoint(TINY, newest=True)


@pytest.mark.parametrize("status", [401, 403, 429, 500, HANG_UP])
@pytest.mark.parametrize(
    "name", ["chat_template.jinja", "generation_config.json", "tokenizer.json"]
)
def test_a_failure_for_one_file_is_not_its_absence(hub, name, status):
    hub.status = lambda path: status if path.endswith(name) else None
    with pytest.raises(NibbleError, match=r"owner/tiny") as refusal:
        open_checkpoint(TINY)
    assert "has no" not in str(refusal.value)


def test_offline_a_file_is_absent_only_by_the_hubs_word(tiny_checkpoint, monkeypatch):
    names = [path.name for path in tiny_checkpoint.iterdir()]
    snapshot = [fetch_as_another_tool(TINY.model, name) for name in names][-1].parent
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(NibbleError, match=r"special_tokens_map\.json.*cannot be reached"):
        open_checkpoint(TINY)
    listing = snapshot.parents[1] / "trees" / f"{snapshot.name}.json"  # as `hf download` leaves it
    listing.parent.mkdir()
    files = {name: {"size": 1, "blob_id": "0"} for name in names}
    listing.write_text(json.dumps({"format_version": 1, "files": files}))
    assert open_checkpoint(TINY).text.stop_ids == (2, 0)


def test_an_update_that_breaks_off_names_the_file_and_keeps_the_old_version(hub, monkeypatch):
    files = open_checkpoint(TINY).files
    hub.commit, hub.cut_short = "b" * 40, "model.safetensors"
    make_hf_model(hub.root / TINY.model, seed=1)
    with pytest.raises(NibbleError, match=r"Cannot download model\.safetensors"):
        open_checkpoint(TINY, newest=True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert open_checkpoint(TINY).files == files


@pytest.mark.parametrize(
    ("status", "code", "message"),
    [
        (401, "GatedRepo", "gated.*hf auth login"),
        (401, "RepoNotFound", "alias"),
        (403, None, "your token"),
        (503, None, "cannot be reached.*503"),
    ],
)
def test_refusals_say_what_to_do(hub, status, code, message):
    hub.status, hub.error_code = lambda path: status, code
    with pytest.raises(NibbleError, match=message):
        open_checkpoint(TINY)


def test_weights_that_are_not_safetensors_get_a_remedy(tmp_path):
    folder = make_hf_model(tmp_path)
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(NibbleError, match="save it with transformers"):
        open_checkpoint(ModelSource(str(folder)))


def test_a_tokenizer_download_that_is_cut_short(tmp_path, monkeypatch):
    def cut_short(url, timeout):
        raise IncompleteRead(b"half")

    monkeypatch.setattr(download, "urlopen", cut_short)
    with pytest.raises(NibbleError, match=r"IncompleteRead.*--tokenizer-path"):
        open_checkpoint(ModelSource("stories15M", model_directory=tmp_path))


def test_stories_alias(hub, tmp_path, monkeypatch):
    folder = hub.root / STORIES_REPOSITORY
    shutil.move(make_llama2c_checkpoint(folder), folder / "stories15M.pt")
    tokenizer = (folder / "tokenizer.model").read_bytes()
    monkeypatch.setattr(download, "urlopen", lambda url, timeout: io.BytesIO(tokenizer))
    source = ModelSource("stories15m", model_directory=tmp_path / "cache")
    with pytest.raises(NibbleError, match="checksum"):
        open_checkpoint(source)

    monkeypatch.setattr(download, "STORIES_TOKENIZER_SHA256", hashlib.sha256(tokenizer).hexdigest())
    assert open_checkpoint(source).name == "stories15M"
    assert hub.sent == ["stories15M.pt"]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert open_checkpoint(source).tokenizer_file == tokenizer
