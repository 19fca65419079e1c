"""Downloading, from a Hub on the loopback interface."""

import hashlib
import io
import json
import shutil
from dataclasses import replace
from http.client import IncompleteRead

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file

from nibblelm.artifact.manifest import Source
from nibblelm.checkpoints import download
from nibblelm.checkpoints.loader import open_checkpoint
from nibblelm.checkpoints.source import HUB_ALIASES, STORIES_REPOSITORY, ModelSource
from nibblelm.errors import NibbleError
from nibblelm.store.downloads import find_download
from nibblelm.store.names import locate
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


def test_pickled_weights_are_downloaded_where_there_are_no_others(hub):
    weights = hub.root / TINY.model / "model.safetensors"
    state = load_file(weights)
    torch.save(state, weights.with_name("pytorch_model.bin"))
    weights.unlink()
    assert torch.equal(open_checkpoint(TINY).embedding(), state["model.embed_tokens.weight"])
    assert find_download(locate(TINY.model), None) is not None


def test_a_revision_is_pinned_and_leaves_main_alone(hub, monkeypatch):
    old = "c" * 40
    hub.revisions = {"refs/pr/1": old, old: old}
    make_hf_model(hub.root / old, seed=1)
    sources = [TINY, *(replace(TINY, revision=revision) for revision in hub.revisions)]
    for is_offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
        main, named, exact = map(open_checkpoint, sources)
        assert [it.source.commit for it in (main, named, exact)] == [hub.commit, old, old]
        assert not torch.equal(main.embedding(), named.embedding())
    with pytest.raises(NibbleError, match="HF_HUB_OFFLINE"):
        open_checkpoint(replace(TINY, revision="v2"))


@pytest.mark.parametrize(
    ("revision", "message"),
    [("v9", "no branch, tag or commit v9"), ("d" * 40, "another commit"), ("", "must be a")],
)
def test_a_wrong_revision_never_gives_main(revision, message):
    open_checkpoint(TINY)
    with pytest.raises(NibbleError, match=message):
        open_checkpoint(replace(TINY, revision=revision))


@pytest.mark.parametrize(
    ("card", "stated"),
    [
        ("\ufeff---\r\nlicense: apache-2.0\r\n---\r\n# Tiny", "apache-2.0"),
        ("---\nlicense: other\nlicense_name: qwen\n---\n", "qwen"),
        ("---\nlicense:\n- mit\n- cc0-1.0\n---\n", "mit, cc0-1.0"),
        ("---\nlicense: [\n---\n", None),
        ("license: mit", None),
    ],
)
def test_the_licence_is_the_cards(hub, card, stated):
    folder = hub.root / TINY.model
    (folder / "README.md").write_bytes(card.encode())
    assert open_checkpoint(TINY).source == Source(TINY.model, hub.commit, stated)
    assert open_checkpoint(ModelSource(str(folder))).source == Source(license=stated)


def test_a_model_that_was_cached_without_asking_for_its_card_opens_offline(hub, monkeypatch):
    text = open_checkpoint(TINY).text
    notes = [*hub.downloads.rglob("README.md"), *hub.downloads.rglob("adapter_config.json")]
    assert notes
    for note in notes:
        note.unlink()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert open_checkpoint(TINY).text == text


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
