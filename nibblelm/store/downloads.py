"""Checkpoints and artifacts in the Hugging Face cache: finding, listing and deleting them."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import DeleteCacheStrategy

from nibblelm.checkpoints.gguf.parts import GGUF_SUFFIX, part_names
from nibblelm.checkpoints.hub_cache import (
    CONFIG,
    CachedRepository,
    cache_root,
    files_under,
    read_ref,
)
from nibblelm.checkpoints.source import (
    HUB_PREFIX,
    STORIES,
    STORIES_REPOSITORY,
    ModelSource,
    holds_weights,
    weight_files,
)
from nibblelm.store.names import ARTIFACT_SUFFIXES, OnHub


@dataclass(frozen=True)
class Removal:
    freed: int | None  # bytes, or None if nothing was deleted
    left: list[Path]  # what lay in the same place, and is not ours to delete


def find_download(origin: OnHub, cache: Path | None, revision: str | None = None) -> Path | None:
    """The file, or a model's folder, as it was last downloaded. Asks no server."""
    repo = CachedRepository(origin.repo_id, cache, revision)
    commit = repo.last_commit(origin.filename or CONFIG)
    if commit is None:
        return None
    snapshot = repo.snapshots / commit
    if origin.filename:
        is_whole = all(repo.file(commit, name) for name in origin.filenames)
        return snapshot / origin.filename if is_whole else None
    return snapshot if weight_files(snapshot) else None


def download_artifact(origin: OnHub, source: ModelSource) -> Path:
    """The newest version of the file. `source` gives the login, the cache and the revision."""
    from nibblelm.checkpoints.download import Repository

    assert origin.filename is not None
    with Repository(origin.repo_id, source, newest=True) as files:
        return files.require(origin.filename)


def download_sizes(cache: Path | None) -> dict[str, int]:
    """Bytes by name, of every artifact and model, whichever program downloaded it."""
    blobs: dict[str, dict[Path, int]] = {}  # revisions share the files that did not change
    for folder in cache_root(cache).glob("models--*"):
        repo = CachedRepository(folder.name.removeprefix("models--").replace("--", "/"), cache)
        files = _snapshot_files(repo)
        names = files.values()
        is_model = CONFIG in names and any(map(holds_weights, names))
        for path, filename in files.items():
            if _stands_alone(filename):
                name = f"{HUB_PREFIX}{repo.repo_id}/{part_names(filename)[0]}"
            elif repo.repo_id == STORIES_REPOSITORY and filename.removesuffix(".pt") in STORIES:
                name = filename.removesuffix(".pt")
            elif is_model:
                name = repo.repo_id
            else:
                continue
            if (size := _size(path)) is not None:
                blobs.setdefault(name, {})[repo.blob_of(path) or path] = size
    return {name: sum(sizes.values()) for name, sizes in blobs.items()}


def remove_download(origin: OnHub, cache: Path | None) -> Removal:
    """Delete what we fetched of it, in every revision."""
    repo = CachedRepository(origin.repo_id, cache)
    files = _snapshot_files(repo)
    named = [
        path for path, name in files.items() if not origin.filename or name in origin.filenames
    ]
    # Artifacts and GGUF files in a model's repository have names of their own.
    ours = {p for p in named if repo.is_ours(p) and (origin.filename or not _stands_alone(p.name))}
    ours -= {link for link in ours if _was_edited(repo, link)}
    left = [path for path in named if path not in ours]
    if not ours:
        return Removal(None, left)

    in_use = {repo.blob_of(path) for path in files.keys() - ours}
    blobs = {blob for blob in files_under(repo.blobs) if repo.is_ours(blob)} - in_use
    freed = sum(_size(path) or 0 for path in blobs | {p for p in ours if not p.is_symlink()})
    notes = [] if origin.filename else files_under(repo.notes) + files_under(repo.hub_notes)
    _delete(repo, *ours, *filter(repo.is_ours, [*notes, repo.our_ref(origin.filename or CONFIG)]))
    # The Hub's client also frees a blob's copy in the store that all repositories share.
    nothing: frozenset[Path] = frozenset()
    DeleteCacheStrategy(
        freed, frozenset(blobs), refs=nothing, repos=nothing, snapshots=nothing, cache_dir=repo.root
    ).execute()
    _delete(repo, *blobs)
    for ref in filter(repo.is_ours, files_under(repo.refs)):
        if not (repo.snapshots / str(read_ref(ref))).exists():
            _delete(repo, ref)
    if files_under(repo.folder):
        repo.snapshots.mkdir(exist_ok=True)  # without it, the Hub's client calls the rest corrupt
    return Removal(freed, left)


def _was_edited(repo: CachedRepository, link: Path) -> bool:
    """Whether the user has saved changes through our link, into the blob that we fetched."""
    blob = repo.blob_of(link)
    return bool(blob and blob.exists() and repo.record_of(blob).exists() and not repo.is_ours(blob))


def _delete(repo: CachedRepository, *paths: Path) -> None:
    """Each with our record of it, and the folders that this leaves empty."""
    for path in (*paths, *map(repo.record_of, paths)):
        path.unlink(missing_ok=True)
        with suppress(OSError):
            for folder in path.relative_to(repo.root).parents[:-1]:
                (repo.root / folder).rmdir()


def _snapshot_files(repo: CachedRepository) -> dict[Path, str]:
    """Each revision's files, with their names in the repository."""
    paths = files_under(repo.snapshots)
    return {path: "/".join(path.relative_to(repo.snapshots).parts[1:]) for path in paths}


def _stands_alone(filename: str) -> bool:
    return filename.lower().endswith((*ARTIFACT_SUFFIXES, GGUF_SUFFIX))


def _size(path: Path) -> int | None:
    return path.stat().st_size if os.path.isfile(path) else None  # noqa: PTH113 (it never raises)
