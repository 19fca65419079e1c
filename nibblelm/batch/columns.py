"""The names of a table's columns, which people spell loosely, repeat or leave out."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

from nibblelm.errors import NibbleError

MAX_COLUMNS = 16_384  # as in Excel
_MAX_LISTED, _MAX_NAME_CHARACTERS = 100, 80


def plain(name: str) -> str:
    """Without the differences that a reader overlooks."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def distinct(names: Sequence[str]) -> list[str]:
    """A name that is repeated gets a number: note, note_2, note_3."""
    taken, times, result = set(names), Counter[str](), []
    for name in names:
        times[name] += 1
        if times[name] > 1:
            while (numbered := f"{name}_{times[name]}") in taken:
                times[name] += 1
            taken.add(name := numbered)
        result.append(name)
    return result


def matching(name: str, header: Sequence[str]) -> list[str]:
    """The columns that are spelt so, or else those that nearly are."""
    exact = [column for column in header if column == name]
    return exact or [column for column in header if plain(column) == plain(name)]


def listed(names: Iterable[str]) -> str:
    quoted = [repr(name[:_MAX_NAME_CHARACTERS]) for name in names]
    rest = f" and {len(quoted) - _MAX_LISTED:,} more" if len(quoted) > _MAX_LISTED else ""
    return ", ".join(quoted[:_MAX_LISTED]) + rest or "none"


def check_count(columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise NibbleError(f"The input is over the limit of {MAX_COLUMNS:,} columns.")
