"""The zip archive that follows a program, and holds the members that describe it."""

import struct
import zipfile
import zlib
from contextlib import AbstractContextManager
from pathlib import Path

from nibblelm.errors import NibbleError
from nibblelm.host import blaming

MEMBER_FOLDER = "extra/nibblelm/"
# Torch wants all of a .pt2 in one folder, and reads whatever is in its extra/ as UTF-8.
PACKAGE_MEMBER_FOLDER = "archive/nibblelm/"
LIBRARY_MEMBER = "library.bin"  # the C library maps it, so it is aligned and not compressed
MAX_MEMBER_BYTES = 256 << 20
MAX_MANIFEST_BYTES = 8 << 20
ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError)

_ALIGNMENT, _LOCAL_HEADER_BYTES = 64, 30
_PADDING = struct.Struct("<HHH")  # an extra field, as Android's zipalign writes it
_PADDING_ID = 0xD935

# Identifier, extended header's magic, where the segments start, and their size.
_PTE_HEADER = struct.Struct("<4x4s4s12xQQ")


def is_package(path: Path) -> bool:
    """Whether the program is itself a zip archive, as a .pt2 is."""
    with path.open("rb") as file:
        return file.read(4) == b"PK\3\4"


def member_folder(path: Path) -> str:
    return PACKAGE_MEMBER_FOLDER if is_package(path) else MEMBER_FOLDER


def damaged(path: Path, damage: str) -> NibbleError:
    return NibbleError(f"{path} is damaged: {damage}. Copy or export it again.")


def blaming_file(
    path: Path, damage: str, *kinds: type[BaseException]
) -> AbstractContextManager[None]:
    return blaming(lambda cause: damaged(path, f"{damage} ({cause})"), *kinds)


def program_size(path: Path) -> int:
    """Where the members will start. In a .pt2 they take the place of its index, which moves on."""
    if not is_package(path):
        return path.stat().st_size
    with zipfile.ZipFile(path) as archive:
        return archive.start_dir


def append_members(path: Path, members: dict[str, bytes]) -> None:
    """ExecuTorch ignores what follows a program, and zip readers what precedes an archive."""
    folder = member_folder(path)
    is_first = "manifest.json" in members and not is_package(path)
    with path.open("r+b") as file:
        file.seek(0, 2)
        with zipfile.ZipFile(file, "w" if is_first else "a") as archive:
            for name, content in members.items():
                # A ZipInfo's date is fixed, so the same export gives the same bytes.
                entry = zipfile.ZipInfo(folder + name)
                if name == LIBRARY_MEMBER:
                    entry.extra = _padding(archive.start_dir + len(entry.filename))
                else:
                    entry.compress_type = zipfile.ZIP_DEFLATED
                archive.writestr(entry, content)


def _padding(offset: int) -> bytes:
    zeros = -(offset + _LOCAL_HEADER_BYTES + _PADDING.size) % _ALIGNMENT
    return _PADDING.pack(_PADDING_ID, 2 + zeros, _ALIGNMENT) + bytes(zeros)


def open_archive(path: Path) -> zipfile.ZipFile:
    with blaming(lambda _: _why_no_archive(path), *ZIP_ERRORS):
        archive = zipfile.ZipFile(path)
    for entry in archive.infolist():
        # Python puts no bound on what the other methods expand to.
        is_bounded = entry.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
        if not is_bounded or not 0 <= entry.header_offset < archive.start_dir:
            archive.close()
            raise damaged(path, "its index has an impossible place or compression for a member")
    return archive


def read_member(path: Path, member: str, limit: int) -> bytes:
    with open_archive(path) as archive:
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
        return NibbleError(f"{path} is a GGUF file, not a nibblelm artifact. Export it first.")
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
