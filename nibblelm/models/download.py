"""A model's files, from a folder or from the Hub, each fetched only when it is asked for."""

import hashlib
from abc import ABC, abstractmethod
from http import HTTPStatus
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

from huggingface_hub import constants, errors, hf_hub_download, try_to_load_from_cache

from nibblelm.errors import NibbleError
from nibblelm.files import replacing
from nibblelm.models.source import ModelSource

STORIES_TOKENIZER_URL = "https://github.com/karpathy/llama2.c/raw/master/tokenizer.model"
STORIES_TOKENIZER_SHA256 = "9e556afd44213b6bd1be2b850ebbbd98f5481437a8021afaf58ee7fb1818d347"


class ModelFiles(ABC):
    def __init__(self, name: str) -> None:
        self.name = name  # goes into the artifact, so it is never an absolute path
        self.found: list[Path] = []

    def find(self, filename: str) -> Path | None:
        """The file on this machine, or None if the model has no such file."""
        if path := self._locate(filename):
            self.found.append(path)
        return path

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
        super().__init__(path.resolve().name)
        self._path = path

    def _locate(self, filename: str) -> Path | None:
        path = self._path / filename
        return path if path.is_file() else None


class Repository(ModelFiles):
    def __init__(self, repo_id: str, source: ModelSource) -> None:
        super().__init__(repo_id)
        self._source = source
        self._commit: str | None = None
        self._offline = False

    def _locate(self, filename: str) -> Path | None:
        if self._commit is not None:
            cached = try_to_load_from_cache(
                self.name, filename, self._source.model_directory, self._commit
            )
            if cached is not None:  # a path, or the cache's note that there is no such file
                return Path(cached) if isinstance(cached, str) else None
        path = None if self._offline else self._download(filename)
        if path is not None and self._commit is None:
            self._commit = path.parent.name  # all later files come from the same snapshot
        return path

    def missing(self, what: str) -> NibbleError:
        if not self._offline:
            return NibbleError(f"{self.name} has no {what} on Hugging Face.")
        return NibbleError(
            f"{what} of {self.name} is not in the cache, and Hugging Face cannot be reached. "
            "Check the connection and HF_HUB_OFFLINE, or give the path of a copy."
        )

    def _download(self, filename: str) -> Path | None:
        try:
            return Path(
                hf_hub_download(
                    self.name,
                    filename,
                    revision=self._commit,
                    cache_dir=self._source.model_directory,
                    token=self._source.hf_token,
                )
            )
        except errors.LocalEntryNotFoundError as error:
            status = _http_status(error.__cause__)  # the Hub's client calls these an outage too
            if status == HTTPStatus.NOT_FOUND:  # from a mirror, which lacks the Hub's error codes
                return None
            if status == HTTPStatus.FORBIDDEN:
                raise NibbleError(
                    f"Access to {self.name} is forbidden. If it is gated, let your token read "
                    "gated repositories, then run `hf auth login` or pass --hf-token."
                ) from None
            # Stay offline from here on. Otherwise a brief outage could pass for a model that has
            # no generation_config.json, while its weights download a moment later.
            self._offline = True
            return None
        except errors.EntryNotFoundError:
            return None
        except errors.GatedRepoError:
            raise NibbleError(
                f"{self.name} is gated. Accept its terms at https://huggingface.co/{self.name}, "
                "then run `hf auth login` or pass --hf-token."
            ) from None
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            raise unknown_model(self.name) from None
        except OSError as error:
            raise NibbleError(f"Cannot download {filename} of {self.name}: {error}") from None


def _http_status(error: BaseException | None) -> int | None:
    return error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None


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
