"""Downloading, from a stand-in for the Hub. Nothing here touches the network."""

import hashlib
import io
import shutil
from http.client import IncompleteRead

import httpx2
import pytest
from huggingface_hub import constants, errors

from nibblelm.errors import NibbleError
from nibblelm.models import download
from nibblelm.models.opening import open_checkpoint
from nibblelm.models.source import ModelSource
from tests.tiny import make_hf_model, make_llama2c_checkpoint

COMMIT = "a" * 40


def outage(status):
    """How the Hub's client reports a status that comes without the Hub's own error code."""
    response = httpx2.Response(status, request=httpx2.Request("GET", "http://localhost"))
    error = errors.LocalEntryNotFoundError("")
    error.__cause__ = errors.HfHubHTTPError("", response=response)
    return error


def serve(monkeypatch, folder, is_mirror=False):
    """Let every repository hold the folder's files. Returns the list of those fetched."""
    fetched = []

    def fetch(repo_id, filename, **options):
        if not (folder / filename).exists():
            raise outage(404) if is_mirror else errors.EntryNotFoundError(filename)
        fetched.append(f"{repo_id}/{filename}")
        return str(folder / filename)

    monkeypatch.setattr(download, "hf_hub_download", fetch)
    return fetched


@pytest.mark.parametrize("is_mirror", [False, True])
def test_config_comes_first_and_only_needed_files_follow(tmp_path, monkeypatch, is_mirror):
    folder = make_hf_model(tmp_path / COMMIT)
    (folder / "pytorch_model.bin").touch()
    fetched = serve(monkeypatch, folder, is_mirror)
    checkpoint = open_checkpoint(ModelSource("SmolLM2", model_directory=tmp_path))
    assert checkpoint.name == "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert [name.removeprefix(f"{checkpoint.name}/") for name in fetched] == [
        "config.json",
        "tokenizer.json",
        "tokenizer_config.json",
        "generation_config.json",
        "model.safetensors",
    ]


def test_offline_needs_a_warm_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    source = ModelSource("owner/tiny", model_directory=tmp_path)
    with pytest.raises(NibbleError, match="cannot be reached"):
        open_checkpoint(source)
    cache = tmp_path / "models--owner--tiny"
    make_hf_model(cache / "snapshots" / COMMIT)
    (cache / "refs").mkdir()
    (cache / "refs" / "main").write_text(COMMIT)
    assert open_checkpoint(source).text.stop_ids == (2, 0)


@pytest.mark.parametrize(
    ("error", "message"),
    [(errors.GatedRepoError, "gated.*hf auth login"), (errors.RepositoryNotFoundError, "alias")],
)
def test_refusals_say_what_to_do(monkeypatch, error, message):
    def refuse(*args, **options):
        request = httpx2.Request("GET", "http://localhost")
        raise error("refused", response=httpx2.Response(401, request=request))

    monkeypatch.setattr(download, "hf_hub_download", refuse)
    with pytest.raises(NibbleError, match=message):
        open_checkpoint(ModelSource("owner/tiny"))


@pytest.mark.parametrize(("status", "message"), [(403, "your token"), (503, "cannot be reached")])
def test_a_token_without_access_is_not_an_outage(monkeypatch, status, message):
    def refuse(*args, **options):
        raise outage(status)

    monkeypatch.setattr(download, "hf_hub_download", refuse)
    with pytest.raises(NibbleError, match=message):
        open_checkpoint(ModelSource("owner/tiny"))


def test_weights_that_are_not_safetensors_get_a_remedy(tmp_path):
    folder = make_hf_model(tmp_path)
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(NibbleError, match="save it with transformers"):
        open_checkpoint(ModelSource(str(folder)))


def test_a_tokenizer_download_that_is_cut_short(tmp_path, monkeypatch):
    def cut_short(url, timeout):
        raise IncompleteRead(b"half")

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(download, "urlopen", cut_short)
    with pytest.raises(NibbleError, match=r"IncompleteRead.*--tokenizer-path"):
        open_checkpoint(ModelSource("stories15M", model_directory=tmp_path))


def test_stories_alias(tmp_path, monkeypatch):
    hub = tmp_path / COMMIT
    shutil.move(make_llama2c_checkpoint(hub), hub / "stories15M.pt")
    tokenizer = (hub / "tokenizer.model").read_bytes()
    fetched = serve(monkeypatch, hub)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(download, "urlopen", lambda url, timeout: io.BytesIO(tokenizer))
    source = ModelSource("stories15m", model_directory=tmp_path / "cache")
    with pytest.raises(NibbleError, match="checksum"):
        open_checkpoint(source)

    monkeypatch.setattr(download, "STORIES_TOKENIZER_SHA256", hashlib.sha256(tokenizer).hexdigest())
    assert open_checkpoint(source).name == "stories15M"
    assert fetched == ["karpathy/tinyllamas/stories15M.pt"]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert open_checkpoint(source).tokenizer_file == tokenizer
