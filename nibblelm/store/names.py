"""What a name on the command line stands for, decided without the network."""

import re
from dataclasses import dataclass
from pathlib import Path

from nibblelm.checkpoints.source import (
    HUB_ALIASES,
    STORIES,
    STORIES_REPOSITORY,
    ModelSource,
    find_alias,
)
from nibblelm.errors import NibbleError

HUB_PREFIX = "hf:"
ARTIFACT_SUFFIXES = (".pte", ".pt2")
CHECKPOINT_SUFFIXES = (".pt", ".pth", ".safetensors")
_REPO_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


@dataclass(frozen=True)
class OnHub:
    name: str  # the one spelling under which it is listed
    repo_id: str
    filename: str | None = None  # None for the whole repository


def is_artifact(name: str) -> bool:
    """Whether TARGET is a file to run as it is, and not a model to export."""
    suffix = Path(name).suffix.lower()
    if name.startswith(HUB_PREFIX) or suffix in ARTIFACT_SUFFIXES:
        return True
    return Path(name).is_file() and suffix not in CHECKPOINT_SUFFIXES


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
    return OnHub(repo_id, repo_id) if _REPO_ID.fullmatch(repo_id) else path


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
    return origin.name if isinstance(origin, OnHub) else str(origin.resolve())


def hub_artifact(name: str) -> OnHub:
    parts = name.removeprefix(HUB_PREFIX).split("/")
    repo_id, filename = "/".join(parts[:2]), "/".join(parts[2:])
    if not (filename and _REPO_ID.fullmatch(repo_id)) or {"", ".", ".."} & set(parts):
        raise NibbleError(
            f"{name} is not of the form hf:OWNER/REPO/FILE. "
            "Name a model that is yet to be exported without `hf:`."
        )
    if not filename.isprintable():
        raise NibbleError(f"{name!r} has a character that no file's name on Hugging Face has.")
    return OnHub(name, repo_id, filename)
