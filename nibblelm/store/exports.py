"""Models that were exported on first use. Finding one again needs neither torch nor the network.

    exports/MODEL-HASH/name                   the model's full name
    exports/MODEL-HASH/SETTINGS-INPUTS.pte    hashes of what was asked for, and of the files read

A new export replaces the one with the same settings, so a checkpoint in training leaves no trail.
Nor does an upgrade: a file that another version of nibblelm wrote is exported again.
"""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

from nibblelm.artifact.manifest import Manifest
from nibblelm.artifact.reader import Artifact
from nibblelm.checkpoints.hub_cache import files_under, lies_in
from nibblelm.checkpoints.source import ModelSource
from nibblelm.errors import NibbleError
from nibblelm.files import cache_folder, lock, make_parent, replacing, work_folder
from nibblelm.progress import Progress
from nibblelm.quant.recipe import Recipe, parse_recipe
from nibblelm.store.downloads import Removal, find_download
from nibblelm.store.inputs import checkpoint_files, read_with
from nibblelm.store.names import OnHub, full_name, locate_model

if TYPE_CHECKING:
    from nibblelm.checkpoints.checkpoint import Checkpoint

# In place of a file to calibrate on. None marks an export on fewer tokens than auto takes.
_MODES = ("auto", "off", None)
_EXPORT_NAME = re.compile(r"[0-9a-f]{16}-[0-9a-f]{16}\.pte")

Notify = Callable[[str], None]


@dataclass(frozen=True)
class CachedExport:
    """A model and the `export` command's flags for it."""

    source: ModelSource
    quantize: str | None = None
    dtype: str | None = None
    calibrate: str | None = None  # None is auto, on fewer tokens where the model is large
    device: str | None = None

    @cached_property
    def origin(self) -> OnHub | Path:
        return locate_model(self.source)

    def find(self) -> Path | None:
        """The export of these weights with this recipe, if it has been made."""
        for calibrate in [self.calibrate] if self.calibrate else ["auto", None]:
            if artifact := self._open(calibrate):
                return artifact.path
        return None

    def make(self, notify: Notify, progress: Progress) -> Path:
        """Download and export the model, unless another process does so first."""
        from nibblelm.checkpoints.loader import open_checkpoint
        from nibblelm.export import export_model

        with _exclusive(notify) as work:
            checkpoint = open_checkpoint(self.source)
            if found := self.find():
                return found
            tokens = self._fewer_tokens(checkpoint)
            calibrate = None if tokens else self.calibrate or "auto"
            name = full_name(self.origin)
            # Named before the weights are read, so that a change meanwhile is seen next time.
            settings = self._settings(calibrate)
            path = _folder(name) / f"{settings}-{self._inputs(calibrate)}.pte"
            notify(f"Exporting {name} into {cache_folder()}. Later runs will start from there.")
            draft = work / "model.pte"
            manifest = export_model(
                self.source,
                draft,
                quantize=self.quantize,
                dtype=self.dtype,
                calibrate=calibrate or "auto",
                calibration_tokens=tokens,
                device=self.device,
                progress=progress,
                warn=notify,
            )
            if tokens and manifest.calibration:
                notify(
                    f"To keep the wait short, it was calibrated on only {tokens:,} tokens. "
                    "`--calibrate auto` takes longer once, and stays closer to the float model."
                )
            with replacing(path.parent / "name") as label:
                label.write_bytes(os.fsencode(name))
            for stale in exports_of(name, f"{settings}-*"):
                stale.unlink()
            return draft.replace(path)

    @cached_property
    def _recipe(self) -> Recipe:
        return parse_recipe(self.quantize, self.dtype, device=self.device)

    def _fewer_tokens(self, checkpoint: "Checkpoint") -> int | None:
        """If the model is large enough for that, and the user has left calibration to us."""
        from nibblelm.export.calibration_text import default_tokens, quick_tokens

        is_kept = checkpoint.is_quantized and self.quantize is None
        if self.calibrate or is_kept or not self._recipe.needs_calibration:
            return None
        tokens = quick_tokens(checkpoint.spec)
        return tokens if tokens < default_tokens(checkpoint.spec) else None

    def _open(self, calibrate: str | None) -> Artifact | None:
        inputs = self._inputs(calibrate)
        if self._checkpoint() is None and not self._given_files(calibrate):
            inputs = "*"  # the download was deleted, which makes its export no worse
        for path in exports_of(full_name(self.origin), f"{self._settings(calibrate)}-{inputs}"):
            try:
                artifact = Artifact.open(path)
                if self._is_wanted(artifact.manifest):
                    return artifact.verified()
            except NibbleError:  # damaged, or of another format: make it again
                continue
        return None

    def _is_wanted(self, manifest: Manifest) -> bool:
        # No recipe and `int4` are the same settings, but not for a model that is quantized.
        same_recipe = manifest.recipe.get("from_checkpoint") in (None, self.quantize is None)
        return same_recipe and manifest.exported_by == f"nibblelm {version('nibblelm')}"

    def _settings(self, calibrate: str | None) -> str:
        mode = calibrate if calibrate in _MODES else "file"
        given = [str(path.resolve()) for path in self._given_files(calibrate)]
        pin = [] if self.source.revision in (None, "main") else [self.source.revision]
        return _digest([self._recipe.as_json(), mode, given, *pin])

    def _inputs(self, calibrate: str | None) -> str:
        checkpoint, on_hub = self._checkpoint(), isinstance(self.origin, OnHub)
        files = [] if checkpoint is None else checkpoint_files(checkpoint)
        given = [file for path in self._given_files(calibrate) for file in read_with(path)]
        return _digest(
            [_stamp(path, on_hub) for path in files]
            + [_stamp(path, on_hub=False) for path in given]
        )

    def _checkpoint(self) -> Path | None:
        if isinstance(self.origin, Path):
            return self.origin
        return find_download(self.origin, self.source.model_directory, self.source.revision)

    def _given_files(self, calibrate: str | None) -> list[Path]:
        text = None if calibrate in _MODES else Path(str(calibrate))
        source = self.source
        paths = (source.tokenizer_path, source.params_path, source.lora, text)
        return [path for path in paths if path]


def exports_of(name: str, stem: str = "*") -> list[Path]:
    """Only those that we made: the user may have put other files beside them."""
    named = (p for p in _folder(name).glob(f"{stem}.pte") if _EXPORT_NAME.fullmatch(p.name))
    return sorted(filter(_is_plain_file, named))


def exported_models() -> set[str]:
    labels = filter(_is_plain_file, cache_folder().glob("exports/*/name"))
    return {os.fsdecode(path.read_bytes()) for path in labels}


def remove_exports(name: str, notify: Notify) -> Removal:
    folder, label = _folder(name), _folder(name) / "name"
    with _exclusive(notify):
        if not lies_in(cache_folder(), label):
            return Removal(None, files_under(folder))
        exports = exports_of(name)
        freed = sum(path.stat().st_size for path in exports) if exports else None
        for path in filter(_is_plain_file, [*exports, label]):
            path.unlink()
        with suppress(OSError):
            folder.rmdir()
        return Removal(freed, files_under(folder))


def _is_plain_file(path: Path) -> bool:
    return path.is_file() and not path.is_symlink()


@contextmanager
def _exclusive(notify: Notify) -> Iterator[Path]:
    """Be the cache's only writer. Making its work folder also clears what a killed one left."""
    path = cache_folder() / ".nibblelm-lock"
    try:
        make_parent(path)
        turn = path.open("ab")
    except OSError as error:
        raise NibbleError(
            f"Cannot write to {cache_folder()}: {error.strerror}. Set NIBBLELM_CACHE to a folder "
            "that you can write to."
        ) from None
    with turn:
        lock(turn, lambda: notify("Waiting for another nibblelm to finish its export."))
        with work_folder(beside=path) as work:
            yield work


def _folder(name: str) -> Path:
    return cache_folder() / "exports" / f"{Path(name).name[:48]}-{_digest(name)}"


def _stamp(path: Path, on_hub: bool) -> list[object]:
    """What changes when the file does, without reading gigabytes at every start."""
    if on_hub and path.is_symlink():
        return [path.name, path.readlink().name]  # the Hub's cache names a file by its hash
    stat = path.stat()
    # The time of the last status change also gives away a copy that kept its dates.
    return [path.name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
