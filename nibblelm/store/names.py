"""What a name on the command line stands for, decided without the network."""

from dataclasses import dataclass
from pathlib import Path

from nibblelm.checkpoints.gguf.parts import GGUF_SUFFIX, has_gguf_name, is_gguf, part_names
from nibblelm.checkpoints.source import (
    HUB_ALIASES,
    HUB_PREFIX,
    REPO_ID,
    STORIES,
    STORIES_REPOSITORY,
    ModelSource,
    find_alias,
    split_hub_name,
)
from nibblelm.errors import NibbleError

ARTIFACT_SUFFIXES = (".pte", ".pt2")
CHECKPOINT_SUFFIXES = (".pt", ".pth", ".safetensors", GGUF_SUFFIX)


@dataclass(frozen=True)
class OnHub:
    name: str  # the one spelling under which it is listed
    repo_id: str
    filename: str | None = None  # None for the whole repository

    @property
    def filenames(self) -> list[str]:
        """That file, and its further parts if it is split."""
        return part_names(self.filename) if self.filename else []


def is_artifact(name: str) -> bool:
    """Whether TARGET is a file to run as it is, and not a model to export."""
    suffix = Path(name).suffix.lower()
    if name.startswith(HUB_PREFIX) or suffix in ARTIFACT_SUFFIXES:
        return not has_gguf_name(name)
    return Path(name).is_file() and suffix not in CHECKPOINT_SUFFIXES and not is_gguf(Path(name))


def locate(name: str) -> OnHub | Path:
    """Where an artifact or a model comes from. A path need not exist."""
    if name.startswith(HUB_PREFIX):
        return hub_artifact(name)
    path = Path(name)
    if path.exists() or path.suffix.lower() in ARTIFACT_SUFFIXES + CHECKPOINT_SUFFIXES:
        return path
    alias = find_alias(name)
    if alias in STORIES:
        return OnHub(alias, STORIES_REPOSITORY, f"{alias}.pt")
    repo_id = HUB_ALIASES[alias] if alias else name
    return OnHub(repo_id, repo_id) if REPO_ID.fullmatch(repo_id) else path


def locate_model(source: ModelSource) -> OnHub | Path:
    """As `locate`, for a model that is about to be read."""
    origin = source.checkpoint_path or locate(source.model or "")
    if isinstance(origin, Path) and not origin.exists():
        others = ", and is not a Hugging Face id or an alias such as smollm2 (see `nibblelm list`)"
        raise NibbleError(f"{origin} does not exist{'' if source.checkpoint_path else others}.")
    if isinstance(origin, Path):
        source.refuse_revision(origin)
    return origin


def full_name(origin: OnHub | Path) -> str:
    if isinstance(origin, OnHub):
        return origin.name
    return str(Path(part_names(str(origin))[0]).resolve())


def hub_artifact(name: str) -> OnHub:
    repo_id, filename = split_hub_name(name)
    first = part_names(filename)[0]  # which stands for all of a split file
    return OnHub(f"{HUB_PREFIX}{repo_id}/{first}", repo_id, first)
