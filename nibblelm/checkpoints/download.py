"""A model's files, from a folder or from the Hub, each fetched only when it is asked for."""

import hashlib
import os
import re
from abc import ABC, abstractmethod
from http import HTTPStatus
from http.client import HTTPException, responses
from pathlib import Path
from typing import Any, Self
from urllib.request import urlopen

from huggingface_hub import constants, errors, get_hf_file_metadata, hf_hub_download, hf_hub_url

from nibblelm.checkpoints.hub_cache import CachedRepository, is_commit
from nibblelm.checkpoints.source import ModelSource
from nibblelm.errors import NibbleError
from nibblelm.files import replacing

STORIES_TOKENIZER_URL = "https://github.com/karpathy/llama2.c/raw/master/tokenizer.model"
STORIES_TOKENIZER_SHA256 = "9e556afd44213b6bd1be2b850ebbbd98f5481437a8021afaf58ee7fb1818d347"


class ModelFiles(ABC):
    def __init__(self, name: str) -> None:
        self.name = name  # goes into the artifact, so it is never an absolute path
        self.found: list[Path] = []
        self.commit: str | None = None  # on the Hub, once a file has been asked for

    def find(self, filename: str) -> Path | None:
        """The file on this machine, or None if the model has no such file."""
        if path := self._locate(filename):
            self.found.append(path)
        return path

    def find_unless_offline(self, filename: str) -> Path | None:
        """As `find`, for a file that a cached model must open without, if nobody asked for it."""
        return self.find(filename)

    @abstractmethod
    def _locate(self, filename: str) -> Path | None: ...

    def require(self, filename: str) -> Path:
        path = self.find(filename)
        if path is None:
            raise self.missing(filename)
        return path

    def missing(self, what: str) -> NibbleError:
        return NibbleError(f"{self.name} has no {what}, which export needs.")


class Folder(ModelFiles):
    def __init__(self, path: Path) -> None:
        folder = path.resolve()
        # A home folder bears its user's name, which an artifact must not give away.
        is_home = folder == Path(os.path.realpath(os.path.expanduser("~")))  # noqa: PTH111
        super().__init__("model" if is_home else printable(folder.name))
        self._path = path

    def _locate(self, filename: str) -> Path | None:
        path = self._path / filename
        return path if path.is_file() else None


class Repository(ModelFiles):
    """The files of one commit: the revision's, or if the Hub does not name that, the cached.

    A file is absent only if the server has said so, now or in a note in the cache. With `newest`,
    the cache never stands in for the server. The download counts as whole once a `with` block ends.
    """

    def __init__(self, repo_id: str, source: ModelSource, newest: bool = False) -> None:
        super().__init__(repo_id)
        self._cache = CachedRepository(repo_id, source.model_directory, source.revision)
        self._token, self._newest = source.hf_token, newest
        self._first_file = ""
        self._outage: Exception | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if failure is None and self.commit is not None:
            self._cache.note_whole(self.commit, self._first_file)

    def missing(self, what: str) -> NibbleError:
        at = "" if self._cache.revision == "main" else f" at the revision {self._cache.revision}"
        is_for_gguf = "gguf" in self.name.lower() and not self._first_file.endswith(".gguf")
        remedy = f" Name one of its files, as hf:{self.name}/FILE.gguf." if is_for_gguf else ""
        return NibbleError(f"{self.name} has no {what} on Hugging Face{at}.{remedy}")

    def find_unless_offline(self, filename: str) -> Path | None:
        if self._outage and self.commit and not self._cache.file(self.commit, filename):
            return None
        return self.find(filename)

    def _locate(self, filename: str) -> Path | None:
        try:
            if self.commit is None:
                self.commit, self._first_file = self._choose_commit(filename), filename
            return self._fetch(self.commit, filename)
        except MemoryError:
            raise
        except Exception as error:  # the Hub's client lets its transports' errors through
            if not _says_absent(error):
                raise self._failure(filename, error) from None
        if self.commit is not None:
            self._cache.note_absent(self.commit, filename)
        return None

    def _choose_commit(self, filename: str) -> str:
        # The Hub's client would hide a failure here behind the cached copy.
        revision = self._cache.revision
        url = hf_hub_url(self.name, filename, revision=revision)
        cached = None if self._newest else self._cache.last_commit(filename)
        try:
            commit = get_hf_file_metadata(url, self._token, retry_on_errors=not cached).commit_hash
            if commit is None or not is_commit(commit):
                raise ConnectionError("the answer names no commit, so it is not the Hub's")
            if is_commit(revision) and commit != revision:
                raise ConnectionError(f"the answer is for another commit, {commit}")
        except Exception as error:
            if cached is None:
                raise
            # A mirror's 404 for a file that it once had must not speak for the other files.
            self._outage = ConnectionError(_reason(error)) if _says_absent(error) else error
            return cached
        return commit

    def _fetch(self, commit: str, filename: str) -> Path | None:
        if cached := self._cache.file(commit, filename):
            return cached
        if not self._newest and self._cache.is_absent(commit, filename):
            return None
        if self._outage is not None:
            raise self._outage
        with self._cache.claiming(commit, filename):
            options: dict[str, Any] = {"cache_dir": self._cache.root, "token": self._token}
            return Path(hf_hub_download(self.name, filename, revision=commit, **options))

    def _failure(self, filename: str, error: Exception) -> NibbleError:
        cause, login = _root_cause(error), "run `hf auth login` or pass --hf-token."
        if isinstance(cause, errors.GatedRepoError):
            return NibbleError(
                f"{self.name} is gated. Accept its terms at https://huggingface.co/{self.name}, "
                f"then {login}"
            )
        if isinstance(cause, errors.RepositoryNotFoundError | errors.HFValidationError):
            return unknown_model(self.name)
        if isinstance(cause, errors.RevisionNotFoundError):
            return NibbleError(
                f"{self.name} has no branch, tag or commit {self._cache.revision} on Hugging Face."
            )
        failed = f"Cannot download {filename} of {self.name}"
        if _http_status(cause) in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            return NibbleError(
                f"{failed}: {_reason(cause)}. If it is gated, let your token read gated "
                f"repositories. Then {login}"
            )
        if isinstance(cause, OSError) and cause.errno and not isinstance(cause, ConnectionError):
            return NibbleError(f"{failed} into {self._cache.root}: {cause.strerror}.")
        unknown = " Export must know whether the model has that file." if self.found else ""
        return NibbleError(
            f"{failed}, since Hugging Face cannot be reached or broke off ({_reason(cause)})."
            f"{unknown} Check the connection and HF_HUB_OFFLINE and try again, or give the path of "
            "a copy."
        )


def _root_cause(error: BaseException) -> BaseException:
    """The Hub's client reports most failures as a file that is not in the cache."""
    return (
        (error.__cause__ or error) if isinstance(error, errors.LocalEntryNotFoundError) else error
    )


def _says_absent(error: Exception) -> bool:
    """Whether the server denied having the file. A mirror does so without the Hub's error codes."""
    cause = _root_cause(error)
    return (
        isinstance(cause, errors.HfHubHTTPError)
        and not isinstance(cause, errors.RepositoryNotFoundError | errors.RevisionNotFoundError)
        and cause.response.status_code == HTTPStatus.NOT_FOUND
        and cause.response.request.method == "HEAD"  # a GET is for a file that it said it has
    )


def _http_status(error: BaseException) -> int | None:
    return error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None


def _reason(error: BaseException) -> str:
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set"
    if status := _http_status(error):
        return f"the server answered {status} {responses.get(status, '')}".rstrip()
    return " ".join(str(error).split()).rstrip(".") or type(error).__name__


def printable(name: str) -> str:
    """A file's name as text for a manifest, without control codes or bytes that are not UTF-8."""
    return re.sub("[\x00-\x1f\x7f-\x9f\ud800-\udfff]", "\ufffd", name)


def unknown_model(model: str) -> NibbleError:
    return NibbleError(
        f"{model} is not a folder, a Hugging Face model or an alias (see `nibblelm list`). "
        "If it is a private model, run `hf auth login` or pass --hf-token."
    )


def download_stories_tokenizer(source: ModelSource) -> Path:
    """Llama 2's tokenizer, which the stories models use but their repository does not hold."""
    folder = source.model_directory or Path(constants.HF_ASSETS_CACHE) / "nibblelm"
    path = folder / "llama2-tokenizer.model"
    if path.is_file():
        return path
    try:
        if constants.HF_HUB_OFFLINE:
            raise ConnectionError("HF_HUB_OFFLINE is set")
        with urlopen(STORIES_TOKENIZER_URL, timeout=30) as response:
            content = response.read()
        if hashlib.sha256(content).hexdigest() != STORIES_TOKENIZER_SHA256:
            raise ConnectionError("its checksum is wrong")
    except (OSError, HTTPException) as error:
        raise NibbleError(
            f"Cannot download {STORIES_TOKENIZER_URL}: {error}. "
            "Give a copy of Llama 2's tokenizer.model with --tokenizer-path."
        ) from None
    folder.mkdir(parents=True, exist_ok=True)
    with replacing(path) as draft:
        draft.write_bytes(content)
    return path
