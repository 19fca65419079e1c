"""Prompts' prefixes on disk, so that a later process need not compute them again.

Each whole page of a prompt has a file for the layers that see everything, and one for those with a
window. A recurrent model also has a file for its state at each mark. Their names are a chain of
hashes, which starts from all that decides their bytes and takes in a page's tokens at each link.
"""

import hashlib
import math
import os
import time
from array import array
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Protocol
from weakref import WeakKeyDictionary

from nibblelm import _native
from nibblelm.artifact.manifest import GroupKind, Manifest
from nibblelm.errors import NibbleError, OptionError
from nibblelm.runtime.engine.sequence import Sequence
from nibblelm.runtime.engine.slots import NONE
from nibblelm.runtime.programs.paged import PagedProgram
from nibblelm.runtime.programs.program import CacheLayout, Program
from nibblelm.runtime.prompt_folder import PromptFolder

DEFAULT_MEGABYTES = 1000

Place = tuple[GroupKind, int, int]  # a pool, the number of a page of the prompt, and a slot


class OpenCache(CacheLayout, Protocol):
    def slot_bytes(self, kind: GroupKind, slot: int) -> list[memoryview]: ...


@dataclass
class _Prompt:
    keys: list[str]  # of each whole page that is to be kept
    used_ns: int
    saved: int = 0  # how many of those pages have been seen to
    met_damage: bool = False  # so none of its files is trusted, and all are written again


class SavedPrefixes:
    def __init__(self, folder: PromptFolder, program: OpenCache, identity: bytes) -> None:
        self._folder, self._program = folder, program
        self._identity = identity
        self._prefix = f"{identity.hex()[:16]}-"
        self._prompts: WeakKeyDictionary[Sequence, _Prompt] = WeakKeyDictionary()
        self._has_warned = False

    def reach(self, sequence: Sequence, most_pages: int) -> int:
        """The most tokens that files can stand in for, or 0 if no more than it has computed.

        Where its pages run on past its last state, prompts have parted. That becomes a mark.
        """
        prompt, size, tail = self._prompt(sequence), self._program.page_tokens, self._program.tail
        first = end = sequence.computed // size
        last = 0 if prompt.met_damage else min(len(prompt.keys), sequence.first_wanted // size)
        while end < min(last, most_pages) and self._has(prompt, "full", end):
            end += 1
        for pages in range(end, first, -1):
            seen = range(tail.first_page(pages * size, size), pages) if tail.window else ()
            if tail.state_bytes and not self._has(prompt, "state", pages - 1):
                sequence.marks.add(end * size)
            elif all(self._has(prompt, "windowed", number) for number in seen):
                return pages * size
        return 0

    def load(self, sequence: Sequence, length: int) -> bool:
        """Fill a sequence's pages and its tail, up to `length`. False if a file fails."""
        prompt, size = self._prompt(sequence), self._program.page_tokens
        first, end = sequence.computed // size, length // size
        sequence.marks.add(length)  # so that its state counts as used
        prompt.met_damage = not all(
            self._folder.read(self._name(prompt, kind, it), self._program.slot_bytes(kind, slot))
            for kind, it, slot in self._places(sequence, range(end), {end - 1: sequence.tail.state})
            if slot != NONE and (kind != "full" or it >= first)
        )
        return not prompt.met_damage

    def save(self, sequence: Sequence, end: int, states: Mapping[int, int]) -> None:
        """After a step up to `end`, which left the state after so many tokens in each slot."""
        prompt, size = self._prompt(sequence), self._program.page_tokens
        if prompt.saved == len(prompt.keys):
            return
        pages = range(prompt.saved, min(end // size, len(prompt.keys)))
        prompt.saved = max(prompt.saved, pages.stop)
        marks = {
            it: states.get(at, NONE) for it in pages if (at := (it + 1) * size) in sequence.marks
        }
        try:
            if sum(self._keep(prompt, *place) for place in self._places(sequence, pages, marks)):
                self._folder.trim()
        except OSError as error:  # the reply does not depend on it
            self._warn(error)

    def clear(self) -> None:
        self._folder.remove(self._prefix)

    def _places(self, sequence: Sequence, pages: range, states: dict[int, int]) -> Iterator[Place]:
        """`states` has the slot of the state after each of some pages."""
        yield from (("full", it, sequence.page_table[it]) for it in pages)
        if self._program.tail.window:
            yield from (("windowed", it, sequence.tail.pages[it]) for it in pages)
        if self._program.tail.state_bytes:
            yield from (("state", it, slot) for it, slot in states.items())

    def _keep(self, prompt: _Prompt, kind: GroupKind, number: int, slot: int) -> bool:
        """Whether a file was written. A page counts as older than those before it, to go first."""
        name, used_ns = self._name(prompt, kind, number), prompt.used_ns - 1000 * number
        if (self._folder.touch(name, used_ns) and not prompt.met_damage) or slot == NONE:
            return False
        self._folder.write(name, self._program.slot_bytes(kind, slot), used_ns)
        return True

    def _prompt(self, sequence: Sequence) -> _Prompt:
        if sequence not in self._prompts:
            size, tail = self._program.page_tokens, self._program.tail
            page_bytes = max(self._program.page_bytes + tail.page_bytes, 1)
            room = (self._folder.max_bytes - tail.state_bytes) // page_bytes
            key, keys = hashlib.sha256(self._identity + (sequence.salt or b"")).digest(), []
            for number in range(min((sequence.first_wanted + 1) // size, room)):
                tokens = array("i", sequence.tokens[number * size : (number + 1) * size])
                keys.append((key := hashlib.sha256(key + tokens.tobytes()).digest()).hex()[:40])
            self._prompts[sequence] = _Prompt(keys, time.time_ns())
        return self._prompts[sequence]

    def _has(self, prompt: _Prompt, kind: GroupKind, number: int) -> bool:
        return self._folder.has(self._name(prompt, kind, number))

    def _name(self, prompt: _Prompt, kind: GroupKind, number: int) -> str:
        return f"{self._prefix}{prompt.keys[number]}.{kind}"

    def _warn(self, error: OSError) -> None:
        if not self._has_warned:
            self._has_warned = True
            import logging

            message = "Prompts cannot be saved in %s: %s. Replies are not affected."
            logging.getLogger(__name__).warning(message, self._folder.path, error.strerror)


def open_saved_prefixes(
    manifest: Manifest, program: Program, folder: str | os.PathLike[str] | None, size: float | None
) -> SavedPrefixes | None:
    """`size` is in megabytes."""
    if folder is None:
        if size is not None:
            raise OptionError("A size for the prompt cache needs a folder for it as well.")
        return None
    if not os.fspath(folder):  # most likely an unset variable
        raise OptionError("The name of the prompt cache's folder is empty.")
    if size is not None and not (isinstance(size, Real) and 0 < size < math.inf):
        raise OptionError(f"prompt_cache_size must be a number of megabytes above 0, not {size!r}.")
    if not isinstance(program, PagedProgram):
        raise NibbleError(
            "An xnnpack file holds its KV cache inside its program, so prompts cannot be saved. "
            "Run it without a prompt cache, or export it with --backend fused."
        )
    # Another build of the kernels may round differently, whatever its version says.
    build = hashlib.sha256(Path(_native.__file__).read_bytes()).hexdigest()
    identity = repr((manifest.program.sha256, program.kernels, program.kv_cache, build)).encode()
    limit = int((size or DEFAULT_MEGABYTES) * 10**6)
    if limit < (least := program.page_bytes + program.tail.page_bytes + program.tail.state_bytes):
        raise OptionError(f"This model's prompt cache needs {math.ceil(least / 1e6)} MB or more.")
    files = PromptFolder(Path(folder), limit)
    return SavedPrefixes(files, program, hashlib.sha256(identity).digest())
