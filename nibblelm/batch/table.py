"""Reading CSV and TSV, as spreadsheets and pandas save them."""

import csv
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path

from nibblelm.batch import lines
from nibblelm.batch.columns import check_count, distinct, matching
from nibblelm.batch.lines import Line, raw_lines
from nibblelm.errors import NibbleError

SEPARATORS = "\t;,|"  # the comma comes after those that a lone column is less likely to hold

_DECLARATION = re.compile(r'"?sep=([^"\r\n])"?[\t;,]*\s*', re.IGNORECASE)  # Excel's first line
_NOT_UTF8 = re.compile("[\udc80-\udcff]")


@dataclass(frozen=True)
class Table:
    path: Path
    separator: str
    is_spaced: bool  # a space follows each separator, and belongs to no cell
    header: list[str]
    header_line: int

    def lines(self) -> Iterator[Line]:
        """A short row lacks its last columns, as Excel may leave out empty ones."""
        names, rows = distinct(self.header), count()
        for number, cells in self.records():
            if _has_text(cells[len(names) :]):
                raise NibbleError(
                    f"Line {number:,} of the input has {len(cells):,} cells, and its header, on "
                    f"line {self.header_line:,}, has {len(names):,}. Name every column there, and "
                    f"put quotes around a cell that holds {self.separator!r}."
                )
            if _has_text(cells):
                yield Line(next(rows), number, dict(zip(names, cells, strict=False)))

    def count_empty_rows(self) -> int:
        """Those such as ",,", and blank lines between rows, which in one column are cells."""
        empty = blank = 0
        for _, cells in self.records():
            if cells:
                empty, blank = empty + blank + (not _has_text(cells)), 0
            elif len(self.header) == 1:
                blank += 1
        return empty

    def records(self) -> Iterator[tuple[int, list[str]]]:
        records = _records(self.path, self.separator, self.is_spaced)
        return ((number, cells) for number, cells in records if number > self.header_line)


def open_table(path: Path, wanted: Sequence[str]) -> Table:
    """Its separator is the one that gives the header the `wanted` columns, or else the most."""
    _check_encoding(path)
    declared = _declared_separator(path)
    tables, faults = [], []
    for separator in declared or SEPARATORS:
        try:
            tables.append(_read_header(path, separator))
        except NibbleError as fault:
            faults.append(fault)
    if not tables:
        raise faults[0]

    def merit(table: Table) -> tuple[int, int]:
        return sum(bool(matching(name, table.header)) for name in wanted), len(table.header)

    best = [table for table in tables if merit(table) == max(map(merit, tables))]
    check_count(len(best[0].header))
    # A header of one column shows no separator, so only its rows can tell.
    for table in best if len(best) > 1 else ():
        with suppress(NibbleError):
            if table.header[1:] or all(len(cells) <= 1 for _, cells in table.records()):
                return table
    return best[0]


def _read_header(path: Path, separator: str, is_spaced: bool = False) -> Table:
    for number, cells in _records(path, separator, is_spaced):
        if "".join(cells).strip(f'{SEPARATORS}" '):  # ",," is an empty row by any separator
            if cells[1:] and all(name.startswith(" ") for name in cells[1:]) and not is_spaced:
                return _read_header(path, separator, is_spaced=True)
            return Table(path, separator, is_spaced, cells, number)
    raise NibbleError("The input is empty. A table starts with a row that names its columns.")


def _records(path: Path, separator: str, is_spaced: bool) -> Iterator[tuple[int, list[str]]]:
    """The cells of each row, with the line that it starts on."""
    csv.field_size_limit(lines.MAX_LINE_CHARACTERS)
    skipped = 1 if _declared_separator(path) else 0
    rest = islice(raw_lines(path), skipped, None)
    # Unless it is strict, a quote that is never closed swallows the rest of the file.
    reader = csv.reader(rest, delimiter=separator, skipinitialspace=is_spaced, strict=True)
    number = skipped + 1
    try:
        for cells in reader:
            yield number, cells
            number = skipped + reader.line_num + 1
    except csv.Error as error:
        cause = str(error).replace("\t", "\\t")
        raise NibbleError(
            f"The row at line {number:,} of the input has a quote that is not closed at the end of "
            f"its cell ({cause}). A cell that holds a quote goes in quotes, with that one doubled."
        ) from None


def _declared_separator(path: Path) -> str | None:
    found = _DECLARATION.fullmatch(next(raw_lines(path), ""))
    return found[1] if found else None


def _check_encoding(path: Path) -> None:
    """A table's cells are all written out again, so none may be misread."""
    for number, line in enumerate(raw_lines(path), 1):
        if _NOT_UTF8.search(line):
            raise NibbleError(
                f"Line {number:,} of the input is not UTF-8 text. Excel's plain CSV is in another "
                'encoding, such as Windows-1252 (cp1252). Save it as "CSV UTF-8".'
            )


def _has_text(cells: Sequence[str]) -> bool:
    return any(map(str.strip, cells))
