"""Checkpoints and artifacts in the Hugging Face cache: finding, listing and deleting them."""

from dataclasses import replace
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import constants, errors

from nibblelm.models.source import STORIES, STORIES_REPOSITORY, ModelSource
from nibblelm.store.names import ARTIFACT_SUFFIXES, HUB_PREFIX, OnHub


def find_snapshot(repo_id: str, cache: Path | None) -> Path | None:
    """The folder of the revision that was last downloaded, whole or in part."""
    folder = (cache or Path(constants.HF_HUB_CACHE)) / f"models--{repo_id.replace('/', '--')}"
    try:
        return folder / "snapshots" / (folder / "refs" / "main").read_text()
    except (OSError, ValueError):
        return None


def find_download(origin: OnHub, cache: Path | None) -> Path | None:
    """The file, or a whole model's folder, as it was last downloaded. Asks no server."""
    try:
        found = hub.try_to_load_from_cache(origin.repo_id, origin.filename or "config.json", cache)
    except errors.HFValidationError:
        return None
    if not isinstance(found, str):
        return None
    path = Path(found).absolute()
    if origin.filename:
        return path
    return path.parent if any(path.parent.glob("*.safetensors")) else None


def download_artifact(origin: OnHub, source: ModelSource) -> Path:
    """The newest version of the file. `source` gives the login and the cache."""
    from nibblelm.models.download import Repository

    assert origin.filename is not None
    return Repository(origin.repo_id, source).require(origin.filename).absolute()


def download_sizes(cache: Path | None) -> dict[str, int]:
    """Bytes by name, of every artifact and model, whichever program downloaded it."""
    blobs: dict[str, dict[Path, int]] = {}  # revisions share the files that did not change
    for repo in _scan(cache).repos:
        is_model = find_download(OnHub(repo.repo_id, repo.repo_id), cache) is not None
        for filename, file in _files(repo):
            if filename.lower().endswith(ARTIFACT_SUFFIXES):
                name = f"{HUB_PREFIX}{repo.repo_id}/{filename}"
            elif repo.repo_id == STORIES_REPOSITORY and filename.removesuffix(".pt") in STORIES:
                name = filename.removesuffix(".pt")
            elif is_model:
                name = repo.repo_id
            else:
                continue
            blobs.setdefault(name, {})[file.blob_path] = file.size_on_disk
    return {name: sum(sizes.values()) for name, sizes in blobs.items()}


def remove_download(origin: OnHub, cache: Path | None) -> int | None:
    """Delete every revision of it. Returns the bytes freed, or None if there was nothing."""
    everything = _scan(cache)
    repo = next((repo for repo in everything.repos if repo.repo_id == origin.repo_id), None)
    if repo is None:
        return None
    files = _files(repo)
    if origin.filename:
        named = [file for filename, file in files if filename == origin.filename]
    else:  # artifacts in a model's repository have names of their own
        named = [file for name, file in files if not name.lower().endswith(ARTIFACT_SUFFIXES)]
    if not named:
        return None
    # Revisions are deleted by their hash, which a fork of this repository would share.
    only_repo = replace(everything, repos=frozenset({repo}))
    if len(named) == len(files):
        plan = only_repo.delete_revisions(*(revision.commit_hash for revision in repo.revisions))
    else:
        plan = only_repo.delete_files(*named)
    plan.execute()
    return plan.expected_freed_size


def _scan(cache: Path | None) -> hub.HFCacheInfo:
    """The cache's model repositories: a dataset may have the same id as one."""
    folder = cache or Path(constants.HF_HUB_CACHE)
    if not folder.is_dir():
        return hub.HFCacheInfo(0, frozenset(), frozenset(), [])
    found = hub.scan_cache_dir(folder)
    return replace(found, repos=frozenset(r for r in found.repos if r.repo_type == "model"))


def _files(repo: hub.CachedRepoInfo) -> list[tuple[str, hub.CachedFileInfo]]:
    return [
        (file.file_path.relative_to(revision.snapshot_path).as_posix(), file)
        for revision in repo.revisions
        for file in revision.files
    ]
