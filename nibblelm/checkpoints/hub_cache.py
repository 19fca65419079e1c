"""One repository's folder in the Hugging Face cache, which other programs share.

blobs/HASH, snapshots/COMMIT/FILE   contents, and links to them; the Hub's client writes these
refs/nibblelm/FILE                  the commit of our last whole download that began with FILE
refs/nibblelm@REVISION/FILE         likewise, for a revision other than `main`
.nibblelm/absent/COMMIT/FILE        the server said that there is no such file
.nibblelm/made/PATH                 we made PATH; holds its size and time, which show a change
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

from huggingface_hub import constants, errors, get_cached_repo_tree

from nibblelm.files import replacing

CONFIG = "config.json"  # a model's download begins with it


def cache_root(model_directory: Path | None) -> Path:
    return Path(model_directory or constants.HF_HUB_CACHE).expanduser().absolute()


class CachedRepository:
    def __init__(
        self, repo_id: str, model_directory: Path | None, revision: str | None = None
    ) -> None:
        self.repo_id, self.revision = repo_id, revision or "main"
        self.root = cache_root(model_directory)
        self.folder = self.root / f"models--{repo_id.replace('/', '--')}"
        self.blobs, self.snapshots = self.folder / "blobs", self.folder / "snapshots"
        self.refs, self.hub_notes = self.folder / "refs", self.folder / ".no_exist"
        self.notes, self._made = self.folder / ".nibblelm/absent", self.folder / ".nibblelm/made"

    def file(self, commit: str, filename: str) -> Path | None:
        path = self.snapshots / commit / filename
        return path if os.path.isfile(path) else None  # noqa: PTH113 (it never raises)

    def last_commit(self, filename: str) -> str | None:
        """Where the file was last downloaded. Another program may move `main` to a bare commit."""
        refs = (self.our_ref(filename), self.refs / self.revision)
        commits = [self.revision] if is_commit(self.revision) else list(map(read_ref, refs))
        return next((commit for commit in commits if commit and self.file(commit, filename)), None)

    def our_ref(self, filename: str) -> Path:
        pin = "" if self.revision == "main" else f"@{quote(self.revision, safe='')}"
        return self.refs / f"nibblelm{pin}" / filename

    def note_whole(self, commit: str, filename: str) -> None:
        """`main` is set too, for other programs, unless one of them has set it."""
        main = self.refs / "main"
        for ref in (self.our_ref(filename), *([main] if self.revision == "main" else [])):
            is_theirs = ref == main and os.path.lexists(ref) and not self.is_ours(ref)
            if read_ref(ref) != commit and not is_theirs:
                self._make(ref, commit)

    def note_absent(self, commit: str, filename: str) -> None:
        self._make(self.notes / commit / filename, "")

    def is_absent(self, commit: str, filename: str) -> bool:
        """Whether the server has said so, to us or to another program."""
        if any((notes / commit / filename).is_file() for notes in (self.notes, self.hub_notes)):
            return True
        try:  # `hf download` keeps the list of all files
            listed = get_cached_repo_tree(self.repo_id, revision=commit, cache_dir=self.root)
        except errors.CachedRepoTreeNotFoundError:
            return False
        return all(entry.path != filename for entry in listed)

    @contextmanager
    def claiming(self, commit: str, filename: str) -> Iterator[None]:
        """Record as ours what the Hub's client adds for this file."""
        link, old_blobs = self.snapshots / commit / filename, set(files_under(self.blobs))
        new = [p for p in (link, self.hub_notes / commit / filename) if not os.path.lexists(p)]
        try:
            yield
        finally:
            if (blob := self.blob_of(link)) and blob not in old_blobs:
                new.append(blob)
            for path in new:
                self._claim(path)

    def blob_of(self, link: Path) -> Path | None:
        if not os.path.islink(link):  # noqa: PTH114 (it never raises)
            return None
        target = link.parent / link.readlink()
        is_blob = os.path.realpath(target.parent) == os.path.realpath(self.blobs)
        return self.blobs / target.name if is_blob else None

    def is_ours(self, path: Path) -> bool:
        """Whether we made it, it is unchanged, and no link leads to it or to our record of it."""
        record = self.record_of(path)
        try:
            is_inside = all(lies_in(self.root, each) for each in (path, record))
            return is_inside and record.read_bytes() == _stamp(path)
        except OSError:
            return False

    def record_of(self, path: Path) -> Path:
        return self._made / path.relative_to(self.folder)

    def _make(self, path: Path, content: str) -> None:
        with suppress(OSError):  # a cache that is read-only still serves
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as draft:
                draft.write_text(content)
            self._claim(path)

    def _claim(self, path: Path) -> None:
        with suppress(OSError):  # without a record, `remove` leaves the file
            stamp, record = _stamp(path), self.record_of(path)
            record.parent.mkdir(parents=True, exist_ok=True)
            record.write_bytes(stamp)


def is_commit(revision: str) -> bool:
    return bool(re.fullmatch(r"[0-9a-f]{40}", revision))


def read_ref(ref: Path) -> str | None:
    try:
        commit = ref.read_text("ascii").strip()
    except (OSError, ValueError):
        return None
    return commit if re.fullmatch(r"[\w-]+", commit) else None


def files_under(folder: Path) -> list[Path]:
    """All but folders, at any depth. A link to a folder is listed, and not entered."""
    entries = (
        Path(parent, name) for parent, inner, names in os.walk(folder) for name in inner + names
    )
    return sorted(path for path in entries if path.is_symlink() or not path.is_dir())


def lies_in(root: Path, path: Path) -> bool:
    """Whether no folder between the two is a link."""
    return not any((root / parent).is_symlink() for parent in path.relative_to(root).parents[:-1])


def _stamp(path: Path) -> bytes:
    stat = path.lstat()
    return f"{stat.st_size} {stat.st_mtime_ns}".encode()
