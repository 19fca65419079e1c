"""Opening an artifact: a program, followed by the members of a zip archive that describe it."""

import os
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import msgspec

from nibblelm.artifact.integrity import ProgramFile, Stamp
from nibblelm.artifact.manifest import BACKENDS, FEATURES, FORMAT_VERSION, SAMPLING_KEYS, Manifest
from nibblelm.errors import NibbleError, OptionError
from nibblelm.host import blaming, native_section
from nibblelm.runtime.programs.program import Program

MEMBER_FOLDER = "extra/nibblelm/"
# Torch wants all of a .pt2 in one folder, and reads whatever is in its extra/ as UTF-8.
PACKAGE_MEMBER_FOLDER = "archive/nibblelm/"
MAX_MEMBER_BYTES = 256 << 20
MAX_MANIFEST_BYTES = 8 << 20
ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError)

# Identifier, extended header's magic, where the segments start, and their size.
_PTE_HEADER = struct.Struct("<4x4s4s12xQQ")


@dataclass(frozen=True)
class _Needs:
    """The part of a manifest that every format version shares."""

    format_version: object = "none"
    features: tuple[str, ...] = ()


@dataclass(frozen=True)
class Artifact:
    path: Path
    manifest: Manifest
    stamp: Stamp  # of the file that the manifest came from

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> "Artifact":
        path = Path(path)
        if not path.is_file():
            problem = "is a folder, not an artifact" if path.is_dir() else "does not exist"
            raise NibbleError(f"{path} {problem}. `nibblelm export` makes an artifact.")
        stamp = Stamp.of(path)
        document = _read_member(path, "manifest.json", MAX_MANIFEST_BYTES)
        invalid = f"its manifest is invalid for format version {FORMAT_VERSION}"
        with blaming_file(path, invalid, msgspec.DecodeError, ValueError, RecursionError):
            _refuse_if_newer(path, msgspec.json.decode(document, type=_Needs))
            manifest = msgspec.json.decode(document, type=Manifest)
            _check_consistency(manifest)
        with _open_archive(path) as archive:
            size = archive.getinfo(member_folder(path) + "manifest.json").header_offset
        if size != manifest.program.bytes:
            raise damaged(path, f"its program has {size:,} bytes, not {manifest.program.bytes:,}")
        return cls(path, manifest, stamp)

    def members(self) -> list[str]:
        folder = member_folder(self.path)
        with _open_archive(self.path) as archive:
            names = archive.namelist()
        return [name.removeprefix(folder) for name in names if name.startswith(folder)]

    def read(self, member: str) -> bytes:
        return _read_member(self.path, member, MAX_MEMBER_BYTES)

    def program_file(self) -> ProgramFile:
        return ProgramFile(self.path, self.manifest.program.bytes)

    def is_intact(self) -> bool:
        """Whether the program has the checksum that it had at export. This reads all of it."""
        return self.program_file().digest() == self.manifest.program.sha256

    def load_program(
        self, threads: int, kv_cache: str | None = None, verify: bool = True
    ) -> Program:
        """Without `verify`, a `fused` program is not hashed. The others are unsafe if damaged."""
        if kv_cache not in (None, "fp16", "int8"):
            raise OptionError(f"kv_cache must be 'fp16' or 'int8', not {kv_cache!r}.")
        with native_section(), self._unchanged():
            must_verify = verify or self.manifest.backend != "fused"
            if must_verify and not self.program_file().has_digest(self.manifest.program.sha256):
                raise damaged(self.path, "its program does not match its checksum")
            return self._load(threads, kv_cache)

    @contextmanager
    def _unchanged(self) -> Iterator[None]:
        """The manifest, the tokenizer and the program must all come from one version."""
        try:
            yield
        finally:
            if Stamp.of(self.path) != self.stamp:
                raise NibbleError(f"{self.path} changed while it was being loaded. Try again.")

    def _load(self, threads: int, kv_cache: str | None) -> Program:
        if self.manifest.backend == "aoti":
            from nibblelm.runtime.programs.aoti import AotiProgram

            return AotiProgram(self, threads, kv_cache or "fp16")
        if self.manifest.backend == "xnnpack":
            from nibblelm.runtime.programs.xnnpack import XnnpackProgram

            if kv_cache is not None:
                raise NibbleError(
                    f"The cache of {self.path} is fp32, and part of its program. "
                    f"For an {kv_cache} cache, export with --backend fused."
                )
            return XnnpackProgram(self, threads)
        from nibblelm.runtime.programs.fused import FusedProgram

        return FusedProgram(self, threads, kv_cache or "fp16")


def is_package(path: Path) -> bool:
    """Whether the program is itself a zip archive, as a .pt2 is."""
    with path.open("rb") as file:
        return file.read(4) == b"PK\3\4"


def member_folder(path: Path) -> str:
    return PACKAGE_MEMBER_FOLDER if is_package(path) else MEMBER_FOLDER


def may_hold_code(name: str) -> bool:
    """Native code is run only from a file whose name warns of it, or from an export's draft."""
    return name.lower().endswith((".pt2", ".partial"))


def damaged(path: Path, damage: str) -> NibbleError:
    return NibbleError(f"{path} is damaged: {damage}. Copy or export it again.")


def blaming_file(
    path: Path, damage: str, *kinds: type[BaseException]
) -> AbstractContextManager[None]:
    return blaming(lambda cause: damaged(path, f"{damage} ({cause})"), *kinds)


@contextmanager
def calling_kernels(path: Path) -> Iterator[None]:
    """Around a call of our extensions, whose exceptions say by their type what is at fault."""
    with (
        blaming(partial(damaged, path), RuntimeError),
        blaming(lambda cause: NibbleError(f"NIBBLELM_KERNELS: {cause}."), ValueError),
    ):
        yield


def _refuse_if_newer(path: Path, needs: _Needs) -> None:
    if needs.format_version != FORMAT_VERSION:
        raise NibbleError(
            f"{path} has format version {needs.format_version}, and this nibblelm reads version "
            f"{FORMAT_VERSION}. Upgrade nibblelm, or export the model again."
        )
    if unknown := sorted(set(needs.features) - FEATURES):
        raise NibbleError(
            f"{path} needs features that this nibblelm lacks: {', '.join(unknown)}. "
            "Upgrade nibblelm."
        )


def _check_consistency(manifest: Manifest) -> None:
    if manifest.backend not in BACKENDS:
        raise ValueError(f"`backend` is not one of {', '.join(BACKENDS)}")
    if not manifest.cache:
        raise ValueError("`cache` is empty")
    if manifest.default_context > manifest.max_context:
        raise ValueError("`default_context` is over `max_context`")
    if any(token >= manifest.vocab_size for token in manifest.text.stop_ids):
        raise ValueError("`stop_ids` has an id outside the vocabulary")
    if not manifest.text.sampling.keys() <= set(SAMPLING_KEYS):
        raise ValueError(f"`sampling` has a key other than {', '.join(SAMPLING_KEYS)}")


def _open_archive(path: Path) -> zipfile.ZipFile:
    with blaming(lambda _: _why_no_archive(path), *ZIP_ERRORS):
        archive = zipfile.ZipFile(path)
    for entry in archive.infolist():
        # Python puts no bound on what the other methods expand to.
        is_bounded = entry.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
        if not is_bounded or not 0 <= entry.header_offset < archive.start_dir:
            archive.close()
            raise damaged(path, "its index has an impossible place or compression for a member")
    return archive


def _read_member(path: Path, member: str, limit: int) -> bytes:
    with _open_archive(path) as archive:
        try:
            entry = archive.getinfo(member_folder(path) + member)
        except KeyError:
            raise NibbleError(
                f"{path} is not a nibblelm artifact, or is damaged: it holds no {member}."
            ) from None
        unreadable = blaming_file(path, f"its {member} cannot be read", *ZIP_ERRORS, OSError)
        with unreadable, archive.open(entry) as file:
            content = file.read(min(entry.file_size, limit) + 1)
    if len(content) > limit:
        raise damaged(path, f"its {member} is over the limit of {limit >> 20} MiB")
    return content


def _why_no_archive(path: Path) -> NibbleError:
    """Tell a copy that was cut short from a file that was never ours."""
    size = path.stat().st_size
    with path.open("rb") as file:
        header = file.read(_PTE_HEADER.size).ljust(_PTE_HEADER.size, b"\0")
    identifier, extension, segments_start, segments_size = _PTE_HEADER.unpack(header)
    if size == 0:
        return damaged(path, "it is empty")
    if is_package(path):
        return damaged(path, f"it is truncated at {size:,} bytes, and its index is cut off")
    if header.startswith(b"GGUF"):
        return NibbleError(f"{path} is a GGUF file, not a nibblelm artifact. Name its float model.")
    if not identifier.startswith(b"ET"):
        return NibbleError(
            f"{path} is not a nibblelm artifact: it does not start as a .pte does. "
            "`nibblelm export` makes one from a checkpoint."
        )
    if extension == b"eh00" and size != segments_start + segments_size:
        return damaged(path, f"it is truncated at {size:,} bytes, and its manifest is cut off")
    return NibbleError(
        f"{path} is an ExecuTorch program without nibblelm's manifest, so another tool made it. "
        "Export the model with `nibblelm export`."
    )
