"""Appending the archive that makes a program an artifact."""

import zipfile
from pathlib import Path

from nibblelm.runtime.artifact import MEMBER_FOLDER


def append_members(path: Path, members: dict[str, bytes]) -> None:
    """ExecuTorch ignores what follows a program, and zip readers what precedes an archive."""
    with path.open("r+b") as file:
        file.seek(0, 2)
        with zipfile.ZipFile(file, "w") as archive:
            for name, content in members.items():
                # A ZipInfo's date is fixed, so the same export gives the same bytes.
                entry = zipfile.ZipInfo(MEMBER_FOLDER + name)
                archive.writestr(entry, content, zipfile.ZIP_DEFLATED)
