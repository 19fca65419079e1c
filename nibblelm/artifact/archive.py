"""Appending the members that make a program an artifact."""

import zipfile
from pathlib import Path

from nibblelm.artifact.reader import is_package, member_folder


def program_size(path: Path) -> int:
    """Where the members will start. In a .pt2 they take the place of its index, which moves on."""
    if not is_package(path):
        return path.stat().st_size
    with zipfile.ZipFile(path) as archive:
        return archive.start_dir


def append_members(path: Path, members: dict[str, bytes]) -> None:
    """ExecuTorch ignores what follows a program, and zip readers what precedes an archive."""
    folder = member_folder(path)
    with path.open("r+b") as file:
        file.seek(0, 2)
        with zipfile.ZipFile(file, "a" if is_package(path) else "w") as archive:
            for name, content in members.items():
                # A ZipInfo's date is fixed, so the same export gives the same bytes.
                archive.writestr(zipfile.ZipInfo(folder + name), content, zipfile.ZIP_DEFLATED)
